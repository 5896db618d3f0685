"""Set machines side by side: group their runs so that unlike ones are never averaged, then rate and price each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from gpubench.analysis.alignment import Variant, align
from gpubench.analysis.attempts import HARMLESS_VARIABLES
from gpubench.analysis.history import series
from gpubench.analysis.history.differences import Difference, differences, text_of
from gpubench.analysis.history.series import grouped, nights_of, samples
from gpubench.analysis.history.strands import DEVICES, TAG, traits, value_of
from gpubench.analysis.rates import Estimate, geometric_mean, rate_of, ratio
from gpubench.analysis.time_to_quality import mlperf_score
from gpubench.config import SETTINGS, HelpGroup, Is, settings_where
from gpubench.errors import UsageError, unknown_name
from gpubench.result import Result

ByMachine = dict[str, list[Result]]  # a machine's name, and its runs from the oldest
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


def by_folder(results: Sequence[Result], folders: Sequence[Path]) -> dict[str, list[Result]]:
    """Return the runs of each of `folders`, in their order. Those that are in none come last, with an empty name."""
    names = {folder.absolute(): str(folder) for folder in reversed(folders)}
    found = grouped(results, lambda run: next((names[up] for up in Path(run.run_dir).parents if up in names), ""))
    return {name: found[name] for name in (*map(str, folders), "") if name in found}


def namesakes_apart(results: Sequence[Result], folders: Sequence[Path]) -> dict[str, list[Result]]:
    """Return the runs by folder if machines in different folders share a host name, and otherwise all under "".

    Only a GPU's UUID shows that two folders are from one machine: rented ones can agree in every other fact.
    """
    for runs in grouped(results, lambda run: run.machine.host).values():
        sources = [source for folder, source in by_folder(runs, folders).items() if folder]
        cards = [{gpu.uuid for run in source for gpu in run.machine.gpus} for source in sources]
        if len(cards) > 1 and not set.intersection(*cards):
            return {folder or "Other runs": source for folder, source in by_folder(results, folders).items()}
    return {"": list(results)}


def by_machine(results: Sequence[Result], folders: Sequence[Path]) -> ByMachine:
    """Return each machine's runs, in the order of `folders`. A machine is named by its host.

    Machines often share a default host name. So runs from different folders, or on different models of a device,
    count as different machines.
    """
    found: ByMachine = {}
    by_source = {
        (host, folder): runs
        for folder, source in by_folder(results, folders).items()
        for host, runs in grouped(source, lambda run: run.machine.host).items()
    }
    for (host, folder), runs in by_source.items():
        repeated = host and sum(other == host for other, _ in by_source) > 1
        models = grouped({(run.devices.kind, run.devices.name) for run in runs if run.devices}, lambda pair: pair[0])
        for run in runs:
            device = run.devices and len(models[run.devices.kind]) > 1 and run.devices.name
            detail = ", ".join(part for part in (repeated and folder, device) if part)
            found.setdefault((host or folder or "unnamed") + (f" ({detail})" if detail else ""), []).append(run)
    return found


def workloads_of(machines: ByMachine) -> list[tuple[str, ByMachine]]:
    """Return each workload's label and its runs on each machine that has it: first those that most machines have."""
    names = list(machines)
    rows = align([list(_variants(runs)) for runs in machines.values()], lambda variant: variant.key.workload)
    found = []
    for label, namesakes in grouped(rows, lambda row: _short_label(row[min(row)].runs[-1])).items():
        # Rows whose short labels are equal also say what tells them apart.
        varied = [trait for row in namesakes for variant in row.values() for trait in variant.traits]
        facts = [_facts(row[min(row)].runs[-1], varied) for row in namesakes]
        for row, own in zip(namesakes, facts, strict=True):
            apart = [text for text in own if any(text not in other for other in facts)]
            found.append((", ".join([label, *apart]), {names[side]: row[side].runs for side in row}))
    return sorted(found, key=lambda workload: (-len(workload[1]), workload[0]))


def _variants(machine_runs: list[Result]) -> Iterator[Variant]:
    """Split one machine's runs by workload and by every trait in which they differ, without the outdated runs."""
    for all_runs in grouped(machine_runs, lambda run: run.workload).values():
        # Thread counts follow the cores, so a resized machine would split into rows that no other machine has.
        runs = _like_the_newest(all_runs, lambda run: (run.machine.cpu, run.machine.cores, run.machine.cpu_quota))
        never_requested = runs[-1].config.keys() - {name for run in runs for name in run.requested}
        if never_requested & set(_varied_traits(runs)):
            runs = _like_the_newest(runs, _set_up)  # an upgrade has changed a default
        varied = _varied_traits(runs)
        for alike in _split(runs, varied):
            yield Variant("", "", series.key_of(alike[-1]), nights_of(_like_the_newest(alike, _set_up)), varied)


def _like_the_newest(runs: list[Result], by: Callable[[Result], object]) -> list[Result]:
    return [run for run in runs if by(run) == by(runs[-1])]


def _varied_traits(runs: list[Result]) -> list[str]:
    """Return the traits that tell the runs apart, skipping any that the earlier ones already determine."""
    varied: list[str] = []
    for trait in (DEVICES, *traits(runs), TAG):
        # --gpus says "auto" or a count for the same devices, so the devices themselves are compared.
        if trait != "gpus" and len(_split(runs, [*varied, trait])) > len(_split(runs, varied)):
            varied.append(trait)
    return varied


