"""Sections for one run's conditions, speed and resources."""

from gpubench.analysis.attempts import changes
from gpubench.analysis.history.series import grouped
from gpubench.analysis.throughput import spread, step_seconds
from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES
from gpubench.report import style
from gpubench.report.sections.quality import gate_text, learning_sections
from gpubench.report.sections.script import script_sections
from gpubench.report.style import Alert, Headline, Section
from gpubench.result import Result, Throughput

_STATES = {"failed": "failed", "interrupted": "interrupted", "running": "still running, or killed"}


def engine_title(result: Result) -> str:
    return ENGINES[result.engine].title if result.engine in ENGINES else result.engine or ""


def engine_with_version(result: Result) -> str:
    """Return words such as "PyTorch 2.13.0"."""
    return " ".join(filter(None, [engine_title(result), result.engine_version]))


def workload_title(result: Result) -> str:
    """Return a title such as "train: cnn on mnist". It names any engine but the default."""
    engine = "" if result.engine in (None, RunConfig.engine) else f" with {engine_title(result)}"
    if result.script:
        return f"script: {result.workload.model}{engine}"
    data = "random inputs" if result.data.name == "none" else result.data.name
    return f"{result.mode}: {model_name(result) or 'predictions'} on {data}{engine}"


def run_title(result: Result) -> str:
    """Return a title such as "train: cnn on mnist", with the status if the run did not succeed."""
    return workload_title(result) + (f" ({_STATES[result.status]})" if result.status != "ok" else "")


def model_name(result: Result) -> str:
    if result.mode in ("score", "script"):
        return result.workload.model or ""
    return result.model.name if result.model else str(result.config.get("model") or "")


def device_name(result: Result) -> str:
    devices = result.devices
    if devices is None:
        return ""
    return f"{devices.replicas} x {devices.name}" if devices.kind == "gpu" else devices.name


def run_sections(result: Result, *, in_full: bool = False) -> list[Section]:
    """Return all of a run's sections. `in_full` keeps every epoch and class."""
    sections = [conditions(result), speed(result), resources(result), _gpus(result)]
    sections += learning_sections(result, in_full=in_full)
    sections += script_sections(result.script) if result.script else []
    return [section for section in sections if section.rows or section.notes]


def errors(result: Result, where: str = "") -> list[str]:
    """Return a line for each failed gate, and for the run's error. `where` names the run among several."""
    gates = [f"Gate failed{where}: {gate_text(gate)}" for gate in result.gates if not gate.passed]
    return [*gates, f"Error{where}: {result.error.message}"] if result.error else gates


def problems(result: Result, where: str = "") -> list[Alert]:
    """Return the run's errors, then its warnings."""
    warnings = [Alert("warning", f"Warning{where}: {notice.message}") for notice in result.warnings]
    return [Alert("error", line) for line in errors(result, where)] + warnings


def conditions(result: Result) -> Section:
    rows = {
        "Command": result.workload.command,
        "Device": _device(result),
        "Model": not result.script and _model(result),
        "Data": not result.script and _data(result),
        "Batch": _batch(result),
        "Optimizer": _optimizer(result),
        "Precision": _precision(result),
        "Software": _software(result),
        "Scored run": result.source_run,
        "Resumed": style.counted(len(result.attempts) - 1, "time") if len(result.attempts) > 1 else "",
        "Changed": "; ".join(changes(result.attempts)),
        "Tag": result.tag,
    }
    return style.pairs("Conditions", rows)


def _listed(*parts: object) -> str:
    """Join the parts that are text. A part whose condition was false is left out."""
    return ", ".join(part for part in parts if part and isinstance(part, str))


def _batch(result: Result) -> str:
    if (batch := result.batch) is None:
        return ""
    accumulate, tokens = result.config.get("accumulate") or 1, result.sequence_length
    return _listed(
        f"{batch.per_replica:,} per replica",
        accumulate > 1 and f"accumulated {accumulate:,} times",
        f"{batch.global_:,} global" + (f" ({batch.global_ * tokens:,} tokens)" if tokens else ""),
    )


def _software(result: Result) -> str:
    versions, driver = result.machine.versions, result.machine.driver
    packages = spec.packages[1:] if (spec := ENGINES.get(result.engine or "")) else ()
    return _listed(
        engine_with_version(result),
        *(f"{name.title()} {versions[name]}" for name in packages if name in versions),
        "gpubench" in versions and f"gpubench {versions['gpubench']}",
        driver and f"driver {driver}",
    )


def _device(result: Result) -> str:
    devices, machine = result.devices, result.machine
    if devices is None:
        return ""
    on_cpu = devices.kind == "cpu"
    return f"{devices.kind.upper()}: " + _listed(
        device_name(result),
        on_cpu and machine.cores and style.counted(machine.cores, "core"),
        on_cpu and machine.cpu_quota and f"quota {machine.cpu_quota:g}",
        on_cpu and devices.replicas > 1 and f"{devices.replicas} replicas",
        devices.workers > 1 and f"{devices.workers} workers",
    )


