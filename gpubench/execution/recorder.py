"""Build a run's result from its plan and its worker's events."""

import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from gpubench.analysis.attempts import contributing, mixed_attempts_notice
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.analysis.hardware.cards import rated_flops
from gpubench.analysis.slow_rank import slow_rank_notice, slowest
from gpubench.analysis.throughput import add_block, pause_on_clock_notice, rate_notices, throughput
from gpubench.config import RunConfig, identity_of, used_settings
from gpubench.dataset_info import Dataset
from gpubench.machine_info import Machine
from gpubench.models import custom
from gpubench.planning import Plan
from gpubench.protocol import AnyEvent, Finished, Job, Measured, Ready, Record, Recorded, Scored, Stepped, Warned
from gpubench.result import (
    Attempt,
    Batch,
    DataInfo,
    Devices,
    Examples,
    Failure,
    Notice,
    RankWork,
    RequestedBatch,
    Result,
    RunLength,
    Status,
    Throughput,
    Workload,
)
from gpubench.storage.runs.ids import new_run_id, now
from gpubench.storage.versioned import FIRST_ENGINE

_SKIPPED_SHARE = 0.1  # dynamic scaling skips a few steps by design
# Warnings that are recomputed at the end of each attempt, so a resume drops the stored ones.
_RECOMPUTED = (
    "short-run",
    "rate-drift",
    "at-chance",
    "skipped-steps",
    "paused",
    "pause-on-clock",
    "mixed-attempts",
    "gpu-idle",
    "below-expected",
    "slow-rank",
)


def workload_of(plan: Plan) -> Workload:
    """Return the plan's workload. The data's fingerprint is added once the data is open."""
    config = plan.config
    global_batch = plan.requested.get("global_batch_size")
    custom_loss = custom.parse_loss(config.loss)
    return Workload(
        mode=config.mode,
        model=plan.model_identity,
        resnet_version=config.resnet_version if "resnet" in config.model and plan.model.family else None,
        dataset=_data_name(config),
        image_size=config.image_size or None,
        batch=RequestedBatch(global_=global_batch) if global_batch else RequestedBatch(per_replica=config.batch_size),
        optimizer=None if config.mode == "eval" else config.optimizer,
        length=RunLength(epochs=config.epochs, steps=config.steps, seconds=config.seconds),
        precision=config.precision,
        pipeline=None if config.mode == "synthetic" else config.pipeline,
        sequence_length=config.sequence_length,
        tokenizer=config.tokenizer and Path(config.tokenizer).name,
        loss=custom_loss.identity() if custom_loss else config.loss,
        weights=config.weights if config.mode == "eval" and plan.source is None else None,
        # Left out for the engine that ran before there was a choice, so that series keep their ids.
        engine=None if config.engine == FIRST_ENGINE else config.engine,
        **identity_of(config),
    )


def _data_name(config: RunConfig) -> str:
    return file.name if (file := custom.parse_pipeline(config.dataset)) else config.dataset


def initial_result(plan: Plan, group: str, cell: dict[str, Any] | None, machine: Machine) -> Result:
    """Return a new run's result, filled in from the plan, so that even an early failure joins its series."""
    config = plan.config
    model = plan.model.file if plan.model.kind == "file" else None
    run_id = new_run_id(f"{config.mode}-{model.path.stem if model else config.model}")
    return Result(
        id=run_id,
        group=group,
        tag=config.tag,
        started_at=now(),
        run_dir=str(Path(config.runs_dir) / run_id),
        mode=config.mode,  # type: ignore[arg-type]
        status="running",
        config=used_settings(config),
        requested=plan.requested,
        workload=workload_of(plan),
        replaced_defaults=plan.replaced_defaults,
        cell=cell,
        machine=machine,
        devices=plan.devices,
        batch=Batch(per_replica=config.batch_size, global_=config.global_batch_size),
        data=DataInfo(name=_data_name(config)),
        source_run=plan.source.id if plan.source else None,
    )


