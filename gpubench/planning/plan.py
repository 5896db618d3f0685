"""Turn what was asked for into a plan in which every setting has its final value."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpubench import models
from gpubench.config import Is, RunConfig, flag, settings_where
from gpubench.engine_specs import ENGINES, Tuning
from gpubench.errors import UsageError
from gpubench.models import ModelSource, custom
from gpubench.planning import compatibility, engine_choice, fast_recipe, presets, starting_weights, tuning
from gpubench.planning.devices import Placement, place
from gpubench.planning.engine_choice import is_installed
from gpubench.planning.memory import ModelSize, check_fits
from gpubench.planning.precision import emulation_notices, has_tensor_cores
from gpubench.planning.presets import LENGTH, Values
from gpubench.planning.settings import Settings
from gpubench.result import Result
from gpubench.storage import folders

SYNTHETIC_SECONDS = 20.0


@dataclass(frozen=True, kw_only=True)
class Plan(Placement):
    """What to run, and where."""

    config: RunConfig
    requested: Values  # what `--config RUN` replays
    model: ModelSource
    model_identity: str
    tuning: Tuning
    source: Result | None = None  # the run to score or to resume
    resume: bool = False
    replaced_defaults: Values = field(default_factory=dict)  # see `Result.replaced_defaults`


def resolve(mode: str, flags: Mapping[str, Any]) -> Plan:
    """Return the plan of a `train` or `synthetic` run. It opens no data."""
    settings = presets.merge(mode, presets.checked(flags))
    if mode == "synthetic" and not settings.keys() & set(LENGTH):
        settings["seconds"] = SYNTHETIC_SECONDS
    named_alone = not settings.flags.keys() & {"dataset", "config"}
    if mode == "synthetic" and named_alone and models.parse(settings["model"]).kind == "file":
        settings["dataset"] = compatibility.NO_DATASET
    return complete(mode, settings)


def check_memory(plan: Plan) -> None:
    """Refuse a Llama whose state cannot fit. A worker checks any other, once it knows its size."""
    if (size := ModelSize.of_family(plan.model)) and not plan.device_error:
        card_bytes = min((gpu.memory_bytes or 0 for gpu in plan.gpus), default=None)
        check_fits(size, plan.config, plan.devices, card_bytes, adaptable=True)


def resolve_synthetic(flags: Mapping[str, Any]) -> Plan:
    """Return the plan of the `synthetic` command. On GPUs, a built-in model named alone takes its fast recipe."""
    plan, typed = resolve("synthetic", flags), presets.checked(flags)
    named_alone = "model" in typed and not typed.keys() & {"dataset", "config"}
    if not (plan.gpus and named_alone and plan.model.family):
        return plan
    recipe = fast_recipe.settings(plan.config, plan.gpus, typed, plan.devices.replicas)
    replaced = {name: getattr(plan.config, name) for name in recipe}
    if "batch_size" in recipe and "global_batch_size" in plan.requested:
        del replaced["batch_size"]
        replaced["global_batch_size"] = plan.requested["global_batch_size"]
    changed = {name: value for name, value in replaced.items() if recipe.get(name) != value}
    # The preset's learning rate stays: scaled to such a batch it could diverge, and it has no bearing on speed.
    return replace(resolve("synthetic", {**flags, **recipe, "lr": plan.config.lr}), replaced_defaults=changed)


def complete(mode: str, settings: Settings) -> Plan:
    """Fill in every rule's default, and check the whole."""
    settings.update(with_absolute_paths(settings))
    model = models.parse(settings["model"])
    placement = place(settings)
    settings = engine_choice.with_engine(settings, model, placement.maker)
    engine = ENGINES[settings["engine"]]
    requested = settings.without(settings_where(Is.BOOKKEEPING))  # before any rule has added to them
    if mode == "train" and "weights" not in settings:
        settings = settings.with_defaults(starting_weights.default(model.family, settings["dataset"]))
    settings = compatibility.with_data_defaults(mode, settings, model)
    use_bf16 = settings.get("bf16_where_fast") and has_tensor_cores("bf16", placement.gpus)
    settings = settings.with_defaults({"precision": "bf16" if use_bf16 else RunConfig.precision})
    derived = _batch(settings, placement.devices.replicas) | chosen_folders(settings)
    if mode != "eval":
        derived |= _learning_rate(settings, derived["global_batch_size"], placement.devices.replicas)
    settings = settings.overridden(derived)
    step = tuning.step_of(mode, model, settings, placement)
    config = RunConfig(mode=mode, **settings.with_defaults(engine.defaults(step, settings)))
    compatibility.check(config, model)
    if refusal := engine.refusal(step, config):
        raise UsageError(refusal)
    _check_combinations(config, model, settings.flags)
    _check_block_flags(config, model)
    starting_weights.check(config)
    return Plan(
        **vars(replace(placement, notices=[*placement.notices, *emulation_notices(config, placement.gpus)])),
        config=config,
        requested=dict(requested),
        model=model,
        model_identity=model.identity(),
        tuning=tuning.tuning_of(step, config, requested),
    )


