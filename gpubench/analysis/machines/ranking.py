"""Compute each machine's throughput, ratio, cost and energy on each workload, and its score over them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from gpubench.analysis.attempts import HARMLESS_VARIABLES
from gpubench.analysis.history.differences import Difference, differences
from gpubench.analysis.history.series import grouped, nights_of, samples
from gpubench.analysis.machines.grouping import ByMachine, by_folder, by_machine, namesakes_apart, workloads_of
from gpubench.analysis.rates import Estimate, geometric_mean, rate_of, ratio
from gpubench.analysis.time_to_quality import mlperf_score
from gpubench.config import SETTINGS, HelpGroup, Is, settings_where
from gpubench.errors import UsageError, unknown_name
from gpubench.result import Result

MILLION = 1e6
SECONDS_PER_HOUR = 3600
# Settings that may differ between machines without changing the workload: where files are, and the choice of devices.
_OF_THE_MACHINE = {"model", "dataset", *settings_where(Is.FOLDER | Is.DEVICES), *HARMLESS_VARIABLES}
_OFF_THE_CLOCK = (HelpGroup.EVALUATION, HelpGroup.LONG_RUNS)
# Warnings that a rate may not be what the machine can do.
_DOUBTS = (
    "short-run", "rate-drift", "cpu-fallback", "skipped-steps", "pause-on-clock", "emulated-precision", "busy-host",
    "gpu-in-use", "gpus-unused", "thermal-throttling", "hardware-slowdown", "power-brake", "slow-rank",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class MachineFigures:
    """One machine's figures on one workload. Rates and millions are in the row's unit."""

    runs: list[Result]
    rate: float
    ratio: Estimate | None  # to the first machine, if that has the workload
    price: float | None  # of an hour on all the hosts that took part
    cost_per_million: float | None
    seconds_to_target: float | None
    cost_to_target: float | None
    joules_per_million: float | None


@dataclass(frozen=True)
class Unlike:
    """A setting in which the machines' runs of one workload differ."""

    name: str
    values: dict[str, str]  # by machine
    chosen: bool  # the user set it, and it affects throughput; automatic choices count as part of the machine


@dataclass(frozen=True, kw_only=True)
class WorkloadRow:
    label: str
    unit: str  # "examples" or "tokens"
    cells: dict[str, MachineFigures]  # by machine, for those that have the workload
    unlike: list[Unlike]
    in_score: bool


@dataclass(frozen=True)
class MachineComparison:
    names: list[str]  # ratios are to the first
    rows: list[WorkloadRow]
    scores: dict[str, float]  # the geometric mean of a machine's ratios; empty if no row is in the score
    cautions: list[str]


def are_several_machines(results: Sequence[Result], folders: Sequence[Path]) -> bool:
    """Return whether several folders were named, and their runs come from more than one machine."""
    measured = list(filter(_is_comparable, results))
    if len({folder.absolute() for folder in folders}) < 2:
        return False
    return len(by_machine(measured, folders=())) > 1 or len(namesakes_apart(measured, folders)) > 1


def compare_machines(
    results: Sequence[Result], folders: Sequence[Path], prices: Mapping[str, float]
) -> MachineComparison:
    """Compare the machines of `results`, which are oldest first. `prices` are hourly, by machine, host or folder."""
    machines = by_machine(list(filter(_is_comparable, results)), folders)
    if not machines:
        raise UsageError(
            "None of these runs finished with a throughput, so there is nothing to price. Leave --price out."
        )
    names, prices = list(machines), _resolved(prices, machines, folders)
    rows = [_row(label, runs, names, prices) for label, runs in workloads_of(machines)]
    ratios = {name: [gain.value for row in rows if row.in_score and (gain := row.cells[name].ratio)] for name in names}
    scores = {name: geometric_mean(values) for name, values in ratios.items() if values}
    return MachineComparison(names, rows, scores, list(_cautions(results, machines, rows)))


def _resolved(prices: Mapping[str, float], machines: ByMachine, folders: Sequence[Path]) -> dict[str, float]:
    """Return the prices by machine or host. Any other name is a folder's, and stands for each machine in it."""
    known = {*machines, *(host for runs in machines.values() for run in runs for host in _hosts(run) if host)}
    resolved = {name: price for name, price in prices.items() if name in known}
    for name in (name for name in prices if name not in known):
        named = {folder for folder in folders if folder.absolute() == Path(name).absolute()}
        named = named or {folder for folder in folders if folder.name == name}
        if len(named) > 1:
            raise UsageError(f"--price: several folders are called {name}. Give the path, as in {min(named)}=3.60.")
        inside = [machine for machine, runs in machines.items() if by_folder(runs, folders).keys() & map(str, named)]
        if not inside:
            error = unknown_name("host or folder", name, {*known, *(folder.name for folder in folders)} - {name})
            raise UsageError(f"--price: {error} Only those with a finished run count.")
        resolved = dict.fromkeys(inside, prices[name]) | resolved
    return resolved


