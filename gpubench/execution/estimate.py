"""Answer `gpubench estimate`: plan a run for each card, have a worker trace them, and make the rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from gpubench.analysis.estimate.memory import card_memory_bytes
from gpubench.analysis.estimate.rows import CardEstimate, Estimates, card_estimate, speeds_of
from gpubench.analysis.estimate.timing import paces
from gpubench.analysis.hardware.cards import RatedCard, card_named, find_card
from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES
from gpubench.errors import UsageError
from gpubench.execution.fitting import Tracer
from gpubench.machine_info import Gpu
from gpubench.options import ESTIMATE_SETTINGS
from gpubench.planning import Plan, fast_recipe, resolve
from gpubench.planning.memory import fitting_flags
from gpubench.planning.precision import emulation_notices, has_tensor_cores
from gpubench.planning.presets import checked
from gpubench.result import Notice, Result
from gpubench.storage import folders
from gpubench.storage.hardware_reports import newest_reports
from gpubench.storage.runs.store import RunStore
from gpubench.system.gpus import discover

COMMON_CARDS = ("Tesla T4", "L4", "GeForce RTX 4090", "L40S", "A100-SXM4-80GB", "H100 80GB HBM3", "H200", "B200")
_SHAPING_EXAMPLES = ("dataset", "image_size", "sequence_length")  # all traces of one question share these
_MODES = ("train", "synthetic")
_ENGINE = next(name for name, spec in ENGINES.items() if "tracing" in spec.capabilities)


@dataclass(frozen=True)
class Question:
    run: str | None
    cards: Sequence[str]
    gpus: int | None
    tokens: float | None
    examples: float | None
    prices: Mapping[str, float]  # of one card for an hour


def estimate(question: Question, flags: Mapping[str, Any]) -> Estimates:
    if question.tokens and question.examples:
        raise UsageError("Give --tokens or --examples, not both.")
    if question.prices and not (question.tokens or question.examples):
        raise UsageError("--price needs the amount of training: give --tokens or --examples.")
    typed, here = checked(flags), discover(os.environ).visible
    runs_dir = folders.runs_dir(typed.get("runs_dir"))
    run = _stored_run(question.run, runs_dir) if question.run else None
    if run:
        typed.setdefault("config", run.run_dir)
    if not typed.keys() & {"model", "config"}:
        raise UsageError("Name a model with --model, or a stored run.")
    prices = {card_named(name).name: price for name, price in question.prices.items()}
    cards = _cards([*question.cards] or [*prices], here)
    if unshown := [name for name in prices if name not in [card.name for card in cards]]:
        raise UsageError(f"--price names {unshown[0]}, and no --card does.")
    count = question.gpus or (run.devices.replicas if run and run.devices and run.devices.kind == "gpu" else 1)
    # Planned for the CPU, where any machine can trace it.
    plan = resolve("synthetic", typed | {"gpus": "cpu", "engine": _ENGINE})
    tracer, reports = Tracer.of_plan(plan), list(newest_reports(runs_dir))
    configs = [_config_on(card, count, plan, typed) for card in cards]
    measured = _measured_config(run, plan) if run else None
    tracer.trace([*configs, *filter(None, [measured])])
    card_pace, host_pace, warnings = 1.0, 1.0, []
    if run and run.devices and run.throughput and measured:
        speeds, used = speeds_of(card_named(run.devices.name), reports, run.devices.uuids), run.devices.replicas
        seconds = measured.batch_size * measured.accumulate * used / run.throughput.examples_per_second
        card_pace, host_pace = paces(tracer.of(measured), measured, speeds, used, seconds)
    elif run:
        why = "it was not of this model and size of example, on a card that is in the table"
        warnings.append(Notice("run-unused", f"Run {run.id} gave only its settings, and not its throughput: {why}."))
    rows = []
    for config, card in zip(configs, cards, strict=True):
        speeds = replace(speeds_of(card, reports, [gpu.uuid for gpu in here]), card_pace=card_pace, host_pace=host_pace)
        row = card_estimate(tracer.of(config), config, speeds, count)
        warnings += emulation_notices(config, [_as_gpu(card)])
        if not row.fits:
            capacity = partial(tracer.examples_that_fit, memory_bytes=card_memory_bytes(card))
            fixes = fitting_flags(config, count, capacity, adaptable=plan.model.has_blocks, on_gpus=True)
            row = structs.replace(row, would_fit_with=fixes)
        rows.append(_priced(row, question, prices))
    return Estimates(model=plan.config.model, run=run.id if run and measured else None, cards=rows, warnings=warnings)


def _stored_run(name: str, runs_dir: Path) -> Result:
    run = RunStore(runs_dir).run(name, _MODES)
    if run.mode not in _MODES or run.engine != _ENGINE or not run.throughput:
        raise UsageError(f"Run {run.id} is no {ENGINES[_ENGINE].title} training run with a throughput. Use --model.")
    return run


def _cards(names: Sequence[str], here: Sequence[Gpu]) -> list[RatedCard]:
    """Return the cards that are named, else this machine's, else the common ones."""
    own = filter(None, (find_card(gpu.name, gpu.memory_bytes) for gpu in here))
    return list(dict.fromkeys(map(card_named, names)) or dict.fromkeys(own) or map(card_named, COMMON_CARDS))


def _as_gpu(card: RatedCard) -> Gpu:
    memory = card_memory_bytes(card)
    return Gpu(uuid="", name=card.name, memory_bytes=memory, compute_capability=card.compute_capability)


def _config_on(card: RatedCard, count: int, plan: Plan, typed: Mapping[str, Any]) -> RunConfig:
    """Return the settings that `synthetic` would take on these cards, where it can compile."""
    gpus = [_as_gpu(card)]
    in_bf16 = plan.config.bf16_where_fast and has_tensor_cores("bf16", gpus)
    config = replace(plan.config, precision=typed.get("precision", "bf16" if in_bf16 else plan.config.precision))
    if plan.model.family and not typed.keys() & {"dataset", "config"}:
        recipe = fast_recipe.settings(config, gpus, typed, count)
        config = replace(config, **recipe | {"compile": typed.get("compile", has_tensor_cores("fp16", gpus))})
    return config


def _measured_config(run: Result, plan: Plan) -> RunConfig | None:
    """Return the settings with which the run was measured, if that was this model and input on a known card."""
    if not (run.devices and find_card(run.devices.name)) or run.workload.model != plan.model_identity:
        return None
    if any(run.config.get(name) != getattr(plan.config, name) for name in _SHAPING_EXAMPLES):
        return None
    own = (run.config.keys() & set(ESTIMATE_SETTINGS)) - {"model", "dataset", "config", "runs_dir"}
    return replace(plan.config, **{name: run.config[name] for name in own})


def _priced(row: CardEstimate, question: Question, prices: Mapping[str, float]) -> CardEstimate:
    seconds = question.examples and question.examples / row.examples_per_second
    if question.tokens:
        if not row.tokens_per_second:
            raise UsageError("--tokens is for a language model. Use --examples.")
        seconds = question.tokens / row.tokens_per_second
    cost = seconds / 3600 * row.gpus * prices[row.card] if seconds and row.card in prices else None
    return structs.replace(row, seconds=seconds, cost=cost)
