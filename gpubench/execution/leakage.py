"""Detect data leakage: a model being scored on patients, images, rows or text that it was trained on.

A run's trained-on file holds sets of int64 by kind: `patients` (their ids), `contents` (digests of images),
`rows` (of arrays' inputs) and `passages` (of a sample of a text's).
"""

from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets.copies import MOST_COPIED_TEXT
from gpubench.errors import DataError, UsageError, first_few
from gpubench.protocol import Job
from gpubench.result import TRAINED_ON_FILE, WEIGHTS_FILE, Notice, Result
from gpubench.storage.arrays import Arrays, load_arrays, save_arrays
from gpubench.storage.cache.packs import digests_file, read_index

_NONE = np.zeros(0, np.int64)
_KINDS = {"chestxray": ("patients", "contents"), "arrays": ("rows",)}
_KINDS |= dict.fromkeys(("text", "shakespeare"), ("passages",))
_NOUNS = {"patients": "patients", "contents": "images", "rows": "examples", "passages": "sampled passages"}
_INPUTS = {"rows", "passages"}  # a run may lack these: it is older, or its inputs repeat by chance


def note_training(job: Job) -> list[Notice]:
    """Write the run's trained-on file, including what its starting weights were trained on.

    Then check those weights, as `inherited_overlap` does.
    """
    dataset = job.dataset
    assert dataset is not None
    if not (kinds := _kinds(dataset)):
        return []
    inherited = _inherited(job)
    learned = {kind: np.union1d(_members(dataset, "train", kind), inherited.get(kind, _NONE)) for kind in kinds}
    save_arrays(Path(job.run_dir) / TRAINED_ON_FILE, inherited | learned)
    return inherited_overlap(job)


def _inherited(job: Job) -> Arrays:
    start = Path(job.weights_file or "none")
    known = start.name == WEIGHTS_FILE and start.with_name(TRAINED_ON_FILE).exists()
    return load_arrays(start.with_name(TRAINED_ON_FILE)) if known else {}


def inherited_overlap(job: Job) -> list[Notice]:
    """Refuse to score examples that the job's --weights were trained on. Warn if it is the data that has copies."""
    dataset, config, inherited = job.dataset, job.config, _inherited(job)
    assert dataset is not None
    if not (overlap := _overlap(inherited, dataset, config.split)):
        unchecked = Notice("other-data", "Whether the starting weights were trained on this data is not checked.")
        return [unchecked] if "images" in inherited else []  # names and sizes, which cannot be matched to contents
    event = f"The starting weights were trained on {overlap} in this {config.split} split"
    scores = config.mode == "eval" or (config.mode == "train" and not config.no_eval)
    if scores and _overlap(_inherited_only(inherited, dataset), dataset, config.split):
        unscored = ", or train with --no-eval" if config.mode == "train" else ""
        raise DataError(f"{event}, so the score would be too high. Use the data and split of their own run{unscored}.")
    return [Notice("trained-on-scored", f"{event}, so a score on it is too high.")]


def check_scoring(run: Result, dataset: Dataset, split: str) -> list[Notice]:
    """Check that a run's weights can be scored on this split, and return any warnings.

    Raises if the classes differ or the split overlaps the training data. Warns if the data is not the run's own.
    """
    _check_classes(run, dataset)
    file, same_data = Path(run.run_dir) / TRAINED_ON_FILE, dataset.fingerprint == run.data.fingerprint
    kinds = set(_kinds(dataset))
    required = dataset.name == run.data.name and not kinds & _INPUTS
    learned = load_arrays(file) if kinds and (file.exists() or required) else {}
    notices = []
    if overlap := _overlap(learned, dataset, split):
        event = f"Run {run.id} trained on {overlap} in this {split} split"
        # Published sets have a few duplicates across splits. The run's own score included them, so only warn.
        if not same_data or _overlap(_inherited_only(learned, dataset), dataset, split):
            raise DataError(f"{event}, so the score would be too high. Use the run's own data and split.")
        notices.append(Notice("trained-on-scored", f"{event}, which has copies of them, so the score is too high."))
    if not same_data:
        message = f"This {dataset.name} is not the data, or not the split, that run {run.id} was trained with."
        if dataset.user_pipeline or any(not len(learned.get(kind, _NONE)) for kind in kinds - {"patients"}):
            message += " Whether the run trained on any of it is not checked."
        notices.append(Notice("other-data", message))
    return notices


def _check_classes(run: Result, dataset: Dataset) -> None:
    """Refuse data in which the model's outputs would mean something else. A custom pipeline names no classes."""
    if dataset.classes == run.data.classes or dataset.user_pipeline:
        return
    ours, theirs = (first_few(names) or "none" for names in (run.data.classes, dataset.classes))
    cause = f"its classes are {ours}; this data's are {theirs}"
    if dataset.task and dataset.task.kind == "language":
        differing = "".join(sorted(set(dataset.classes) ^ set(run.data.classes)))[:20]
        cause = f"the vocabulary differs, as only one side has {differing!r}. Score the run's own text and tokenizer"
    raise UsageError(f"The weights of run {run.id} do not fit: {cause}.")


def _kinds(dataset: Dataset) -> tuple[str, ...]:
    """Return the kinds of identity that could leak between splits.

    Only the X-rays number their patients alike in every copy; a table's groups mean nothing outside it. Small packed
    sets have fixed splits, and a custom pipeline has no examples on disk.
    """
    has_images = dataset.has_files or any(split.shards for split in dataset.splits.values())
    return _KINDS.get(dataset.name, ("contents",) if has_images else ())


def _overlap(learned: Arrays, dataset: Dataset, split: str) -> str:
    """Return how much of the split was learned, such as "2 of the 24 images", or "" if none of it was."""
    for kind in filter(learned.__contains__, _kinds(dataset)):
        scored = _members(dataset, split, kind)
        allowed = 0.0
        if kind == "passages":  # the training sample holds only the lowest digests, so compare no higher ones
            scored = scored[scored <= learned[kind].max(initial=np.iinfo(np.int64).min)]
            allowed = MOST_COPIED_TEXT * len(scored)
        if (seen := int(np.isin(scored, learned[kind]).sum())) > allowed:
            return f"{seen:,} of the {len(scored):,} {_NOUNS[kind]}"
    return ""


def _inherited_only(learned: Arrays, dataset: Dataset) -> Arrays:
    """Return what only the starting weights were trained on: `learned` minus this data's train split."""
    kinds = learned.keys() & _kinds(dataset)
    return {kind: np.setdiff1d(learned[kind], _members(dataset, "train", kind)) for kind in kinds}


def _members(dataset: Dataset, split: str, kind: str) -> np.ndarray:
    """Return the split's patient ids or digests, according to `kind`."""
    if split not in dataset.splits:
        return _NONE
    if kind == "patients":
        return np.unique(read_index(dataset.splits[split]).get("groups", _NONE))
    return load_arrays(digests_file(dataset.splits[split]))["digests"]
