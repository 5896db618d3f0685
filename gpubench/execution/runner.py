"""Execute one run, from its plan to its stored result. Failures and interruptions are stored as results too."""

import dataclasses
import os
import shlex
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import convert, structs

from gpubench.analysis.advice import idle_gpu_notice
from gpubench.analysis.estimate.rows import expectation
from gpubench.cluster import agreement
from gpubench.cluster.peers import Peers
from gpubench.errors import DataError, DeviceError, GpubenchError, RunError, UsageError
from gpubench.execution import leakage
from gpubench.execution.fitting import check_batch_fits
from gpubench.execution.launch.device_locks import hold_devices
from gpubench.execution.launch.signals import Caught, catching, within
from gpubench.execution.launch.supervise import Ending, OnEvent, supervise
from gpubench.execution.prepare import open_data, prepare
from gpubench.execution.recorder import Recorder, initial_result
from gpubench.machine_info import Machine
from gpubench.models.pretrained import with_sources
from gpubench.planning import Plan
from gpubench.planning.memory import TOO_LARGE
from gpubench.planning.plan import check_memory
from gpubench.protocol import AnyEvent, Job, Phase
from gpubench.result import MONITOR_FILE, Failure, Result, Status
from gpubench.scoring.by_task import gates, score_outputs
from gpubench.scoring.classification.quality import chance_notice
from gpubench.storage.atomic import make_folder
from gpubench.storage.progress import Progress, silent
from gpubench.storage.runs.ids import owning
from gpubench.storage.runs.results import load_result, save_result
from gpubench.storage.scrubbing import scrub
from gpubench.system.machine import describe
from gpubench.system.monitor.sampler import Sampler

_SAVE_SECONDS = 30.0  # save this often, so that little is lost if this process is killed


def run(
    plan: Plan,
    *,
    group: str,
    cell: dict[str, Any] | None = None,
    repeat: int = 0,
    on_event: OnEvent = lambda event: None,
    progress: Progress = silent,
) -> Result:
    """Execute a plan and return its result, which may be a failed one.

    Raises only when there is no result to store: the folder cannot be written, or a resume is refused.
    """
    if repeat and plan.config.mode != "eval":
        config = dataclasses.replace(plan.config, seed=plan.config.seed + repeat)
        plan = dataclasses.replace(plan, config=config, requested={**plan.requested, "seed": config.seed})
    machine = describe(plan.inventory, os.environ)
    result = plan.source if plan.resume and plan.source else initial_result(plan, group, cell, machine)
    with catching() as caught, ExitStack() as stack:
        if plan.is_chief:
            stack.enter_context(owning(Path(result.run_dir)))
        if plan.resume and (result := load_result(Path(result.run_dir))).status == "ok":
            raise UsageError(f"Run {result.id} has just been finished by another process.")
        recorder = Recorder(result, machine, plan.devices)
        recorder.warn(*plan.notices)
        return _Run(plan, recorder, caught, stack, on_event, progress).execute()


