"""Try a model which is not built in, check that it fits the data, and load a custom loss. Both engines share this."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from gpubench.config import RunConfig
from gpubench.dataset_info import ArraySpec, Task
from gpubench.errors import UsageError
from gpubench.models import custom
from gpubench.protocol import OUT_OF_MEMORY, Job
from gpubench.storage.arrays import Arrays

T = TypeVar("T")
# What a model is offered where no data set decides.
FREE_SIDE, FREE_CHANNELS, FREE_CLASSES, FREE_SEQUENCE = 224, 3, 1000, 128
SHORT_SEQUENCE = 32
_REDRAWS = 16  # logits stay between 0 and 1 through one redraw of the weights about once in four
_ROUNDING = 2e-5  # of the largest logit. Experts that get other tokens add in another order
_MAIN_NAMES = ("logits", "out")  # as transformers and torchvision call them
_ROLES = {
    **dict.fromkeys(("outputs", "output", "logits", "y_pred", "pred", "preds", "predictions"), "outputs"),
    **dict.fromkeys(("targets", "target", "labels", "label", "y_true"), "targets"),
}


def is_out_of_memory(error: BaseException) -> bool:
    names = ("ResourceExhaustedError", "MemoryError", "OutOfMemoryError")
    return type(error).__name__ in names or isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


@contextmanager
def refusing_errors(what: str) -> Iterator[None]:
    """Turn what custom code raises into a UsageError that begins with `what`, unless it ran out of memory."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(f"{what}: {type(error).__name__}: {str(error)[:600]}") from error


def named_tensors(returned: Any, tensor_type: type[T], model: str = "The model") -> dict[str, T]:
    """Return the tensors at the top level of a model's result, by name or position. The main one is first."""
    if isinstance(returned, tensor_type):
        return {"0": returned}
    if isinstance(returned, tuple | list):
        fields = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    else:
        fields = dict(returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {}))
    tensors = {str(name): value for name, value in fields.items() if isinstance(value, tensor_type)}
    if not tensors:
        raise UsageError(f"{model} returns {type(returned).__name__}, which holds no tensor. Return logits.")
    main = next((name for name in _MAIN_NAMES if name in tensors), next(iter(tensors)))
    return {main: tensors[main], **tensors}


def main_output(returned: Any, tensor_type: type[T]) -> T:
    """Return the output that the loss is taken on: the one named for it, or else the first."""
    return returned if isinstance(returned, tensor_type) else next(iter(named_tensors(returned, tensor_type).values()))


def offered_inputs(config: RunConfig, task: Task) -> ArraySpec:
    side = config.image_size or FREE_SIDE
    return task.inputs or ArraySpec((side, side, FREE_CHANNELS), "uint8")


def wrong_type_error(source: str, returned: Any, needed: str) -> UsageError:
    return UsageError(f"{source} returned {type(returned).__name__}, not a {needed}. Is it for the other --engine?")


def custom_step_error(name: str, method: str) -> UsageError:
    return UsageError(
        f"{name} has a {method} of its own. gpubench would run its own loss and optimizer in place of that, and time "
        "other work than yours. To time the real job, use `gpubench diagnose -- python train.py` with your script. "
        "To time the network alone, return it without that method."
    )


def check_trainable(name: str, dtypes: list[str]) -> None:
    """Refuse a model unless its trainable weights, which have these types, are all float32."""
    if not dtypes:
        raise UsageError(f"{name} has no trainable weights.")
    if wrong := set(dtypes) - {"float32"}:
        raise UsageError(f"The model's weights must be float32, but one is {min(wrong)}. Use --precision.")


