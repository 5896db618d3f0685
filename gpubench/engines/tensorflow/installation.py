"""Find what the TensorFlow wheel needs for a GPU, and what of that is missing, without importing it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from gpubench.engine_specs import Installation
from gpubench.system import cuda_child
from gpubench.system.cgroups import read_text
from gpubench.system.cuda_paths import capabilities_in, missing_compiler_files, worker_environment

# TensorFlow ignores every GPU if one of these will not load.
REQUIRED_LIBRARIES = (
    "libcuda.so.1", "libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12",
    "libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12", "libcudnn.so.9",
)  # fmt: skip
_HEADER = "include/external/local_config_cuda/cuda/cuda/cuda_config.h"


def examine(env: Mapping[str, str], uuids: Sequence[str], build: Mapping[str, Any]) -> Installation:
    if not uuids:
        return Installation()
    worker, wheel = worker_environment(env, uuids), _wheel_folder()
    # Newer wheels leave their capabilities out of their build info, but keep them in a header.
    in_header = re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES (.*)", read_text(wheel / _HEADER) if wheel else "")
    return Installation(
        capabilities=capabilities_in(build.get("cuda_compute_capabilities") or in_header),
        unloadable={name: error for name in REQUIRED_LIBRARIES if (error := _load_error(name, worker, wheel))},
        missing_compiler_files=missing_compiler_files(worker),
    )


def _wheel_folder() -> Path | None:
    for name in ("tensorflow", "tf-nightly"):
        with suppress(metadata.PackageNotFoundError):
            return Path(str(metadata.distribution(name).locate_file("tensorflow")))
    return None


def _load_error(library: str, env: Mapping[str, str], wheel: Path | None) -> str | None:
    error: str | None = cuda_child.ask(env, "load", library).get("unanswered")
    # TensorFlow's install guide has people link the libraries into its own folder.
    if error and wheel and (wheel / library).exists():
        return cuda_child.ask(env, "load", str(wheel / library)).get("unanswered")
    return error
