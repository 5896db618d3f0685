"""Write metric.log and benchmark_run.log, which dashboards for TensorFlow's official models read."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from gpubench.analysis.throughput import throughput
from gpubench.metrics import METRICS, metric_value
from gpubench.result import Result
from gpubench.storage.atomic import append_lines, make_folder, write_bytes, writing
from gpubench.storage.scrubbing import scrubbed

METRIC_FILE = "metric.log"
RUN_FILE = "benchmark_run.log"
_SCORES = tuple(dict.fromkeys(["loss", "accuracy", "top5_accuracy", *METRICS]))

_Metric = tuple[str, float | None, str | None, int | None]  # name, value, unit, global step


def write_benchmark_log(result: Result, folder: Path) -> None:
    """Add the run's lines to metric.log, and describe it in benchmark_run.log."""
    path = make_folder(folder) / METRIC_FILE
    with writing(path):
        logged = _logged_steps(path, result.id) if len(result.attempts) > 1 and path.exists() else {}
        append_lines(path, "".join(json.dumps(line) + "\n" for line in _metric_lines(result, logged)).encode())
    write_bytes(folder / RUN_FILE, json.dumps(scrubbed(_run_info(result))).encode() + b"\n")


def _logged_steps(path: Path, run_id: str) -> dict[str, int]:
    """Return the last step that a resumed run has already logged for each metric. Killed attempts log nothing."""
    steps: dict[str, int] = {}
    for text in path.read_bytes().splitlines():
        if run_id.encode() in text:
            with suppress(ValueError, KeyError, TypeError):  # an incomplete line, or another program's
                line = json.loads(text)
                if {"name": "run_id", "value": run_id} in line["extras"]:
                    steps[line["name"]] = max(steps.get(line["name"], 0), line["global_step"])
    return steps


def _metric_lines(result: Result, logged: dict[str, int]) -> Iterator[dict[str, Any]]:
    # A result keeps no wall-clock time for a block, so every line carries the time when the run ended.
    began, seconds = result.started_at, result.time.wall_seconds
    if result.attempts:
        began, seconds = result.attempts[-1].started_at, result.attempts[-1].wall_seconds
    extras = {"run_id": result.id, "group": result.group, "status": result.status}
    running = [metric for metric in _running_metrics(result) if (metric[3] or 0) > logged.get(metric[0], -1)]
    for name, value, unit, step in (*running, *_final_metrics(result)):
        if value is not None and math.isfinite(value):
            yield {
                "name": name,
                "value": float(value),
                "unit": unit,
                "global_step": step,
                "timestamp": _timestamp(began, seconds or 0.0),
                "extras": [{"name": key, "value": text} for key, text in extras.items()],
            }


def _running_metrics(result: Result) -> Iterator[_Metric]:
    for block in result.blocks:
        step, rate = block.first_step + block.steps, throughput([block])
        yield "current_examples_per_sec", rate.examples_per_second if rate else None, "examples/s", step
        yield "train_loss", block.loss, None, step
    for cycle in result.validation:
        yield "learning_rate", cycle.lr, None, cycle.step
        for name in _SCORES:
            yield f"validation_{name}", metric_value(cycle, name), None, cycle.step


def _final_metrics(result: Result) -> Iterator[_Metric]:
    step = result.steps
    if result.throughput:
        yield "average_examples_per_sec", result.throughput.examples_per_second, "examples/s", step
        yield "average_tokens_per_sec", result.throughput.tokens_per_second, "tokens/s", step
        yield "model_flops_per_sec", result.throughput.flops_per_second, "FLOP/s", step
        yield "mfu", result.throughput.mfu, None, step
    if result.inference:
        yield "inference_examples_per_sec", result.inference.examples_per_second, "examples/s", step
    if result.quality:
        for name in _SCORES:
            yield name, metric_value(result.quality, name), None, result.best_step or step
    if result.target:
        yield "time_to_target", result.target.seconds, "s", result.target.steps
    yield "wall_time", result.time.wall_seconds, "s", step
    yield "peak_rss", result.resources.peak_rss_bytes, "bytes", step


def _run_info(result: Result) -> dict[str, Any]:
    machine, devices = result.machine, result.devices
    gpu_info = {"count": len(devices.uuids), "model": devices.name} if devices and devices.uuids else {"count": 0}
    return {
        "model_name": result.model.name if result.model else result.config.get("model"),
        "dataset": {"name": result.data.name},
        "run_date": _timestamp(result.started_at),
        "tensorflow_version": {
            "version": machine.versions.get("tensorflow") if result.engine in (None, "tensorflow") else None,
            "git_hash": result.tuning.get("tensorflow_git_hash"),
        },
        "engine": {"name": result.engine, "version": result.engine_version},
        "tensorflow_environment_variables": [
            {"name": name, "value": value} for name, value in sorted(machine.environment.items())
        ],
        "run_parameters": [
            _parameter(name, value) for name, value in sorted(result.config.items()) if value is not None
        ],
        "machine_config": {
            "cpu_info": {"num_cores": machine.cores, "cpu_info": machine.cpu},
            "gpu_info": gpu_info,
            "memory_total": machine.memory_bytes,
            "memory_available": machine.memory_available_bytes,
        },
    }


def _parameter(name: str, value: Any) -> dict[str, Any]:
    key = {bool: "bool_value", int: "long_value", float: "float_value", str: "string_value"}.get(type(value))
    return {"name": name, key: value} if key else {"name": name, "string_value": json.dumps(value)}


def _timestamp(moment: str, seconds_later: float = 0.0) -> str:
    later = datetime.fromisoformat(moment) + timedelta(seconds=seconds_later)
    return later.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
