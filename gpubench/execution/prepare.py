"""Turn a plan into a worker's job: open its data, settle what depends on the data, and find its weights."""

from dataclasses import replace
from pathlib import Path

from msgspec import convert, structs

from gpubench import datasets
from gpubench.config import RunConfig
from gpubench.dataset_info import NAMED_LOSSES, Dataset, Task
from gpubench.datasets.declaration import DataRequest
from gpubench.engine_specs import ENGINES
from gpubench.errors import DataError, UsageError
from gpubench.execution.launch.one_off import run_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.models import custom
from gpubench.models.pretrained import locate_weights
from gpubench.planning import Plan, compatibility
from gpubench.planning.plan import check_timed_steps, profile_steps
from gpubench.protocol import Job, Length
from gpubench.result import WEIGHTS_FILE, Devices
from gpubench.storage.arrays import load_arrays
from gpubench.storage.progress import Progress
from gpubench.storage.runs.checkpoints import checkpoint_files

MAX_STEPS = 2**31 - 1  # the step counter is an int32, so that the loop's condition is evaluated on the host


def data_request(config: RunConfig, progress: Progress) -> DataRequest:
    return DataRequest(
        cache_dir=Path(config.cache_dir),
        data_dir=Path(config.data_dir) if config.data_dir else None,
        split_scheme=config.split_scheme,
        split_seed=config.split_seed,
        holdout=config.holdout,
        label_base=config.label_base,
        skip_damaged=config.skip_damaged,
        sequence_length=config.sequence_length,
        tokenizer=config.source(config.tokenizer or DataRequest.tokenizer),
        loss=config.loss,
        progress=progress,
    )


def open_data(config: RunConfig, progress: Progress) -> Dataset | None:
    """Open the run's data set, downloading and packing it if needed. Return None for synthetic data."""
    return None if config.mode == "synthetic" else _open(config, progress)


def _open(config: RunConfig, progress: Progress) -> Dataset:
    if file := custom.parse_pipeline(config.dataset):
        return _inspect_pipeline(file, config, progress)
    return datasets.spec(config.dataset).open(data_request(config, progress))


def _inspect_pipeline(file: custom.CustomFile, config: RunConfig, progress: Progress) -> Dataset:
    """Have a worker describe a custom pipeline, whose code never runs in this process.

    Its fingerprint is that of its file, not of the data that it reads.
    """
    fingerprint = file.identity()
    progress(f"Trying {file.name}", 0, None, "")
    with scratch_folder() as folder:
        job = Job(kind="inspect_pipeline", config=config, devices=Devices(kind="cpu", name=""), run_dir=str(folder))
        found = run_job(job, lambda event: None)
    named = {"name": file.name, "fingerprint": fingerprint, "user_pipeline": str(file), "classes": []}
    dataset = convert(found | named, Dataset)
    return structs.replace(dataset, multi_label=bool(dataset.task and dataset.task.multi_label))


def prepare(plan: Plan, dataset: Dataset | None, run_dir: Path, progress: Progress) -> Job:
    # Only their contents give the shapes of these, so even a synthetic run opens them.
    unopened = dataset is None and compatibility.kind_of(plan.config.dataset) in ("arrays", "pipeline")
    task = _final_task(plan.config, _open(plan.config, progress) if unopened else dataset)
    config, length = _final_config(plan, dataset)
    return Job(
        kind="eval" if config.mode == "eval" else "train",
        config=config,
        devices=plan.devices,
        run_dir=str(run_dir),
        task=task,
        length=length,
        dataset=dataset,
        weights_file=_weights_file(plan, run_dir, progress),
        resume=plan.resume,
        tuning=plan.tuning,
        requested=list(plan.requested),
    )


def _final_config(plan: Plan, dataset: Dataset | None) -> tuple[RunConfig, Length]:
    """Return the settings with the two that depend on the data, pipeline and warm-up; and the run's length."""
    config = plan.config
    if dataset:
        config = replace(config, pipeline=_pipeline(plan, dataset))
        _check_splits(config, dataset)
    if config.mode == "eval":
        return config, Length()
    length = _length(config, dataset)
    warmup_steps, traced = _warmup_steps(plan, length), length.profile_steps
    end = length.last_step or MAX_STEPS
    if traced and (traced[0] >= end or (traced[0] <= warmup_steps and traced[1] >= end)):
        raise UsageError(f"--profile {config.profile} leaves no step to time, or none to profile, in {end:,} steps.")
    return replace(config, warmup_steps=warmup_steps), length


def _final_task(config: RunConfig, dataset: Dataset | None) -> Task:
    """Return the run's task: what the data's files show, over what its data set declares, with the run's loss."""
    task = declared = compatibility.declared_task(config, dataset.classes if dataset else None)
    if dataset and isinstance(found := dataset.task, Task):
        task = found if found.inputs else structs.replace(found, inputs=declared.inputs, image=declared.image)
    compatibility.check_against(config, task)
    return structs.replace(task, loss=NAMED_LOSSES.get(config.loss, "own")) if config.loss else task


