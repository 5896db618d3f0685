"""Plans that start from a stored run: to score it, export it or resume it."""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpubench import datasets, models
from gpubench.config import SETTINGS, Is, RunConfig, as_flags, flag, settings_where
from gpubench.errors import UsageError
from gpubench.planning import presets
from gpubench.planning.plan import Plan, complete, with_absolute_paths
from gpubench.planning.presets import Values
from gpubench.planning.settings import Settings
from gpubench.result import WEIGHTS_FILE, Result
from gpubench.storage import folders
from gpubench.storage.runs.store import RunStore


def trained_run(reference: str | None, flags: Values) -> Result:
    """Return the run that is named, or the latest finished one that suits --dataset, --model and --tag."""
    store = RunStore(folders.runs_dir(flags.get("runs_dir")))
    run = store.run(_latest_trained(store, flags) if reference is None else reference)
    if run.mode != "train":
        raise UsageError(f"Run {run.id} has no trained weights: its mode is {run.mode}.")
    if run.error and (not run.steps or run.error.kind == "non-finite-loss"):
        raise UsageError(f"Run {run.id} has no trained weights, as it failed: {run.error.message}")
    if run.status != "ok":
        raise UsageError(
            f"Run {run.id} has not finished ({run.status}). "
            f"Resume it with `gpubench train --resume {shlex.quote(run.run_dir)}`."
        )
    if not (Path(run.run_dir) / WEIGHTS_FILE).is_file():
        raise UsageError(f"Run {run.id} has no {WEIGHTS_FILE} in {run.run_dir}. Was it pruned?")
    return run


def _latest_trained(store: RunStore, flags: Values) -> str:
    """Return the run's folder. A custom model is matched by its file's contents, or else by its path."""
    wanted = {name: flags[name] for name in ("dataset", "tag") if name in flags}
    runs = [run for run in store.history.results if run.mode == "train" and run.status == "ok"]
    runs = [run for run in runs if wanted.items() <= run.config.items()]
    if "model" in flags:
        identity = models.parse(flags["model"]).identity()
        unchanged = [run for run in runs if run.workload.model == identity]
        runs = unchanged or [run for run in runs if run.config.get("model") == flags["model"]]
    if runs:
        return runs[-1].run_dir
    if "dataset" in flags:
        datasets.spec(flags["dataset"])  # refuses a misspelt name
    choice = as_flags({name: flags[name] for name in ("dataset", "model", "tag", "runs_dir") if name in flags})
    raise UsageError(f"No trained run in {store.runs_dir}. Make one with `{f'gpubench train {choice}'.strip()}`.")


def _stored(run: Result, names: tuple[str, ...]) -> Values:
    stored = run.config | {"image_size": run.config.get("image_size") or None}  # 0 for data that has no images
    return presets.checked({name: stored.get(name) for name in names}, f"run {run.id}")


def resolve_eval(reference: str | None, flags: Mapping[str, Any]) -> Plan:
    """Plan to score a run with its own model and data, or else published weights, on today's devices."""
    typed = with_absolute_paths(presets.checked(flags))
    if typed.get("weights", "none") != "none":
        return _published_eval(reference, typed)
    run = trained_run(reference, typed)
    asked = _stored(run, settings_where(Is.OF_MODEL))
    portable = models.parse(asked["model"]).layered and not asked.get("lora")
    if typed.get("engine", asked["engine"]) != asked["engine"] and not portable:
        raise UsageError(
            f"Only a built-in model's weights fit either engine, without LoRA. Run {run.id} needs {asked['engine']}."
        )
    asked["dataset"] = run.config["dataset"]
    if typed.get("dataset", asked["dataset"]) == asked["dataset"]:
        asked |= _stored(run, settings_where(Is.OF_DATA))
        asked |= {name: run.requested[name] for name in ("pipeline",) if name in run.requested}
    if folders.data_dir():
        asked.pop("data_dir", None)
    if "global_batch_size" not in typed:
        asked["batch_size"] = run.config["batch_size"]
    return _plan_from(run, "eval", Settings(asked | typed, typed))


def _published_eval(reference: str | None, typed: Values) -> Plan:
    if reference is not None:
        raise UsageError("Give a run or --weights, not both.")
    if missing := [flag(name) for name in ("model", "dataset") if name not in typed]:
        raise UsageError(f"To score --weights, give {' and '.join(missing)} too.")
    settings = presets.merge("eval", typed)
    return complete("eval", settings.without([name for name in settings if "eval" not in SETTINGS[name].modes]))


def _plan_from(run: Result, mode: str, settings: Settings) -> Plan:
    """Return the plan that goes on from this run, if the run's weights fit its model."""
    plan = dataclasses.replace(complete(mode, settings), source=run)
    if plan.model_identity != run.workload.model:
        same_file = plan.model.file and plan.config.model == run.config["model"]
        how = "has changed since" if same_file else "is another model"
        raise UsageError(
            f"The weights of run {run.id} do not fit: it trained {run.workload.model}, and {plan.config.model} {how}."
        )
    return plan


def resolve_resume(reference: str, flags: Mapping[str, Any]) -> Plan:
    """Plan to resume a run, with its settings exactly as they were resolved then."""
    typed = with_absolute_paths(presets.checked(flags))
    run = RunStore(folders.runs_dir(typed.get("runs_dir"))).run(reference)
    if run.mode != "train":
        raise UsageError(f"Only a train run can be resumed, and {run.id} is a {run.mode} run.")
    if run.status == "ok":
        raise UsageError(f"Run {run.id} has finished. Show it with `gpubench report {shlex.quote(run.run_dir)}`.")
    requested = presets.requested_by(run)
    stored = _stored(run, tuple(SETTINGS))
    resumable = settings_where(Is.RESUMABLE | Is.DEVICES if stored.get("shard") else Is.RESUMABLE)
    for name, value in typed.items():
        if name not in resumable and value not in (stored.get(name), run.requested.get(name)):
            raise UsageError(
                f"{flag(name)} {value} contradicts run {run.id}, which has {stored.get(name)}. "
                f"Leave it out, or start anew with `--config {shlex.quote(run.run_dir)}`."
            )
    free = {name: value for name, value in typed.items() if name in resumable}
    asked = requested | _stored(run, ("cache_dir", "data_dir", "xla", "compile"))  # their defaults may have changed
    replaced = ["gpus", "gpu_ids"] if free.keys() & {"gpus", "gpu_ids"} else []
    if stored.get("shard"):  # its checkpoints open on any number of replicas that divides its global batch
        replaced.append("batch_size")
        free["global_batch_size"] = stored["global_batch_size"]
    typed_batch = free.keys() & {"global_batch_size"}  # so it is refused, not rounded, where it does not divide
    plan = _plan_from(run, "train", Settings(asked, typed_batch).without(replaced).overridden(free))
    _check_same_devices(plan, run)
    changed = [*free, "batch_size", "intra_op_threads"] if plan.devices != run.devices and stored.get("shard") else free
    config = RunConfig(mode="train", **stored | {name: getattr(plan.config, name) for name in changed})
    return dataclasses.replace(plan, config=config, requested=run.requested, resume=True)


def _check_same_devices(plan: Plan, run: Result) -> None:
    if plan.device_error:
        raise plan.device_error
    assert run.devices is not None
    then, now = (f"{d.replicas} {d.kind} replica(s) on {d.workers} worker(s)" for d in (run.devices, plan.devices))
    if then != now and not (plan.config.shard and plan.devices.kind == run.devices.kind):
        raise UsageError(f"Run {run.id} trained with {then}, and cannot be resumed with {now}.")
