"""Make batches in NumPy, ahead of the step: the input pipeline for engines that have none built in."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from gpubench.worker.batches.decoder_pool import DecoderPool
from gpubench.worker.batches.images import Decoder, Requests
from gpubench.worker.batches.selection import Selection
from gpubench.worker.batches.source import MOST_GATHERING_THREADS, Source

T = TypeVar("T")


class Reader(Generic[T]):
    """Reads one replica's batches. `convert` turns a batch's inputs and targets into the engine's form.

    Rows of a pack are gathered on threads. Images that must be decoded or resized go to a pool of processes, and
    arrive in its `ring`: such a batch is overwritten once the next has been asked for.
    """

    def __init__(self, source: Source, selection: Selection, convert: Callable[[np.ndarray, np.ndarray], T]) -> None:
        config = source.config
        self._source, self._selection, self._convert = source, selection, convert
        self._delay = config.input_delay if selection.steps is None else 0.0
        by_image = config.pipeline != "packed" or source.cut_shape != source.fed.shape
        self.chunk_steps = 1 if self._delay or by_image else source.steps_per_chunk
        parallel = 0 if config.pipeline == "python" else config.parallel_calls
        self._decoder = Decoder.of(source) if by_image else None
        self._pool = None
        if self._decoder:
            self._requests = Requests(source)
            if parallel:
                sizes = config.batch_size, parallel, config.prefetch
                self._pool = DecoderPool(self._decoder, self._requests.dtype, *sizes)
        self.ring = self._pool.images if self._pool and not self._delay else None
        # Chunks that are under way or ready. With --input-delay one thread makes them, as slow storage would.
        gathering = 1 if self._delay or by_image else min(max(parallel, 1), MOST_GATHERING_THREADS)
        self._ahead = max(-(-config.prefetch // self.chunk_steps), gathering) if config.prefetch else 0
        self._threads = ThreadPoolExecutor(gathering)

    def batches(self, first_step: int) -> Generator[T, None, None]:
        """Yield the batches from a step on. Nothing is made until the first is asked for, or after closing."""
        last = self._selection.steps
        steps = itertools.count(first_step, self.chunk_steps) if last is None else range(0, last, self.chunk_steps)
        if self._pool and not self._delay:
            yield from self._from_processes(self._pool, steps)
        elif self._ahead:
            yield from self._from_threads(steps)
        else:
            yield from itertools.chain.from_iterable(map(self._chunk, steps))

    def _from_processes(self, pool: DecoderPool, steps: Iterable[int]) -> Generator[T, None, None]:
        waiting: deque[tuple[int, np.ndarray]] = deque()

        def oldest() -> T:
            slot, targets = waiting.popleft()
            return self._convert(pool.wait(slot), targets)

        pool.finish_all()  # of an earlier pass that was left open
        try:
            for slot, step in zip(itertools.cycle(range(pool.slots)), steps):
                positions, draws = self._selection.take(step, 1)
                pool.submit(slot, self._requests.of(positions, draws))
                waiting.append((slot, self._source.labels[positions]))
                if len(waiting) == pool.slots:
                    yield oldest()
            while waiting:
                yield oldest()
        except GeneratorExit:
            pool.finish_all()  # so that they take no processor time from the next timed block
            raise

    def _from_threads(self, steps: Iterable[int]) -> Generator[T, None, None]:
        waiting: deque[Future[list[T]]] = deque()
        try:
            for step in steps:
                waiting.append(self._threads.submit(self._chunk, step))
                if len(waiting) > self._ahead:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()
        finally:
            for future in [future for future in waiting if not future.cancel()]:
                future.exception()  # wait, so that it takes no processor time from the next timed block

    def _chunk(self, step: int) -> list[T]:
        source, size = self._source, self._source.config.batch_size
        positions, draws = self._selection.take(step, self.chunk_steps)
        if self._pool:
            self._pool.submit(0, self._requests.of(positions, draws))
            inputs, targets = self._pool.wait(0).copy(), source.labels[positions]
        elif self._decoder:
            inputs, targets = self._decoder.decode(self._requests.of(positions, draws)), source.labels[positions]
        else:
            inputs, targets = source.cut(positions, draws)
        if self._delay:
            time.sleep(self._delay * len(inputs) / size)
        return [self._convert(inputs[at : at + size], targets[at : at + size]) for at in range(0, len(inputs), size)]