def _pipeline(plan: Plan, dataset: Dataset) -> str:
    """Return the input pipeline to use. Refuse a requested one that cannot read this data set."""
    engine = ENGINES[plan.config.engine]
    if compatibility.kind_of(plan.config.dataset) != "images":
        return plan.config.pipeline
    if any(split.shards for split in dataset.splits.values()):
        possible, why = [engine.shard_pipeline], "is in TFRecord shards"
    elif dataset.pack is None:
        possible, why = ["tfdata", "pillow", "tfrecord", "python"], "has images of many sizes, which fit no pack"
    elif datasets.spec(dataset.name).framing == "crop" and not dataset.has_files:
        possible, why = ["packed", "tfrecord"], "is inside archives, so there are no files to decode"
    else:
        return plan.config.pipeline
    possible = [name for name in possible if name in engine.pipelines]
    asked = plan.requested.get("pipeline", possible[0])
    if asked not in possible:
        raise UsageError(f"--pipeline {asked} cannot feed this {dataset.name}: it {why}. Use {' or '.join(possible)}.")
    return str(asked)


def _check_splits(config: RunConfig, dataset: Dataset) -> None:
    parts = dataset.splits
    if config.mode == "train":
        if "train" not in parts:
            raise DataError(f"This copy of {dataset.name} has no training examples.")
        # A text's windows are drawn with replacement, and a pipeline is read again as often as needed.
        is_finite = compatibility.kind_of(config.dataset) in ("images", "arrays")
        if is_finite and config.global_batch_size > parts["train"].examples:
            raise UsageError(
                f"A global batch of {config.global_batch_size:,} is larger than the {parts['train'].examples:,} "
                f"training examples of {dataset.name}. Lower --batch-size."
            )
        if (config.keep_best or config.stop_at) and "valid" not in parts:
            raise UsageError(
                f"--keep-best and --stop-at judge by validation, and this {dataset.name} has no validation part; "
                "the test part never steers training. Set some aside with --holdout 0.1."
            )
    if not config.no_eval and config.split not in parts:
        raise DataError(
            f"This copy of {dataset.name} has no {config.split} examples to score. See --split and --no-eval."
        )


def _length(config: RunConfig, dataset: Dataset | None) -> Length:
    """Convert the run's length and schedule from epochs to steps."""
    if dataset:
        examples = dataset.splits["train"].examples
    else:
        examples = (config.dataset != compatibility.NO_DATASET and datasets.spec(config.dataset).train_examples) or 0
    per_epoch = max(1, examples // config.global_batch_size) if examples else None
    if config.epochs and not per_epoch:
        raise UsageError("--epochs needs a data set of known size here. Use --steps or --seconds.")

    def steps_in(epochs: float) -> int:
        return max(1, round(min(epochs * (per_epoch or 1), MAX_STEPS)))

    limits = [limit for limit in (config.steps, config.epochs and steps_in(config.epochs)) if limit]
    if limits and min(limits) >= MAX_STEPS:
        raise UsageError(f"A run must have fewer than {MAX_STEPS:,} steps. Lower --steps or --epochs.")
    validates = dataset is not None and "valid" in dataset.splits and config.eval_every and not config.no_eval
    if validates and not per_epoch:
        raise UsageError("Validation comes by epochs, and this pipeline does not tell its length. Give it one.")
    return Length(
        steps_per_epoch=per_epoch,
        last_step=int(min(limits)) if limits else None,
        lr_drop_steps=[steps_in(epoch) for epoch in config.lr_drops] if per_epoch else [],
        validate_every_steps=steps_in(config.eval_every) if validates else None,
        profile_steps=profile_steps(config),
    )


def _warmup_steps(plan: Plan, length: Length) -> int:
    """Return the number of warm-up steps. The default is capped at half of the run's shortest possible length."""
    config = plan.config
    if "warmup_steps" in plan.requested or plan.resume:
        check_timed_steps(length.last_step, config.warmup_steps)
        return config.warmup_steps
    ends = (length.last_step, config.stop_at and length.validate_every_steps)
    return int(min([config.warmup_steps, *(end // 2 for end in ends if end)]))


def _weights_file(plan: Plan, run_dir: Path, progress: Progress) -> str | None:
    """Return the weights to start from, or None for random weights or a resumed checkpoint."""
    config = plan.config
    if config.mode == "eval" and plan.source:
        load_arrays(file := Path(plan.source.run_dir) / WEIGHTS_FILE, lazily=True)  # fail early if it is damaged
        return str(file)
    # LoRA's checkpoints leave the frozen weights out.
    if config.weights == "none" or (plan.resume and checkpoint_files(run_dir) and not config.lora):
        return None
    return str(locate_weights(config, progress))