class Trial(ABC):
    """Runs a custom model on made-up examples, in evaluation and in training mode, before any figure depends on it."""

    returns_only_heads = False  # else an output that does not look like a head or a loss is taken for features

    def __init__(self, model: Any, job: Job) -> None:
        self.model, self.config, self.name = model, job.config, job.config.model
        self.is_free = job.task.inputs is None  # no data set decides the task
        self.training = False

    @abstractmethod
    def weights(self) -> dict[int, np.ndarray]:
        """Return the float32 weights that `call` can replace, by their places."""

    @abstractmethod
    def call(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> Arrays:
        """Return the outputs in float32, the main one first, with these weights in place of the model's own.

        It leaves the model as it was, and draws the same dropout masks each time.
        """

    def completed_task(
        self, task: Task, batch: np.ndarray, vocabulary: int | None, warn: Callable[[str, str], None]
    ) -> Task:
        """Return the task with what the data left open taken from the model. Refuse one that would give a false score.

        `batch` has two examples, and `vocabulary` is the rows of the table in which the model looks its inputs up.
        """
        if vocabulary and task.image:
            raise UsageError(
                f"{self.name} takes token ids, and {self.config.dataset} has images. Use a text or arrays, or time it "
                "with `synthetic` and no --dataset."
            )
        tried = self._shortened(batch) if task.kind == "language" or (self.is_free and vocabulary) else batch
        completed = None
        for training in (False,) if self.config.mode == "eval" else (False, True):
            self.training = training
            (main, outputs), *others = self._tensors(tried, {}).items()
            self._check_main_output(task, main, outputs, dict(others))
            shape = outputs.shape[1:] if tried is batch else (batch.shape[1], outputs.shape[-1])
            found = _fitted_task(self.config, task, shape, vocabulary, free=self.is_free)
            if found != (completed := completed or found):
                raise UsageError(f"{self.name} returns one shape in training mode, and another in evaluation.")
            self._check_probabilities(found, tried, outputs)
            self._check_causal(found, tried.shape[1])
        heads = [
            name for name, other in others if self.returns_only_heads or other.shape == outputs.shape or "loss" in name
        ]
        if heads and self.training:
            warn("outputs-left-out", f"Only the model's output `{main}` enters the loss, and not: {', '.join(heads)}.")
        return found

    def _tensors(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> Arrays:
        mode = " in training mode" if self.training else ""
        with refusing_errors(f"{self.name} cannot take inputs of shape {batch.shape[1:]} as its one argument{mode}"):
            return self.call(batch, replaced)

    def _outputs(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> np.ndarray:
        return next(iter(self._tensors(batch, replaced).values()))

    def _shortened(self, ids: np.ndarray) -> np.ndarray:
        """Return shorter sequences if the model takes them, as the logits of whole ones take gigabytes."""
        if ids.ndim == 2 and ids.shape[1] > SHORT_SEQUENCE:
            with suppress(UsageError):  # it takes only its full length
                if self._outputs(ids[:, :SHORT_SEQUENCE], {}).shape[1:-1] == (SHORT_SEQUENCE,):
                    return ids[:, :SHORT_SEQUENCE]
        return ids

    def _check_main_output(self, task: Task, main: str, outputs: np.ndarray, others: Arrays) -> None:
        """Refuse outputs that are not a batch, or that look like features beside the real logits."""
        if outputs.shape[:1] != (2,):
            raise UsageError(f"{self.name} returns shape {outputs.shape} for two examples. Return a row for each.")
        if (
            self.returns_only_heads
            and main.isdecimal()
            and any(each.shape != outputs.shape for each in others.values())
        ):
            raise UsageError(f"{self.name} returns several unlike tensors. Return one, or name the main one `logits`.")
        fits = [
            name for name, other in others.items() if other.ndim == outputs.ndim and other.shape[-1] == task.outputs
        ]
        if fits and outputs.shape[-1] != task.outputs and main != "logits":
            raise UsageError(
                f"{self.name} returns several tensors, and it is `{fits[0]}` that fits the data. "
                "Put the logits first, or name them `logits`."
            )

    def _check_probabilities(self, task: Task, batch: np.ndarray, outputs: np.ndarray) -> None:
        """Refuse probabilities that would be read as logits, and the reverse."""
        name, declared = self.name, self.config.outputs
        if task.loss not in ("softmax", "sigmoid"):
            if declared != "logits":
                raise UsageError("--outputs probabilities is for a cross-entropy loss. Leave it out.")
            return
        independent = task.multi_label or outputs.ndim == 1 or outputs.shape[-1] == 1
        in_range = bool(((outputs >= 0) & (outputs <= 1)).all())
        sums_to_one = in_range and outputs.ndim > 1 and bool((abs(outputs.sum(axis=-1) - 1) < 5e-3).all())
        twice = declared == "logits" and (sums_to_one or (in_range and self._squashes(batch)))
        unfit = declared == "probabilities" and not (in_range if independent else sums_to_one)
        if self.training and (twice or unfit):  # evaluation mode has passed
            raise UsageError(f"{name} returns probabilities in one mode and logits in the other. Return logits.")
        if twice:
            raise UsageError(
                f"{name} returns probabilities, which would be squashed twice. Add --outputs probabilities."
            )
        if unfit:
            need = "lie between 0 and 1" if independent else "are positive and sum to 1"
            raise UsageError(f"--outputs probabilities needs outputs that {need}; those of {name} do not.")

    def _squashes(self, batch: np.ndarray) -> bool:
        """Tell whether the outputs lie between 0 and 1 whatever the weights, as only probabilities do."""
        normal, weights = np.random.default_rng(0).standard_normal, self.weights()
        is_silent = True  # made-up zeros stay zeros in a model without biases, which shows nothing
        for _ in range(_REDRAWS):
            redrawn = {
                place: weight * np.sign(normal(weight.shape, np.float32))
                + (2 * normal(weight.shape, np.float32) if weight.ndim < 2 else 0)
                for place, weight in weights.items()
            }
            outputs = self._outputs(batch, redrawn)
            if ((outputs < 0) | (outputs > 1)).any():
                return False
            is_silent = is_silent and not outputs.any()
        return not is_silent

    def _check_causal(self, task: Task, length: int) -> None:
        """Refuse a next-token model whose outputs change with later tokens, which it could copy."""
        if task.kind != "language" or task.token_targets == "other" or self.config.mode == "synthetic" or length < 2:
            return
        random = np.random.default_rng(0)
        vocabulary = max(min(task.example.vocabulary or task.outputs, task.outputs), 2)
        ids = random.integers(1, vocabulary, size=(2, length))  # 0 is often padding
        noise = {  # in place of weights that start at zero, which would hide a path
            place: 0.1 * random.standard_normal(weight.shape, np.float32)
            for place, weight in self.weights().items()
            if not weight.any()
        }
        logits = self._outputs(ids, noise)
        for first in {1, length // 2 + (length > 2), length - 1}:
            changed = np.concatenate([ids[:, :first], (ids[:, first:] + 1) % vocabulary], axis=1)
            if np.abs(self._outputs(changed, noise) - logits)[:, :first].max() > _ROUNDING * np.abs(logits).max():
                raise UsageError(
                    f"{self.name} is not causal: its outputs depend on later tokens, so it would see each token that "
                    "it must predict. Mask its attention (in transformers, set is_decoder), or use a decoder."
                )


def _fitted_task(config: RunConfig, task: Task, found: tuple[int, ...], vocabulary: int | None, *, free: bool) -> Task:
    """Return the task as `found`, the shape of one example's outputs, completes it; or refuse a misfit."""
    found, inputs = found or (1,), replace(task.example, vocabulary=vocabulary or task.example.vocabulary)
    if free and vocabulary and found[:-1] == inputs.shape:
        task = Task(kind="language", targets=ArraySpec(inputs.shape, "int64"))
    elif free and found == (1,):  # a softmax over one output is always 1, and its loss 0
        task = replace(task, targets=ArraySpec((1,), "uint8"), loss="sigmoid")
    task = replace(task, inputs=inputs)
    if task.kind == "custom":
        return task
    leading, classes = inputs.shape if task.kind == "language" else (), task.targets.shape == ()
    # A vocabulary is often padded, and the first batches of a custom pipeline may lack the last classes.
    may_have_more = task.kind == "language" or (classes and not task.class_names)
    binary = classes and found == (1,) and task.outputs == 2
    enough = found[-1] >= task.outputs if may_have_more else task.outputs in (0, found[-1])
    if found[:-1] != leading or not (enough or binary):
        needed = ", ".join(map(str, [*leading, task.outputs or "n"])) + ("" if leading else ",")
        raise UsageError(f"{config.model} returns shape {found} for an example, but the data needs ({needed}).")
    if task.kind == "language" and (vocabulary or task.outputs) < task.outputs:
        raise UsageError(f"{config.model} knows {vocabulary:,} tokens, and the text has {task.outputs:,}.")
    return replace(task, one_logit=True) if binary else replace(task, outputs=found[-1])


def custom_loss(config: RunConfig, first: str) -> Callable[[Any, Any], Any] | None:
    """Return the custom loss as a function of (outputs, targets), or None if the run has none.

    Its parameters' names tell which is which. Failing that, it takes `first` first, as the engine's own losses do.
    """
    if not (file := custom.parse_loss(config.loss)):
        return None
    with refusing_errors(f"Cannot load the loss {file}"):
        function = file.load_function()
        roles = [_ROLES.get(name) for name in inspect.signature(function).parameters][:2]
    if len(roles) == 2 and any(roles):
        first = roles[0] or ("targets" if roles[1] == "outputs" else "outputs")
    return function if first == "outputs" else lambda outputs, targets: function(targets, outputs)
