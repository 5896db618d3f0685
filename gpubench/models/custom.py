"""Find, identify and run custom files: a model, an input pipeline or a loss. Only a worker runs them."""

import ast
import hashlib
import importlib.util
import inspect
import itertools
import re
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from gpubench.errors import UsageError
from gpubench.storage.folders import user_path

_SHAPE_NAMES = ("input_shape", "image_shape", "shape")
_CLASSES_NAMES = ("classes", "num_classes", "n_classes")
_MODULE_NUMBERS = itertools.count()


@dataclass(frozen=True)
class CustomFile:
    path: Path
    function: str | None  # None for a .keras file

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)

    @property
    def name(self) -> str:
        """The file's name and the function's, without the folder."""
        return Path(str(self)).name

    def identity(self) -> str:
        """Return a name made from the file's contents, which is the same wherever the file lies."""
        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error
        if self.function is None and not zipfile.is_zipfile(self.path):
            raise UsageError(f"{self.path} is damaged or is not a Keras 3 model: it is no zip archive.")
        return f"own-{digest}" + (f":{self.function}" if self.function else "")

    def imported_packages(self) -> set[str]:
        """Return the packages that the file imports, itself or through the files beside it. Nothing is run."""
        packages: set[str] = set()
        pending, seen = [self.path], set()
        while pending:
            seen.add(file := pending.pop())
            with suppress(OSError, SyntaxError, ValueError):  # running the file will report these
                for node in ast.walk(ast.parse(file.read_bytes())):
                    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                    for name in [node.module] if isinstance(node, ast.ImportFrom) and node.module else names:
                        beside = self.path.parent / f"{name.replace('.', '/')}.py"
                        if not beside.is_file():
                            packages.add(name.partition(".")[0])
                        elif beside not in seen:
                            pending.append(beside)
        return packages

    def load_function(self, module_name: str | None = None) -> Callable[..., Any]:
        """Run the file as a module of its package, with no command-line arguments, and return its function.

        The module stays in `sys.modules`, where `torch.compile` finds its globals, under a new name or the given one.
        """
        package = self.path.parent
        while (package / "__init__.py").is_file() and (package.parent / "__init__.py").is_file():
            package = package.parent
        if not (package / "__init__.py").is_file():  # a script finds its neighbours first, as under `python FILE`
            sys.path.insert(0, str(package))
        sys.path += [str(self.path.parent), str(package.parent), str(Path.cwd())]
        sys.argv[:] = [str(self.path)]
        module = ModuleType(module_name or f"gpubench_custom_{next(_MODULE_NUMBERS)}")
        module.__file__ = str(self.path)
        module.__package__ = ".".join(self.path.parent.relative_to(package.parent).parts)
        sys.modules[module.__name__] = module
        exec(compile(self.path.read_bytes(), self.path, "exec"), vars(module))
        function = getattr(module, self.function or "", None)
        if not callable(function):
            raise UsageError(f"{self.path} has no function {self.function}.")
        return function

    def build(self, shape: tuple[int, ...], classes: int) -> Any:
        """Call the function. A parameter is filled by its name if that tells, else by its place if it needs a value."""
        function, arguments = self.load_function(), {}
        for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            needed = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if name in _SHAPE_NAMES or name in _CLASSES_NAMES:
                arguments[name] = shape if name in _SHAPE_NAMES else classes
            elif place < 2 and needed:
                arguments[name] = shape if place == 0 else classes
        return function(**arguments)


def parse(name: str) -> CustomFile | None:
    """Read a model's name as FILE.keras or as a function, by default `build`. Return None for any other name."""
    if name.lower().endswith(".keras"):
        return CustomFile(user_path(name).absolute(), None)
    if name.lower().endswith((".h5", ".hdf5", ".pb", ".onnx", ".pt")):
        raise UsageError(f"Cannot load {name}: a custom model must be FILE.keras or FILE.py:function.")
    return parse_function(name, "build")


def parse_function(name: str, default: str) -> CustomFile | None:
    """Read FILE.py:function, FILE.py (its `default` function) or package.module:function; None for any other name."""
    if match := re.fullmatch(r"(.+\.py)(?::(\w+))?", name):
        return CustomFile(user_path(match[1]).absolute(), match[2] or default)
    if match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name):
        return CustomFile(_module_file(match[1]), match[2])
    return None


def parse_pipeline(dataset: str) -> CustomFile | None:
    return parse_function(dataset, "load")


def parse_loss(loss: str | None) -> CustomFile | None:
    return parse_function(loss or "", "loss")


def _module_file(module: str) -> Path:
    """Find a module's file, below the current folder or among the installed packages, without importing it."""
    top, *rest = module.split(".")
    roots = [Path.cwd() / top]
    if spec := importlib.util.find_spec(top):
        roots += map(Path, spec.submodule_search_locations or [(spec.origin or "").removesuffix(".py")])
    for stem in (root.joinpath(*rest) for root in roots):
        for file in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
            if file.is_file():
                return file
    raise UsageError(f"No module {module} is installed or below this folder. Give its path, as in FILE.py:build.")
