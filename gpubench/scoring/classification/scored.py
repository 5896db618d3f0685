"""A multi-label run's scores beside its labels and groups: all that a paired test of two runs needs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpubench.errors import DataError
from gpubench.result import Result
from gpubench.scoring.classification import auc
from gpubench.storage.arrays import load_arrays, save_arrays

SCORED_FILE = "scored.npz"
_SAME_AUC = 1e-6  # probabilities can tie where the logits that were scored did not


@dataclass(frozen=True)
class ScoredExamples:
    names: np.ndarray  # str [n]
    scores: np.ndarray  # [n, classes]; only their order within a class matters
    labels: np.ndarray  # 0 or 1, [n, classes]
    groups: np.ndarray | None  # int64 [n], where examples are not independent: the patient

    def by_name(self) -> "ScoredExamples":
        """Return the examples in the order of their names."""
        order = np.argsort(self.names)
        groups = None if self.groups is None else self.groups[order]
        return ScoredExamples(self.names[order], self.scores[order], self.labels[order], groups)


def save_scored(folder: Path, scored: ScoredExamples) -> None:
    save_arrays(folder / SCORED_FILE, {name: array for name, array in vars(scored).items() if array is not None})


def load_scored(folder: Path) -> ScoredExamples:
    arrays = load_arrays(folder / SCORED_FILE)
    if lacking := {"names", "scores", "labels"} - arrays.keys():
        raise DataError(f"{folder / SCORED_FILE} has no array named {min(lacking)}.")
    return ScoredExamples(arrays["names"], arrays["scores"], arrays["labels"], arrays.get("groups"))


def scored_by(run: Result) -> ScoredExamples:
    """Return what a run scored, in the order of the examples' names, or raise DataError."""
    file, advice = Path(run.run_dir, SCORED_FILE), "Score it again with `gpubench eval`."
    if not file.exists():
        raise DataError(f"{file.parent} has no {SCORED_FILE}. {advice}")
    scored = load_scored(file.parent)
    if not _gives_stored_aucs(scored, run):
        raise DataError(f"{file} does not give the AUCs that {run.id} recorded. {advice}")
    if run.data.name == "chestxray":  # editions of its label table differ in their names' folders, suffixes and case
        scored = replace(scored, names=np.array([re.sub(r".*[/\\]|\.\w+$", "", name).lower() for name in scored.names]))
    return scored.by_name()


def _gives_stored_aucs(scored: ScoredExamples, run: Result) -> bool:
    """Return whether the examples are those behind the result. Their files may have been replaced since."""
    assert run.quality is not None
    shape = (run.quality.examples, len(run.data.classes))
    if scored.scores.shape != shape or scored.labels.shape != shape or len(scored.names) != shape[0]:
        return False
    columns = zip(scored.scores.T, scored.labels.T != 0, strict=True)
    _, mean = auc.without_intervals(column for column in columns if column[1].any() and not column[1].all())
    return mean.value is not None and abs(mean.value - (run.quality.mean_auc or 0)) < _SAME_AUC
