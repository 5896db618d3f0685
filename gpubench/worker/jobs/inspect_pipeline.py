"""Read the first batches of a custom pipeline, to learn its task and to refuse what could not train."""

import itertools
import math
from collections import defaultdict

import numpy as np
from msgspec import structs

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, ArraySpec, Split, Task
from gpubench.datasets.copies import SampledInputs
from gpubench.datasets.targets import check_finite, look_like_classes, task_for_targets
from gpubench.errors import DataError
from gpubench.models.custom import parse_loss
from gpubench.protocol import Finished, Job, Measured, Phase
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import refusing_errors
from gpubench.worker.engine_api import Engine, Replicas
from gpubench.worker.evaluator import MOST_PIPELINE_EXAMPLES

BATCHES = 16  # of each part. A built-in model gets the classes that these show


def run(engine: Engine, job: Job, replicas: Replicas, channel: Channel) -> Finished:
    config, splits = job.config, {}
    pipeline, example, targets = CustomPipeline(config.dataset, config.batch_size), None, []
    short_batches, ids, sequences = 0, list[int](), list[np.ndarray]()
    sampled = defaultdict[str, SampledInputs](SampledInputs)
    channel.send(Phase(name="Reading the pipeline's first batches"))
    for split in _needed_splits(config):
        if (opened := engine.custom_batches(config, split)) is None:
            continue
        batches, count, _ = opened
        with refusing_errors(f"{config.dataset} failed in its {split} part"):
            for number, (inputs, labels) in enumerate(itertools.islice(batches, BATCHES)):
                example = example or _form(inputs, config)
                pipeline.check_shapes(inputs.shape, labels.shape, example.shape)
                check_finite(inputs, f"Batch {number} of the {split} inputs of {config.dataset}")
                if number == 0 and split == "train" and len(inputs) < config.batch_size:
                    raise DataError(
                        f"The first batch of {config.dataset} has {len(inputs):,} examples, and it was asked for "
                        f"{config.batch_size:,}. Make it use its first argument, or use --batch-size {len(inputs)}."
                    )
                targets.append(labels)
                sampled[split].add(inputs)
                if example.dtype == "int64":
                    ids += [int(inputs.min()), int(inputs.max())]
                    sequences += [inputs] if inputs.shape == labels.shape and inputs.ndim == 2 else []
                short_batches += split == "train" and len(inputs) < config.batch_size
        if split not in sampled:
            raise DataError(f"The {split} part of {config.dataset} is empty.")
        if count == math.inf and split != "train" and not config.eval_examples:
            raise DataError(
                f"The {split} part of {config.dataset} never ends. Leave out repeat(), or use --eval-examples."
            )
        examples = 0 if count in (None, math.inf) else int(count * config.batch_size)
        if split != "train" and config.global_batch_size > config.batch_size * config.accumulate:
            examples = opened.examples or _count_examples(engine, config, split)
        splits[split] = Split(examples=examples, index="")
    if example is None:
        raise DataError(f"{config.dataset} returned None for {' and '.join(_needed_splits(config))}.")
    task = _task(config, example, targets, sequences)
    notes = {}  # warnings, by code
    if short_batches > 1:
        fix = "They take time and are not trained on, which lowers the rate. Fill them."
        notes["short-batches"] = f"{short_batches} of the pipeline's first batches are short. {fix}"
    if config.eval_examples:
        notes["first-examples"] = "--eval-examples scores a pipeline's first examples. Sorted ones give a false score."
    if "train" in sampled and (copied := _copied_parts(sampled)):
        fix = "so the score is too high. Have the pipeline give each split its own examples."
        notes["trained-on-scored"] = f"The pipeline's training part has {' and '.join(copied)}, {fix}"
    id_range = [min(ids), max(ids)] if ids else []
    channel.send(Measured(values={"task": task, "splits": splits, "notes": notes, "id_range": id_range}))
    return Finished()


def _copied_parts(sampled: dict[str, SampledInputs]) -> list[str]:
    return [
        f"{copies:,} of the first {len(part.digests):,} {split} examples"
        for split, part in sampled.items()
        if split != "train" and (copies := sampled["train"].copies_in(part))
    ]


