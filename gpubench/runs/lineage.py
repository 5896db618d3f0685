"""Keep a model from being scored on what it has learned from, or against other classes."""

from pathlib import Path

import numpy as np

from gpubench.data import Dataset
from gpubench.errors import DataError, UsageError
from gpubench.protocol import Job
from gpubench.result import TRAINED_ON_FILE, WEIGHTS_FILE, Notice, Result
from gpubench.storage.arrays import load_arrays, save_arrays
from gpubench.storage.packs import read_index

_NOBODY = np.zeros(0, np.int64)


def _patients(dataset: Dataset, split: str) -> np.ndarray:
    return np.unique(read_index(dataset.splits[split]).get("groups", _NOBODY)) if split in dataset.splits else _NOBODY


def note_training(job: Job) -> list[Notice]:
    """Store which patients the run learns from, those behind a warm start included."""
    assert job.dataset is not None
    patients = _patients(job.dataset, "train") if job.dataset.multi_label else _NOBODY
    if not len(patients):
        return []
    start = Path(job.weights_file or "none")
    if start.name == WEIGHTS_FILE and start.with_name(TRAINED_ON_FILE).exists():
        patients = np.union1d(patients, load_arrays(start.with_name(TRAINED_ON_FILE))["patients"])
    save_arrays(Path(job.run_dir) / TRAINED_ON_FILE, {"patients": patients})
    seen = np.intersect1d(patients, _patients(job.dataset, job.config.split))
    message = (
        f"The starting weights were trained on {len(seen):,} of the patients that are scored, so the AUC flatters."
    )
    return [Notice("trained-on-scored", message)] if len(seen) else []


def check_scoring(run: Result, dataset: Dataset, split: str) -> list[Notice]:
    """Refuse data that the run's weights cannot be judged on; note any that is not its own."""
    if dataset.classes != run.data.classes:
        ours, theirs = (f"{len(names)} ({', '.join(names[:3])}, ...)" for names in (run.data.classes, dataset.classes))
        raise UsageError(f"The weights of run {run.id} do not fit: its classes are {ours}; this data's are {theirs}.")
    patients = _patients(dataset, split) if dataset.multi_label else _NOBODY
    if len(patients):
        seen = np.intersect1d(patients, load_arrays(Path(run.run_dir) / TRAINED_ON_FILE)["patients"])
        if len(seen):
            raise DataError(
                f"Run {run.id} trained on {len(seen):,} of the {len(patients):,} patients in this {split} split "
                f"(such as patient {seen[0]}), so the score would flatter it. Use the run's own data and split."
            )
    if dataset.fingerprint == run.data.fingerprint:
        return []
    message = f"This {dataset.name} is not the data, or not the split, that run {run.id} was trained with."
    return [Notice("other-data", message)]
