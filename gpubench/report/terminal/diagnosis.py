"""Show a diagnosis: the verdict, where a step's time goes, and what to try."""

from rich.console import Console

from gpubench.analysis.bottleneck import Diagnosis
from gpubench.analysis.operation_shares import COMPILED, DENSE, Share, share_of
from gpubench.report.style import Section, counted, duration, number, percent, print_section, scaled, span, table

_MEASUREMENTS = {
    "input_alone": "Input alone",
    "one_replica": "One replica alone",
    "compute_alone": "Compute alone",
    "together": "Together",
}
_SETTINGS = ("model", "dataset", "pipeline", "precision", "loss", "optimizer")
_KINDS_SHOWN = 5
_MOSTLY = 2 / 3


def print_diagnosis(console: Console, diagnosis: Diagnosis) -> None:
    """Print the measurements, the verdict with its warnings, and the suggested flags."""
    sections = [_measurements(diagnosis), _step(diagnosis), _flops(diagnosis), _verdict(diagnosis)]
    sections.append(_operations(diagnosis.operations or []))
    sections.append(Section("Try", [(each.flags or "In your code", each.reason) for each in diagnosis.suggestions]))
    for section in filter(lambda section: section.rows, sections):
        print_section(console, section)


def _operations(operations: list[Share]) -> Section:
    shown, rest = operations[:_KINDS_SHOWN], operations[_KINDS_SHOWN:]
    rows = [(entry.kind.capitalize(), percent(entry.share, digits=0), entry.largest) for entry in shown]
    if rest:
        rows.append(("The rest", percent(sum(entry.share for entry in rest), digits=0), ""))
    notes = ["Shares of the operations' time in a short trace."]
    if share_of(operations, *DENSE) >= _MOSTLY:
        notes.append("Most is the model's own arithmetic: a faster device or a smaller model gains more than a flag.")
    elif share_of(operations, *COMPILED) >= _MOSTLY:
        notes.append("The compiler has merged the layers. To see each, use --no-xla, or leave out --compile.")
    return Section("Where compute goes", rows, ("", "Share", "Largest operation"), notes=notes)


def _measurements(diagnosis: Diagnosis) -> Section:
    rows = [
        {
            "": label,
            "Examples/s": number(rate.examples_per_second),
            "Step": duration(rate.step_seconds),
            "Range of rounds": span(min(rate.rounds), max(rate.rounds), duration),
        }
        for name, label in _MEASUREMENTS.items()
        if (rate := diagnosis.rates.get(name))
    ]
    batch, rounds = diagnosis.batch, len(diagnosis.rates["together"].rounds)
    notes = [
        f"{counted(diagnosis.replicas, diagnosis.device_kind.upper() + ' replica')}; batch "
        f"{batch.per_replica:,} per replica, {batch.global_:,} global; {counted(rounds, 'round')}."
    ]
    if named := [f"{name} {diagnosis.config[name]}" for name in _SETTINGS if diagnosis.config.get(name)]:
        notes.insert(0, f"A step is both passes and the update, with {', '.join(named)}.")
    if diagnosis.input_busy_cores is not None:
        notes.append(f"Alone, the input keeps {diagnosis.input_busy_cores:.1f} cores busy.")
    return table("Measurements", rows, notes)


def _step(diagnosis: Diagnosis) -> Section:
    step, share = diagnosis.step, "{:.0%}".format
    parts = {"Compute": step.compute, "Waiting for input": step.input_wait, "Communication": step.communication}
    rows = [
        (label, duration(part.seconds), percent(part.share, digits=0), span(part.share_low, part.share_high, share))
        for label, part in parts.items()
        if part and (label != "Communication" or diagnosis.replicas > 1)
    ]
    notes = ["Intervals are across rounds within one process."]
    if step.communication is None:
        notes.append("Communication could not be measured apart from compute.")
    return Section(f"One step: {duration(step.seconds)}", rows, ("", "Time", "Share", "90% interval"), notes)


def _flops(diagnosis: Diagnosis) -> Section:
    flops = diagnosis.flops
    achieved = scaled(flops.achieved_per_second, "FLOP/s")
    if flops.share_of_ceiling is not None:
        achieved += f", {percent(flops.share_of_ceiling)} of the ceiling"
    rows = [
        ("Forward, per example", scaled(flops.forward_multiply_adds, " multiply-adds")),
        ("Training, per example", scaled(flops.per_example, "FLOP")),
        ("Achieved", achieved),
        ("With compute alone", scaled(flops.compute_alone_per_second, "FLOP/s")),
        ("Matrix-multiply ceiling", scaled(flops.ceiling_per_second, "FLOP/s")),
    ]
    above = (flops.share_of_ceiling or 0) > 1
    note = "Above the ceiling: kernels such as Winograd's skip some counted work, or the ceiling was disturbed."
    return Section("Arithmetic", rows, notes=[note] if above else [])


def _verdict(diagnosis: Diagnosis) -> Section:
    rows = [("Why", diagnosis.reason)]
    if diagnosis.max_gain is not None and diagnosis.verdict != "compute-bound":  # older files gave it a gain
        limit = diagnosis.verdict.removesuffix("-bound")
        rate = number(diagnosis.max_gain * diagnosis.rates["together"].examples_per_second)
        rows.append(("Most to gain", f"{diagnosis.max_gain:.2f}x ({rate} examples/s), if {limit} took no time."))
    notes = [warning.message for warning in diagnosis.warnings]
    return Section(f"Verdict: {diagnosis.verdict}", rows, notes=notes)
