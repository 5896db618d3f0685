"""Compare two named sets of stored runs, workload by workload, for `gpubench compare` and `api.compare`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gpubench.analysis.alignment import Matches, Variant, match, variants
from gpubench.analysis.compare.failures import Level, concerns_of
from gpubench.analysis.compare.verdicts import Comparison, PairedAucs, compare
from gpubench.analysis.history.quality_figure import newest_of_each_seed
from gpubench.errors import EXIT_FAILED, EXIT_GATE, DataError, UsageError
from gpubench.options import Thresholds
from gpubench.result import Result
from gpubench.scoring.classification.paired import paired_test
from gpubench.scoring.classification.scored import scored_by
from gpubench.storage.runs.store import RunStore

MOST_PAIRED_RUNS = 10  # of a side; each one's scores are read and ranked


class Compared(NamedTuple):
    """All that `compare` found."""

    comparisons: list[Comparison]
    matches: Matches
    worse: list[str]  # the scores and classes that are truly worse
    drops: list[str]  # the rates and scores that fell past their threshold, where noise could explain it
    strict_failures: list[str]  # empty without --strict
    doubts: list[str]  # what could not be decided
    thresholds: Thresholds
    inputs: list[Path]  # the files and folders that were named
    skipped: list[str]  # a message for each result that could not be read

    @property
    def exit_code(self) -> int:
        found = {comparison.verdict for comparison in self.comparisons}
        if "failed" in found:
            return EXIT_FAILED
        return EXIT_GATE if "slower" in found or self.worse or self.strict_failures else 0

    @property
    def outcome(self) -> Literal["passed", "undecided", "failed"]:
        return "failed" if self.exit_code else "undecided" if self.doubts else "passed"


def compare_sides(
    a: str, b: str, runs_dir: Path, thresholds: Thresholds, *, strict: bool, warn: Callable[[str], None]
) -> Compared:
    """Pair the workloads of the runs that `a` and `b` name, and compare each pair."""
    store = RunStore(runs_dir)
    in_a, in_b = store.select([a], warn), store.select([b], warn)
    a_runs, b_runs = in_a.results, in_b.results
    unsound = ["B has results that cannot be read."] if in_b.skipped else []
    # A run on both sides would hide a difference, so it is dropped from the side that has other runs.
    if rest := _without(a_runs, b_runs):
        a_runs = rest
    elif rest := _without(b_runs, a_runs):
        b_runs = rest
    else:
        unsound.append("A and B are the same runs.")
        warn(unsound[-1])
    matches = match(variants(a_runs), variants(b_runs))
    if not matches.pairs:
        a_has, b_has = ("\n".join(f"  {each.label}" for each in side) for side in (matches.only_a, matches.only_b))
        raise UsageError(
            f"No workload of A pairs with exactly one of B.\nA has:\n{a_has}\nB has:\n{b_has}\n"
            "Name a run or a group with one workload on each side."
        )
    comparisons = [_compare_pair(*pair, thresholds) for pair in matches.pairs]
    concerns = [concern for pair in comparisons for concern in concerns_of(pair, thresholds)]
    lost = [f"B lacks {variant.label}." for variant in matches.only_a]

    def sentences(*levels: Level) -> list[str]:
        return [sentence for level, sentence in concerns if level in levels]

    return Compared(
        comparisons=comparisons,
        matches=matches,
        worse=sentences("worse"),
        drops=sentences("drop"),
        strict_failures=[*lost, *sentences("lacking", "drop", "worse")] if strict else [],
        doubts=[*unsound, *lost, *sentences("doubt")],
        thresholds=thresholds,
        inputs=[*in_a.paths, *in_b.paths],
        skipped=list(dict.fromkeys([*in_a.skipped, *in_b.skipped])),
    )


def _without(side: list[Result], other: list[Result]) -> list[Result]:
    taken = {(run.id, os.path.realpath(run.run_dir)) for run in other}
    return [run for run in side if (run.id, os.path.realpath(run.run_dir)) not in taken]


def _compare_pair(a: Variant, b: Variant, thresholds: Thresholds) -> Comparison:
    """Compare a pair. Multi-label runs get a paired test, or a note on why they have none."""
    try:
        return compare(a, b, thresholds, _paired_test(a, b))
    except UsageError as error:
        comparison = compare(a, b, thresholds)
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
