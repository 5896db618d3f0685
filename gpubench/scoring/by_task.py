"""Score and store a model's outputs, as its kind of task requires, and apply the quality gates."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, Task
from gpubench.errors import DataError, RunError
from gpubench.protocol import SCORES_FILE, Job
from gpubench.result import PREDICTIONS_FILE, ROC_FILE, Gate, Quality, RocCurves
from gpubench.scoring.classification import quality
from gpubench.scoring.classification.predictions import write_predictions
from gpubench.scoring.classification.scored import ScoredExamples, save_scored
from gpubench.storage.arrays import load_arrays
from gpubench.storage.atomic import write_bytes
from gpubench.storage.cache.packs import read_index

MOST_COLUMNS = 1000  # of a custom task's outputs. Larger ones, such as images, are no use in a table.
_LARGEST_EXPONENT = 700  # beyond it, the perplexity fits no float


@dataclass(frozen=True)
class Outputs:
    """A model's outputs on one split."""

    values: np.ndarray  # a row for each example: logits or predicted values; for language, its mean loss
    targets: np.ndarray  # for language: how many of each example's tokens count, or empty if all do
    positions: np.ndarray  # of the examples in their split
    custom_loss: float | None = None  # the mean of a custom loss
    index: dict[str, np.ndarray] = field(default_factory=dict)  # the examples' `names` and `groups`, where known

    @property
    def names(self) -> np.ndarray:
        return self.index.get("names", self.positions.astype(str))


def score_outputs(job: Job) -> Quality:
    """Return the quality of the outputs that the worker saved. Their file is replaced by the task's own."""
    assert job.dataset is not None
    folder, split = Path(job.run_dir), job.dataset.splits[job.config.split]
    saved = load_arrays(folder / SCORES_FILE)
    has_rows = job.task.kind != "language" and not job.dataset.user_pipeline
    index = {name: rows[saved["positions"]] for name, rows in read_index(split).items()} if has_rows else {}
    custom_loss = float(saved["loss"]) if "loss" in saved else None
    outputs = Outputs(saved["outputs"], saved["targets"], saved["positions"], custom_loss, index)
    found = score(job.task, outputs, job.config.split)
    _save_outputs(job.task, outputs, folder)
    (folder / SCORES_FILE).unlink()
    return structs.replace(found, split_examples=None if job.dataset.user_pipeline else split.examples)


def score(task: Task, outputs: Outputs, split: str, *, intervals: bool = True) -> Quality:
    if task.kind == "classification":
        classes, groups = _classes(task, outputs), outputs.index.get("groups")
        found = quality.score(outputs.values, outputs.targets, classes, split=split, groups=groups, intervals=intervals)
    elif task.kind == "language":
        found = _language_quality(outputs, split)
    elif task.kind == "regression":
        found = _regression_quality(task, outputs, split)
    else:  # only the custom loss knows what the outputs mean
        found = Quality(split=split, examples=len(outputs.values))
    if outputs.custom_loss is None:
        return found
    if not math.isfinite(outputs.custom_loss):
        raise RunError(f"The custom loss is not finite. {quality.DIVERGED}")
    return structs.replace(found, loss=outputs.custom_loss)


def _language_quality(outputs: Outputs, split: str) -> Quality:
    """Return the loss in nats per token. Each window's mean loss is weighted by its number of scored tokens."""
    quality.check_finite(outputs.values)
    tokens = outputs.targets if len(outputs.targets) else None
    if tokens is not None and not tokens.any():
        raise DataError(f"Every target of the {split} part is {IGNORED}, so there is nothing to score.")
    loss = float(np.average(outputs.values.astype(np.float64), weights=tokens))
    perplexity = math.exp(loss) if loss < _LARGEST_EXPONENT else None
    return Quality(split=split, examples=len(outputs.values), loss=loss, metrics={"perplexity": perplexity})


def _regression_quality(task: Task, outputs: Outputs, split: str) -> Quality:
    """Return the errors over all values, and the mean R² of the columns. A constant column leaves R² undefined."""
    quality.check_finite(outputs.values)
    targets = outputs.targets.astype(np.float64)
    errors = outputs.values - targets
    squared, mae = np.square(errors).mean(axis=0), float(np.abs(errors).mean())
    varies = (targets != targets[0]).any(axis=0).all()
    r2 = float(np.mean(1 - squared / targets.var(axis=0))) if varies else None
    return Quality(
        split=split,
        examples=len(targets),
        loss=mae if task.loss == "absolute" else float(squared.mean()),
        metrics={"mae": mae, "rmse": float(np.sqrt(squared.mean())), "r2": r2},
    )


def _save_outputs(task: Task, outputs: Outputs, folder: Path) -> None:
    """Write predictions.csv, and for a classifier its ROC curves and what a paired test needs."""
    path, values = folder / PREDICTIONS_FILE, outputs.values.reshape(len(outputs.values), -1)
    columns = range(values.shape[1])
    if task.kind == "classification":
        classes = _classes(task, outputs)
        write_predictions(path, outputs.names, classes, quality.probabilities(values, task.multi_label))
        save_roc(folder, quality.roc_curves(values, outputs.targets, classes))
        if task.multi_label and "names" in outputs.index:
            save_scored(folder, ScoredExamples(outputs.names, values, outputs.targets, outputs.index.get("groups")))
    elif task.kind == "language":
        write_predictions(path, outputs.names, ["loss"], values, "window")
    elif task.kind == "regression":
        titles = ["prediction"] if len(columns) == 1 else [f"prediction_{column}" for column in columns]
        write_predictions(path, outputs.names, titles, values, "example")
    elif len(columns) <= MOST_COLUMNS:
        write_predictions(path, outputs.names, [f"output_{column}" for column in columns], values, "example")


def save_roc(folder: Path, curves: RocCurves) -> None:
    write_bytes(folder / ROC_FILE, msgspec.json.encode(curves))


def _classes(task: Task, outputs: Outputs) -> list[str]:
    """Return the classes' names. Those of a custom pipeline are numbers, and its model decides how many."""
    return task.class_names or [str(number) for number in range(outputs.values.shape[1])]


def gates(scores: Quality, config: RunConfig) -> list[Gate]:
    """Return the outcome of each limit that was set. A metric that could not be measured fails."""
    floors = (("accuracy", config.min_accuracy, scores.accuracy), ("mean_auc", config.min_auc, scores.mean_auc))
    outcomes = [
        Gate(metric=metric, minimum=floor, value=value, passed=value is not None and value >= floor)  # type: ignore[arg-type]
        for metric, floor, value in floors
        if floor is not None
    ]
    if (max_loss := config.max_loss) is not None:
        passed = scores.loss is not None and scores.loss <= max_loss
        outcomes.append(Gate(metric="loss", minimum=None, maximum=max_loss, value=scores.loss, passed=passed))
    return outcomes
