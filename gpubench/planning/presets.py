"""Merge the layers of settings: a built-in preset, then a custom file or an earlier run, then the flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpubench import datasets, models
from gpubench.config import SETTINGS, Is, RunConfig, check_setting, settings_where
from gpubench.errors import UsageError, unknown_name
from gpubench.planning.settings import Settings
from gpubench.planning.starting_weights import implied_settings
from gpubench.result import RESULT_FILE, Result
from gpubench.storage import folders
from gpubench.storage.runs.store import RunStore
from gpubench.storage.toml import read_toml, shipped

Values = dict[str, Any]

DEFAULT_PRESET = "digits-cnn"
LENGTH = settings_where(Is.LENGTH)
# A layer that gives one of a group replaces the whole group below it.
_GROUPS = (
    LENGTH,
    ("batch_size", "global_batch_size"),
    ("gpus", "gpu_ids", "cpu_replicas"),
    ("lr_drops", "lr_drops_of"),
)
# A recipe's rate suits its own optimizer only: momentum's 0.1 would wreck Adam.
_USUAL_RATES = {
    "adam": {"base_lr": 1e-3},
    "adamw": {"base_lr": 1e-3, "weight_decay": 0.01},
    "rmsprop": {"base_lr": 1e-3},
    "momentum": {"base_lr": 1e-2, "base_lr_batch": 128},
    "sgd": {"base_lr": 1e-2, "base_lr_batch": 128},
}
_OF_ADAMW = ("weight_decay", "betas")


def checked(settings: Mapping[str, Any], where: str | None = None) -> Values:
    return {name: check_setting(name, value, where) for name, value in settings.items() if value is not None}


def requested_by(run: Result) -> Values:
    """What a stored run asked for. A sweep's cell that was refused has only its refusal to give."""
    if "model" not in run.requested:
        why = f"it never started. {run.error.message}" if run.error else "its result does not hold them."
        raise UsageError(f"Run {run.id} has no settings to use, as {why}")
    return checked(run.requested, f"run {run.id}")


def read_preset(path: Path) -> Values:
    table = read_toml(path)
    if not table:
        raise UsageError(f"{path} has no settings.")
    settings = checked(table, str(path))
    if "config" in settings:
        raise UsageError(f"{path}: a preset cannot name another. It builds on its data set's and model's recipe.")
    return settings


def merge(mode: str, flags: Values) -> Settings:
    """Return all that was asked for, with `config` naming where the recipe came from."""
    name = flags.get("config")
    user: Values = {}
    if name in shipped():
        recipe = name
    else:
        user, complete = _read_custom(name, folders.runs_dir(flags.get("runs_dir"))) if name else ({}, False)
        recipe = None if complete else _implied_preset({**user, **flags})
    merged = _lay({}, read_preset(shipped()[recipe])) if recipe else {}
    if mode == "synthetic":  # a recipe's length is for learning; a synthetic run is timed by the clock
        merged = {key: value for key, value in merged.items() if key not in LENGTH}
        user = {key: value for key, value in user.items() if key != "epochs"}
    chosen = user | flags
    model = (merged | chosen).get("model", "")
    merged |= implied_settings(model, chosen)
    merged = _lay(_lay(merged, user), flags)
    merged["config"] = name or recipe
    other_modes = [key for key in merged if mode not in (SETTINGS[key].modes or (mode,))]
    return Settings(merged, flags).without(other_modes)


def _read_custom(name: str, runs_dir: Path) -> tuple[Values, bool]:
    """Return a file's or an earlier run's settings, and whether they hold a whole recipe."""
    path = folders.user_path(name)
    if path.is_file() and path.suffix.lower() != ".json":
        return read_preset(path), False
    if path.is_file() or (path / RESULT_FILE).is_file() or (runs_dir / name).is_dir():
        run = RunStore(runs_dir).run(name)
        if run.mode not in ("train", "synthetic"):
            raise UsageError(f"Run {run.id} is an {run.mode} run: it has no training settings to replay.")
        return requested_by(run), True
    raise UsageError(f"--config {name}: there is no such file or run. {unknown_name('preset', name, shipped())}")


def _implied_preset(settings: Values) -> str:
    dataset = settings.get("dataset")
    usual = datasets.spec(dataset).preset if dataset else DEFAULT_PRESET
    if "model" not in settings or (model := models.parse(settings["model"])).kind == "file":
        return usual
    if model.family is None:
        return usual if dataset else "text-gpt2" if model.is_language else "imagenet-resnet50"
    if dataset and models.parse(read_preset(shipped()[usual])["model"]).family is model.family:
        return usual
    return model.family.preset


def _lay(below: Values, above: Values) -> Values:
    replaced = {name for group in _GROUPS if above.keys() & set(group) for name in group}
    merged = {name: value for name, value in below.items() if name not in replaced}
    if "optimizer" in below and above.get("optimizer", below["optimizer"]) != below["optimizer"]:
        # AdamW's weight decay is another quantity than the other optimizers'.
        unfit = ("lr", "base_lr_batch", *(_OF_ADAMW if below["optimizer"] == "adamw" else ()))
        merged = {name: value for name, value in merged.items() if name not in unfit}
        merged.update(_USUAL_RATES[above["optimizer"]])
    if "base_lr" in above:  # it is for this layer's batch size, unless the layer sets base_lr_batch
        batches = [layer.get(name) for layer in (above, merged) for name in ("global_batch_size", "batch_size")]
        merged["base_lr_batch"] = next(filter(None, batches), RunConfig.batch_size)
    merged.update(above)
    if "lr_drops" in above and "epochs" in merged:
        merged.setdefault("lr_drops_of", merged["epochs"])
    return merged
