"""Fit gpubench to a device that computes nothing. Python imports this first in each process under `run`.

PyTorch's self-checks still do their work, but their wrong values are forgiven. If NULL_CUDA_LOG names a file,
each block of steps adds a line of JSON to it, with what the block asked of the device.
"""

import json
import os
import sys
from functools import wraps
from importlib.machinery import PathFinder
from pathlib import Path

# What `hardware` is told that each operation takes. The host's own times vary, which would make some cards look slow.
# No card is this quick, so the verdict is `unknown`.
KERNEL_SECONDS = 1e-4


def replace(owner, name):
    """Decorate a function that takes the place of `owner.name`, and gets the original as its first argument."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **options: function(original, *args, **options)))

    return install


def forgive_self_checks(selfcheck):
    @replace(selfcheck, "check_operations")
    def _(check, *args, **options):
        try:
            check(*args, **options)
        except selfcheck.DeviceError as error:
            if error.__cause__:  # the framework raised it, so it is not about values
                raise

    replace(selfcheck, "check_sum")(lambda *_: None)


def skip_self_checks(selfcheck):
    """TensorFlow's has a convolution, and its way into cuDNN is not imitated."""
    for name in ("check_operations", "check_sum"):
        replace(selfcheck, name)(lambda *args, **options: None)


def fit_kernels(kernels):
    kernels.MatrixProduct.first_wrong = property(lambda self: False, lambda self, wrong: None)
    for kernel in (kernels.MemoryPass, kernels.Copy):
        replace(kernel, "wrong")(lambda wrong, self: wrong(self) and False)

    @replace(kernels, "seconds_of")
    def _(seconds_of, run, times):
        run(1)
        return times * KERNEL_SECONDS


def fit_hardware_job(job):
    from msgspec import structs

    replace(job, "all_reduces")(lambda measure, *args: [structs.replace(each, wrong=False) for each in measure(*args)])

    @replace(job, "_load_for_a_second")
    def _(load, product, batch):
        load(product, batch)
        return product.work / KERNEL_SECONDS


def log_blocks(training):
    from null_device import counting

    @replace(training.TrainingWork, "run_block")
    def _(run_block, self, first_step, steps):
        with counting() as found:
            loss = run_block(self, first_step, steps)
        found |= {"rank": self._replicas.worker_index, "first_step": first_step, "steps": steps}
        with Path(os.environ["NULL_CUDA_LOG"]).open("a") as log:
            log.write(json.dumps(found) + "\n")
        return loss


PATCHES = {
    "gpubench.engines.torch.selfcheck": forgive_self_checks,
    "gpubench.engines.tensorflow.selfcheck": skip_self_checks,
    "gpubench.worker.kernels": fit_kernels,
    "gpubench.worker.jobs.hardware": fit_hardware_job,
}
if os.environ.get("NULL_CUDA_LOG"):
    PATCHES["gpubench.worker.training"] = log_blocks


class PatchOnImport:
    """Patches a module once it is loaded, so that no process imports more, or sooner, than it would anyway."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)

        @replace(spec.loader, "exec_module")
        def _(load, module):
            load(module)
            PATCHES[name](module)

        return spec


sys.meta_path.insert(0, PatchOnImport)
