"""Compare two named sets of stored runs, workload by workload, and decide the outcome from what speaks against B."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from gpubench.analysis.alignment import Variant, match, variants
from gpubench.analysis.compare.verdicts import Comparison, PairedAucs
from gpubench.analysis.history.differences import mixed
from gpubench.analysis.history.quality_figure import ScoreKind, newest_of_each_seed, quality_figures, quality_verdict
from gpubench.analysis.history.series import model_name
from gpubench.analysis.rates import Estimate, one_of_many_differences
from gpubench.config import SETTINGS
from gpubench.errors import EXIT_FAILED, EXIT_GATE, DataError, UsageError
from gpubench.options import Thresholds
from gpubench.result import Result
from gpubench.scoring.classification.paired import AucChange, paired_test
from gpubench.scoring.classification.scored import scored_by
from gpubench.storage.runs.store import RunStore

MOST_PAIRED_RUNS = 10  # of a side; each one's scores are read and ranked
# "worse" fails a comparison. A "drop" that noise could explain, and what B is "lacking", fail only --strict.
# A "doubt" leaves it undecided.
Level = Literal["worse", "drop", "lacking", "doubt"]
_Found = Iterator[tuple[Level, str]]


class Compared:
    """All that `compare` found: it pairs the workloads of the runs that `a` and `b` name, and compares each pair."""

    def __init__(
        self, a: str, b: str, runs_dir: Path, thresholds: Thresholds, *, strict: bool, warn: Callable[[str], None]
    ) -> None:
        store = RunStore(runs_dir)
        in_a, in_b = store.select([a], warn), store.select([b], warn)
        self.thresholds = thresholds
        self.inputs = [*in_a.paths, *in_b.paths]
        self.skipped = list(dict.fromkeys([*in_a.skipped, *in_b.skipped]))
        self.doubts = ["B has results that cannot be read."] if in_b.skipped else []  # what could not be decided

        # A run on both sides would hide a difference, so it is dropped from the side that has other runs.
        a_runs = _without(in_a.results, in_b.results) or in_a.results
        if not (b_runs := _without(in_b.results, a_runs)):
            self.doubts.append("A and B are the same runs.")
            warn(self.doubts[-1])
        pairs, self.only_a, self.only_b = match(variants(a_runs), variants(b_runs or in_b.results))
        if not pairs:
            a_has, b_has = ("\n".join(f"  {each.label}" for each in side) for side in (self.only_a, self.only_b))
            raise UsageError(
                f"No workload of A pairs with exactly one of B.\nA has:\n{a_has}\nB has:\n{b_has}\n"
                "Name a run or a group with one workload on each side."
            )
        self.comparisons = [_compare_pair(*pair, thresholds) for pair in pairs]
        concerns = [concern for pair in self.comparisons for concern in concerns_of(pair, thresholds)]
        lost = [f"B lacks {variant.label}." for variant in self.only_a]

        def sentences(*levels: Level) -> list[str]:
            return [sentence for level, sentence in concerns if level in levels]

        self.worse, self.drops = sentences("worse"), sentences("drop")
        self.strict_failures = [*lost, *sentences("lacking", "drop", "worse")] if strict else []
        self.doubts += [*lost, *sentences("doubt")]
        verdicts = {pair.verdict for pair in self.comparisons}
        regressed = "slower" in verdicts or self.worse or self.strict_failures
        self.exit_code = EXIT_FAILED if "failed" in verdicts else EXIT_GATE if regressed else 0
        self.outcome = "failed" if self.exit_code else "undecided" if self.doubts else "passed"


def _without(side: list[Result], other: list[Result]) -> list[Result]:
    taken = {(run.id, os.path.realpath(run.run_dir)) for run in other}
    return [run for run in side if (run.id, os.path.realpath(run.run_dir)) not in taken]


def _compare_pair(a: Variant, b: Variant, thresholds: Thresholds) -> Comparison:
    """Compare a pair. Multi-label runs get a paired test, or a note on why they have none."""
    try:
        return Comparison(a, b, thresholds, _paired_test(a, b))
    except UsageError as error:
        comparison = Comparison(a, b, thresholds)
        comparison.notes.append(f"No paired test of the AUCs: {error}")
        return comparison


def _paired_runs(side: Variant) -> list[Result]:
    runs = [run for run in side.runs if run.data.multi_label and run.quality and run.quality.mean_auc is not None]
    return newest_of_each_seed(runs)[-MOST_PAIRED_RUNS:]


def _paired_test(a: Variant, b: Variant) -> PairedAucs | None:
    a_runs, b_runs = _paired_runs(a), _paired_runs(b)
    if not (a_runs and b_runs):
        return None
    runs = [*a_runs, *b_runs]
    scored = list(map(scored_by, runs))
    first, classes = scored[0], runs[0].data.classes
    for run, other in zip(runs, scored, strict=True):
        if not np.array_equal(other.names, first.names):
            raise DataError(f"{run.id} and {runs[0].id} scored different examples.")
        if run.data.classes != classes or not np.array_equal(other.labels, first.labels):
            raise DataError(f"{run.id} and {runs[0].id} were scored against different labels.")
    groups = next((examples.groups for examples in scored if examples.groups is not None), None)
    scores = [examples.scores for examples in scored]
    changes, mean = paired_test(scores[: len(a_runs)], scores[len(a_runs) :], first.labels, groups)
    return PairedAucs(
        examples=len(first.names),
        groups=None if groups is None else len(np.unique(groups)),
        a_runs=[run.id for run in a_runs],
        b_runs=[run.id for run in b_runs],
        mean=mean,
        classes=dict(zip(classes, changes, strict=True)),
    )


def concerns_of(pair: Comparison, thresholds: Thresholds) -> list[tuple[Level, str]]:
    found = [*_of_throughput(pair, thresholds.rate), *_of_scores(pair, thresholds.quality)]
    found += [*_of_classes(pair, thresholds.quality), *_of_runs(pair)]
    return [(level, f"{text}: {pair.b.label}.") for level, text in found]


def _of_throughput(pair: Comparison, threshold: float) -> _Found:
    if pair.verdict == "no-rate" and not (pair.quality or pair.paired):
        yield "doubt", "There is no throughput to compare"
    if pair.verdict == "inconclusive" and pair.ratio:
        yield "doubt", "Throughput is inconclusive"
        if pair.ratio.value < 1 - threshold:
            interval = "no interval" if pair.ratio.low is None else "an interval too wide to rule that out"
            yield "drop", f"Throughput fell {1 - pair.ratio.value:.1%}, with {interval}"


def _is_proven(over_seeds: Estimate, paired: AucChange | None) -> bool:
    """Return whether a drop exceeds the noise between seeds, or with one seed a side, fails the paired test.

    Seeds come first, because the paired test often tells two seeds of one recipe apart.
    """
    if paired and over_seeds.low is None:
        return paired.verdict == "worse"
    return over_seeds.margin is not None and abs(over_seeds.value) > over_seeds.margin


def _of_scores(pair: Comparison, threshold: float) -> _Found:
    paired = pair.paired.mean if pair.paired else None
    by_seeds = not paired or any(quality.change.low is not None for quality in pair.quality)
    for quality in pair.quality:
        if quality_verdict(quality.scoring.metric, [quality.a], [quality.b], threshold, margin=0.0) == "worse":
            proven = _is_proven(quality.change, paired) if paired else quality.verdict == "worse"
            moved = "rose" if quality.change.value > 0 else "fell"
            yield "worse" if proven else "drop", f"The {quality.scoring} {moved} by {abs(quality.change.value):.4f}"
        if by_seeds and quality.verdict == "inconclusive":
            yield "doubt", f"The {quality.scoring} is inconclusive"
    if paired and not pair.quality and paired.change and paired.change < -threshold:
        yield "worse" if paired.verdict == "worse" else "drop", f"The mean AUC fell by {-paired.change:.4f}"
    if paired and not by_seeds and (paired.low is None or paired.low < -threshold):
        yield "doubt", "The mean AUC may be worse"
    in_a, in_b = quality_figures(pair.a.runs), quality_figures(pair.b.runs)
    if (in_a or in_b) and not (pair.quality or paired):
        yield "doubt", "Quality is not compared"
    yield from (("lacking", f"B lacks the {scoring}") for scoring in in_a if scoring not in in_b)


def _class_aucs(side: Variant, scoring: ScoreKind | None) -> dict[str, list[float]]:
    """Return each class's AUC, one for each seed."""
    aucs: dict[str, list[float]] = {}
    for run in newest_of_each_seed(side.runs, scoring):
        for entry in run.quality.classes if run.quality else ():
            if entry.auc is not None:
                aucs.setdefault(entry.name, []).append(entry.auc)
    return aucs


