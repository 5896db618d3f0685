"""Score a worker's outputs, write the predictions, and apply the quality gates."""

from pathlib import Path

from msgspec import structs

from gpubench.config import RunConfig
from gpubench.protocol import SCORES_FILE, Job
from gpubench.result import Gate, Quality
from gpubench.scoring.by_task import Outputs, save_outputs, score
from gpubench.storage.arrays import load_arrays
from gpubench.storage.cache.packs import read_index


def score_outputs(job: Job) -> Quality:
    """Return the quality of the outputs that the worker saved. Their file is replaced by the task's own."""
    assert job.dataset is not None
    folder, split = Path(job.run_dir), job.dataset.splits[job.config.split]
    saved = load_arrays(folder / SCORES_FILE)
    has_rows = job.task.kind != "language" and not job.dataset.user_pipeline
    index = {name: rows[saved["positions"]] for name, rows in read_index(split).items()} if has_rows else {}
    custom_loss = float(saved["loss"]) if "loss" in saved else None
    outputs = Outputs(saved["outputs"], saved["targets"], saved["positions"], custom_loss, index)
    quality = score(job.task, outputs, job.config.split)
    save_outputs(job.task, outputs, folder)
    (folder / SCORES_FILE).unlink()
    return structs.replace(quality, split_examples=None if job.dataset.user_pipeline else split.examples)


def gates(quality: Quality, config: RunConfig) -> list[Gate]:
    """Return the outcome of each limit that was set. A metric that could not be measured fails."""
    floors = (("accuracy", config.min_accuracy, quality.accuracy), ("mean_auc", config.min_auc, quality.mean_auc))
    outcomes = [
        Gate(metric=metric, minimum=floor, value=value, passed=value is not None and value >= floor)  # type: ignore[arg-type]
        for metric, floor, value in floors
        if floor is not None
    ]
    if (max_loss := config.max_loss) is not None:
        passed = quality.loss is not None and quality.loss <= max_loss
        outcomes.append(Gate(metric="loss", minimum=None, maximum=max_loss, value=quality.loss, passed=passed))
    return outcomes