def _model(result: Result) -> str:
    model, weights = result.model, result.config.get("weights")
    starts_from_weights = result.mode == "train" or (result.mode == "eval" and not result.source_run)
    given = starts_from_weights and weights not in (None, "none")
    return _listed(
        model_name(result),
        model and model.sequence_length and f"windows of {style.counted(model.sequence_length, 'token')}",
        model and model.input_shape and not model.sequence_length and "input " + "x".join(map(str, model.input_shape)),
        model and style.counted(model.parameters, "trainable parameter"),
        result.config.get("lora") and f"LoRA of rank {result.config['lora']}",
        given and f"weights from {weights}",
        given and result.config.get("image_size") and f"--normalize {result.config.get('normalize')}",
    )


def _data(result: Result) -> str:
    data = result.data
    if result.mode == "synthetic":
        shape = "the model's input" if data.name == "none" else data.name
        return f"synthetic: one random batch shaped like {shape}"
    sizes = {"train": data.examples.train, "valid": data.examples.valid, "test": data.examples.test}
    pipeline = result.mode != "score" and result.config.get("pipeline")
    counts = " / ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
    tokenizer = data.task == "language" and result.config.get("tokenizer")
    return _listed(
        f"{data.name} (subset)" if data.subset else data.name,
        counts and counts + (" windows" if data.task == "language" else ""),
        tokenizer and f"tokenizer {tokenizer}",
        pipeline not in (None, False, "packed") and f"{pipeline} pipeline",
        data.skipped_damaged and f"{data.skipped_damaged:,} damaged left out",
    )


def _optimizer(result: Result) -> str:
    if result.mode not in ("train", "synthetic"):
        return ""
    config = result.config
    rates = {"learning rate": config.get("lr"), "weight decay": config.get("weight_decay")}
    return _listed(
        config.get("optimizer"),
        *(f"{name} {value:.4g}" for name, value in rates.items() if value and isinstance(value, float | int)),
        config.get("loss") and f"loss {config['loss']}",
        "seed" in config and f"seed {config['seed']}",
    )


def _precision(result: Result) -> str:
    if result.devices is None or result.script:
        return (result.devices and result.config.get("precision")) or ""
    config = result.config
    switches = {spec.compile_setting: spec.compiler for name, spec in ENGINES.items() if name == result.engine}
    if "xla" in switches:  # beside it, oneDNN is a choice; other engines always have it on
        switches["onednn"] = "oneDNN"
    switches["fused"] = "fused kernels"
    if result.devices.kind == "gpu" and config.get("precision") == "fp32":
        switches = {"tf32": "TF32", **switches}
    return _listed(
        config.get("precision"),
        config.get("precision") == "fp16" and f"loss scale {config.get('loss_scale', 'dynamic')}",
        *(f"{name} {'on' if config[key] else 'off'}" for key, name in switches.items() if key in config),
        config.get("eager") and "eager",
        config.get("shard") and "sharded",
        config.get("recompute") and "activations recomputed",
    )


def _rate_headline(name: str, examples_per_second: float, tokens_per_second: float | None) -> Headline:
    """Return a rate in examples/s, after the same in tokens/s for a language model."""
    if not tokens_per_second:
        return Headline(name, style.number(examples_per_second), "examples/s")
    return Headline(name, style.number(tokens_per_second), f"tokens/s, {style.number(examples_per_second)} examples/s")


def inference_name(result: Result) -> str:
    """Name an eval run's rate. For a language model, "inference" would be read as generation."""
    return "Forward pass" if result.data.task == "language" else "Inference"


def _training(result: Result, total: Throughput) -> dict[str, object]:
    """Return the rows on the timed steps. A CPU has no rated peak, so its MFU is not reported as missing."""
    rate = _rate_headline("Training", total.examples_per_second, total.tokens_per_second)
    rows: dict[str, object] = {"Training": rate}
    if total.tokens_per_second_per_gpu not in (None, total.tokens_per_second):
        rows["Each GPU"] = style.measure(total.tokens_per_second_per_gpu, "tokens/s")
    if expected := result.expected:
        low = style.number(expected.low * (result.sequence_length or 1))
        rows["Expected"] = f"{low} to {style.rate_text(expected.high, result.sequence_length)}, an estimate"
    if total.flops_per_second is not None:
        rows["Model FLOP/s"] = style.scaled(total.flops_per_second, "FLOP/s")
        if total.mfu is not None:
            rows["MFU"] = Headline("MFU", style.percent(total.mfu), "of the rated peak")
        elif result.devices and result.devices.kind == "gpu":
            rows["MFU"] = f"{style.MISSING}: no rated peak is known for this card and precision"
    if scatter := spread(result.blocks):
        over = f"over {scatter.blocks} blocks, {scatter.label}"
        rows["Spread"] = Headline("Spread", f"± {style.percent(scatter.relative)}", over)
    rows["Step time"] = Headline("Step time", style.duration(step_seconds(result.blocks)))
    steps = sum(block.steps for block in result.blocks)
    examples = style.counted(total.examples, "example")
    rows["Timed"] = f"{steps:,} of {style.counted(result.steps or steps, 'step')}, {examples}"
    return rows


