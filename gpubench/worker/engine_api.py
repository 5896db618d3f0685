"""What a framework must provide. The loop, the clock, validation, checkpoints and scoring are written against this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gpubench.analysis.estimate.trace import StepTrace
from gpubench.config import ProcessConfig, RunConfig
from gpubench.dataset_info import Task
from gpubench.errors import RunError
from gpubench.protocol import Job, Length, ProcessJob
from gpubench.storage.arrays import Arrays
from gpubench.worker.batches.custom_pipeline import CustomBatches, CustomPipeline
from gpubench.worker.batches.selection import InOrder
from gpubench.worker.batches.source import Source
from gpubench.worker.channel import Channel
from gpubench.worker.kernels import Exchange, KernelDevice
from gpubench.worker.weights.warm_start import LayerWeights

Batch = Any  # one step's examples in the engine's format, for all of a worker's replicas


class NotCounted(Exception):
    """A model's FLOPs cannot be counted. The message says why."""


class Replicas:
    """A model's copies, and the exchanges between their processes. This base class is the case of one replica.

    Methods that exchange data are collective: every worker must call them, in the same order.
    """

    count = 1  # over all workers
    workers = 1
    worker_index = 0

    @property
    def local_count(self) -> int:
        return self.count // self.workers

    @property
    def first(self) -> int:
        """The number, among all replicas, of this worker's first."""
        return self.worker_index * self.local_count

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    def total(self, array: np.ndarray) -> np.ndarray:
        """Return the sum of every worker's `array`."""
        return array

    def anywhere(self, flag: bool) -> bool:
        """Return whether the flag is true on any worker."""
        return bool(self.total(np.array([flag], np.float64))[0])

    def of_each(self, value: float) -> np.ndarray:
        """Return every worker's value, repeated for each of its replicas."""
        return self.gather(np.full(self.local_count, value, np.float64))

    def barrier(self) -> None:
        self.total(np.zeros(1))

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Given a row for each local replica, return a row for each of all replicas."""
        table = np.zeros((self.count, *rows.shape[1:]), rows.dtype)
        table[self.first : self.first + len(rows)] = rows
        return self.total(table)

    def gather_arrays(self, local: Arrays) -> Arrays:
        """`gather` several arrays in one exchange, as float64, which holds every float32 and random state exactly."""
        if self.workers == 1 or not local:
            return local
        flat = [array.reshape(len(array), -1).astype(np.float64) for array in local.values()]
        parts = np.split(self.gather(np.hstack(flat)), np.cumsum([row.shape[1] for row in flat])[:-1], axis=1)
        return {
            name: part.reshape(self.count, *array.shape[1:]).astype(array.dtype)
            for (name, array), part in zip(local.items(), parts, strict=True)
        }

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Return every worker's rows, in the workers' order. Whole numbers may come back as floats."""
        if self.workers == 1:
            return rows
        counts = self.of_each(len(rows))[:: self.local_count].astype(int)
        table = np.zeros((counts.sum(), *rows.shape[1:]), np.result_type(rows, np.float32))
        table[counts[: self.worker_index].sum() :][: len(rows)] = rows
        return self.total(table) if table.size else table

    def largest(self, value: int | None) -> int | None:
        """Return the largest of the workers' values, or None if none has one."""
        return int(self.of_each(value or 0).max()) or None

    def alone(self) -> "Replicas":
        """Return this worker's first replica by itself."""
        return self

    def reset_peak(self) -> None:
        """Forget the peak memory so far: autotuning borrows far more than a step needs."""

    def peak_bytes(self) -> int | None:
        """Return the most that the framework has held on any local GPU; None on the CPU."""
        return None


# Every engine trains. Its `EngineSpec.capabilities` lists the optional parts that it has; planning refuses the rest.


class Trainer(Protocol):
    """A model's optimizer and training input."""

    buffered_steps: int  # after a pause, this many steps come from a full buffer and must go untimed
    chunk_steps: int  # steps whose input is made at once
    own_seconds: Sequence[float]  # of each step of the last block, less the wait for other workers; empty if not timed

    @property
    def skipped_steps(self) -> int | None:
        """Updates that fp16 loss scaling has skipped; None at other precisions."""

    def start_input(self, step: int) -> None:
        """Make `step`'s batch the next one, with empty buffers. Called before the first step and after each pause."""

    def run_block(self, first_step: int, steps: int) -> float:
        """Train, wait for the devices, and return this worker's share of the summed losses. 0 steps only compiles."""

    def snapshot(self) -> Arrays:
        """Return all that training needs to resume. Collective."""

    def restore(self, arrays: Arrays) -> None: ...

    # Optional: for profiling, and for --shard, under which `snapshot` leaves out what is sharded.

    def read_block(self, steps: int) -> None:
        """Bring that many steps' batches to the devices, and drop them."""

    def weight_penalty(self) -> float:
        """Return what weight decay adds to the objective."""

    def save_shards(self, folder: Path) -> Arrays:
        """Write each worker's shards, and return what the checkpoint must record of them. Collective."""

    def load_shards(self, folder: Path, recorded: Arrays) -> None: ...


