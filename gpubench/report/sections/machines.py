"""Sections that set machines side by side: a row for each workload, and a column for each machine."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gpubench.analysis.machines import SECONDS_PER_HOUR, MachineComparison, MachineFigures
from gpubench.metrics import METRICS
from gpubench.report import style
from gpubench.report.sections.run import device_name, engine_with_version
from gpubench.report.style import MISSING, Alert, Headline, ReportPart, Section
from gpubench.result import Result

MOST_COLUMNS = 4  # of machines in one table: more would break the numbers on a terminal of 80 columns


def machines_part(machines: MachineComparison) -> ReportPart:
    """Return the rates and the score, then those of the other tables that have something to show."""
    paid = "The whole machine is paid for, however many of its GPUs a run used. Start-up and evaluation are left out."
    tables = [
        _rates(machines),
        _table(machines, "Cost of a million {units}", lambda cell: style.money(cell.cost_per_million), paid),
        _table(machines, "Training to the target quality", _to_target),
        _table(machines, "Watt-hours for a million {units}", _watt_hours, "Only the GPUs' energy is measured."),
    ]
    facts = {name: _machine_row(name, machines) for name in machines.names}
    described = style.table("Machines", list(facts.values()))
    ranked = sorted(machines.scores.items(), key=lambda entry: -entry[1]) if len(facts) > 1 else []
    sections = [*(piece for table in tables for piece in _in_pieces(table)), _unlike(machines), described]
    return ReportPart(
        title="Machines compared" if len(machines.names) > 1 else f"Costs on {machines.names[0]}",
        subtitle=f"{style.counted(len(machines.names), 'machine')} · {style.counted(len(machines.rows), 'workload')}",
        problems=[Alert("warning", f"Warning: {line}") for line in machines.cautions],
        headlines=[Headline(f"Score of {name}", style.multiple(of), facts[name]["Devices"]) for name, of in ranked],
        sections=[section for section in sections if section.rows],
        subject=machines,
    )


def _in_pieces(table: Section) -> Iterator[Section]:
    """Cut a table into pieces of MOST_COLUMNS machines, each with the workloads' labels."""
    starts = range(1, len(table.headers), MOST_COLUMNS)
    for start in starts:
        headers, *rows = ([line[0], *line[start : start + MOST_COLUMNS]] for line in (table.headers, *table.rows))
        title = table.title + (" (continued)" if start > 1 else "")
        yield replace(table, title=title, headers=headers, rows=rows, notes=table.notes if start == starts[-1] else ())


def _table(machines: MachineComparison, title: str, text: Callable[[MachineFigures], str], *notes: str) -> Section:
    """Return a table of one figure, for the workloads where a machine has it. `title` may name their {units}."""
    rows = [row for row in machines.rows if any(text(cell) != MISSING for cell in row.cells.values())]
    labels = [row.label + (" (tokens)" if row.unit == "tokens" else "") for row in rows]
    lines = [
        [label, *(text(row.cells[name]) if name in row.cells else MISSING for name in machines.names)]
        for label, row in zip(labels, rows, strict=True)
    ]
    title = style.capital(title.format(units=" or ".join(sorted({row.unit for row in rows}))))
    return Section(title, lines, ("Workload", *machines.names), notes)


def _rates(machines: MachineComparison) -> Section:
    several = len(machines.names) > 1

    def text(cell: MachineFigures) -> str:
        return style.number(cell.rate) + (f" ({style.multiple(cell.ratio.value)})" if cell.ratio and several else "")

    table = _table(machines, "{units} per second", text)
    if not several:
        return table
    rows = [*table.rows, ["Score", *(style.multiple(machines.scores.get(name)) for name in machines.names)]]
    title = f"{table.title}, and the ratio to {machines.names[0]}"
    return replace(table, title=title, rows=rows, notes=list(_score_notes(machines)))


def _score_notes(machines: MachineComparison) -> Iterator[str]:
    if scored := sum(row.in_score for row in machines.rows):
        workloads = style.counted(scored, "workload")
        yield f"The score is the geometric mean of the ratios, over the {workloads} that every machine ran."
    else:
        yield "No score: the machines ran no workload alike. Run the same `gpubench sweep --suite` on each."
    for row in machines.rows:
        if lacking := [name for name in machines.names if name not in row.cells]:
            yield f"Not in the score: {row.label}. It is missing on {', '.join(lacking)}."
        elif not row.in_score:
            chosen = ", ".join(setting.name for setting in row.unlike if setting.chosen)
            yield f"Not in the score: {row.label}. The runs were asked for unlike settings: {chosen}."


def _to_target(cell: MachineFigures) -> str:
    if (target := cell.runs[-1].target) is None:
        return MISSING
    taken = "not reached" if cell.seconds_to_target is None else style.duration(cell.seconds_to_target)
    cost = "" if cell.cost_to_target is None else f", costs {style.money(cell.cost_to_target)}"
    return f"{METRICS[target.metric].label} {target.value:g}:\n{taken}{cost}"


def _watt_hours(cell: MachineFigures) -> str:
    return style.number(cell.joules_per_million and cell.joules_per_million / SECONDS_PER_HOUR)


def _unlike(machines: MachineComparison) -> Section:
    lines = [
        [row.label, setting.name, *(setting.values.get(name, MISSING) for name in machines.names)]
        for row in machines.rows
        for setting in row.unlike
    ]
    return Section("Unlike settings", lines, ("Workload", "Setting", *machines.names))


def _machine_row(name: str, machines: MachineComparison) -> dict[str, str]:
    cells = [row.cells[name] for row in machines.rows if name in row.cells]

    def distinct(fact: Callable[[Result], str | None]) -> str:
        return ", ".join(filter(None, dict.fromkeys(fact(cell.runs[-1]) for cell in cells)))

    driver = distinct(lambda run: run.machine.driver)
    return {
        "Machine": name,
        "Devices": distinct(device_name),
        "Software": distinct(engine_with_version) + (driver and f", driver {driver}"),
        "Runs": style.count(sum(len(cell.runs) for cell in cells)),
        "Price an hour": ", ".join(dict.fromkeys(style.money(cell.price) for cell in cells)),
    }
