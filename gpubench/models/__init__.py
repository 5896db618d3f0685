"""The model families. A module here that has a `FAMILY` is one."""

import importlib
import pkgutil
import re
from functools import cache

from gpubench.errors import unknown_name
from gpubench.models.base import Family

_NOT_FAMILIES = ("base", "layers", "own", "pretrained", "residual")


@cache
def families() -> list[Family]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name not in _NOT_FAMILIES)
    return [importlib.import_module(f"{__name__}.{name}").FAMILY for name in names]


def find(name: str) -> tuple[Family, int | None]:
    """The family that `name` belongs to, and the depth that the name gives."""
    for family in families():
        if family.check_depth is None:
            if name == family.name:
                return family, None
        elif match := re.fullmatch(family.name[:-1] + r"([1-9]\d{0,3})", name):
            family.check_depth(int(match[1]))
            return family, int(match[1])
    examples = (family.name.replace("N", "50") for family in families())  # a depth that both ResNets have
    raise unknown_name("model", name, examples)
