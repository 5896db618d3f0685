"""Run a split through the model in inference mode, and time inference."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpubench.dataset_info import IGNORED
from gpubench.errors import DataError, RunError
from gpubench.protocol import Job, Phase
from gpubench.result import Inference
from gpubench.scoring.by_task import Outputs
from gpubench.worker.batches.custom_pipeline import CustomPipeline, fed_targets
from gpubench.worker.batches.selection import InOrder, scored_positions
from gpubench.worker.batches.source import open_source, synthetic_batch
from gpubench.worker.channel import Channel, Interrupted
from gpubench.worker.engine_api import Batch, Engine, Model, Replicas

# Inference is timed until one of these (batches, seconds) is met: a p99 needs many, a slow model few.
ENOUGH = ((200, 2.0), (3, 10.0))
MOST_PIPELINE_EXAMPLES = 5_000_000  # a pipeline that goes on past this is taken to be endless
_REPORT_SECONDS = 0.5


def evaluator(engine: Engine, job: Job, model: Model, replicas: Replicas, split: str, channel: Channel) -> "Evaluator":
    assert job.dataset is not None
    kind = _PipelineEvaluator if job.dataset.user_pipeline else _IndexEvaluator
    return kind(engine, job, model, replicas, split, channel)


class Evaluator(ABC):
    """Scores each example of a split exactly once. Every worker must call its methods together."""

    def __init__(
        self, engine: Engine, job: Job, model: Model, replicas: Replicas, split: str, channel: Channel
    ) -> None:
        self._engine, self._job, self._model, self._replicas = engine, job, model, replicas
        self._split, self._channel, self._reported_at = split, channel, 0.0
        self._worker_batch = job.config.batch_size * replicas.local_count
        self._open()

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the outputs, the targets and the positions."""

    @abstractmethod
    def _host_batch(self) -> Batch:
        """Return one batch in host memory, on which to time inference."""

    def outputs(self) -> Outputs:
        values, targets, positions = self._run()
        if self._model.task.loss != "own":
            return Outputs(values, targets, positions)
        size = self._job.config.batch_size  # a custom loss may depend on the batch size, so use that of training
        batches = [(values[at : at + size], targets[at : at + size]) for at in range(0, len(values), size)]
        custom_loss = sum(self._model.mean_loss(*batch) * len(batch[0]) for batch in batches) / len(values)
        return Outputs(values, targets, positions, custom_loss)

    def _predicting(self) -> AbstractContextManager[None]:
        return self._model.predicting() if self._job.config.shard else nullcontext()

    def _may_continue(self, done: int, total: int | None) -> bool:
        """Report progress now and then, and return whether no signal has asked to stop."""
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._channel.send(Phase(name=f"Scoring {self._split}", done=done, total=total))
            self._reported_at = time.monotonic()
        return not self._channel.stop.is_set()

    def _stop_together(self) -> None:
        if self._replicas.anywhere(self._channel.stop.is_set()):
            raise Interrupted

    def time_inference(self) -> Inference:
        """Time one full batch of real examples again and again. Call `outputs` first, to warm the model up."""
        self._channel.send(Phase(name="Timing inference"))
        batch = self._host_batch()
        with self._predicting():
            self._model.predict(batch)  # a graph is placed anew for input that comes from the host
        self._replicas.reset_peak()
        latencies: list[float] = []
        spent = 0.0
        with self._predicting(), self._channel.timing("the inference rate"):
            while not any(len(latencies) >= count and spent >= seconds for count, seconds in ENOUGH):
                start = time.perf_counter()
                self._model.predict(batch)
                latencies.append(time.perf_counter() - start)
                spent += latencies[-1]
        rate = self._replicas.total(np.array([self._worker_batch * len(latencies) / spent]))[0]
        median, p95, p99 = np.percentile(latencies, [50, 95, 99]).tolist()
        return Inference(
            examples_per_second=float(rate),
            batches=len(latencies),
            latency_median_seconds=median,
            latency_p95_seconds=p95,
            latency_p99_seconds=p99,
        )


