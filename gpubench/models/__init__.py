"""What `--model` names: a built-in family, a file of the user's, or a library's model.

Each module of `families` lists some families as its `FAMILIES`.
"""

import importlib
import pkgutil
import re
from dataclasses import dataclass
from functools import cache

from gpubench.config import RunConfig
from gpubench.dataset_info import Task
from gpubench.errors import UsageError, unknown_name
from gpubench.models import custom, families
from gpubench.models.family import Architecture, Family
from gpubench.models.graph import Kit, Layer

# The prefixes of --model, each with the package that has such models and the engine that runs them.
LIBRARIES = {"keras": ("keras", "tensorflow"), "timm": ("timm", "torch"), "hf": ("transformers", "torch")}
BLOCK_FLAGS = ("shard", "recompute", "lora")  # the settings that treat each of a transformer's blocks apart


@dataclass(frozen=True)
class ModelSource:
    kind: str  # "built-in", "file", or a key of LIBRARIES
    name: str  # without a library's prefix
    family: Family | None = None
    file: custom.CustomFile | None = None
    package: str | None = None  # that must be installed
    engine: str | None = None  # the only one that can run it, where the name tells

    @property
    def layered(self) -> bool:
        """Whether it is a list of layers that any engine builds."""
        return self.family is not None and self.family.body is not None

    @property
    def is_language(self) -> bool:
        """Whether the name alone shows a language model."""
        return self.kind == "hf" or bool(self.family and self.family.language)

    @property
    def has_blocks(self) -> bool:
        """Whether it is a transformer whose blocks can be sharded, recomputed and adapted."""
        return self.kind == "hf" or bool(self.family and self.family.is_transformer)

    def runs_by_blocks(self, config: RunConfig) -> bool:
        """Whether the run treats each block apart. It then also compiles a block once, and not the whole model."""
        return any(getattr(config, name) for name in BLOCK_FLAGS) or bool(self.family and self.family.decoder)

    def identity(self) -> str:
        """Return the name by which results know it: for a file, one made from its contents."""
        return self.name if self.family else self.file.identity() if self.file else f"{self.kind}:{self.name}"


def parse(model: str) -> ModelSource:
    prefix, colon, name = model.partition(":")
    if colon and prefix in LIBRARIES:
        if not name:
            raise UsageError(f"--model {model} needs a name after the colon.")
        return ModelSource(prefix, name, None, None, *LIBRARIES[prefix])
    if file := custom.parse(model):
        return ModelSource("file", str(file), None, file, *(LIBRARIES["keras"] if file.function is None else ()))
    family, _ = find(model)
    return ModelSource("built-in", model, family, engine=family.engine)


@cache
def all_families() -> list[Family]:
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return [family for module in modules for family in importlib.import_module(module.name).FAMILIES]


def find(name: str) -> tuple[Family, int | None]:
    """Return the family that `name` belongs to, and the depth that the name gives."""
    for family in all_families():
        if family.check_depth is None:
            if name == family.name:
                return family, None
        elif match := re.fullmatch(family.name[:-1] + r"([1-9]\d{0,3})", name):
            family.check_depth(int(match[1]))
            return family, int(match[1])
    examples = (family.name.replace("N", "50") for family in all_families())  # a depth that both ResNets have
    # Suggest only for a slip of a letter or two: bert-base is a library's model, not a misspelt vit-base.
    error = unknown_name("model", name, examples, least_likeness=max(0.6, 1 - 1.5 / max(len(name), 1)))
    raise UsageError(f"{error} For a library's model, write hf:{name}, timm:{name} or keras:NAME.")


def layers_of(name: str, version: int, task: Task) -> list[Layer]:
    """Return a built-in model's layers, from its input to its head."""
    (family, depth), kit = find(name), Kit(task.example.shape)
    assert family.body is not None
    features = family.body(kit, kit.layers[0], Architecture(depth or 0, version, task.outputs))
    if family.language:
        kit.tied_head(features)
    else:
        kit.head(features, task.outputs)
    return kit.layers
