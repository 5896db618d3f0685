"""Turn a plan into a worker's job: open its data, and find its weights."""

from pathlib import Path

import msgspec

from gpubench import datasets
from gpubench.config import RunConfig
from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.execution.launch.one_off import run_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.models import custom
from gpubench.models.pretrained import locate_weights
from gpubench.planning import Plan, compatibility
from gpubench.planning.with_data import final_config, final_task
from gpubench.protocol import Job
from gpubench.result import WEIGHTS_FILE, Devices
from gpubench.storage.arrays import load_arrays
from gpubench.storage.progress import Progress
from gpubench.storage.runs.checkpoints import checkpoint_files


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
    spec = datasets.spec(config.dataset)
    return _inspect_pipeline(config, progress) if spec.kind == "pipeline" else spec.open(data_request(config, progress))


def _inspect_pipeline(config: RunConfig, progress: Progress) -> Dataset:
    """Have a worker describe a custom pipeline, whose code never runs in this process.

    Its fingerprint is that of its file, not of the data that it reads.
    """
    file = custom.parse_pipeline(config.dataset)
    assert file is not None
    fingerprint = file.identity()
    progress(f"Trying {file.name}", 0, None, "")
    with scratch_folder() as folder:
        job = Job(kind="inspect_pipeline", config=config, devices=Devices(kind="cpu", name=""), run_dir=str(folder))
        found = run_job(job, lambda event: None)
    named = {"name": file.name, "fingerprint": fingerprint, "user_pipeline": str(file), "classes": []}
    dataset = msgspec.convert(found | named, Dataset)
    return msgspec.structs.replace(dataset, multi_label=bool(dataset.task and dataset.task.multi_label))


def prepare(plan: Plan, dataset: Dataset | None, run_dir: Path, progress: Progress) -> Job:
    # Only their contents give the shapes of these, so even a synthetic run opens them.
    unopened = dataset is None and compatibility.kind_of(plan.config.dataset) in ("arrays", "pipeline")
    task = final_task(plan.config, _open(plan.config, progress) if unopened else dataset)
    config, length = final_config(plan, dataset)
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
