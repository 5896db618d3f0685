"""Run, load and compare benchmarks from Python. docs/api.md is the manual.

These functions call the same code as the commands. They print nothing, work from any thread and import no framework.
"""

import os
import shlex
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
import msgspec

from gpubench import operations
from gpubench.analysis.compare.sides import Compared
from gpubench.analysis.hardware.changes import compare_reports
from gpubench.config import flag
from gpubench.errors import (
    DataError,
    DeviceError,
    GpubenchError,
    RunError,
    StoppedBySignal,
    UsageError,
    error_of,
    explained,
    unknown_name,
)
from gpubench.execution.observer import Observer
from gpubench.execution.sweep import estimate
from gpubench.execution.sweep.plan import open_sweep
from gpubench.execution.sweep.runner import no_cell_had_its_device
from gpubench.hardware_report import FAILING, HardwareReport
from gpubench.options import BURN_IN, SCRIPT_SETTINGS, Percent, Thresholds, settings_of
from gpubench.report.files import exports
from gpubench.report.files.compare import to_json
from gpubench.result import Failure, Result
from gpubench.storage import folders, hardware_reports
from gpubench.storage.runs.store import RunStore
from gpubench.storage.scrubbing import scrubbed

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "DataError", "DeviceError", "GpubenchError", "GpubenchWarning", "RunError", "UsageError", "compare", "load", "run",
]  # fmt: skip

_Name = str | os.PathLike[str]

# The commands that `run` knows, each with its flags that are not settings.
_COMMAND_FLAGS = {
    "train": ("resume",),
    "synthetic": (),
    "eval": ("run", "predictions"),
    "sweep": ("suite", "mode", "each_gpu", "resume", "dry_run"),
    "diagnose": ("script", *SCRIPT_SETTINGS),
    "hardware": ("burn_in", "full", "disk"),
}
_SWITCHES = ("each_gpu", "dry_run", "full")
_SINGLE_PLAN: dict[str, Callable[..., operations.RunOutcome]] = {
    "train": operations.train,
    "synthetic": operations.synthetic,
    "eval": operations.evaluate,
}


class GpubenchWarning(UserWarning):
    """A warning that belongs to no result, such as a stored run that could not be read."""


def run(command: str, **flags: Any) -> list[dict[str, Any]]:
    """Run `train`, `synthetic`, `eval`, `sweep`, `diagnose` or `hardware`; return its `--json` lines as dictionaries.

    Flags have underscores for hyphens, and None leaves one out. A run that fails is stored, and its error is raised.
    A failed gate, a failed cell of a sweep, or a slow or faulty device raises nothing: it shows in the results.
    """
    with _reporting() as observer:
        given = _checked_flags(command, flags)
        if command == "sweep":
            return _as_json(_sweep(given, observer))
        if command == "diagnose" and "script" not in given:
            return _as_json([operations.diagnose(given, observer)])
        if command == "hardware":
            return _as_json(_hardware(given, observer))
        arguments = {name: str(given.pop(name)) for name in ("resume", "run", "predictions") if name in given}
        outcome = _SINGLE_PLAN.get(command, _script)(given, observer, **arguments)
        _pass_on(outcome.signal, outcome.results[-1].error)
        return _as_json(outcome.results if outcome.is_chief else [])


def load(*targets: _Name, tag: str | None = None, runs_dir: _Name | None = None) -> "pd.DataFrame":
    """Return stored runs, oldest first: one row a run, with the columns of `report --format csv`.

    A target is a run (its folder, result file or id), a group's id or a folder of runs. With none, it is `runs_dir`.
    """
    with _reporting() as observer:
        store = RunStore(folders.runs_dir(_plain(runs_dir)), brief=False)
        return exports.data_frame(store.select([str(_plain(target)) for target in targets], observer.warn, tag).results)


def compare(
    a: _Name,
    b: _Name,
    *,
    strict: bool = False,
    threshold: str | float | None = None,
    quality_threshold: str | float | None = None,
    runs_dir: _Name | None = None,
) -> dict[str, Any]:
    """Say whether B is faster or slower than A, and return what `compare --json` prints, as a dictionary.

    `a` and `b` are targets, as for `load`. Thresholds are percentages, as on the command line: "5%" or 5.
    """
    with _reporting() as observer:
        thresholds = Thresholds(
            _fraction("threshold", threshold, Thresholds.rate),
            _fraction("quality_threshold", quality_threshold, Thresholds.quality),
        )
        folder = folders.runs_dir(_plain(runs_dir))
        sides = str(_plain(a)), str(_plain(b))
        if files := RunStore(folder).hardware_files(sides):
            before, after = map(hardware_reports.load_report, files)
            return _as_json([compare_reports(before, after, thresholds.rate, strict=strict)])[0]
        found = Compared(*sides, folder, thresholds, strict=strict, warn=observer.warn)
        return dict(msgspec.json.decode(to_json(found)))