def with_absolute_paths(asked: Mapping[str, Any]) -> Values:
    """Make paths absolute, so that a replay, a resume or an `eval` finds the same files from any directory."""
    paths = [name for name in settings_where(Is.FOLDER) if asked.get(name)]
    for name, keywords in (("weights", ("none", "imagenet")), ("tokenizer", ("chars",))):
        if name in asked and asked[name] not in keywords and folders.user_path(asked[name]).exists():
            paths.append(name)
    absolute = {name: str(folders.user_path(asked[name]).absolute()) for name in paths}
    files = {"dataset": custom.parse_pipeline(asked.get("dataset", "")), "loss": custom.parse_loss(asked.get("loss"))}
    if "model" in asked and (model := models.parse(asked["model"])).kind == "file":
        files["model"] = model.file
    return dict(asked) | absolute | {name: str(file) for name, file in files.items() if file}


def chosen_folders(asked: Mapping[str, Any]) -> Values:
    data_dir = folders.data_dir(asked.get("data_dir"))
    return {
        "data_dir": str(data_dir) if data_dir else None,
        "cache_dir": str(folders.cache_dir(asked.get("cache_dir"))),
        "runs_dir": str(folders.runs_dir(asked.get("runs_dir"))),
    }


def _batch(asked: Settings, replicas: int) -> Values:
    """Return the batch of one pass on one replica, and the global one, which is all that an optimizer step sees."""
    total, each, passes = asked.get("global_batch_size"), asked.get("batch_size"), asked.get("accumulate", 1)
    parts, accumulated = replicas * passes, f", accumulated {passes} times," if passes > 1 else ""
    if total is None:
        each = each or RunConfig.batch_size
    elif each is not None and each * parts != total:
        raise UsageError(
            f"A batch of {each} on each of {replicas} replica(s){accumulated} is not a global batch of {total}. "
            "Give --batch-size or --global-batch-size, not both."
        )
    elif total < parts or (total % parts and "global_batch_size" in asked.flags):
        raise UsageError(
            f"A global batch of {total}{accumulated} cannot be split evenly over {replicas} replicas. "
            f"Try --global-batch-size {math.ceil(total / parts) * parts}."
        )
    else:
        each = total // parts  # a preset's is rounded down to suit
    return {"batch_size": each, "global_batch_size": each * parts}


def _learning_rate(asked: Settings, global_batch: int, replicas: int) -> Values:
    """Return the learning rate and its drops. SGD's grows with the global batch, and others' with the replicas."""
    rate = asked.get("base_lr", RunConfig.lr)
    if asked["optimizer"] in ("sgd", "momentum"):
        rate *= global_batch / asked.get("base_lr_batch", global_batch)
    elif "global_batch_size" not in asked:
        rate *= replicas
    laid_over = asked.get("lr_drops_of")
    epochs = asked.get("epochs", laid_over)
    share = epochs / laid_over if laid_over else 1.0
    drops = tuple(epoch * share for epoch in asked.get("lr_drops", ()))
    return {"lr": asked.get("lr", rate), "lr_drops": drops, "lr_drops_of": epochs if drops else None}


