"""Put hooks around a framework's functions once the script has imported them. No hook can raise into the script."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

from .watch import watch


class Call:
    """A call of a hooked function. A hook may replace the arguments, and sees the result if there is one."""

    __slots__ = ("args", "kwargs", "result", "returned")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.returned = args, kwargs, False
        self.result: Any = None


Hook = Callable[[Call], Iterator[None]]  # a generator: the call is made where it yields, or after it has returned
Condition = Callable[[], bool]


def hooked(
    original: Any, hook: Hook, applies: Condition = watch.is_in_script, is_traced: Condition = lambda: False
) -> Any:
    """Return `original` with a hook around it. A compiler that traces the result finds only the original."""

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced() or not applies():
            return original(*args, **kwargs)
        call = Call(args, kwargs)
        halves = hook(call)
        _advance(halves)
        try:
            call.result, call.returned = original(*call.args, **call.kwargs), True
            return call.result
        finally:
            _advance(halves)

    return wrapper


def _advance(halves: Iterator[None]) -> None:
    try:
        if watch.active:
            next(halves, None)
    except Exception as error:
        watch.fail(error)


def patch(owner: Any, name: str, hook: Hook, *conditions: Condition) -> None:
    """Put a hook around a module's function or a class's method. `conditions` are those of `hooked`."""
    wrapper = hooked(getattr(owner, name), hook, *conditions)
    if isinstance(owner, ModuleType):  # pickle looks for a function there, and must find this very one
        wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)


def timed_as(part: str, *, in_call: bool = True) -> Hook:
    def hook(call: Call) -> Iterator[None]:
        previous = watch.switch(part, in_call)
        yield
        watch.switch(*previous)

    return hook


class _AfterImport:
    """An import hook that calls a function once a module has run, so that nothing is imported sooner than it was."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], None]] = {}
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.actions or name in self._asking:
            return None
        self._asking.add(name)  # another hook like this one may ask the finders in turn
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if action := self.actions.pop(module.__name__, None):
                    _apply(action, module)

            spec.loader.exec_module = load_and_patch
        return spec


def _apply(action: Callable[[Any], None], module: Any) -> None:
    try:
        action(module)
    except Exception as error:
        watch.fail(error)


_after_import = _AfterImport()


def on_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module when it has been imported, or now if it already is."""
    if name in sys.modules:
        _apply(action, sys.modules[name])
        return
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
    _after_import.actions[name] = action
