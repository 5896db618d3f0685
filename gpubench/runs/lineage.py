"""Keep a model from being scored on what it has learned from, or against other classes."""

import hashlib
import os
from pathlib import Path

import numpy as np

from gpubench.data import Dataset
from gpubench.errors import DataError, UsageError
from gpubench.protocol import Job
from gpubench.result import TRAINED_ON_FILE, WEIGHTS_FILE, Notice, Result
from gpubench.storage.arrays import load_arrays, save_arrays
from gpubench.storage.packs import read_index

_NONE = np.zeros(0, np.int64)


def _kind(dataset: Dataset) -> str | None:
    """What can cross from one split to another. The small packed sets' splits are fixed."""
    return "patients" if dataset.multi_label else "images" if dataset.pack is None else None


def _members(dataset: Dataset, split: str) -> np.ndarray:
    """Patients' ids, or digests of images' names and sizes: unrelated folders both have a cat/1.jpg."""
    if split not in dataset.splits:
        return _NONE
    index = read_index(dataset.splits[split])
    if "groups" in index:
        return np.unique(index["groups"])
    names = index["names"].tolist()
    sizes = map(os.path.getsize, index["files"].tolist()) if "files" in index else [0] * len(names)
    digests = (hashlib.blake2b(ascii(pair).encode(), digest_size=8).digest() for pair in zip(names, sizes, strict=True))
    return np.unique(np.frombuffer(b"".join(digests), "<i8"))


def note_training(job: Job) -> list[Notice]:
    """Store what the run learns from, with all that is behind a warm start."""
    assert job.dataset is not None
    if not (kind := _kind(job.dataset)):
        return []
    start, inherited = Path(job.weights_file or "none"), _NONE
    if start.name == WEIGHTS_FILE and start.with_name(TRAINED_ON_FILE).exists():
        inherited = load_arrays(start.with_name(TRAINED_ON_FILE)).get(kind, _NONE)
    save_arrays(Path(job.run_dir) / TRAINED_ON_FILE, {kind: np.union1d(_members(job.dataset, "train"), inherited)})
    if len(inherited) and (seen := len(np.intersect1d(inherited, _members(job.dataset, job.config.split)))):
        message = f"The starting weights were trained on {seen:,} of the {kind} that are scored, so the score flatters."
        return [Notice("trained-on-scored", message)]
    return []


def check_scoring(run: Result, dataset: Dataset, split: str) -> list[Notice]:
    """Refuse data that the run's weights cannot be judged on; note any that is not its own."""
    if dataset.classes != run.data.classes:
        ours, theirs = (f"{len(names)} ({', '.join(names[:3])}, ...)" for names in (run.data.classes, dataset.classes))
        raise UsageError(f"The weights of run {run.id} do not fit: its classes are {ours}; this data's are {theirs}.")
    record = Path(run.run_dir) / TRAINED_ON_FILE
    if (kind := _kind(dataset)) and (record.exists() or dataset.name == run.data.name):
        scored = _members(dataset, split)
        if seen := len(np.intersect1d(scored, load_arrays(record).get(kind, _NONE))):
            raise DataError(
                f"Run {run.id} trained on {seen:,} of the {len(scored):,} {kind} in this {split} split, so the "
                "score would flatter it. Use the run's own data and split."
            )
    if dataset.fingerprint == run.data.fingerprint:
        return []
    message = f"This {dataset.name} is not the data, or not the split, that run {run.id} was trained with."
    return [Notice("other-data", message)]
