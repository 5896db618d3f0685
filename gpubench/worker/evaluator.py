"""Run a split through the model in inference mode, and time inference."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice

import numpy as np

from gpubench.dataset_info import IGNORED
from gpubench.errors import DataError, RunError
from gpubench.protocol import Job, Phase
from gpubench.result import Inference
from gpubench.scoring.by_task import Outputs
from gpubench.worker.batches.custom_pipeline import CustomPipeline, fed_targets
from gpubench.worker.batches.images import read_examples
from gpubench.worker.batches.selection import InOrder, scored_positions
from gpubench.worker.batches.source import open_source, synthetic_batch
from gpubench.worker.channel import Channel, Interrupted
from gpubench.worker.engine_api import Batch, Engine, Model, Replicas

# Inference is timed until one of these (batches, seconds) is met: a p99 needs many, a slow model few.
ENOUGH = ((200, 2.0), (3, 10.0))
MOST_PIPELINE_EXAMPLES = 5_000_000  # a pipeline that goes on past this is taken to be endless
_REPORT_SECONDS = 0.5


def evaluator(engine: Engine, job: Job, model: Model, replicas: Replicas, split: str, channel: Channel) -> "Evaluator":
    kind = _PipelineEvaluator if job.dataset and job.dataset.user_pipeline else _IndexEvaluator
    return kind(engine, job, model, replicas, split, channel)


class Evaluator(ABC):
    """Scores each example of a split exactly once. Every worker must call its methods together."""

    def __init__(
        self, engine: Engine, job: Job, model: Model, replicas: Replicas, split: str, channel: Channel
    ) -> None:
        assert job.dataset is not None
        self._engine, self._job, self._model, self._replicas = engine, job, model, replicas
        self._dataset, self._split, self._channel = job.dataset, split, channel
        self._predicting = model.predicting if job.config.shard else nullcontext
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

    def _predicted(self, batches: Iterable[Batch], total: int | None) -> list[np.ndarray]:
        """Return each batch's outputs, and report progress now and then. A signal to any worker stops them all."""
        outputs, reported_at = list[np.ndarray](), 0.0
        with self._predicting():
            for batch in batches:
                if time.monotonic() - reported_at > _REPORT_SECONDS:
                    self._channel.send(Phase(name=f"Scoring {self._split}", done=len(outputs), total=total))
                    reported_at = time.monotonic()
                if self._channel.stop.is_set():
                    break
                outputs.append(self._model.predict(batch))
        if self._replicas.anywhere(self._channel.stop.is_set()):
            raise Interrupted
        return outputs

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
        self._source = open_source(job.config, job.task, self._dataset, self._split, training=False)
        self._positions = scored_positions(self._source.examples, job.config.eval_examples)
        self._share = np.array_split(self._positions, replicas.workers)[replicas.worker_index]
        # A worker with no share runs one example all the same, and drops it.
        self._selection = InOrder(self._share if len(self._share) else self._positions[:1], self._worker_batch)
        self._start_pass = self._model.batches(self._source, self._selection)

    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        steps, labels = self._selection.steps, self._source.labels
        if len(outputs := self._predicted(islice(self._start_pass(), steps), steps)) < steps:
            raise RunError(f"The {self._split} data ended early. Did its files change during the run?")
        values = self._replicas.concatenate(np.concatenate(outputs, dtype=np.float32)[: len(self._share)])
        return values, labels[self._positions] if len(labels) else labels, self._positions

    def _host_batch(self) -> Batch:
        return self._model.batch_of(*read_examples(self._source, *self._selection.take(0, 1)))


class _PipelineEvaluator(Evaluator):
    """Every worker scores what a custom pipeline gives it: all the examples, or its shard of them."""

    def _open(self) -> None:
        self._opened = self._engine.custom_batches(self._job.config, self._split)  # slow, so before the warm-up
        self._name = f"The {self._split} part of {self._job.config.dataset}"

    def _batches(self, all_targets: list[np.ndarray]) -> Iterator[Batch]:
        """Yield each batch, padded to the one size that the model is compiled for, and list its real targets."""
        config, task, count = self._job.config, self._model.task, 0
        pipeline = CustomPipeline(config.dataset, config.batch_size)
        opened, self._opened = self._opened or self._engine.custom_batches(config, self._split), None
        for inputs, targets in opened.batches if opened else ():
            pipeline.check_shapes(inputs.shape, targets.shape, task.example.shape)
            pipeline.check_targets(task, targets)
            all_targets.append(fed_targets(task, inputs, targets))
            rows = np.arange(self._worker_batch).clip(max=len(inputs) - 1)
            self._sample = self._model.batch_of(inputs[rows].astype(task.example.dtype), all_targets[-1][rows])
            yield self._sample
            if (count := count + len(inputs)) >= (config.eval_examples or MOST_PIPELINE_EXAMPLES + 1):
                break
        if count > MOST_PIPELINE_EXAMPLES and not config.eval_examples:
            raise DataError(
                f"{self._name} has over {MOST_PIPELINE_EXAMPLES:,} examples. Make it end, or use --eval-examples."
            )
        if not all_targets:  # a worker with no share runs a made-up batch all the same, and drops it
            inputs, targets = synthetic_batch(dataclasses.replace(config, batch_size=self._worker_batch), task, 0)
            self._sample = self._model.batch_of(inputs, targets)
            all_targets.append(targets[:0])
            yield self._sample

    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        task, targets = self._model.task, list[np.ndarray]()
        padded = self._predicted(self._batches(targets), None)
        outputs = [batch[: len(real)] for batch, real in zip(padded, targets, strict=True)]
        if task.kind == "language":
            targets = [(real != IGNORED).sum(axis=1) for real in targets]
        kept, limit = self._rows_to_keep(sum(map(len, outputs))), self._job.config.eval_examples
        values, labels = (self._replicas.concatenate(np.concatenate(each)[:kept]) for each in (outputs, targets))
        if not len(values := values[:limit]):
            raise DataError(f"{self._name} is empty.")
        return values, labels[:limit].astype(task.targets.dtype), np.arange(len(values))

    def _rows_to_keep(self, count: int) -> int:
        """Return how many of this worker's rows count, so that together the workers score what a lone one would."""
        replicas, job = self._replicas, self._job
        if replicas.workers == 1:
            return count
        counts = replicas.of_each(count)[:: replicas.local_count]
        alone = self._dataset.splits[self._split].examples
        if counts[0] >= min(alone, job.config.eval_examples or alone):  # not sharded
            return count if replicas.is_chief else 0
        padding = 0 if job.config.eval_examples else max(int(counts.sum()) - alone, 0)
        if padding >= replicas.workers:
            raise DataError(
                f"{self._name} gives one replica {alone:,} examples, and {replicas.workers} workers "
                f"{int(counts.sum()):,} together. Give each to one worker, or to all."
            )
        # A distributed sampler evens out the shards with a repeated example at the end of the last ones.
        return count - (replicas.worker_index >= replicas.workers - padding)

    def _host_batch(self) -> Batch:
        return self._sample
