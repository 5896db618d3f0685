"""Turn facts about a machine into doctor's findings. Each has a state, what was seen, and a fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from msgspec import Struct

from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES, EngineSpec, Installation
from gpubench.machine_info import Gpu, Machine
from gpubench.makers import AMD, NVIDIA, Maker
from gpubench.protocol import NCCL_FIX
from gpubench.result import Failure
from gpubench.storage.scrubbing import scrub
from gpubench.system.amd import ACCESS_FIX
from gpubench.system.cuda_paths import capabilities_in, clashing_libraries
from gpubench.system.gpus import Inventory, describe_visible, names
from gpubench.system.monitor.summary import QUOTA_FIX, quota_problem
from gpubench.system.nvml import REINSTALL_DRIVER

State = Literal["ok", "note", "warning", "failed"]

OLDEST_DRIVERS = {12: (525, 60, 13), 13: (580, 65, 6)}  # by CUDA's major version
_COMPILER_FILES = re.compile(r"libdevice|ptxas|nvlink", re.IGNORECASE)
_UNSEEN_BY_ROCM = f"See whether `rocminfo` lists the cards. {ACCESS_FIX}"
_NO_DEVICES = "See that any card has free memory, and that the loopback interface is up."
_REINSTALL = "Reinstall the engine in a fresh virtual environment."
_ERROR_LINE = re.compile(r"dlopen|cuInit|CUDA_ERROR|CUDA initialization|HIP error|Ignoring visible gpu|Error:")


class Finding(Struct, frozen=True):
    code: str
    state: State
    seen: str
    fix: str | None = None


@dataclass(frozen=True)
class Facts:
    inventory: Inventory
    chosen: Sequence[Gpu] = ()
    probe: Mapping[str, Any] = field(default_factory=dict)  # what a worker on `chosen` reported
    installation: Installation = field(default_factory=Installation)
    machine: Machine = field(default_factory=Machine)
    refusal: str | None = None  # why the GPUs that were asked for could not be chosen
    engine: str = RunConfig.engine
    clashing: Sequence[str] = ()  # the libraries that pip has installed for two versions of CUDA

    @property
    def spec(self) -> EngineSpec:
        return ENGINES[self.engine]

    @property
    def build(self) -> Mapping[str, Any]:
        return self.probe.get("build") or {}

    @property
    def maker(self) -> Maker:
        return self.inventory.maker

    @property
    def platform(self) -> str:
        """What the framework was built for: "CUDA", "ROCm" or "CPU-only"."""
        version = self.probe.get(self.engine) or ""
        is_rocm = self.build.get("is_rocm_build") or self.build.get("hip_version") or "rocm" in version
        return "ROCm" if is_rocm else "CUDA" if self.probe.get("cuda_build") else "CPU-only"

    @property
    def wrong_build(self) -> bool:
        """Whether the framework is known not to be built for this machine's kind of card."""
        return "cuda_build" in self.probe and self.platform != self.maker.platform

    @property
    def checks(self) -> Mapping[str, str | None]:
        return self.probe.get("checks") or {}

    @property
    def all_seen(self) -> bool:
        return len(self.probe.get("gpus") or []) >= len(self.chosen)

    @property
    def log_hint(self) -> str:
        """A sentence with the last error in the worker's log, or nothing."""
        lines = [line for line in (self.probe.get("log_tail") or "").splitlines() if _ERROR_LINE.search(line)]
        return f" Its log says: {_shorten(lines[-1])}" if lines else ""

    def error_of(self, check: str) -> str | None:
        """Return how a check, or the "start" before all checks, failed: an exception, or the worker's death or hang."""
        if self.checks.get(check) is not None:
            return _shorten(self.checks[check])
        stage = self.probe.get("stage")
        ended_in = stage if stage in ("operations", self.spec.compile_setting, "all_reduce") else "start"
        return _shorten(self.probe["error"]) + self.log_hint if self.probe.get("error") and ended_in == check else None