def speed(result: Result) -> Section:
    rows = _training(result, result.throughput) if result.throughput else {}
    notes = []
    if rows and result.status != "ok":
        notes.append("The run did not finish: these figures cover only what it had done.")
    if rows and result.script and (why := result.script.unavailable.get("flops_per_second")):
        notes.append(f"FLOPs are not counted: {why}.")
    if result.skipped_steps is not None:
        rows["Skipped"] = f"{style.counted(result.skipped_steps, 'step')}, by loss scaling"
    if inference := result.inference:
        name, rate = inference_name(result), inference.examples_per_second
        rows[name] = _rate_headline(name, rate, rate * (result.sequence_length or 0))
        if result.data.task == "language":
            notes.append("These are forward passes over whole windows of text. Generating text is far slower.")
        rows["Batch latency"] = (
            f"median {style.duration(inference.latency_median_seconds)}, "
            f"p95 {style.duration(inference.latency_p95_seconds)}, "
            f"p99 {style.duration(inference.latency_p99_seconds)} "
            f"({style.counted(inference.batches, 'batch')})"
        )
    title = "Throughput" if result.throughput or result.inference else "Time"
    return style.pairs(title, rows | _times(result), notes)


def _times(result: Result) -> dict[str, str]:
    time = result.time
    parts = {
        "Start-up": time.startup_seconds,
        "Warm-up": time.warmup_seconds,
        "Training time": time.train_seconds,
        "Evaluation": time.eval_seconds,
        "Checkpoints": time.checkpoint_seconds,
        "Suspended": time.paused_seconds,
        "Wall clock": time.wall_seconds,
    }
    return {name: style.duration(seconds) for name, seconds in parts.items() if seconds}


def resources(result: Result) -> Section:
    used, peak = result.resources, result.resources.framework_peak_bytes
    heap = used.peak_heap_bytes and f"{style.size(used.peak_heap_bytes)} without mapped files"
    resident = Headline("Peak memory", style.size(used.peak_rss_bytes), _listed("resident", heap))
    allocated = Headline("GPU memory", style.size(peak), f"at {engine_title(result)}'s peak, on the fullest GPU")
    rows = {
        "CPU": _listed(
            used.cpu_percent is not None and f"{used.cpu_percent / 100:.2f} cores busy",
            used.host_cpu_percent is not None and f"whole host {used.host_cpu_percent:.0f}%",
        ),
        "Peak memory": used.peak_rss_bytes and resident,
        "GPU memory": peak and allocated,
        "Efficiency": used.examples_per_joule and style.measure(used.examples_per_joule, "examples per joule"),
    }
    # Energy is measured only on GPUs, so a CPU run does not report it as missing.
    wanted = ("peak_rss_bytes", "cpu_percent", *(["examples_per_joule"] if used.gpus else []))
    missing = {metric: reason for metric, reason in used.unavailable.items() if metric in wanted}
    return style.pairs("Resources", rows, _reasons(missing))


def _reasons(unavailable: dict[str, str], prefix: str = "") -> list[str]:
    by_reason = grouped(unavailable, unavailable.get)
    return [f"{prefix}n/a for {', '.join(metrics)}: {reason}" for reason, metrics in by_reason.items()]


def gpu_label(result: Result, uuid: str) -> str:
    """Return a card's number as nvidia-smi shows it, or else the start of its UUID."""
    index = next((gpu.index for gpu in result.machine.gpus if gpu.uuid == uuid), None)
    return uuid[:12] if index is None or uuid.startswith("MIG") else f"GPU {index}"


def _gpus(result: Result) -> Section:
    cards, notes = result.resources.gpus, []
    for card in cards:
        prefix = f"{gpu_label(result, card.uuid)}: "
        if card.throttle_reasons:
            notes.append(f"{prefix}throttled by {', '.join(card.throttle_reasons)}")
        notes += _reasons(card.unavailable, prefix)
    rows = [
        {
            "Card": gpu_label(result, card.uuid),
            "Busy": style.whole(card.utilization_percent, "%"),
            "Peak memory": style.size(card.peak_memory_bytes),
            "Power": style.measure(card.power_watts, "W"),
            "Energy": style.measure(card.energy_joules and card.energy_joules / 1000, "kJ"),
            "Hottest": style.whole(card.peak_temperature_celsius, "°C"),
            "SM/mem MHz": f"{style.whole(card.sm_clock_mhz)}/{style.whole(card.memory_clock_mhz)}",
        }
        for card in cards
    ]
    return style.table("GPUs, over the timed stretches", rows, notes=notes)
