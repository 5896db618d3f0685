"""Group runs by machine, and each machine's by workload and settings, so that unlike runs are never averaged."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpubench.analysis.alignment import Variant, align
from gpubench.analysis.attempts import HARMLESS_VARIABLES
from gpubench.analysis.history import series
from gpubench.analysis.history.differences import text_of
from gpubench.analysis.history.series import grouped
from gpubench.analysis.history.strands import DEVICES, TAG, traits, value_of
from gpubench.result import Result

ByMachine = dict[str, list[Result]]  # a machine's name, and its runs from the oldest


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
            yield Variant("", "", series.key_of(alike[-1]), series.nights_of(_like_the_newest(alike, _set_up)), varied)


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


def _like_the_newest(runs: list[Result], by: Callable[[Result], object]) -> list[Result]:
    return [run for run in runs if by(run) == by(runs[-1])]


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
    facts = series.workload_facts(run.workload.without("batch", "length")) | {
        trait: value_of(run, trait) for trait in varied
    }
    devices = [facts.pop(DEVICES)] if DEVICES in facts else []
    named = (f"{'data' if name == 'fingerprint' else name}={text_of(value)}" for name, value in facts.items())
    return [*series.length_labels(run.workload), *devices, *named]