def _of_classes(pair: Comparison, threshold: float) -> _Found:
    """Yield the classes whose AUC fell, worst first."""
    paired, unproven = pair.paired.classes if pair.paired else {}, 0
    # Sides with a paired test scored the same examples, whatever each calls its data.
    scorings = [None] if paired else [quality.scoring for quality in pair.quality]
    for scoring in scorings:
        in_a, in_b = _class_aucs(pair.a, scoring), _class_aucs(pair.b, scoring)
        shared = [name for name in in_a if name in in_b]
        changes = {name: one_of_many_differences(in_a[name], in_b[name], len(shared)) for name in shared}
        for name in sorted(shared, key=lambda name: changes[name].value):
            if changes[name].value >= -threshold:
                break
            proven = _is_proven(changes[name], paired.get(name))
            unproven += not proven
            # With few seeds their interval is wide, so the paired test alone is enough for --strict.
            if proven or (name in paired and paired[name].verdict == "worse"):
                yield "worse" if proven else "drop", f"The AUC of {name} fell by {-changes[name].value:.4f}"
    if unproven:
        classes = "One class" if unproven == 1 else f"{unproven:,} classes"
        yield "doubt", f"{classes} fell in AUC, but noise could explain it"


def _of_runs(pair: Comparison) -> _Found:
    """Yield what makes the sides' runs unfit to compare. A custom model may be edited or renamed."""
    in_a, in_b = pair.a.key.workload, pair.b.key.workload
    same_model = in_a.model == in_b.model or model_name(pair.a.runs[-1]) == model_name(pair.b.runs[-1])
    if not same_model or (in_a.mode, in_a.dataset) != (in_b.mode, in_b.dataset):
        yield "lacking", f"B lacks {pair.a.label}, and has another workload"
    if any(run.status == "failed" for night in pair.b.nights for run in night.final_runs):
        yield "doubt", "Some of B's runs failed"  # those that are left may overstate it
    for name, side in (("A", pair.a), ("B", pair.b)):
        unlike = mixed(side.runs).keys() & SETTINGS.keys()
        if settings := sorted(unlike - {"model", "data_dir"}):  # paths, which follow the checkout
            yield "doubt", f"{name} averages runs that differ in {', '.join(settings)}"