def _check_combinations(config: RunConfig, model: ModelSource, typed: Values) -> None:
    if model.family and config.outputs != "logits":
        raise UsageError(f"--outputs is for a custom model; {config.model} returns logits.")
    if model.family and "resnet_version" in typed and model.family.check_depth is None:
        raise UsageError(f"--resnet-version does not apply to {config.model}.")
    if config.loss_scale != "dynamic":
        if not re.fullmatch(r"\d+\.?\d*(e\d)?", config.loss_scale) or float(config.loss_scale) <= 0:
            raise UsageError(f"--loss-scale must be dynamic or a positive number, not {config.loss_scale!r}.")
        if config.precision != "fp16":
            raise UsageError(f"--loss-scale is for --precision fp16, and this run is {config.precision}.")
    profile_steps(config)
    for name in settings_where(Is.GATE | Is.SCORING):
        if config.no_eval and getattr(config, name) is not getattr(RunConfig, name):
            raise UsageError(f"{flag(name)} needs scoring, which --no-eval turns off.")
    if config.eval_every == 0 and (config.keep_best or config.stop_at):
        raise UsageError("--keep-best and --stop-at need validation, which --eval-every 0 turns off.")
    if len(config.betas) != 2 or max(config.betas) >= 1:
        raise UsageError(f"betas must be two numbers between 0 and 1, not {list(config.betas)}.")
    if config.mode != "synthetic" and not config.no_eval:
        engine_choice.require(config.engine, "scoring", "A run without --no-eval")
    if config.tensorboard or config.profile:
        engine_choice.require(config.engine, "profiling", "A run with --tensorboard or --profile")
    if config.split_scheme != "patient" and config.dataset != "chestxray":
        raise UsageError(f"--split-scheme is for chestxray, not {config.dataset}.")
    if "warmup_steps" in typed:
        check_timed_steps(config.steps, config.warmup_steps)
    if config.mode == "train" and not (config.epochs or config.steps or config.seconds):
        raise UsageError("This run has no length. Give --epochs, --steps or --seconds.")


def _check_block_flags(config: RunConfig, model: ModelSource) -> None:
    """Refuse --shard, --recompute and --lora where the model or another setting cannot honour them."""
    for name in models.BLOCK_FLAGS:
        if getattr(config, name) and not model.has_blocks:
            raise UsageError(f"{flag(name)} is for the Llama, GPT and ViT families and hf: models, not {config.model}.")
    if config.shard and config.precision == "fp16":
        raise UsageError("--shard has no loss scaling, which fp16 needs. Use --precision bf16 or fp32.")
    if config.keep_best and (config.shard or config.lora):
        raise UsageError("--keep-best holds a second copy of the whole model, so it cannot go with --shard or --lora.")
    if config.shard and config.tensorboard and config.weight_decay and config.optimizer != "adamw":
        raise UsageError("With --shard, --tensorboard cannot log the weight penalty. Use --optimizer adamw.")
    if config.lora and not is_installed("peft"):
        raise UsageError("--lora needs the package peft. Get it with pip install peft.")


def check_timed_steps(steps: int | None, warmup_steps: int) -> None:
    if steps is not None and warmup_steps >= steps:
        raise UsageError(
            f"No step would be timed: the run has {steps} steps and {warmup_steps} are warm-up. "
            "Run longer, or lower --warmup-steps."
        )


def profile_steps(config: RunConfig) -> tuple[int, int] | None:
    if config.profile is None:
        return None
    match = re.fullmatch(r"(\d+):(\d+)", config.profile)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--profile takes two steps, the first lower, such as 20:25; not {config.profile!r}.")
    return int(match[1]), int(match[2])