def examined(facts: Facts, env: Mapping[str, str]) -> Facts:
    """Return the facts, with what the installed packages add to them."""
    found = facts.spec.installation(env, [gpu.uuid for gpu in facts.chosen], facts.build)
    return replace(facts, installation=found, probe=facts.probe or found.probe, clashing=clashing_libraries())


def findings(facts: Facts) -> list[Finding]:
    """Return the findings of every check that applies to this machine."""
    found = [*_host(facts), *_driver(facts), *_visibility(facts), *_framework(facts)]
    if facts.chosen and not facts.wrong_build:
        found += [*_libraries(facts), *_built_for(facts)]
    if facts.all_seen:  # else the checks ran on some other device
        found += [*_operations(facts), *_compiler(facts), *_all_reduce(facts)]
    if any(finding.state == "failed" for finding in found):
        return found
    if not facts.all_seen and not facts.probe.get("error"):
        seen = f"{facts.spec.title} does not use all of {names(facts.chosen)}.{facts.log_hint}"
        fix = _UNSEEN_BY_ROCM if facts.maker is AMD else facts.spec.fixes.unseen_gpu
        found.append(Finding("gpus-unusable", "failed", seen, fix))
    elif facts.refusal:
        found.append(Finding("gpus-missing", "failed", facts.refusal, "Ask for GPUs that are visible."))
    return found


def explain_failure(
    failure: Failure, inventory: Inventory, env: Mapping[str, str], engine: str = RunConfig.engine
) -> str:
    """Return advice for a worker's device error. The installation is examined only if a GPU was not seen."""
    facts = Facts(inventory, inventory.visible, engine=engine)
    command = "gpubench doctor" if engine == RunConfig.engine else f"gpubench doctor --engine {engine}"
    if failure.cause == "gpus-unseen":
        advice = [f"{one.seen} {one.fix}" for one in findings(examined(facts, env)) if one.state == "failed"]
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
    cuda_major = (*_version_numbers(facts.build.get("cuda_version")), 12)[0]  # 12 where the build does not say
    inventory, problem = facts.inventory, facts.inventory.problem
    oldest = OLDEST_DRIVERS.get(cuda_major, ()) if facts.maker is NVIDIA else ()
    state: State = "failed" if facts.chosen or facts.refusal else "warning"
    if problem:
        is_plain_cpu_host = problem.code in ("no-driver", "no-gpu") and not facts.refusal
        yield Finding(problem.code, "note" if is_plain_cpu_host else state, problem.message, problem.fix)
    elif () < _version_numbers(inventory.driver) < oldest:
        # A compatibility package can make an old driver work, so fail only if the framework missed a GPU.
        other_way = ", or a PyTorch built for CUDA 12" if cuda_major > 12 else ""
        fix = f"Install driver {'.'.join(map(str, oldest))} or later{other_way}."
        seen = f"Driver {inventory.driver} is older than CUDA {cuda_major} needs."
        yield Finding("driver-too-old", "warning" if facts.all_seen else state, seen, fix)
    else:
        yield Finding("driver", "ok", f"Driver {inventory.driver} shows {names(inventory.cards)}.")


def _visibility(facts: Facts) -> Iterator[Finding]:
    inventory, maker, variable = facts.inventory, facts.maker, facts.inventory.variable
    for notice in inventory.notices:
        yield Finding(notice.code, "warning", notice.message, f"Look at {maker.cards}, {variable} and `dmesg`.")
    if len(inventory.visible) < len(inventory.cards) and not inventory.problem:
        state: State = "note" if inventory.visible else "failed" if facts.refusal else "warning"
        fix = f"Name the one to use in {variable}" if inventory.mask is None else f"Run `unset {variable}`"
        yield Finding("gpus-hidden", state, describe_visible(inventory), f"{fix}; {maker.cards} lists the cards.")