class Recorder:
    """Accumulates one attempt's result. When resuming, pass the stored `result` and the current `machine`."""

    def __init__(self, result: Result, machine: Machine, devices: Devices) -> None:
        self._inherited = [notice for notice in result.warnings if notice.code not in _RECOMPUTED]
        # A stored attempt that is still marked "running" was killed.
        self._attempts = [
            structs.replace(attempt, status="failed") if attempt.status == "running" else attempt
            for attempt in result.attempts
        ]
        if self._attempts and self._attempts[0].machine is None:
            self._attempts[0] = structs.replace(self._attempts[0], **_conditions(result))
        self.result = structs.replace(result, warnings=[], machine=machine, worker_machines=[], devices=devices)
        self.record: Record | None = None
        self.scored: Scored | None = None
        self.trace: StepTrace | None = None
        self.peak_bytes: int | None = None
        self.intervals: list[tuple[float, float]] = []  # start and end of each timed interval, in Unix seconds
        self.timed_examples = 0
        self._started_at, self._first_step = now(), result.steps or 0
        self.began = time.monotonic()
        self._has_started = False

    def update(self, **changes: Any) -> None:
        self.result = structs.replace(self.result, **changes)

    def warn(self, *notices: Notice | None) -> None:
        self.update(warnings=list(dict.fromkeys([*self.result.warnings, *filter(None, notices)])))

    def record_dataset(self, plan: Plan, dataset: Dataset) -> None:
        # A custom pipeline gives only a count of batches, and the last batch may be short.
        counts = {} if dataset.user_pipeline else {name: split.examples for name, split in dataset.splits.items()}
        data = DataInfo(
            name=dataset.name,
            fingerprint=dataset.fingerprint,
            examples=Examples(**counts),
            subset=dataset.subset,
            multi_label=dataset.multi_label,
            classes=dataset.classes,
            skipped_damaged=dataset.skipped_damaged,
        )
        self.update(data=data, workload=structs.replace(workload_of(plan), fingerprint=dataset.fingerprint))
        self.warn(*(Notice(code, message) for code, message in dataset.notes.items()))

    def record_job(self, job: Job) -> None:
        workload, data = self.result.workload, structs.replace(self.result.data, task=job.task.kind)
        pipeline = workload.pipeline and job.config.pipeline  # the data has chosen it by now
        self.update(config=used_settings(job.config), workload=structs.replace(workload, pipeline=pipeline), data=data)
        if job.kind == "train" and job.config.warmup_steps == 0:
            self.warn(Notice("no-warmup", "With no warm-up, the first step's one-off costs are on the clock."))

    def handle(self, event: AnyEvent) -> None:
        """Update the result from a worker's event."""
        if not self._has_started and isinstance(event, Ready if self.result.mode == "eval" else Recorded):
            self._has_started, times = True, self.result.time
            seconds = (times.startup_seconds or 0) + time.monotonic() - self.began
            self.update(time=structs.replace(times, startup_seconds=seconds))
        if isinstance(event, Ready):
            self.update(model=event.model, tuning=event.tuning)
            if event.model.sequence_length:  # a synthetic run has no data set to show its task
                self.update(data=structs.replace(self.result.data, task="language"))
        elif isinstance(event, Recorded):
            self._first_step = self._first_step if self.record else event.record.steps
            self.record = event.record
        elif isinstance(event, Stepped):
            self._stepped(event)
        elif isinstance(event, Scored):
            self.scored = event
            self.update(inference=event.inference)
            self.intervals += [event.timed] if event.timed else []
        elif isinstance(event, Warned):
            self.warn(event.notice)
            if event.notice.code in ("xla-off", "compile-off"):  # the result states what ran, not what was planned
                self.update(config=self.result.config | {event.notice.code.removesuffix("-off"): False})
        elif isinstance(event, Measured):
            self.trace = msgspec.convert(event.values.get("trace"), StepTrace | None)
        elif isinstance(event, Finished):
            self.peak_bytes = event.peak_bytes
            self.update(skipped_steps=event.skipped_steps)
            if self.timed_examples:  # else the figures of an earlier attempt stay
                self._record_ranks(event.ranks)

    def _record_ranks(self, ranks: list[RankWork]) -> None:
        hosts = self.result.worker_machines or [self.result.machine]  # each has equally many ranks
        ranks = [structs.replace(rank, host=hosts[rank.rank * len(hosts) // len(ranks)].host) for rank in ranks]
        found = slowest(ranks)
        self.update(ranks=ranks, slowest_rank=found[0].rank if found else None)

    def _stepped(self, event: Stepped) -> None:
        """Add a finished block to the parent's copy of the record, which survives if the worker is killed."""
        assert self.record is not None
        block = event.block
        blocks = add_block(self.record.blocks, block) if event.timed else self.record.blocks
        self.record = structs.replace(self.record, steps=block.first_step + block.steps, blocks=blocks)
        if event.timed:
            self.timed_examples += block.examples
            start = event.ended_at - block.seconds
            if self.intervals and start - self.intervals[-1][1] < 0.05:
                start = self.intervals.pop()[0]
            self.intervals.append((start, event.ended_at))

    def current(self, status: Status = "running", failure: Failure | None = None) -> Result:
        """Return the result so far, with this status."""
        record, before = self.record, self.result.time
        wall = time.monotonic() - self.began
        times = structs.replace(before, wall_seconds=(before.wall_seconds or 0) + wall)
        # A warning replaces an earlier attempt's with the same code, whose figures are outdated.
        codes = {notice.code for notice in self.result.warnings}
        warnings = [notice for notice in self._inherited if notice.code not in codes] + self.result.warnings
        result = structs.replace(self.result, status=status, error=failure, time=times, warnings=warnings)
        if record:
            result = _with_record(result, record)
        if self.scored:
            seconds = self.scored.seconds + (record.eval_seconds if record else 0)
            result = structs.replace(result, time=structs.replace(result.time, eval_seconds=seconds))
        attempt = Attempt(
            started_at=self._started_at,
            first_step=self._first_step,
            last_step=record.steps if record else self._first_step,
            status=status,
            wall_seconds=wall,
        )
        if not self._attempts:
            return structs.replace(result, attempts=[attempt])
        attempts = [*self._attempts, structs.replace(attempt, **_conditions(result))]
        # Report the machine and devices of the first attempt whose steps were kept.
        first = next((each for each in contributing(attempts) if each.machine), attempts[0])
        return structs.replace(result, attempts=attempts, **_conditions(first))

    def rate_warnings(self) -> list[Notice | None]:
        """Return warnings that the measured rate may be unreliable. None stands for a check that passed."""
        if self.record is None or not self.record.blocks:
            return []
        notices = [
            *rate_notices(self.record.blocks, self.record.paused_seconds),
            pause_on_clock_notice(self.record.paused_on_clock_seconds),
            slow_rank_notice(self.result.ranks),
            mixed_attempts_notice(self.current().attempts),
        ]
        skipped, steps = self.result.skipped_steps or 0, self.record.steps
        if skipped > _SKIPPED_SHARE * steps:
            what = f"{skipped:,} of {steps:,} steps overflowed fp16 and skipped their update"
            message = f"{what}, which overstates throughput. Lower --loss-scale, or run longer."
            notices.append(Notice("skipped-steps", message))
        return notices


def _conditions(of: Result | Attempt) -> dict[str, Any]:
    return {"machine": of.machine, "worker_machines": of.worker_machines, "devices": of.devices}


def _with_record(result: Result, record: Record) -> Result:
    rate = throughput(record.blocks)
    times = structs.replace(
        result.time,
        warmup_seconds=record.compile_seconds + record.warmup_seconds or None,
        train_seconds=rate.seconds if rate else None,
        eval_seconds=record.eval_seconds or None,
        checkpoint_seconds=record.checkpoint_seconds or None,
        paused_seconds=record.paused_seconds or None,
    )
    return structs.replace(
        result,
        steps=record.steps,
        blocks=record.blocks,
        throughput=rate and _with_model_rates(rate, result),
        time=times,
        validation=record.validation,
        best_step=record.best_step,
        target=record.target,
    )


def _with_model_rates(rate: Throughput, result: Result) -> Throughput:
    """Add tokens/s, the model's FLOP/s and their share of the devices' rated peak, each where it is known."""
    model, devices = result.model, result.devices
    if model is None or devices is None:
        return rate
    flops = model.flops_per_example and model.flops_per_example * rate.examples_per_second
    memory = next((gpu.memory_bytes for gpu in result.machine.gpus if gpu.name == devices.name), None)
    peak = rated_flops(devices.name, result.config["precision"], memory, tf32=result.config["tf32"])
    # `devices` names this host's cards, and a resumed run's first ones.
    hosts = [*result.worker_machines, *(attempt.machine for attempt in result.attempts if attempt.machine)]
    alike = len({frozenset(gpu.name for gpu in host.gpus) for host in hosts}) <= 1
    same_count = all(attempt.devices.replicas == devices.replicas for attempt in result.attempts if attempt.devices)
    tokens = model.sequence_length and model.sequence_length * rate.examples_per_second
    per_gpu = tokens / devices.replicas if tokens and same_count and devices.kind == "gpu" else None
    mfu = flops / (peak * devices.replicas) if flops and peak and alike and same_count else None
    return structs.replace(
        rate, tokens_per_second=tokens, tokens_per_second_per_gpu=per_gpu, flops_per_second=flops, mfu=mfu
    )
