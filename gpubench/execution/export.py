"""Export a trained run's model."""

import tempfile
from pathlib import Path

from msgspec import structs

from gpubench.dataset_info import ArraySpec
from gpubench.errors import UsageError
from gpubench.execution.launch.one_off import run_job
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.supervise import OnEvent
from gpubench.planning import Plan, compatibility
from gpubench.protocol import Job
from gpubench.result import WEIGHTS_FILE
from gpubench.storage.atomic import make_folder, write_error


def export(plan: Plan, target: Path, on_event: OnEvent) -> None:
    """Save the model in the folder `target`. It is written next to it and then renamed, so it is never partial."""
    run = plan.source
    assert run is not None
    if compatibility.kind_of(plan.config.dataset) != "images" or run.data.task != "classification":
        raise UsageError(f"export is for image classifiers. The weights of run {run.id} are in its {WEIGHTS_FILE}.")
    task = compatibility.declared_task(plan.config, run.data.classes)
    if run.data.multi_label:
        task = structs.replace(task, targets=ArraySpec((task.outputs,), "uint8"), loss="sigmoid")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} exists and is not an empty folder. Choose another, or delete it.")
    try:
        with (
            scratch_folder() as folder,
            tempfile.TemporaryDirectory(prefix=".", dir=make_folder(target.parent)) as beside,
        ):
            job = Job(
                kind="export",
                config=plan.config,
                devices=plan.devices,
                run_dir=str(folder),
                task=task,
                weights_file=str(Path(run.run_dir) / WEIGHTS_FILE),
                export_dir=str(Path(beside) / "model"),
            )
            run_job(job, on_event)
            (Path(beside) / "model").replace(target)
    except OSError as error:
        raise write_error(target, error) from error
