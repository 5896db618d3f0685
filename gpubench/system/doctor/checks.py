"""Turn facts about a machine into doctor's findings. Each has a state, what was seen, and a fix."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES
from gpubench.makers import AMD, NVIDIA
from gpubench.protocol import NCCL_FIX
from gpubench.result import Failure
from gpubench.system.amd import ACCESS_FIX
from gpubench.system.cuda_paths import capabilities_in, clashing_libraries
from gpubench.system.doctor.facts import Facts, Finding, State, failures, shorten, version_numbers
from gpubench.system.gpus import Inventory, describe_visible, names
from gpubench.system.monitor.summary import QUOTA_FIX, quota_problem
from gpubench.system.nvml import REINSTALL_DRIVER

OLDEST_DRIVERS = {12: (525, 60, 13), 13: (580, 65, 6)}  # by CUDA's major version
_COMPILER_FILES = re.compile(r"libdevice|ptxas|nvlink", re.IGNORECASE)
_UNSEEN_BY_ROCM = f"See whether `rocminfo` lists the cards. {ACCESS_FIX}"
_REINSTALL = "Reinstall {} in a fresh virtual environment."


def examined(facts: Facts, env: Mapping[str, str]) -> Facts:
    """Return the facts, with what the installed packages add to them."""
    found = facts.spec.installation(env, [gpu.uuid for gpu in facts.chosen], facts.build)
    return replace(facts, installation=found, probe=facts.probe or found.probe, clashing=clashing_libraries())


def findings(facts: Facts) -> list[Finding]:
    """Return the findings of every check that applies to this machine."""
    found = [*_host(facts), *_driver(facts), *_visibility(facts), *_clash(facts), *_framework(facts)]
    if facts.chosen and not facts.wrong_build:
        found += [*_libraries(facts), *_capabilities(facts), *_architectures(facts)]
    if not facts.all_seen and not facts.probe.get("error") and not failures(found):
        seen = f"{facts.spec.title} does not use all of {names(facts.chosen)}.{facts.log_hint}"
        fix = _UNSEEN_BY_ROCM if facts.maker is AMD else facts.spec.fixes.unseen_gpu
        found.append(Finding("gpus-unusable", "failed", seen, fix))
    if facts.all_seen:  # else the checks ran on some other device
        found += [*_operations(facts), *_compiler(facts), *_all_reduce(facts)]
    if facts.refusal and not failures(found):
        found.append(Finding("gpus-missing", "failed", facts.refusal, "Ask for GPUs that are visible."))
    return found


def explain_failure(
    failure: Failure, inventory: Inventory, env: Mapping[str, str], engine: str = RunConfig.engine
) -> str:
    """Return advice for a worker's device error. The installation is examined only if a GPU was not seen."""
    facts = Facts(inventory, inventory.visible, engine=engine)
    command = "gpubench doctor" if engine == RunConfig.engine else f"gpubench doctor --engine {engine}"
    if failure.cause == "gpus-unseen":
        advice = [f"{cause.seen} {cause.fix}" for cause in failures(findings(examined(facts, env)))]
        return " ".join([*advice, f"Run `{command}` for more, or use --gpus cpu."])
    if facts.spec.fixes.compiler_files and _COMPILER_FILES.search(failure.message):
        return facts.spec.fixes.compiler_files
    advice = [facts.spec.fixes.compiler] if failure.cause == facts.spec.compile_setting else []
    return " ".join([*advice, f"Run `{command}` for the cause."])


def _host(facts: Facts) -> Iterator[Finding]:
    machine = facts.machine
    if machine.cores:
        memory = min(filter(None, [machine.memory_bytes, machine.memory_limit_bytes]), default=0)
        yield Finding("host", "ok", f"{machine.cpu}, {machine.cores} cores, {memory / 2**30:.1f} GiB.")
        if seen := quota_problem(machine.cores, machine.cpu_quota):
            yield Finding("cpu-quota", "warning", seen, QUOTA_FIX)


