"""Choose the runs whose weights `prune` deletes: in each set of repeats, all but the newest and the best."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from gpubench.analysis.history.differences import IGNORED, text_of
from gpubench.analysis.history.quality_figure import quality_figures
from gpubench.analysis.history.series import all_series, grouped
from gpubench.config import SETTINGS, HelpGroup, Is, settings_where
from gpubench.metrics import METRICS
from gpubench.result import WEIGHTS_FILE, Result
from gpubench.storage.runs.prune import weights_and_checkpoints
from gpubench.storage.runs.times import time_of

# Any other setting is assumed to affect learning, so that a newly added one errs towards keeping weights.
_NOT_OF_LEARNING = {
    *IGNORED,
    *(name for name, setting in SETTINGS.items() if setting.group in (HelpGroup.LONG_RUNS, HelpGroup.LOOKING_INSIDE)),
    "model",  # a path; the series has the file's hash
    *settings_where(Is.NOT_LEARNING | Is.GATE),
}


def _recipe(run: Result) -> tuple[str, ...]:
    """Return what repeats share: every setting that can change their learning, other than the seed."""
    names = (name for name in SETTINGS if name not in _NOT_OF_LEARNING)
    return tuple(text_of(run.config.get(name)) for name in names)


def prunable(
    everything: Sequence[Result], folder: Path, tag: str | None, keep: int | None, before: datetime | None
) -> list[Result]:
    """Return the runs to prune: those older than `before`, and neither the best nor the newest `keep` of their repeats.

    Only successful runs with weights count towards `keep`, so that failed runs never displace the last trained model.
    Runs that are only linked into `folder` are spared.
    """
    inside = [run for run in everything if Path(run.run_dir).resolve().is_relative_to(folder.resolve())]
    evaluations, chosen = [run for run in everything if run.source_run], []
    for series in all_series([run for run in inside if tag in (None, run.tag)]):
        for repeats in grouped(series.runs, _recipe).values():
            trained = [run for run in repeats if run.status == "ok" and Path(run.run_dir, WEIGHTS_FILE).exists()]
            best = [] if keep == 0 else _best(trained, evaluations)
            older = repeats
            if keep:
                older = repeats[: repeats.index(trained[-keep])] if len(trained) >= keep else []
            chosen += [run for run in older if run not in best and weights_and_checkpoints(run)]
    old = (run for run in chosen if before is None or time_of(run.started_at) < before)
    return sorted(old, key=lambda run: run.started_at)


def _best(runs: Sequence[Result], evaluations: Sequence[Result]) -> list[Result]:
    """Return the best run for each kind of score, counting `eval` runs of their weights. Ties go to the newest."""
    by_id, merits = {run.id: run for run in runs}, []
    for scored in (*runs, *(other for other in evaluations if other.source_run in by_id)):
        run = by_id.get(scored.source_run or "", scored)
        for scoring, (value,) in quality_figures([scored]).items():
            merits.append(((scoring, scored.data.fingerprint), METRICS[scoring.metric].merit(value), run))
    kinds = grouped(merits, lambda entry: entry[0]).values()
    return [max(kind, key=lambda entry: (entry[1], entry[2].started_at))[2] for kind in kinds]
