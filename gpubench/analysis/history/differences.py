"""Find what differs between two sets of runs in settings, versions and hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpubench.analysis.history.series import model_file
from gpubench.config import SETTINGS, Is, settings_where
from gpubench.engine_specs import ENGINES
from gpubench.result import Result

# "tuning" is what gpubench chose by rule, "build" the framework's build, and "release" gpubench's own version.
Kind = Literal["setting", "tuning", "build", "data", "version", "release", "hardware"]
_Fact = tuple[Kind, str, Any]  # kind, name, value
_CATEGORIES = {"tuning": "setting", "build": "setting", "data": "setting", "release": "version"}

# Settings that do not affect a run's speed.
IGNORED = frozenset({*settings_where(Is.BOOKKEEPING), "seed", "lock_timeout"})
MODEL_FILE = "model file"
# Settings that only one engine has, and oneDNN, whose default is the engine's. Compiling still matters.
_OF_AN_ENGINE = {"onednn", *(name for name, setting in SETTINGS.items() if setting.engine)}
_OF_AN_ENGINE -= {spec.compile_setting for spec in ENGINES.values()}
_ENGINE = ("setting", "engine")


@dataclass(frozen=True)
class Difference:
    """One fact that differs. `a` and `b` list each side's values, and are None where a side has none."""

    kind: Kind
    name: str
    a: str | None
    b: str | None

    def shown(self) -> dict[str, str | None]:
        """Return it as tables and JSON give it, where the kinds are only setting, version and hardware."""
        return {**vars(self), "kind": _CATEGORIES.get(self.kind, self.kind)}


def _settings(run: Result) -> Iterator[_Fact]:
    ignored = IGNORED | {"weights"} if run.source_run else IGNORED  # it scored that run's weights, wherever they began
    yield from (("setting", name, value) for name, value in run.config.items() if name not in ignored)
    for name, value in run.tuning.items():
        if name not in run.config:
            yield "build" if name.endswith(("_version", "_git_hash")) else "tuning", f"tuning.{name}", value
    yield from (("setting", name, value) for name, value in run.machine.environment.items())
    yield "setting", MODEL_FILE, run.workload.model if model_file(run) is not None else None
    yield "data", "data fingerprint", run.data.fingerprint


def _versions(run: Result) -> Iterator[_Fact]:
    engine = run.config.get("engine")
    # A machine may have another engine's packages installed, which have no bearing on a run.
    unused = {name for other, spec in ENGINES.items() if other != engine for name in (*spec.packages, *spec.libraries)}
    for machine in (run.machine, *run.worker_machines):
        for name, value in (*machine.versions.items(), ("driver", machine.driver), ("platform", machine.platform)):
            if name not in unused:
                yield "release" if name == "gpubench" else "version", name, value


def _hardware(run: Result) -> Iterator[_Fact]:
    if run.devices:
        yield "hardware", "device", run.devices.name
        yield from (("hardware", name, getattr(run.devices, name)) for name in ("replicas", "workers"))
    for machine in (run.machine, *run.worker_machines):
        yield from (("hardware", name, getattr(machine, name)) for name in ("host", "cpu", "cores", "cpu_quota"))
        # Rounded, because the memory that the kernel reserves changes the total a little at each boot.
        yield "hardware", "memory", machine.memory_bytes and f"{machine.memory_bytes / 2**30:.0f} GiB"
    for gpu in run.machine.gpus:
        if run.devices and gpu.uuid in run.devices.uuids:
            for name in ("uuid", "memory_bytes", "power_limit_watts", "pcie_generation", "pcie_width"):
                yield "hardware", f"gpu.{name}", getattr(gpu, name)


def text_of(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):  # a default, which a stored result has as a list
        return str(list(value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _facts(runs: Sequence[Result]) -> dict[tuple[Kind, str], str]:
    values: dict[tuple[Kind, str], set[str]] = {}
    for run in runs:
        for kind, name, value in (*_versions(run), *_hardware(run), *_settings(run)):
            if value is not None and value != "":
                values.setdefault((kind, name), set()).add(text_of(value))
    return {key: ", ".join(sorted(texts)) for key, texts in values.items()}


def differences(a_runs: Sequence[Result], b_runs: Sequence[Result]) -> list[Difference]:
    """Return the facts that differ. A change of engine comes first, and hides the engine-specific ones."""
    a, b = _facts(a_runs), _facts(b_runs)
    found = {key: Difference(*key, a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)}
    if _ENGINE in found and _ENGINE in a and _ENGINE in b:
        return [found.pop(_ENGINE), *(change for change in found.values() if not _follows_from_engine(change))]
    return list(found.values())


def _follows_from_engine(change: Difference) -> bool:
    if change.kind == "version":
        return None in (change.a, change.b) and change.name not in ENGINES  # the frameworks' own versions stay
    return change.kind in ("tuning", "build") or change.name in _OF_AN_ENGINE


def mixed(runs: Sequence[Result]) -> dict[str, list[str]]:
    """Return the facts in which the successful runs differ from each other, each with its values."""
    each = [_facts([run]) for run in runs if run.status == "ok"]
    values = {key: {facts.get(key, "none") for facts in each} for key in {key: None for facts in each for key in facts}}
    return {name: sorted(found) for (_, name), found in values.items() if len(found) > 1}


def likely_cause(changes: Sequence[Difference]) -> str | None:
    """Return a sentence naming changes in gpubench itself as the likely cause of a change in throughput, or None."""
    ours = [change for change in changes if change.kind in ("tuning", "release")]
    kinds = {change.kind for change in changes}
    if any((change.kind, change.name) == _ENGINE for change in changes):
        return None
    # Tuning follows from the settings, the data and the hardware. If one of them changed, gpubench may not have.
    if not ours or ("release" not in kinds and kinds & {"setting", "data", "hardware"}):
        return None
    listed = "; ".join(f"{change.name} {change.a or 'unset'} to {change.b or 'unset'}" for change in ours)
    others = " The other changes listed may have a part in it." if len(ours) < len(changes) else ""
    return f"The likely cause is a change in how gpubench runs this workload: {listed}.{others}"