class _IndexEvaluator(Evaluator):
    """Workers take disjoint shares of the examples, and the padding of their last batches is cut off again."""

    def _open(self) -> None:
        job, replicas = self._job, self._replicas
        assert job.dataset is not None
        self._source = open_source(job.config, job.task, job.dataset, self._split, training=False)
        self._positions = scored_positions(self._source.examples, job.config.eval_examples)
        self._share = np.array_split(np.arange(len(self._positions)), replicas.workers)[replicas.worker_index]
        # A worker with no share runs one example all the same, and drops it.
        positions = self._positions[self._share] if len(self._share) else self._positions[:1]
        self._selection = InOrder(positions, self._worker_batch)
        self._batches = self._model.batches(self._source, self._selection)

    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        batches, steps = iter(self._batches), self._selection.steps
        outputs: list[np.ndarray] = []
        with self._predicting():
            while len(outputs) < steps and self._may_continue(len(outputs), steps):
                if (batch := next(batches, None)) is None:
                    raise RunError(f"The {self._split} data ended early. Did its files change during the run?")
                outputs.append(self._model.predict(batch))
        self._stop_together()
        table = np.zeros((len(self._positions), *outputs[0].shape[1:]), np.float32)
        table[self._share] = np.concatenate(outputs)[: len(self._share)]
        labels = self._source.labels
        return self._replicas.total(table), labels[self._positions] if len(labels) else labels, self._positions

    def _host_batch(self) -> Batch:
        return self._model.host_batch(self._source, self._selection)


class _PipelineEvaluator(Evaluator):
    """Every worker scores what a custom pipeline gives it: all the examples, or its shard of them."""

    def _open(self) -> None:
        self._sample: Batch = None
        self._opened = self._engine.custom_batches(self._job.config, self._split)  # slow, so before the warm-up

    def _batches(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch, padded to the one size that the model is compiled for, and its real examples' targets."""
        config, task = self._job.config, self._model.task
        assert task.inputs is not None
        pipeline = CustomPipeline(config.dataset, config.batch_size)
        opened, self._opened = self._opened or self._engine.custom_batches(config, self._split), None
        for inputs, targets in opened.batches if opened else ():
            pipeline.check_shapes(inputs.shape, targets.shape, task.inputs.shape)
            pipeline.check_targets(task, targets)
            targets = fed_targets(task, inputs, targets)
            rows = np.arange(self._worker_batch).clip(max=len(inputs) - 1)
            self._sample = self._model.batch_of(inputs[rows].astype(task.inputs.dtype), targets[rows])
            yield self._sample, targets

    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        task, limit, outputs, targets, count = self._model.task, self._job.config.eval_examples, [], [], 0
        with self._predicting():
            for batch, real in self._batches():
                outputs.append(self._model.predict(batch)[: len(real)])
                targets.append((real != IGNORED).sum(axis=1) if task.kind == "language" else real)
                count += len(real)
                if not self._may_continue(len(outputs), None) or (limit and count >= limit):
                    break
                if count > MOST_PIPELINE_EXAMPLES and not limit:
                    raise DataError(
                        f"The {self._split} part of {self._job.config.dataset} has over {MOST_PIPELINE_EXAMPLES:,} "
                        "examples, the limit. Make it end, or use --eval-examples."
                    )
        self._stop_together()
        kept = self._rows_to_keep(count)
        values, labels = (
            self._replicas.concatenate(np.concatenate(parts)[:kept] if kept else None)[:limit]
            for parts in (outputs, targets)
        )
        if not len(values):
            raise DataError(f"The {self._split} part of {self._job.config.dataset} is empty.")
        return values.astype(np.float32), labels.astype(task.targets.dtype), np.arange(len(values))

    def _rows_to_keep(self, count: int) -> int:
        """Return how many of this worker's rows count, so that together the workers score what a lone one would."""
        replicas, job = self._replicas, self._job
        if replicas.workers == 1:
            return count
        assert job.dataset is not None
        counts = replicas.of_each(count)[:: replicas.local_count]
        alone = job.dataset.splits[self._split].examples
        if counts[0] >= min(alone, job.config.eval_examples or alone):  # not sharded
            return count if replicas.is_chief else 0
        padding = 0 if job.config.eval_examples else max(int(counts.sum()) - alone, 0)
        if padding >= replicas.workers:
            raise DataError(
                f"The {self._split} part of {job.config.dataset} gives one replica {alone:,} examples, and "
                f"{replicas.workers} workers {int(counts.sum()):,} together. Give each to one worker, or to all."
            )
        # A distributed sampler evens out the shards with a repeated example at the end of the last ones.
        return count - (replicas.worker_index >= replicas.workers - padding)

    def _host_batch(self) -> Batch:
        if self._sample is None:  # this worker's shard is empty
            config = dataclasses.replace(self._job.config, batch_size=self._worker_batch)
            return self._model.batch_of(*synthetic_batch(config, self._model.task, 0))
        return self._sample