def _driver(facts: Facts) -> Iterator[Finding]:
    cuda_major = (*version_numbers(facts.build.get("cuda_version")), 12)[0]  # 12 where the build does not say
    inventory, problem = facts.inventory, facts.inventory.problem
    oldest = OLDEST_DRIVERS.get(cuda_major, ()) if facts.maker is NVIDIA else ()
    state: State = "failed" if facts.chosen or facts.refusal else "warning"
    if problem:
        is_plain_cpu_host = problem.code in ("no-driver", "no-gpu") and not facts.refusal
        yield Finding(problem.code, "note" if is_plain_cpu_host else state, problem.message, problem.fix)
    elif () < version_numbers(inventory.driver) < oldest:
        # A compatibility package can make an old driver work, so fail only if the framework missed a GPU.
        other_way = ", or a PyTorch built for CUDA 12" if cuda_major > 12 else ""
        fix = f"Install driver {'.'.join(map(str, oldest))} or later{other_way}."
        seen = f"Driver {inventory.driver} is older than CUDA {cuda_major} needs."
        yield Finding("driver-too-old", "warning" if facts.all_seen else state, seen, fix)
    else:
        yield Finding("driver", "ok", f"Driver {inventory.driver} shows {names(inventory.cards)}.")


def _visibility(facts: Facts) -> Iterator[Finding]:
    inventory, maker, variable = facts.inventory, facts.maker, facts.inventory.variable
    fixes = {
        "visible-devices": f"Correct {variable}; {maker.cards} lists the cards.",
        "gpu-order": "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or choose cards by UUID.",
    }
    for notice in inventory.notices:
        fix = fixes.get(notice.code, f"Look at {maker.status} and `dmesg`.")
        yield Finding(notice.code, "warning", notice.message, fix)
    if len(inventory.visible) < len(inventory.cards) and not inventory.problem:
        state: State = "note" if inventory.visible else "failed" if facts.refusal else "warning"
        fix = f"Name the one to use in {variable}" if inventory.mask is None else f"Run `unset {variable}`"
        yield Finding("gpus-hidden", state, describe_visible(inventory), f"{fix}; {maker.cards} lists the cards.")


def _clash(facts: Facts) -> Iterator[Finding]:
    if facts.clashing and facts.maker is NVIDIA:
        wheels = ", ".join(f"nvidia-{name}-cu12 and -cu13" for name in facts.clashing)
        seen = f"These wheels overwrite each other's files, so one engine loads the other's libraries: {wheels}."
        fix = "Make a new virtual environment for each engine: uninstalling one of a pair breaks the other."
        yield Finding("cuda-wheels-clash", "failed" if facts.chosen else "warning", seen, fix)


def _framework(facts: Facts) -> Iterator[Finding]:
    probe, spec, broken = facts.probe, facts.spec, f"{facts.engine}-broken"
    version, cuda = probe.get(facts.engine), facts.build.get("cuda_version")
    build = f"{spec.title} {version} is a {facts.platform}{f' {cuda}' if cuda else ''} build"
    if facts.start_error and version:
        fix = f"See in {facts.maker.status} that any card has free memory, and that the loopback interface is up."
        yield Finding(broken, "failed", f"{spec.title} cannot use its devices: {facts.start_error}", fix)
    elif facts.start_error:
        fix = f"See why with `python -c 'import {spec.packages[0]}'`. {_REINSTALL.format(spec.title)}"
        yield Finding(broken, "failed", f"{spec.title} did not start: {facts.start_error}", fix)
    elif facts.wrong_build and facts.inventory.cards:
        fix = ENGINES["torch"].fixes.rocm_build if facts.maker is AMD else spec.fixes.cpu_build
        yield Finding("cpu-only-build", "failed" if facts.chosen else "warning", f"{build}.", fix)
    elif version:
        others = "".join(f"; {name.title()} {probe[name]}" for name in spec.packages[1:] if name in probe)
        yield Finding(facts.engine, "ok", f"{build}{others}.")


def _libraries(facts: Facts) -> Iterator[Finding]:
    if facts.all_seen:  # then the framework has found the libraries, wherever they are
        seen = f"{facts.spec.title} loads {facts.maker.platform} and sees {names(facts.chosen)}."
        yield Finding("cuda-libraries", "ok", seen)
        return
    unloadable = dict(facts.installation.unloadable)
    if error := unloadable.pop("libcuda.so.1", None):
        seen = f"The driver's libcuda.so.1 will not load: {shorten(error)}"
        yield Finding("cuda-library", "failed", seen, REINSTALL_DRIVER)
    if unloadable:
        seen = f"{', '.join(unloadable)} will not load: {shorten(next(iter(unloadable.values())))}"
        yield Finding("cuda-library", "failed", seen, f"{facts.spec.fixes.libraries} in gpubench's environment.")