@dataclasses.dataclass
class _Run:
    """The steps of one run and the state that they share."""

    plan: Plan
    recorder: Recorder
    caught: Caught
    stack: ExitStack
    on_event: OnEvent
    progress: Progress
    peers: Peers | None = None
    saved_at: float = 0.0
    checkpoint_seconds: float = 0.0

    def execute(self) -> Result:
        if not self.plan.resume:
            self._save()
        job = None
        try:
            with self.caught.abruptly():
                timed_out = RunError("The run passed its --timeout while preparing its data.", kind="timeout")
                with within(self.plan.config.timeout, timed_out, self.progress) as progress:
                    prepared = self._prepare(progress)
                self._lock_devices()
                job = self._join_cluster(prepared)
            ending = self._run_workers(job)
        except GpubenchError as error:
            if self.plan.resume and job is None:
                raise  # the stored run stays as it was
            ending = Ending(Failure.of(error))
        except KeyboardInterrupt:
            ending = Ending(interrupted=True)
        except Exception as error:  # a bug must not leave the stored status as "running"
            self._save("failed", Failure("internal", scrub(f"{type(error).__name__}: {error}")))
            raise
        failure = ending.failure and structs.replace(ending.failure, message=scrub(self._with_advice(ending.failure)))
        if self.peers:
            stopped = Failure("interrupted", "It was stopped by a signal.") if ending.abrupt else None
            self.peers.leave(failure or stopped)
        self.recorder.warn(*self.recorder.rate_warnings())
        status: Status = "failed" if failure else "interrupted" if ending.interrupted else "ok"
        try:
            return self._save(status, failure)
        except GpubenchError as error:  # with a full disk, the figures can still be shown
            return self.recorder.current("failed", failure or Failure.of(error))

    def _save(self, status: Status = "running", failure: Failure | None = None) -> Result:
        result, self.saved_at = self.recorder.current(status, failure), time.monotonic()
        if self.plan.is_chief:
            save_result(result)
        return result

    def _prepare(self, progress: Progress) -> Job:
        """Open the data, build the job, and check that nothing to be scored was trained on."""
        if self.plan.device_error:
            raise self.plan.device_error
        check_memory(self.plan)
        config = with_sources(self.plan.config, self.plan.source)
        plan, recorder = dataclasses.replace(self.plan, config=config), self.recorder
        if config.benchmark_log_dir and plan.is_chief:
            make_folder(Path(config.benchmark_log_dir))
        if dataset := open_data(config, progress):
            if plan.resume and recorder.result.data.fingerprint not in (None, dataset.fingerprint):
                raise DataError(f"The data has changed since run {recorder.result.id} began, so it cannot be resumed.")
            recorder.record_dataset(plan, dataset)
        job = prepare(plan, dataset, Path(recorder.result.run_dir), progress)
        recorder.record_job(job)
        check_batch_fits(plan, job)
        if dataset and plan.source and config.mode == "eval":
            recorder.warn(*leakage.check_scoring(plan.source, dataset, config.split))
        elif dataset and config.mode == "eval":
            recorder.warn(*leakage.inherited_overlap(job))
        elif dataset and plan.is_chief and (job.weights_file or config.weights == "none"):
            recorder.warn(*leakage.note_training(job))
        return job

    def _lock_devices(self) -> None:
        cluster, asked = self.plan.cluster, time.monotonic()
        timeout, key = self.plan.config.lock_timeout, cluster.key if cluster else None
        lock = hold_devices(self.plan.devices.uuids, timeout=timeout, share_key=key, progress=self.progress)
        self.stack.enter_context(lock)
        self.recorder.began += time.monotonic() - asked  # the wait does not count as run time

    def _join_cluster(self, job: Job) -> Job:
        """Wait for the other hosts, if any, and return the job with the chief's run id as its folder's name.

        Only the chief stores a result. The other hosts keep just their logs in that folder.
        """
        cluster = self.plan.cluster
        if cluster is None:
            return job
        self.on_event(Phase(name="Waiting for the other hosts"))
        self.peers = agreement.join_cluster(cluster, job, self.recorder.result, self.plan.offered)
        hosts = self.peers.shared
        self.recorder.warn(agreement.idle_gpus_notice(hosts), agreement.mixed_gpus_notice(hosts))
        run_id = Path(hosts[0]["id"]).name
        folder = job.run_dir if self.plan.resume else str(make_folder(Path(job.config.runs_dir) / run_id))
        machines = [convert(host["machine"], Machine) for host in hosts]
        self.recorder.update(id=run_id, run_dir=folder, worker_machines=machines)
        return structs.replace(job, run_dir=folder)

    def _handle_event(self, event: AnyEvent) -> None:
        self.recorder.handle(event)
        self.on_event(event)
        # Also save after each checkpoint, so that a killed attempt is recorded up to where the next one resumes.
        saved = self.recorder.record.checkpoint_seconds if self.recorder.record else 0.0
        if time.monotonic() - self.saved_at > _SAVE_SECONDS or saved != self.checkpoint_seconds:
            self.checkpoint_seconds = saved
            with suppress(GpubenchError):  # if the disk stays full, the last save reports it
                self._save()

    def _run_workers(self, job: Job) -> Ending:
        """Run the job while sampling resources, then score its outputs."""
        recorder, cluster = self.recorder, self.plan.cluster
        self._save()
        monitor_file = f"monitor-{cluster.index}.jsonl" if cluster and cluster.index else MONITOR_FILE
        with Sampler(Path(job.run_dir) / monitor_file, self.plan.gpus) as sampler:
            ending = supervise(
                job,
                self.caught,
                self._handle_event,
                peers=self.peers,
                sampler=sampler,
                started=recorder.began,
            )
        examples = recorder.timed_examples // (job.devices.workers if cluster else 1)
        resources, notices = sampler.summary(recorder.intervals, examples or None)
        peak = recorder.peak_bytes
        of_tensorflow = peak if job.config.engine == "tensorflow" else None  # a documented key
        resources = structs.replace(resources, framework_peak_bytes=peak, tensorflow_peak_bytes=of_tensorflow)
        recorder.update(resources=resources)
        if cluster and cluster.local_count > 1:  # the other load came from this cluster's other host processes
            notices = [notice for notice in notices if notice.code != "busy-host"]
        memory_share = max(((peak or 0) / gpu.memory_bytes for gpu in self.plan.gpus if gpu.memory_bytes), default=0)
        recorder.warn(*notices, idle_gpu_notice(job.config, resources.gpus, memory_share))
        expected, shortfall = expectation(recorder.current(), job.config, recorder.trace, self.plan.gpus)
        recorder.update(expected=expected)
        recorder.warn(shortfall)
        if recorder.scored and not ending.failure and self.plan.is_chief:
            quality = score_outputs(job)
            recorder.update(quality=quality, gates=gates(quality, job.config))
            recorder.warn(chance_notice(quality) if job.task.kind == "classification" else None)
        return ending

    def _with_advice(self, failure: Failure) -> str:
        """Return the failure's message, followed by what to try next where that is known."""
        config, result, batch = self.plan.config, self.recorder.result, self.plan.config.batch_size
        if failure.kind == "out-of-memory" and failure.cause != TOO_LARGE:
            smaller = f"--batch-size {batch // 2}" if batch > 1 else "a smaller model or example"
            return f"{failure.message} The batch was {batch:,} per replica; try {smaller}."
        if failure.kind == DeviceError.kind and self.plan.gpus:
            from gpubench.system.doctor import explain_failure

            advice = explain_failure(failure, self.plan.inventory, os.environ, config.engine)
            return f"{failure.message} {advice}"
        if config.mode == "train" and failure.kind in ("timeout", "disk-full") and self.recorder.record:
            return f"{failure.message} Resume it with `gpubench train --resume {shlex.quote(result.run_dir)}`."
        return failure.message
