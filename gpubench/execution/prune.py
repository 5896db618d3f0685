"""Delete old weights and checkpoints, and nothing else: in each set of repeats, all but the newest and the best."""

import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from gpubench.analysis.history.differences import IGNORED, text_of
from gpubench.analysis.history.quality_figure import quality_figures
from gpubench.analysis.history.series import all_series, grouped
from gpubench.config import SETTINGS, HelpGroup, Is, settings_where
from gpubench.metrics import METRICS
from gpubench.result import CHECKPOINTS_FOLDER, LOCK_FILE, WEIGHTS_FILE, Result
from gpubench.storage.runs.history import is_live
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


@dataclass(frozen=True)
class Pruned:
    """What became of a run's weights and checkpoints. The fields are the keys of `prune --json`."""

    id: str
    run_dir: str
    state: Literal["deleted", "would-delete", "running", "error"]
    bytes: int = 0
    error: str | None = None


def weights_and_checkpoints(run: Result) -> list[Path]:
    paths = [Path(run.run_dir, name) for name in (WEIGHTS_FILE, CHECKPOINTS_FOLDER)]
    return [path for path in paths if os.path.lexists(path)]


def _is_folder(path: Path) -> bool:
    """Return whether `path` is a real folder. A symbolic link is not, so its target is never deleted."""
    return path.is_dir() and not path.is_symlink()


def _size_bytes(path: Path) -> int:
    return sum(map(_size_bytes, path.iterdir())) if _is_folder(path) else path.lstat().st_size


def _may_run_elsewhere(run: Result) -> bool:
    """Return whether a run that looks abandoned belongs to another host.

    It may be live, because some network file systems do not share locks between hosts.
    """
    abandoned = run.error is not None and run.error.kind == "abandoned"
    return abandoned and run.machine.host not in ("", socket.gethostname())


def prune(run: Result, *, dry_run: bool) -> Pruned:
    """Delete one run's weights and checkpoints, unless it is live, and return the outcome."""
    if is_live(Path(run.run_dir)) or _may_run_elsewhere(run):
        return Pruned(run.id, run.run_dir, "running")
    try:
        paths = weights_and_checkpoints(run)
        size_bytes = sum(map(_size_bytes, paths))
        if dry_run:
            return Pruned(run.id, run.run_dir, "would-delete", size_bytes)
        with FileLock(Path(run.run_dir, LOCK_FILE), timeout=0):  # so that a resume cannot start meanwhile
            for path in paths:
                if _is_folder(path):
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
    except Timeout:
        return Pruned(run.id, run.run_dir, "running")
    except OSError as error:
        message = f"Cannot delete {error.filename or run.run_dir}: {error.strerror}."
        return Pruned(run.id, run.run_dir, "error", error=message)
    return Pruned(run.id, run.run_dir, "deleted", size_bytes)
