"""Settle and check what a model, a data set and a loss need of each other, as far as that is known without the data."""

from pathlib import Path
from typing import Any

from gpubench import datasets, models
from gpubench.config import SETTINGS, Is, RunConfig, flag, settings_where
from gpubench.dataset_info import NAMED_LOSSES, ArraySpec, ImageSpec, Task
from gpubench.engine_specs import ENGINES
from gpubench.errors import UsageError, unknown_name
from gpubench.models import ModelSource, custom
from gpubench.planning.settings import Settings

NO_DATASET = "none"  # a synthetic run of the custom model takes its shapes from the model
HUB_SEQUENCE, CUSTOM_SEQUENCE = 1024, 128  # the defaults where no family gives a context
_ASSUMED_CLASSES = 1000  # ImageNet's, for a synthetic run on a data set whose files would tell


def kind_of(dataset: str) -> str:
    return NO_DATASET if dataset == NO_DATASET else datasets.spec(dataset).kind


def with_data_defaults(mode: str, settings: Settings, model: ModelSource) -> Settings:
    """Return the settings over the defaults of their data set, less any that its kind of data does not have."""
    name, kind, flags = settings["dataset"], kind_of(settings["dataset"]), settings.flags
    foreign = [setting for setting in settings if SETTINGS[setting].data and kind not in SETTINGS[setting].data]
    if refused := [setting for setting in foreign if setting in flags]:
        raise UsageError(f"{flag(refused[0])} is for {SETTINGS[refused[0]].data[0]}, and does not apply to {name}.")
    settings = settings.without(foreign)
    unreachable = [*settings_where(Is.OF_READER), *([] if model.layered else ["data_format"])]
    if kind == "pipeline" and (ignored := [setting for setting in unreachable if setting in flags]):
        raise UsageError(f"{flag(ignored[0])} has no effect on a custom pipeline. Set it in its code.")
    if kind == NO_DATASET:
        return settings.with_defaults({"normalize": "unit"})
    if kind == "images":
        spec = datasets.spec(name)
        # Images of many sizes fit no pack. If they turn out to be shards, the run reads them as such.
        pipeline = ENGINES[settings["engine"]].file_pipeline if spec.framing == "box" else "packed"
        defaults = {"image_size": spec.image_size, "normalize": spec.normalize, "pipeline": pipeline}
        return settings.with_defaults(defaults)
    only = "own" if kind == "pipeline" else "packed"
    if flags.get("pipeline", only) != only:
        raise UsageError(f"--pipeline {flags['pipeline']} is for image data sets, and cannot feed {name}.")
    defaults = _text_defaults(mode, model) if kind == "text" else {}
    return settings.overridden({"pipeline": only}).with_defaults(defaults)


def _text_defaults(mode: str, model: ModelSource) -> dict[str, Any]:
    if model.family and (language := model.family.language):
        length, tokenizer = language.context, language.tokenizer
    else:
        length, tokenizer = (HUB_SEQUENCE, model.name) if model.kind == "hf" else (CUSTOM_SEQUENCE, "chars")
    return {"sequence_length": length} | ({} if mode == "synthetic" else {"tokenizer": tokenizer})


def check(config: RunConfig, model: ModelSource) -> None:
    """Refuse a model, a loss or a setting that cannot suit this kind of data."""
    kind, takes_text = kind_of(config.dataset), model.is_language
    if takes_text and kind not in ("text", "pipeline"):
        raise UsageError(
            f"{config.model} is a language model, and {config.dataset} is no text. Try --dataset shakespeare."
        )
    if kind == "text" and not takes_text and model.kind != "file":
        raise UsageError(f"{config.model} is no language model, and {config.dataset} is text. Try --model gpt-mini.")
    if config.pipeline == "own" and kind != "pipeline":
        raise UsageError("--pipeline own is for --dataset FILE.py:function.")
    if config.input_delay and kind == "pipeline":
        raise UsageError("--input-delay has no effect on a custom pipeline. Put the delay in its code.")
    if config.loss and config.loss not in NAMED_LOSSES and not custom.parse_loss(config.loss):
        raise unknown_name("loss", config.loss, [*NAMED_LOSSES, "FILE.py:function"])
    if kind in ("images", "text") and config.dataset != "table":
        check_against(config, declared_task(config))


def declared_task(config: RunConfig, classes: list[str] | None = None) -> Task:
    """Return the task that the data set declares. `classes` are the names found in its files, if it was opened."""
    kind = kind_of(config.dataset)
    if kind == "text":
        family, window = models.parse(config.model).family, ArraySpec((config.sequence_length or 0,), "int64")
        vocabulary = family.language.vocabulary if family and family.language else 0
        return Task(kind="language", inputs=window, targets=window, outputs=vocabulary)
    if kind != "images":
        return Task()
    spec = datasets.spec(config.dataset)
    outputs = len(classes) if classes else spec.classes or _ASSUMED_CLASSES
    return Task(
        inputs=ArraySpec((config.image_size, config.image_size, spec.channels), "uint8"),
        targets=ArraySpec((outputs,), "uint8") if spec.multi_label else ArraySpec((), "int64"),
        outputs=outputs,
        loss="sigmoid" if spec.multi_label else "softmax",
        image=ImageSpec(framing=spec.framing, pixel_max=spec.pixel_max, stored_shape=spec.stored_shape),
        class_names=classes or [],
    )


def check_context(config: RunConfig, tokens: int, context: int | None) -> None:
    if context and tokens > context:
        raise UsageError(
            f"A sequence of {tokens:,} tokens is longer than the context of {config.model}. "
            f"Use --sequence-length {context} or less."
        )


def check_against(config: RunConfig, task: Task) -> None:
    """Refuse a loss, a gate or a built-in model that does not fit the task."""
    data = Path(config.dataset).name
    possible = ["squared", "absolute"] if task.kind == "regression" else [task.loss]
    allowed = possible if task.kind == "language" else [*possible, "own"]
    if config.loss and NAMED_LOSSES.get(config.loss, "own") not in allowed:
        names = " or ".join(name for name, loss in NAMED_LOSSES.items() if loss in possible)
        raise UsageError(f"--loss {config.loss} does not suit the targets of {data}. Use {names}.")
    if config.min_accuracy is not None and task.multi_label:
        raise UsageError(f"{data} is multi-label and has no accuracy. Use --min-auc.")
    if task.kind != "classification" and (config.min_accuracy, config.min_auc) != (None, None):
        raise UsageError(f"{data} is a {task.kind} task, which has no accuracy or AUC. Use --max-loss.")
    if task.kind == "classification" and (config.stop_at or 0) > 1:
        raise UsageError(f"--stop-at must be at most 1, not {config.stop_at:g}: on {data} it is an accuracy or an AUC.")
    if (family := models.parse(config.model).family) is None or task.inputs is None:
        return
    shape = task.inputs.shape
    if (task.kind == "language") != bool(family.language):
        raise UsageError(f"{config.model} does not suit {data}, which is a {task.kind} task.")
    check_context(config, shape[0], family.language.context if family.language else None)
    if family.convolutional and (len(shape) != 3 or min(shape[:2]) < family.smallest_image):
        fix = f"Use --image-size {family.smallest_image}" if config.image_size else "Try --model mlp, or a custom model"
        raise UsageError(
            f"{config.model} takes images of at least {family.smallest_image} pixels a side, and the examples of "
            f"{data} have the shape {shape}. {fix}."
        )