def _framework(facts: Facts) -> Iterator[Finding]:
    if facts.clashing and facts.maker is NVIDIA:
        wheels = ", ".join(f"nvidia-{name}-cu12 and -cu13" for name in facts.clashing)
        seen = f"These wheels overwrite each other's files, so one engine loads the other's libraries: {wheels}."
        fix = "Make a new virtual environment for each engine: uninstalling one of a pair breaks the other."
        yield Finding("cuda-wheels-clash", "failed" if facts.chosen else "warning", seen, fix)
    probe, spec = facts.probe, facts.spec
    version, cuda = probe.get(facts.engine), facts.build.get("cuda_version")
    build = f"{spec.title} {version} is a {facts.platform}{f' {cuda}' if cuda else ''} build"
    if error := facts.error_of("start"):
        fix = _NO_DEVICES if version else f"See why with `python -c 'import {spec.packages[0]}'`. {_REINSTALL}"
        yield Finding(f"{facts.engine}-broken", "failed", f"{spec.title} did not start: {error}", fix)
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
    elif unloadable := facts.installation.unloadable:
        seen = f"{', '.join(unloadable)} will not load: {_shorten(next(iter(unloadable.values())))}"
        fix = REINSTALL_DRIVER if "libcuda.so.1" in unloadable else facts.spec.fixes.libraries
        yield Finding("cuda-library", "failed", seen, fix)


def _built_for(facts: Facts) -> Iterator[Finding]:
    """NVIDIA's code for one major version runs on all its minors. AMD's runs on one architecture alone."""
    listed, fixes = facts.build.get("cuda_compute_capabilities"), facts.spec.fixes
    architectures = re.findall(r"gfx[0-9a-f]+", str(listed))
    built = facts.installation.capabilities or capabilities_in(listed)
    state: State = "failed" if facts.error_of("operations") else "warning"
    for gpu in {gpu.name: gpu for gpu in facts.chosen}.values():
        if architectures and gpu.architecture and gpu.architecture not in architectures:
            seen = f"{gpu.name} is a {gpu.architecture}; {facts.spec.title} was built for {', '.join(architectures)}."
            yield Finding("card-not-built-for", state, seen, "Install a build for it, or leave it out with --gpu-ids.")
        elif built and (numbers := _version_numbers(gpu.compute_capability)):
            span = "this {} was built for {}.{} to {}.{}".format(facts.spec.title, *built[0], *built[-1])
            seen = f"{gpu.name} has compute capability {gpu.compute_capability}; {span}."
            if numbers < built[0]:
                yield Finding("card-too-old", "failed", seen, fixes.old_card)
            elif numbers[0] > built[-1][0]:
                yield Finding("card-too-new", state, seen, fixes.new_card)


def _operations(facts: Facts) -> Iterator[Finding]:
    where = "each GPU" if facts.chosen else "the CPU"
    if error := facts.error_of("operations"):
        fix = f"See in {facts.maker.status} that the card has free memory. {_REINSTALL}" if facts.chosen else _REINSTALL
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
    if error := facts.error_of("all_reduce"):
        on_gpus = f"{NCCL_FIX}{facts.spec.fixes.all_reduce} If NCCL will not load: {facts.spec.fixes.libraries}"
        fix = on_gpus if facts.chosen else f"Use one replica. {_REINSTALL}"
        yield Finding("all-reduce", "failed", f"An all-reduce of known values failed: {error}", fix)
    elif "all_reduce" in facts.checks:
        yield Finding("all-reduce", "ok", "An all-reduce of known values gives the right sum.")


def _shorten(text: object) -> str:
    """Return an error's text on one line of about 400 characters at most, without credentials."""
    words = " ".join(scrub(str(text)).split()).rstrip(".")
    return f"{words[:200]} ... {words[-200:]}." if len(words) > 400 else f"{words}."


def _version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version or "")))
