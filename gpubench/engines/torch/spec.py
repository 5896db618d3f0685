"""PyTorch's facts and tuning rules. This module imports no framework."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from gpubench.config import RunConfig
from gpubench.engine_specs import EngineSpec, Fixes, Installation, StepFacts, Tuning
from gpubench.system.cgroups import read_text


class _PyTorch(EngineSpec):
    title = "PyTorch"
    install = "pip install 'torch>=2.11'"
    packages, libraries = ("torch",), ("timm", "transformers", "peft")
    import_prefixes = (*packages, *libraries, "lightning", "pytorch")
    makers = ("NVIDIA", "AMD")
    process_per_replica = True
    capabilities = (*EngineSpec.capabilities, "tracing")
    pipelines = ("packed", "pillow", "python")
    file_pipeline = shard_pipeline = "pillow"
    compile_setting, compiler = "compile", "torch.compile"
    other_cpu_products = ("fp32-onednn",)  # convolutions and a whole step use oneDNN, and `torch.mm` MKL
    instead = {
        "xla": "Use --compile.",
        "eager": "Leave it out: PyTorch is eager unless it is given --compile.",
        "inter_op_threads": "Use --intra-op-threads.",
        "log_placement": "Use --profile A:B to see where operations run.",
        "all_reduce": "Leave it out: PyTorch uses NCCL on GPUs and Gloo on the CPU.",
    }
    fixes = Fixes(
        cpu_build="Run `pip uninstall torch`, then install a build with CUDA.",
        rocm_build="Install PyTorch's build for your version of ROCm: pytorch.org gives the command.",
        unseen_gpu="`python -c 'import torch; torch.cuda.init()'` says why. Take any other CUDA off LD_LIBRARY_PATH.",
        compiler="torch.compile needs a C and a C++ compiler, Python's headers and, on a GPU, the triton package. "
        "Install them, or use --no-compile.",
    )

    def defaults(self, step: StepFacts, settings: Mapping[str, Any]) -> dict[str, Any]:
        # Each replica is a process, and each would otherwise start a thread for every core.
        processes = step.devices.replicas // step.devices.workers * settings.get("local_workers", 1) * step.commands
        cores = max(1, step.cores // processes)
        return {
            "intra_op_threads": 1 if (step.devices.kind, step.kind) == ("cpu", "tiny") else cores,
            "parallel_calls": min(cores, 64),
            "onednn": True,
            "compile": step.repays_compiling and _can_compile_whole_step(step, settings),
            # A custom module runs as it was written: the common `x.view(len(x), -1)` fails on channels-last.
            "data_format": "channels_first" if step.model_kind == "file" else "channels_last",
        }

    def tuning(self, step: StepFacts, config: RunConfig, requested: Mapping[str, Any]) -> Tuning:
        on_gpu = step.devices.kind == "gpu"
        library = "nccl" if on_gpu else "gloo"
        return Tuning(
            all_reduce=library if step.devices.replicas > 1 else None,
            keep_memory=not on_gpu or None,
            whole_step=(config.compile and _can_compile_whole_step(step, vars(config))) or None,
        )

    def installation(self, env: Mapping[str, str], uuids: Sequence[str], build: Mapping[str, Any]) -> Installation:
        with suppress(metadata.PackageNotFoundError):
            wheel = metadata.distribution("torch")
            source = read_text(Path(str(wheel.locate_file("torch/version.py"))))
            if cuda := re.search(r"^cuda\b[^=\n]*= *(?:None|['\"]([0-9.]+))", source, re.MULTILINE):
                hip = re.search(r"^hip\b[^=\n]*= *['\"]([0-9.]+)", source, re.MULTILINE)
                built = {"cuda_version": cuda[1], "hip_version": hip and hip[1]}
                return Installation(probe={"torch": wheel.version, "cuda_build": bool(cuda[1]), "build": built})
        return Installation()


def _can_compile_whole_step(step: StepFacts, settings: Mapping[str, Any]) -> bool:
    """Tell whether the step can be one graph: no gradients to sum, no loss scale, and none of the user's code."""
    return step.is_lone_cpu_update(settings) and settings["precision"] == "fp32" and step.is_plain


SPEC = _PyTorch()
