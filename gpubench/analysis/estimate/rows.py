"""The rows of `gpubench estimate`, and the range that a run on GPUs should have reached."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct, structs

from gpubench.analysis.estimate.memory import card_memory_bytes, fits, peak_bytes
from gpubench.analysis.estimate.timing import RANGE, Bound, Speeds, step_time
from gpubench.analysis.estimate.trace import StepTrace
from gpubench.analysis.hardware.cards import RatedCard, find_card
from gpubench.config import RunConfig
from gpubench.hardware_report import HardwareReport
from gpubench.machine_info import Gpu
from gpubench.result import Expected, Notice, Result
from gpubench.storage.hardware_reports import newest_reports

FAR_BELOW = 0.75  # of the range's bottom
_BUSY_PERCENT = 80


class CardEstimate(Struct, frozen=True, kw_only=True):
    card: str
    gpus: int
    batch_per_replica: int
    precision: str
    compile: bool
    memory_bytes: int  # on each card
    fits: bool
    would_fit_with: list[str] = []  # flags, where it does not
    bound: Bound
    examples_per_second: float  # over all cards
    low: float
    high: float
    tokens_per_second: float | None
    seconds: float | None = None  # for --tokens or --examples
    cost: float | None = None


class Estimates(Struct, frozen=True, kw_only=True, tag_field="kind", tag="estimate"):
    format: int = 1
    model: str
    run: str | None = None  # the stored run whose measured throughput they start from
    cards: list[CardEstimate]
    warnings: list[Notice] = []


def expected(trace: StepTrace, config: RunConfig, speeds: Speeds, cards: int) -> Expected:
    rate = config.batch_size * config.accumulate * cards / step_time(trace, config, speeds, cards)[0]
    return Expected(examples_per_second=rate, low=rate / RANGE, high=rate * RANGE)


def card_estimate(trace: StepTrace, config: RunConfig, speeds: Speeds, cards: int) -> CardEstimate:
    rate, needed = expected(trace, config, speeds, cards), peak_bytes(trace, config, cards)
    return CardEstimate(
        card=speeds.card.name,
        gpus=cards,
        batch_per_replica=config.batch_size,
        precision=config.precision,
        compile=config.compile,
        memory_bytes=needed,
        fits=fits(needed, card_memory_bytes(speeds.card)),
        bound=step_time(trace, config, speeds, cards)[1],
        **structs.asdict(rate),
        tokens_per_second=trace.tokens and trace.tokens * rate.examples_per_second,
    )


def speeds_of(card: RatedCard, reports: Iterable[HardwareReport], uuids: Sequence[str]) -> Speeds:
    """Return the card's speeds. The first report that has tested one of these cards gives its slowest figures."""
    for report in reports:
        measured: dict[str, float] = {}
        # Another process's load, or a wrong timing, says nothing about the card.
        tested = [device for device in report.devices if device.uuid in uuids and device.verdict != "unknown"]
        figures = [figure for device in tested if find_card(device.name) == card for figure in device.tests]
        for figure in figures:
            if figure.test in ("matmul", "memory"):
                name = figure.precision or "memory"
                measured[name] = min(measured.get(name, figure.value), figure.value)
        if measured:
            return Speeds(card, measured)
    return Speeds(card)


def expectation(
    result: Result, config: RunConfig, trace: StepTrace | None, gpus: Sequence[Gpu]
) -> tuple[Expected | None, Notice | None]:
    """Return the range that a run's cards should reach, and a warning if the run is far below that."""
    card = find_card(gpus[0].name, gpus[0].memory_bytes) if len({gpu.name for gpu in gpus}) == 1 else None
    if not (trace and card and result.devices):
        return result.expected, None
    speeds = speeds_of(card, newest_reports(Path(config.runs_dir)), [gpu.uuid for gpu in gpus])
    step = trace, config, speeds, result.devices.replicas
    rate = expected(*step)
    return rate, shortfall_notice(result, rate, step_time(*step)[1])


def shortfall_notice(result: Result, rate: Expected, bound: Bound) -> Notice | None:
    """Return a warning that says where to look, if the run's throughput is far below its expected range."""
    if not result.throughput or result.throughput.examples_per_second >= FAR_BELOW * rate.low:
        return None
    busy = [gpu.utilization_percent for gpu in result.resources.gpus if gpu.utilization_percent is not None]
    where = "Look first at the host, which may launch too slowly: try a larger batch, then `gpubench hardware`."
    if busy and min(busy) >= _BUSY_PERCENT and bound != "host":
        where = "The GPUs were busy, so test them with `gpubench hardware`."
    elif result.mode == "train":
        where = "Look first at the input, with `gpubench diagnose` and the same flags."
    figures = f"{result.throughput.examples_per_second:,.1f} examples/s is far below the estimate for these cards"
    return Notice("below-expected", f"{figures}, {rate.low:,.1f} to {rate.high:,.1f}. {where}")
