"""What doctor has learned about a machine, and the form of its findings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from gpubench.config import RunConfig
from gpubench.engine_specs import ENGINES, EngineSpec, Installation
from gpubench.machine_info import Gpu, Machine
from gpubench.makers import Maker
from gpubench.storage.scrubbing import scrub
from gpubench.system.gpus import Inventory

State = Literal["ok", "note", "warning", "failed"]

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
        return f" Its log says: {shorten(lines[-1])}" if lines else ""

    @property
    def start_error(self) -> str | None:
        """How the worker failed before it reached its checks, or None."""
        checks = ("operations", self.spec.compile_setting, "all_reduce")
        failed_early = self.probe.get("error") and self.probe.get("stage") not in checks
        return shorten(self.probe["error"]) + self.log_hint if failed_early else None

    def error_of(self, check: str) -> str | None:
        """Return how a check failed (an exception, or the worker's death or hang), or None if it did not."""
        if self.checks.get(check) is not None:
            return shorten(self.checks[check])
        if self.probe.get("error") and self.probe.get("stage") == check:
            return shorten(self.probe["error"]) + self.log_hint
        return None


def failures(found: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in found if finding.state == "failed"]


def shorten(text: object) -> str:
    """Return an error's text on one line of about 400 characters at most, without credentials."""
    words = " ".join(scrub(str(text)).split()).rstrip(".")
    return f"{words[:200]} ... {words[-200:]}." if len(words) > 400 else f"{words}."


def version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version or "")))
