"""Find the logits in what a model returns: a tensor, an object or mapping with `logits`, or a tuple."""

from collections.abc import Mapping
from typing import Any, TypeVar

from gpubench.errors import UsageError

T = TypeVar("T")
_MAIN_NAMES = ("logits", "out")  # as transformers and torchvision call them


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
