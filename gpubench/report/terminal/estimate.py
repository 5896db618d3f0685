"""Show `gpubench estimate`'s rows."""

from rich.console import Console

from gpubench.analysis.estimate.rows import CardEstimate, Estimates
from gpubench.report import style


def print_estimates(console: Console, estimates: Estimates) -> None:
    first = estimates.cards[0]
    unit = "Tokens/s" if first.tokens_per_second else "Examples/s"
    rows = [
        {
            "Card": _name(row),
            "Batch": f"{row.batch_per_replica:,} {row.precision}",
            "Memory": style.size(row.memory_bytes),
            "Fits": "yes" if row.fits else "no",
            f"{unit} (range)": _rate(row),
            "Bound": row.bound,
            "Time": (row.seconds and style.duration(row.seconds)) or None,
            "Cost": (row.cost and style.money(row.cost)) or None,
        }
        for row in estimates.cards
    ]
    notes = [
        f"{_name(row)}: "
        + (f"would fit with {', or '.join(row.would_fit_with)}." if row.would_fit_with else "no flag makes it fit.")
        for row in estimates.cards
        if not row.fits
    ]
    origin = f"the measured throughput of run {estimates.run}" if estimates.run else "the model's operations"
    steps = " and ".join(sorted({"compiled" if row.compile else "eager" for row in estimates.cards}))
    notes.append(f"These are estimates from {origin}, for {steps} PyTorch. Nothing here was measured.")
    title = f"Estimate: {estimates.model} on {style.counted(first.gpus, 'card')}"
    style.print_section(console, style.table(title, rows, notes))


def _name(row: CardEstimate) -> str:
    return row.card.removeprefix("NVIDIA ").removeprefix("GeForce ")


def _rate(row: CardEstimate) -> str:
    scale = (row.tokens_per_second or row.examples_per_second) / row.examples_per_second
    rate, low, high = (f"{float(f'{scale * each:.2g}'):,.10g}" for each in (row.examples_per_second, row.low, row.high))
    return f"{rate} ({low} to {high})"
