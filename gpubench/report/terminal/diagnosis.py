"""Show a diagnosis: the verdict, where a step's time goes, and what to try."""

from rich.console import Console

from gpubench.analysis.bottleneck import Diagnosis, Part
from gpubench.analysis.operation_shares import COMPILED, DENSE, Share, share_of
from gpubench.report.style import (
    MISSING,
    Section,
    counted,
    duration,
    number,
    percent,
    print_section,
    scaled,
    span,
)

_MEASUREMENTS = {
    "input_alone": "Input alone",
    "one_replica": "One replica alone",
    "compute_alone": "Compute alone",
    "together": "Together",
}
_KINDS_SHOWN = 5
_MOSTLY = 2 / 3


def print_diagnosis(console: Console, diagnosis: Diagnosis) -> None:
    """Print the measurements, the verdict with its warnings, and the suggested flags."""
    for section in (_measurements(diagnosis), _step(diagnosis), _flops(diagnosis), _verdict(diagnosis)):
        print_section(console, section)
    if diagnosis.operations:
        print_section(console, _operations(diagnosis.operations))
    if diagnosis.suggestions:
        rows = [(each.flags or "In your code", each.reason) for each in diagnosis.suggestions]
        print_section(console, Section("Try", rows))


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
        (
            label,
            number(rate.examples_per_second),
            duration(rate.step_seconds),
            span(duration(min(rate.rounds)), duration(max(rate.rounds))),
        )
        for name, label in _MEASUREMENTS.items()
        if (rate := diagnosis.rates.get(name))
    ]
    batch, rounds = diagnosis.batch, len(diagnosis.rates["together"].rounds)
    notes = [
        f"{counted(diagnosis.replicas, diagnosis.device_kind.upper() + ' replica')}; batch "
        f"{batch.per_replica:,} per replica, {batch.global_:,} global; {counted(rounds, 'round')}."
    ]
    if all(name in diagnosis.config for name in ("model", "dataset", "pipeline", "precision")):
        notes.insert(0, "{model} on {dataset}; {pipeline} pipeline; {precision}.".format_map(diagnosis.config))
    if all(diagnosis.config.get(name) for name in ("loss", "optimizer")):
        step = "A step is both passes and the update, with --loss {loss} and --optimizer {optimizer}."
        notes.append(step.format_map(diagnosis.config))
    if diagnosis.input_busy_cores is not None:
        notes.append(f"Alone, the input keeps {diagnosis.input_busy_cores:.1f} cores busy.")
    return Section("Measurements", rows, ("", "Examples/s", "Step", "Range of rounds"), notes=notes)


def _step(diagnosis: Diagnosis) -> Section:
    step = diagnosis.step
    rows = [_part("Compute", step.compute), _part("Waiting for input", step.input_wait)]
    if diagnosis.replicas > 1:
        rows.append(_part("Communication", step.communication))
    return Section(
        f"One step: {duration(step.seconds)}",
        rows,
        ("", "Time", "Share", "90% interval"),
        notes=["Intervals are across rounds within one process."],
    )


def _part(label: str, part: Part | None) -> tuple[str, ...]:
    if part is None:
        return (label, MISSING, MISSING, MISSING)
    share, low, high = (percent(each, digits=0) for each in (part.share, part.share_low, part.share_high))
    return (label, duration(part.seconds), share, span(low, high))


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
    if diagnosis.max_gain is not None and diagnosis.verdict != "compute-bound":
        rate = number(diagnosis.max_gain * diagnosis.rates["together"].examples_per_second)
        rows.append(("Most to gain", f"{diagnosis.max_gain:.2f}x ({rate} examples/s), if that took no time."))
    notes = [warning.message for warning in diagnosis.warnings]
    return Section(f"Verdict: {diagnosis.verdict}", rows, notes=notes)
