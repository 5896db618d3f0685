"""Find slow GPUs, by comparing each with the machine's others of the same model."""

from collections.abc import Iterator, Sequence

from gpubench.analysis.hardware.healthy import share_of_siblings
from gpubench.analysis.sweep.cells import CARD, SweepRow, cell_key
from gpubench.machine_info import Gpu
from gpubench.result import Notice

# Healthy cards of one model differ by a few percent, from manufacturing and cooling.
SLOW_BELOW = 0.90


class JudgedGpu:
    """A card against `like_rates`, the rates of the comparable cards. Its `ratio` is None if it is alone, or failed."""

    def __init__(self, row: SweepRow, gpu: Gpu, like_rates: Sequence[float]) -> None:
        self.row, self.gpu = row, gpu
        usages = [usage for run in row.runs for usage in run.resources.gpus if usage.uuid == gpu.uuid]
        temperatures = [each for usage in usages if (each := usage.peak_temperature_celsius) is not None]
        self.peak_temperature_celsius = max(temperatures, default=None)
        self.throttle_reasons = sorted({reason for usage in usages for reason in usage.throttle_reasons})
        self.ratio = share_of_siblings(row.rate.value, like_rates, quantile=0.5) if row.rate else None
        fastest_repeat = self.ratio and share_of_siblings(max(row.rates), like_rates, quantile=0.5)
        self.slow = bool(self.ratio and self.ratio < SLOW_BELOW and fastest_repeat and fastest_repeat < 1)


def cards(rows: Sequence[SweepRow], known: Sequence[Gpu]) -> list[JudgedGpu]:
    """Judge each card against the comparable ones: those with the same name that ran the same settings."""
    facts = {gpu.uuid: gpu for gpu in known}
    placed = []
    for row in rows:
        if uuid := row.cell.get(CARD):
            gpu = facts.get(uuid) or Gpu(uuid=uuid, name=row.example.devices.name if row.example.devices else "")
            placed.append((row, gpu, (cell_key(row.cell, [CARD]), gpu.name)))
    return [
        JudgedGpu(row, gpu, [other.rate.value for other, _, its in placed if its == kind and other.rate])
        for row, gpu, kind in placed
    ]


def card_notices(judged: Sequence[JudgedGpu]) -> Iterator[Notice]:
    for card in judged:
        name = f"{card.gpu.uuid} ({', '.join(filter(None, (card.gpu.name, card.gpu.bus_id)))})"
        if card.ratio is None and card.row.rate:
            yield Notice("lone-card", f"{name} is the only GPU of its model, so it cannot be compared.")
        elif card.slow:
            throttled = f" It was throttled: {', '.join(card.throttle_reasons)}." if card.throttle_reasons else ""
            yield Notice("slow-card", f"{name} is slow: {card.ratio:.1%} of the median for its model.{throttled}")
        elif card.ratio and card.ratio < SLOW_BELOW:
            yield Notice("unsteady-card", f"{name} is slow on average, but kept up in one repeat. Give more --repeats.")
