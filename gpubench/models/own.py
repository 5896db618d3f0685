"""Name and identify the user's own model file, without loading it."""

import hashlib
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from gpubench.errors import UsageError


@dataclass(frozen=True)
class OwnModel:
    path: Path
    function: str | None  # None for a .keras file

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)

    def identity(self) -> str:
        """The same for the same contents, wherever the file lies."""
        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            raise UsageError(f"Cannot read the model {self.path}: {error.strerror}.") from error
        if self.function is None and not zipfile.is_zipfile(self.path):
            raise UsageError(f"{self.path} is damaged or is not a Keras 3 model: it is no zip archive.")
        return f"own-{digest}" + (f":{self.function}" if self.function else "")


def parse(name: str) -> OwnModel | None:
    """FILE.keras, FILE.py:function or FILE.py (whose function is `build`); None for any other name."""
    if name.lower().endswith(".keras"):
        return OwnModel(Path(name).expanduser().absolute(), None)
    if match := re.fullmatch(r"(.+\.py)(?::(\w+))?", name):
        return OwnModel(Path(match[1]).expanduser().absolute(), match[2] or "build")
    if name.lower().endswith((".h5", ".hdf5", ".pb", ".onnx", ".pt")):
        raise UsageError(f"Cannot load {name}: your own model must be FILE.keras or FILE.py:function.")
    return None