def _capabilities(facts: Facts) -> Iterator[Finding]:
    if not (built := facts.installation.capabilities or capabilities_in(facts.build.get("cuda_compute_capabilities"))):
        return
    span = "this {} was built for {}.{} to {}.{}".format(facts.spec.title, *built[0], *built[-1])
    for name, capability in dict.fromkeys((gpu.name, gpu.compute_capability) for gpu in facts.chosen):
        numbers, seen = version_numbers(capability), f"{name} has compute capability {capability}; {span}."
        if numbers and numbers < built[0]:
            yield Finding("card-too-old", "failed", seen, facts.spec.fixes.old_card)
        elif numbers and numbers[0] > built[-1][0]:  # code for one major version runs on all its minors
            state: State = "failed" if facts.error_of("operations") else "warning"
            yield Finding("card-too-new", state, seen, facts.spec.fixes.new_card)


def _architectures(facts: Facts) -> Iterator[Finding]:
    """Code for one of AMD's architectures runs on no other, unless the user has the card pose as that one."""
    built = re.findall(r"gfx[0-9a-f]+", str(facts.build.get("cuda_compute_capabilities")))
    for name, architecture in dict.fromkeys((gpu.name, gpu.architecture) for gpu in facts.chosen):
        if built and architecture and architecture not in built:
            seen = f"{name} is a {architecture}; this {facts.spec.title} was built for {', '.join(built)}."
            state: State = "failed" if facts.error_of("operations") else "warning"
            yield Finding("card-not-built-for", state, seen, "Install a build for it, or leave it out with --gpu-ids.")


def _operations(facts: Facts) -> Iterator[Finding]:
    where, reinstall = "each GPU" if facts.chosen else "the CPU", _REINSTALL.format(facts.spec.title)
    if error := facts.error_of("operations"):
        fix = f"See in {facts.maker.status} that the card has free memory. {reinstall}" if facts.chosen else reinstall
        yield Finding("operations", "failed", f"Real operations do not run on {where}: {error}", fix)
    elif "operations" in facts.checks:
        yield Finding("operations", "ok", f"Real operations run on {where}.")


def _compiler(facts: Facts) -> Iterator[Finding]:
    spec, check, missing = facts.spec, facts.spec.compile_setting, facts.installation.missing_compiler_files
    error, needed = facts.error_of(check), bool(facts.chosen) and spec.compiles_on_gpus
    if error and needed and (missing or _COMPILER_FILES.search(error)):
        seen = f"{spec.compiler} cannot find or use {' and '.join(missing) or 'its compiler files'}: {error}"
        yield Finding(f"{check}-compiler-files", "failed", seen, spec.fixes.compiler_files)
    elif error:  # it fails if runs compile by default, or if the worker died here and never tried the all-reduce
        state: State = "failed" if needed or check not in facts.checks else "warning"
        yield Finding(check, state, f"{spec.compiler} does not work: {error}", spec.fixes.compiler)
    elif check in facts.checks and "libdevice" in missing:  # it is opened only for a function that needs it
        seen = f"{spec.compiler} compiles a small function, but libdevice, which a training step needs, was not found."
        yield Finding(f"{check}-compiler-files", "warning", seen, spec.fixes.compiler_files)
    elif check in facts.checks:
        yield Finding(check, "ok", f"{spec.compiler} compiles and runs a function.")


def _all_reduce(facts: Facts) -> Iterator[Finding]:
    fixes = facts.spec.fixes
    if error := facts.error_of("all_reduce"):
        fix = NCCL_FIX + fixes.all_reduce if facts.chosen else f"Use one replica. {_REINSTALL.format(facts.spec.title)}"
        if nccl := facts.installation.nccl_error:
            fix = f"{fixes.libraries}, as libnccl.so.2 will not load: {shorten(nccl)}"
        yield Finding("all-reduce", "failed", f"An all-reduce of known values failed: {error}", fix)
    elif "all_reduce" in facts.checks:
        yield Finding("all-reduce", "ok", "An all-reduce of known values gives the right sum.")