def _is_comparable(run: Result) -> bool:
    """Return whether the run has a rate that belongs to one machine."""
    return rate_of(run) is not None and all(notice.code != "mixed-attempts" for notice in run.warnings)


def _hosts(run: Result) -> set[str]:
    return {machine.host for machine in (run.machine, *run.worker_machines)}


def _row(label: str, machines: ByMachine, names: Sequence[str], prices: Mapping[str, float]) -> WorkloadRow:
    first, unlike = machines.get(names[0]), _unlike(machines)
    cells = {name: _cell(runs, first, _price(name, runs[-1], prices)) for name, runs in machines.items()}
    in_score = len(cells) == len(names) and not any(setting.chosen for setting in unlike)
    unit = "tokens" if any(runs[-1].sequence_length for runs in machines.values()) else "examples"
    return WorkloadRow(label=label, unit=unit, cells=cells, unlike=unlike, in_score=in_score)


def _samples(runs: Sequence[Result]) -> list[float]:
    """Return independent rates: one for each group, or if there is only one group, one for each of its runs."""
    nights = nights_of(runs)
    return samples(nights, by_group=len(nights) > 1)


def _price(name: str, run: Result, prices: Mapping[str, float]) -> float | None:
    """Return the price of an hour on every host of the run, or None unless each has one."""
    each = [prices.get(name, prices.get(run.machine.host)), *map(prices.get, _hosts(run) - {run.machine.host})]
    return None if None in each else sum(filter(None, each))


def _cell(runs: list[Result], first: list[Result] | None, price: float | None) -> MachineFigures:
    units_per_example = runs[-1].sequence_length or 1
    rate, seconds = geometric_mean(_samples(runs)) * units_per_example, _seconds_to_target(runs)
    per_joule = [run.resources.examples_per_joule for run in runs if run.resources.examples_per_joule]
    against_first = first and ratio(_samples(first), _samples(runs))
    return MachineFigures(
        runs=runs,
        rate=rate,
        ratio=Estimate(1.0, None, None, len(runs)) if runs is first else against_first or None,
        price=price,
        cost_per_million=price and price * (MILLION / rate) / SECONDS_PER_HOUR,
        seconds_to_target=seconds,
        cost_to_target=None if price is None or seconds is None else price * seconds / SECONDS_PER_HOUR,
        joules_per_million=MILLION / (geometric_mean(per_joule) * units_per_example) if per_joule else None,
    )


def _seconds_to_target(runs: Sequence[Result]) -> float | None:
    """Return MLPerf's score of the runs. With too few for that, return their mean if all reached the target."""
    if score := mlperf_score(runs):
        return score.seconds
    seconds = [run.target.seconds for run in runs if run.target and run.target.seconds is not None]
    return fmean(seconds) if len(seconds) == len(runs) else None


def _unlike(machines: ByMachine) -> list[Unlike]:
    """Return the settings that differ between the machines' runs, after the number of replicas if that does."""
    (first, *_), newest = machines, {name: runs[-1] for name, runs in machines.items()}
    found: dict[str, dict[str, str]] = {}
    for name, run in newest.items():
        for change in filter(_is_setting, differences([newest[first]], [run])):
            found.setdefault(change.name, dict.fromkeys(machines, change.a or "unset"))[name] = change.b or "unset"

    def chosen(name: str) -> bool:
        timed = name in SETTINGS and SETTINGS[name].group not in _OFF_THE_CLOCK
        return timed and any(name in run.requested for run in newest.values())

    return [Unlike(name, values, chosen(name)) for name, values in found.items()]


def _is_setting(change: Difference) -> bool:
    if change.kind == "hardware":
        return change.name in ("replicas", "workers")
    return change.kind == "setting" and change.name not in _OF_THE_MACHINE


def _cautions(results: Sequence[Result], machines: ByMachine, rows: Sequence[WorkloadRow]) -> Iterator[str]:
    """Yield a sentence on the runs that were left out, and on those whose rates are in doubt."""
    unfinished = grouped((run for run in results if not _is_comparable(run)), lambda run: run.machine.host or "unnamed")
    for host, runs in unfinished.items():
        yield f"{host}: runs that did not finish, have no throughput or changed machines are left out: {len(runs):,}."
    for name, runs in machines.items():
        used = [run for row in rows if name in row.cells for run in row.cells[name].runs]
        if older := len(runs) - len(used):
            yield f"{name}: runs from before its software or its cores changed are left out: {older:,}."
        if doubts := sorted({notice.code for run in used for notice in run.warnings if notice.code in _DOUBTS}):
            yield f"{name}: throughput comes from runs that warned of {', '.join(doubts)}."