class _WarningCollector(Observer):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


@contextmanager
def _reporting() -> Iterator[Observer]:
    """Raise errors as the command line words them, and issue warnings at the end.

    A filter can turn a warning into an exception, which must not abort a sweep halfway.
    """
    observer = _WarningCollector()
    try:
        yield observer
    except StoppedBySignal as stop:
        _pass_on(stop.exit_code - 128)
        raise
    except click.ClickException as error:
        raise UsageError(error.format_message()) from None
    except (OSError, UnicodeEncodeError) as error:
        raise explained(error) from error
    finally:
        for message in observer.messages:
            warnings.warn(message, GpubenchWarning, stacklevel=4)  # past contextlib and the API, to its caller


def _checked_flags(command: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given. Refuse one that the command lacks, which planning would silently drop."""
    if command not in _COMMAND_FLAGS:
        raise unknown_name("command", str(command), _COMMAND_FLAGS)
    known = [*settings_of(command), *_COMMAND_FLAGS[command]]
    for name in flags:
        if name not in known:
            raise click.NoSuchOption(flag(name), possibilities=list(map(flag, known)))
        if name in _SWITCHES and not isinstance(_plain(flags[name]), bool | None):
            raise UsageError(f"{flag(name)} must be True or False, not {flags[name]!r}.")
    given = {name: _plain(value) for name, value in flags.items() if value is not None}
    return {name: value for name, value in given.items() if value or name not in _SWITCHES}


def _plain(value: Any) -> Any:
    """Convert paths, NumPy values and sequences to the types that a preset or a suite would hold."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _fraction(name: str, percent: str | float | None, default: float) -> float:
    return default if percent is None else Percent().convert(percent, click.Option([flag(name)]), None)


def _sweep(flags: dict[str, Any], observer: Observer) -> list[Result] | list[estimate.PlannedRun]:
    dry_run, resume = flags.pop("dry_run", False), "resume" in flags
    sweep, runs_dir = open_sweep(flags, observer.warn)
    if dry_run:
        return estimate.dry_run(sweep, runs_dir, resume=resume)
    outcome = operations.sweep(sweep, runs_dir, observer, resume=resume)
    _pass_on(outcome.signal, outcome.results[0].error if no_cell_had_its_device(outcome.results) else None)
    in_results = {notice.code for result in outcome.results for notice in result.warnings}
    for notice in outcome.summary.notices:
        if notice.code not in in_results:
            observer.warn(notice.message)
    return outcome.results


def _script(flags: dict[str, Any], observer: Observer) -> operations.RunOutcome:
    script = flags.pop("script")
    words = shlex.split(script) if isinstance(script, str) else [str(word) for word in script]
    if not words:
        raise UsageError('script must be a command, such as ["python", "train.py"].')
    return operations.diagnose_script(words, flags, observer, stdout_to_stderr=True)


def _hardware(flags: dict[str, Any], observer: Observer) -> list[HardwareReport]:
    burn_in, full = BURN_IN(flags.pop("burn_in", None), click.Option(["--burn-in"])), flags.pop("full", False)
    disk = str(flags.pop("disk")) if "disk" in flags else None
    outcome = operations.hardware(flags, observer, burn_in, full=full, disk=disk)
    if outcome is None:
        return []
    # A bad card often ends the tests too, and then its verdict matters more than the error.
    _pass_on(outcome.signal, None if outcome.report.verdict in FAILING else outcome.report.error)
    return [outcome.report]


def _pass_on(number: int | None, failure: Failure | None = None) -> None:
    """Raise the failure, after giving a signal to the caller's handler, so that Ctrl-C also ends the caller's loop."""
    if number:
        signal.raise_signal(number)
    if failure:
        raise error_of(failure.kind, failure.message, failure.cause)


def _as_json(values: object) -> list[dict[str, Any]]:
    return list(msgspec.json.decode(msgspec.json.encode(scrubbed(values))))
