"""The data sets. A module here that has a `SPEC` is one; its name, with dashes, is the set's."""

import importlib
import pkgutil

from gpubench.datasets.base import DatasetSpec
from gpubench.errors import unknown_name


def names() -> list[str]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if name not in ("base", "readers"))


def spec(name: str) -> DatasetSpec:
    if name not in names():
        raise unknown_name("data set", name, names())
    found: DatasetSpec = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").SPEC
    return found
