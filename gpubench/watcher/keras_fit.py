"""Follow Keras' `fit` through the calls that it makes to its list of callbacks.

Keras fuses the forward pass, the backward pass and the update, so together they are the part `compute`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from .patches import Call, on_import, patch, timed_as
from .watch import gpu_masks, watch

_MOST_TRACES = 8  # a model that meets ever new shapes pays for them in every epoch, so those steps count


def install(keras: Any) -> None:
    if not hasattr(keras, "ops"):  # Keras 2
        return
    fit, callbacks = Fit(keras), keras.callbacks.CallbackList
    patch(callbacks, "on_train_begin", fit.begin)
    patch(callbacks, "on_train_batch_begin", fit.begin_step, watch.is_on)
    patch(callbacks, "on_train_batch_end", fit.end_step, watch.is_on)
    for name in ("on_epoch_end", "on_train_end"):
        patch(callbacks, name, fit.leave_step, watch.is_on)
    for name in ("evaluate", "predict"):
        patch(keras.Model, name, fit.evaluate, fit.is_in_script_or_step)
    for name in ("save", "save_weights"):
        patch(keras.Model, name, timed_as("checkpoint"))
    patch(keras.src.trainers.epoch_iterator.EpochIterator, "__next__", timed_as("input"))
    if keras.backend.backend() == "tensorflow":
        patch(keras.src.backend.tensorflow.trainer.TFEpochIterator, "__next__", timed_as("input"))
        on_import("tensorflow", fit.watch_tf_data)


class Fit:
    """The methods that take a `Call` are hooks."""

    def __init__(self, keras: Any) -> None:
        self._keras = keras
        self._is_distributed = False
        self._first_step = 0
        self._batches_before = self._examples_before = 0
        self._shapes: list[tuple[int, ...]] | None = None  # of this step's batch, if it was fetched in Python
        self._traced: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()  # the shapes, by training function

    def watch_tf_data(self, tf: Any) -> None:
        def in_a_step() -> bool:
            return watch.part == "compute" and watch.is_on() and tf.executing_eagerly() and not self._is_distributed

        def note_shapes(call: Call) -> Iterator[None]:
            yield
            tensors = [leaf for leaf in tf.nest.flatten(call.result) if isinstance(leaf, tf.Tensor)]
            self._shapes = self._shapes or [tuple(tensor.shape) for tensor in tensors if tensor.shape.rank]

        (owned,) = (kind for kind in tf.data.Iterator.__subclasses__() if kind.__name__ == "OwnedIterator")
        patch(owned, "get_next_as_optional", timed_as("input"), in_a_step)
        for optional in tf.experimental.Optional.__subclasses__():
            patch(optional, "get_value", note_shapes, in_a_step)

    def is_in_script_or_step(self) -> bool:
        """An epoch over data of unknown length ends in mid-step, with no call of the callbacks."""
        return (not watch.in_call or watch.part == "compute") and watch.is_on()

    def begin(self, call: Call) -> Iterator[None]:
        model, backend = call.args[0].model, self._keras.backend.backend()
        if backend not in ("tensorflow", "torch"):  # JAX runs ahead of the callbacks, and keeps its state to itself
            raise RuntimeError(f"Keras' steps cannot be timed on {backend}")
        places = [str(getattr(weight.value, "device", "")) for weight in model.weights]
        self._is_distributed = backend == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1
        if self._is_distributed:
            places = model.distribute_strategy.extended.worker_devices
        gpus = sorted({int(found[1]) for place in places if (found := re.search(r"(?i)(?:gpu|cuda):(\d+)", place))})
        dtype = str(model.dtype_policy.compute_dtype)
        precision = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.get(dtype)
        watch.note(training=True, engine=backend, keras=self._keras.__version__, precision=precision)
        watch.note(device="cuda" if gpus else "cpu", gpus=gpus, gpu_masks=gpu_masks())
        watch.note(input_hidden=backend == "tensorflow" and (self._is_distributed or model.steps_per_execution > 1))
        self._shapes = None
        yield

    def begin_step(self, call: Call) -> Iterator[None]:
        if watch.steps >= watch.link.last_step:
            watch.stop()
        watch.switch("other")
        yield
        model = call.args[0].model
        if not (self._shapes or self._has_own_step(model)):  # a callback may have reset the count
            self._examples_before = _examples_so_far(model)
        if model.steps_per_execution > 1:
            self._batches_before = _batches_so_far(model)
        self._first_step, self._shapes = call.args[1], None
        watch.switch("compute", in_call=True)

    def end_step(self, call: Call) -> Iterator[None]:
        model = call.args[0].model
        steps, counts = self._count_steps(model, call.args[0].params.get("steps")), self._count_examples(model)
        watch.switch("other")
        # Keras traces a new model's step, and again for a batch of a new shape, such as an epoch's short last one.
        shapes, traced = tuple(self._shapes or ()), self._traced.setdefault(model.train_function, set())
        is_new = shapes not in traced and len(traced) < _MOST_TRACES
        if is_new:
            traced.add(shapes)
        watch.report([watch.cut()], steps, compiled=is_new, **counts)
        yield

    def _has_own_step(self, model: Any) -> bool:
        return type(model).train_step is not self._keras.Model.train_step

    def _count_steps(self, model: Any, in_epoch: int | None) -> int:
        """Return how many batches one execution took: `steps_per_execution`, or fewer at the end of an epoch."""
        most = int(model.steps_per_execution)
        if most > 1 and not self._has_own_step(model) and (counted := _batches_so_far(model) - self._batches_before):
            return counted
        return max(1, min(most, in_epoch - self._first_step)) if in_epoch else most

    def _count_examples(self, model: Any) -> dict[str, Any]:
        if self._shapes:
            lengths = {shape[0] for shape in self._shapes}
            return {"examples": lengths.pop()} if len(lengths) == 1 else {"uncounted": "its tensors differ in length"}
        if self._has_own_step(model):
            return {"uncounted": "the model has its own train_step, and its batches are fetched out of sight"}
        return {"examples": _examples_so_far(model) - self._examples_before}

    def leave_step(self, call: Call) -> Iterator[None]:
        watch.switch("other")
        yield

    def evaluate(self, call: Call) -> Iterator[None]:
        watch.switch("evaluation", in_call=True)
        yield
        watch.switch("other")


def _examples_so_far(model: Any) -> int:
    """Return the weight of the epoch's mean loss, to which Keras' own step adds each batch's size."""
    return int(model._loss_tracker.count)


def _batches_so_far(model: Any) -> int:
    """Return the optimizer's count of calls. Its public `iterations` leaves out those that only accumulate."""
    return int(getattr(model.optimizer, "inner_optimizer", model.optimizer)._iterations) if model.optimizer else 0