class Model(Protocol):
    """A model on every local replica. Weights go by the names and layouts that `weights.npz` has."""

    config: RunConfig
    task: Task  # the job's, with what that left open taken from the model

    def parameters(self) -> int:
        """Return how many are trainable."""

    def summary(self) -> str: ...
    def read_weights(self) -> Arrays: ...
    def write_weights(self, arrays: Arrays) -> None: ...

    def read_state_dict(self, path: Path) -> Arrays:
        """Return the arrays of a PyTorch state dict, under this model's names where they have a place in it."""

    def layer_weights(self) -> list[LayerWeights]:
        """Return the names of the weights, layer by layer."""

    def trainable_copies(self) -> Iterable[tuple[str, list[np.ndarray]]]:
        """Yield each trainable weight's name, and its value on each local replica, or if sharded its rows' sums."""

    def trainer(self, source: Source | CustomPipeline | None, length: Length) -> Trainer:
        """Return a new optimizer, fed from `source`, or with none from one random batch that stays on each device."""

    def multiply_adds(self) -> tuple[float, float]:
        """Return the multiply-adds of one example: forward, and forward plus backward. It may raise `NotCounted`."""

    # Optional: for validation, scores and `eval`. Under --shard or --lora, `read_weights` returns LazyArrays.

    def batches(self, source: Source, selection: InOrder) -> Callable[[], Iterator[Batch]]:
        """Return a function that starts a pass over the selection's batches, which are on their way to the devices."""

    def batch_of(self, inputs: np.ndarray, targets: np.ndarray) -> Batch:
        """Return these examples, a batch size of them for each local replica, in host memory."""

    def predict(self, batch: Batch) -> np.ndarray:
        """Return the float32 outputs in inference mode, or for language each example's loss. It waits for them."""

    def mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float: ...

    def averaged_statistics(self) -> AbstractContextManager[None]:
        """Within, every replica holds the mean of the batch-norm statistics, which are then restored. Collective."""

    def save_weights(self, folder: Path) -> None:
        """For --shard and --lora: write weights.npz, one array at a time, and any adapters. Collective."""

    def predicting(self) -> AbstractContextManager[None]:
        """For --shard: within, workers may call `predict` unequally often. Collective."""


class Engine(Protocol):
    """The module `gpubench.engines.NAME.engine`."""

    def start(self, job: ProcessJob, channel: Channel) -> Any:
        """Configure the framework, join the other workers and return the `Replicas`. Once in a process."""

    def framework_facts(self) -> dict[str, Any]:
        """Return the framework's version and build, and under "gpus" the cards that it sees."""

    def check_operations(self, replicas: Any, *, compiled: bool = False) -> None:
        """Raise DeviceError unless every local device computes known values."""

    def check_all_reduce(self, replicas: Any, config: ProcessConfig) -> None:
        """Sum each replica's `rank_pattern` as gradients are summed, and pass the totals to `check_sum`."""

    def build(self, job: Job, replicas: Any, channel: Channel) -> Model: ...

    def tuning(self, job: Job, model: Any) -> dict[str, Any]:
        """Return the framework's versions and the choices that were made in the worker, for the result."""

    def custom_batches(self, config: RunConfig, split: str) -> CustomBatches | None:
        """Return this worker's pass over a custom pipeline, or None if it lacks this split.

        Every part is opened under the run's seed, so a split that the pipeline draws at random is the same each time.
        """

    # Optional: profiling (--tensorboard, --profile, `diagnose`), tracing (`estimate`) and hardware kernels.

    def profiling(self, folder: Path) -> AbstractContextManager[Any]:
        """Within, trace every operation into `folder`."""

    def operation_seconds(self, action: Callable[[], Any]) -> dict[str, float]:
        """Trace `action`, and return the time of each operation or kernel in it, by name."""

    def traced(self, job: Job, task: Task | None = None) -> StepTrace:
        """Trace a step without a device. `task` is the job's, as its model completed it. It may raise `NotCounted`."""

    def devices(self, replicas: Any) -> list[KernelDevice]:
        """Return this worker's devices, for the hardware tests."""

    def all_reduce(self, replicas: Any, members: list[int], term: Callable[[int], np.ndarray]) -> Exchange:
        """Return an all-reduce among the replicas `members`, to which replica r contributes `term(r)`."""


def rank_pattern(replicas: int, replica: int) -> np.ndarray:
    """Return a replica's term in the check of the all-reduce. Each fills its own slice, so a missing one shows."""
    owners = np.repeat(np.arange(replicas), 1024)
    return np.where(owners == replica, owners % 100 + 1, 0).astype(np.float32)  # numbers that every precision holds


def check_sum(total: np.ndarray, replicas: int, device: str) -> None:
    wrong = total != sum(rank_pattern(replicas, replica) for replica in range(replicas))
    if lost := np.flatnonzero(wrong.reshape(replicas, -1).any(axis=1)).tolist():
        raise RunError(
            f"The all-reduce is broken: on {device} the parts of replica(s) {lost} came out wrong. "
            "Run `gpubench doctor`. On TensorFlow, try another --all-reduce.",
            kind="all-reduce",
        )