def _count_examples(engine: Engine, config: RunConfig, split: str) -> int:
    """Return how many examples a lone replica scores, from which several can tell whether each has only a shard."""
    opened, count = engine.custom_batches(config, split), 0
    with refusing_errors(f"{config.dataset} failed in its {split} part"):
        for inputs, _ in opened.batches if opened else ():
            if (count := count + len(inputs)) >= (config.eval_examples or MOST_PIPELINE_EXAMPLES):
                break
    return count


def _needed_splits(config: RunConfig) -> list[str]:
    """Return the splits to open. "valid" is opened only on request: many pipelines would return their test split."""
    if config.mode == "eval":
        return [config.split]
    steers = config.keep_best or config.stop_at is not None
    scores = config.mode == "train" and not config.no_eval
    return list(dict.fromkeys(["train", *(["valid"] if steers else []), *([config.split] if scores else [])]))


def _form(inputs: np.ndarray, config: RunConfig) -> ArraySpec:
    if inputs.dtype.kind not in "biuf":
        raise DataError(f"The inputs of {config.dataset} are {inputs.dtype}, not real numbers. Convert them.")
    dtype = "uint8" if inputs.dtype == np.uint8 else "int64" if inputs.dtype.kind in "iu" else "float32"
    return ArraySpec(inputs.shape[1:], dtype)


def _task(config: RunConfig, example: ArraySpec, batches: list[np.ndarray], sequences: list[np.ndarray]) -> Task:
    """Return the task. `sequences` are the inputs, where they are whole numbers in the shape of the targets."""
    source = f"The targets of {config.dataset}"
    if len(shapes := {batch.shape[1:] for batch in batches}) > 1:
        raise DataError(f"{source} have several shapes: {', '.join(map(str, sorted(shapes)))}. Give them one.")
    targets = np.concatenate(batches)
    if targets.dtype.kind not in "biuf":
        raise DataError(f"{source} are {targets.dtype}, not real numbers. Number the classes from 0.")
    whole = targets.dtype.kind in "iu"
    if sequences and whole and config.loss in (None, "cross-entropy") and (targets.max() > 1 or targets.min() < 0):
        return _token_task(config, example, np.concatenate(sequences), targets)
    if whole and targets.ndim > 2 and not parse_loss(config.loss):
        raise DataError(
            f"{source} are masks of shape {targets.shape[1:]}. Give their loss with --loss FILE.py:function."
        )
    task, _ = task_for_targets(targets, config.loss, f"y of {config.dataset}", complete=False)
    if task.targets.shape == () and targets.size == len(targets) and config.loss is None and _are_amounts(targets):
        raise DataError(
            f"{source} are whole numbers from {targets.min():,} to {targets.max():,}, which do not look like classes. "
            "Say what they are: --loss mse for amounts, or --loss cross-entropy for classes."
        )
    return structs.replace(task, inputs=example, class_names=[])


def _are_amounts(numbers: np.ndarray) -> bool:
    """Tell prices and ages from a sample of many classes, whose lowest is within a few of their usual gaps of 0."""
    return not look_like_classes(numbers) and bool(numbers.min() > 10 * numbers.max() / len(np.unique(numbers)))


def _token_task(config: RunConfig, example: ArraySpec, inputs: np.ndarray, targets: np.ndarray) -> Task:
    """Return the task of a pipeline that has a target for each token, with what those targets are."""
    counted = targets != IGNORED
    if not counted.any() or targets[counted].min() < 0:
        found = f"include {targets[counted].min()}" if counted.any() else f"are all {IGNORED}"
        raise DataError(f"The targets of {config.dataset} {found}. Mark only those to be ignored, with {IGNORED}.")
    family = models.parse(config.model).family
    vocabulary = max(int(targets.max()) + 1, family.language.vocabulary if family and family.language else 0)
    task = Task(kind="language", inputs=example, targets=example, outputs=vocabulary)
    is_next = (targets[:, :-1] == inputs[:, 1:])[counted[:, :-1]]
    if (targets == inputs)[counted].all() and not is_next.all():
        return structs.replace(task, token_targets="inputs")
    return task if 2 * is_next.sum() >= is_next.size else structs.replace(task, token_targets="other")