def _split(runs: list[Result], by: Sequence[str]) -> list[list[Result]]:
    return list(grouped(runs, lambda run: tuple(value_of(run, trait) for trait in by)).values())


def _set_up(run: Result) -> object:
    """Return the machine's software. Runs from before it changed are not comparable with later ones."""
    machine = run.machine
    variables = {name: value for name, value in machine.environment.items() if name not in HARMLESS_VARIABLES}
    return machine.versions, machine.driver, variables


def _short_label(run: Result) -> str:
    name, workload = f"{run.mode} {series.model_name(run)} on {run.data.name}", run.workload
    return ", ".join(filter(None, [name, series.batch_label(workload), workload.precision, workload.engine]))


def _facts(run: Result, varied: Sequence[str]) -> list[str]:
    """Word each fact of the run's workload, and its value of each of the `varied` traits."""
    facts = series.workload_facts(run.workload.without("batch", "length"))
    facts |= {trait: value_of(run, trait) for trait in varied}
    devices = [facts.pop(DEVICES)] if DEVICES in facts else []
    named = (f"{'data' if name == 'fingerprint' else name}={text_of(value)}" for name, value in facts.items())
    return [*series.length_labels(run.workload), *devices, *named]


class MachineFigures:
    """One machine's figures on one workload. Rates and millions are in the row's unit.

    `first` has the first machine's runs of the workload, if any. `price` is of an hour on all hosts that took part.
    """

    def __init__(self, runs: list[Result], first: list[Result] | None, price: float | None) -> None:
        units_per_example = runs[-1].sequence_length or 1
        self.runs, self.price = runs, price
        self.rate = geometric_mean(_samples(runs)) * units_per_example
        against_first = ratio(_samples(first), _samples(runs)) if first else None
        self.ratio = Estimate(1.0, None, None, len(runs)) if runs is first else against_first
        self.cost_per_million = price and price * (MILLION / self.rate) / SECONDS_PER_HOUR
        self.seconds_to_target = seconds = _seconds_to_target(runs)
        self.cost_to_target = None if price is None or seconds is None else price * seconds / SECONDS_PER_HOUR
        per_joule = [run.resources.examples_per_joule for run in runs if run.resources.examples_per_joule]
        self.joules_per_million = MILLION / (geometric_mean(per_joule) * units_per_example) if per_joule else None


@dataclass(frozen=True)
class Unlike:
    """A setting in which the machines' runs of one workload differ."""

    name: str
    values: dict[str, str]  # by machine
    chosen: bool  # the user set it, and it affects throughput; automatic choices count as part of the machine


class WorkloadRow:
    """One workload, with a cell for each of the `machines` that ran it. `names` are those of all machines."""

    def __init__(self, label: str, machines: ByMachine, names: Sequence[str], prices: Mapping[str, float]) -> None:
        first = machines.get(names[0])
        self.label = label
        self.unit = "tokens" if any(runs[-1].sequence_length for runs in machines.values()) else "examples"
        self.cells = {
            name: MachineFigures(runs, first, _price(name, runs[-1], prices)) for name, runs in machines.items()
        }
        self.unlike = _unlike(machines)
        self.in_score = len(machines) == len(names) and not any(setting.chosen for setting in self.unlike)


class MachineComparison:
    """The machines of `results`, which are oldest first. `prices` are hourly, by machine, host or folder."""

    def __init__(self, results: Sequence[Result], folders: Sequence[Path], prices: Mapping[str, float]) -> None:
        machines = by_machine(list(filter(_is_comparable, results)), folders)
        if not machines:
            raise UsageError("None of these runs finished with a throughput to price. Leave --price out.")
        prices = _resolved(prices, machines, folders)
        self.names = list(machines)  # ratios are to the first
        self.rows = [WorkloadRow(label, runs, self.names, prices) for label, runs in workloads_of(machines)]
        scored = [row.cells for row in self.rows if row.in_score]
        ratios = {name: [gain.value for cells in scored if (gain := cells[name].ratio)] for name in machines}
        self.scores = {name: geometric_mean(values) for name, values in ratios.items() if values}
        self.cautions = list(_cautions(results, machines, self.rows))


def are_several_machines(results: Sequence[Result], folders: Sequence[Path]) -> bool:
    """Return whether several folders were named, and their runs come from more than one machine."""
    measured = list(filter(_is_comparable, results))
    if len({folder.absolute() for folder in folders}) < 2:
        return False
    return len(by_machine(measured, folders=())) > 1 or len(namesakes_apart(measured, folders)) > 1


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


def _samples(runs: Sequence[Result]) -> list[float]:
    """Return independent rates: one for each group, or if there is only one group, one for each of its runs."""
    nights = nights_of(runs)
    return samples(nights, by_group=len(nights) > 1)


def _price(name: str, run: Result, prices: Mapping[str, float]) -> float | None:
    """Return the price of an hour on every host of the run, or None unless each has one."""
    each = [prices.get(name, prices.get(run.machine.host)), *map(prices.get, _hosts(run) - {run.machine.host})]
    return None if None in each else sum(filter(None, each))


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
    requested = {name for run in newest.values() for name in run.requested}
    timed = {name for name, setting in SETTINGS.items() if setting.group not in _OFF_THE_CLOCK}
    return [Unlike(name, values, chosen=name in requested & timed) for name, values in found.items()]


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
