"""TensorFlow's facts and tuning rules. This module imports no framework.

The CPU's rules come from measurements (docs/performance.md). The GPU's are TensorFlow's own defaults, plus XLA.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpubench.config import ProcessConfig, RunConfig
from gpubench.engine_specs import EngineSpec, Env, Fixes, Installation, StepFacts, Tuning
from gpubench.engines.tensorflow import installation
from gpubench.result import Devices
from gpubench.system.cuda_paths import worker_environment


class _TensorFlow(EngineSpec):
    title = "TensorFlow"
    install = "pip install tensorflow"
    packages = import_prefixes = ("tensorflow", "keras")
    unused_imports = ("pandas", "sklearn", "scipy", "matplotlib", "jax", "torch", "IPython", "tensorboard")
    process_per_replica = False
    listens_on_all_addresses = True
    obeys_isa_limit = False  # it goes by the processor, and hands oneDNN work that the limit forbids
    pipelines = ("packed", "tfdata", "tfrecord", "python")
    file_pipeline, shard_pipeline = "tfdata", "tfrecord"
    compile_setting, compiler = "xla", "XLA"
    instead = {
        "compile": "Use --xla.",
        "shard": "Use --engine torch, or --no-shard.",
        "recompute": "Use --engine torch, or --no-recompute.",
        "lora": "Use --engine torch, or --lora 0.",
    }
    compiles_on_gpus = True
    fixes = Fixes(
        cpu_build="Run `pip uninstall tensorflow-cpu tensorflow`, then `pip install 'tensorflow[and-cuda]'`.",
        libraries="Run `pip install 'tensorflow[and-cuda]'` in gpubench's environment.",
        unseen_gpu="It skips a small card beside a larger one (leave that out with --gpu-ids); "
        "else TF_CPP_MAX_VLOG_LEVEL=3 makes it log why.",
        old_card="Leave it out with --gpu-ids, or use a newer card.",
        new_card="Use a TensorFlow built for this card. Until then its kernels compile at first use, which "
        "can take half an hour or fail: set CUDA_CACHE_MAXSIZE=4294967296 and keep ~/.nv.",
        compiler="Check XLA_FLAGS and TF_XLA_FLAGS, or use --no-xla.",
        compiler_files="Run `pip install nvidia-cuda-nvcc-cu12`, or point XLA_FLAGS=--xla_gpu_cuda_data_dir=DIR at a "
        "CUDA toolkit. Meanwhile use --no-xla.",
        all_reduce=" Or try --all-reduce one-device.",
    )

    def defaults(self, step: StepFacts, settings: Mapping[str, Any]) -> dict[str, Any]:
        on_gpu, fp32 = step.devices.kind == "gpu", settings["precision"] == "fp32"
        xla_pays = on_gpu or (fp32 and _can_loop_in_xla(step, settings))
        xla = settings.get("xla", xla_pays and not settings.get("eager"))
        # cuDNN's fp32 kernels prefer channels first; tensor cores prefer last, and XLA picks for itself.
        channels_first = on_gpu and fp32 and not xla and (step.kind, step.model_kind) == ("convolutional", "built-in")
        threads = 1 if _is_tiny_on_cpu(step) else 0  # 0 is one per core
        return {
            "xla": xla,
            "onednn": not on_gpu and step.kind in ("convolutional", "transformer"),
            "intra_op_threads": threads,
            "inter_op_threads": threads,
            "data_format": "channels_first" if channels_first else "channels_last",
            "parallel_calls": min(step.cores, 64),
        }

    def tuning(self, step: StepFacts, config: RunConfig, requested: Mapping[str, Any]) -> Tuning:
        """The user's own environment variables outrank these rules."""
        on_gpu = step.devices.kind == "gpu"
        # The single-threaded executor would ignore both of these settings.
        single = _is_tiny_on_cpu(step) and requested.get("inter_op_threads", 1) == 1 and not config.eager
        # Left to itself, TensorFlow takes NCCL within a host but a slow gRPC ring across hosts.
        all_reduce = config.all_reduce.replace("auto", "nccl" if on_gpu else "ring")
        # Without it, cuDNN's half-precision batch norm transposes twice. XLA, which has its own, ignores it.
        persistent = os.environ.get("TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT", str(int(config.precision != "fp32")))
        return Tuning(
            all_reduce=all_reduce if step.devices.replicas > 1 else None,
            executor="SINGLE_THREADED_EXECUTOR" if single else "DEFAULT",
            xla_loop=(config.xla and _can_loop_in_xla(step, vars(config))) or None,
            keep_memory=(step.kind == "transformer" and not on_gpu) or None,
            # Threads of its own for each GPU, so that kernel launches never queue behind other work.
            gpu_thread_mode=os.environ.get("TF_GPU_THREAD_MODE", "gpu_private") if on_gpu else None,
            persistent_batch_norm=persistent.lower() in ("1", "true") if on_gpu else None,
        )

    def environment(self, env: Env, config: ProcessConfig, uuids: Sequence[str], cluster: Any) -> Env:
        env = worker_environment(env, uuids)
        env |= {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": str(int(config.onednn))}
        if self.compiles(config) and not uuids:  # left to itself, XLA uses half of AVX-512's width
            env["XLA_FLAGS"] = f"--xla_cpu_prefer_vector_width=512 {env.get('XLA_FLAGS', '')}".strip()
        dropped = {"TF_CONFIG", "TF_USE_LEGACY_KERAS"}
        if cluster:  # otherwise gRPC sends traffic between workers through the web proxy
            dropped |= {name for name in env if re.fullmatch(r"(https?|grpc)_proxy", name, re.I)}
        env = {name: value for name, value in env.items() if name not in dropped}
        return env | ({"TF_CONFIG": cluster.tf_config()} if cluster else {})

    def installation(self, env: Mapping[str, str], uuids: Sequence[str], build: Mapping[str, Any]) -> Installation:
        return installation.examine(env, uuids, build)

    def refusal(self, step: StepFacts, config: RunConfig) -> str | None:
        if step.model_kind != "built-in" and config.data_format != "channels_last":
            return "--data-format cannot change a custom model: its layers are used as they are."
        if not config.fused and (config.optimizer == "adamw" or config.clip_norm):
            return "TensorFlow has no plain form of adamw or of clipping here. Leave out --no-fused."
        if config.eager and config.xla:
            return "--eager runs without graphs, so it cannot go with --xla."
        return _all_reduce_refusal(config.all_reduce, step.devices) if step.devices.replicas > 1 else None


def _all_reduce_refusal(choice: str, devices: Devices) -> str | None:
    if choice == "ring" and devices.kind == "gpu" and devices.workers == 1:
        return "--all-reduce ring needs several workers: within one, TensorFlow would use NCCL all the same."
    if choice == "nccl" and devices.kind == "cpu":
        return "--all-reduce nccl needs GPUs. On the CPU use ring or one-device."
    if choice not in ("auto", "nccl", "ring") and devices.workers > 1:
        return f"--all-reduce {choice} works within one worker only. Use ring or nccl."
    if choice == "hierarchical" and (count := devices.replicas) % 2:
        return f"--all-reduce hierarchical silently leaves out the last of {count} replicas: it needs an even count."
    return None


def _is_tiny_on_cpu(step: StepFacts) -> bool:
    return (step.devices.kind, step.kind) == ("cpu", "tiny")


def _can_loop_in_xla(step: StepFacts, settings: Mapping[str, Any]) -> bool:
    """Tell whether XLA can run many training steps in one call, which is all that makes it pay on a CPU.

    Its convolutions are a hundred times slower within a loop, and on a GPU a loop's test would wait for the host.
    """
    return step.is_lone_cpu_update(settings) and step.kind != "convolutional" and step.input_is_ready


SPEC = _TensorFlow()
