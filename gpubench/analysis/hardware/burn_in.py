"""Summarise and judge a burn-in."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median

from msgspec import structs

from gpubench.analysis.hardware.healthy import SIBLING_LOW, Siblings
from gpubench.hardware_report import BurnIn, BurnInDevice, DeviceReport, Moment, Verdict

MOST_MOMENTS = 300  # stored for each device
LEAST_MOMENTS = 3  # at each end, so that one disturbed second decides nothing
FIRST_MOMENTS = 5  # no more, because a card with a dead fan throttles within half a minute
# A healthy card loses some of its boost as it warms up. The second share applies when the driver blames heat.
KEPT_LOW, KEPT_WHEN_HOT_LOW = 0.80, 0.90
HEAT = frozenset({"software-thermal", "hardware-thermal"})
# Throttling that fails a card by itself. A weak power supply slows all cards from the start, which no other check sees.
EMERGENCIES = frozenset({"hardware-thermal", "hardware-slowdown", "power-brake"})


def summarise(
    trends: Sequence[Sequence[Moment]],
    checked: Sequence[int],
    wrong: Sequence[int],
    asked_seconds: float,
    memory_share: float | None = None,
) -> BurnIn:
    """Return a burn-in from each device's moments, of which there is at least one, and its counts of results."""
    return BurnIn(
        seconds=trends[0][-1].seconds,
        asked_seconds=asked_seconds,
        checked_results=sum(checked),
        wrong_results=sum(wrong),
        memory_share=memory_share,
        devices=[_device(*each) for each in zip(trends, checked, wrong, strict=True)],
    )


def _device(trend: Sequence[Moment], checked: int, wrong: int) -> BurnInDevice:
    end = max(len(trend) // 10, LEAST_MOMENTS)
    reasons = Counter(reason for moment in trend[-end:] for reason in moment.throttle_reasons)
    step = math.ceil(len(trend) / MOST_MOMENTS)
    return BurnInDevice(
        checked_results=checked,
        wrong_results=wrong,
        first_tflops=median(moment.tflops for moment in trend[: min(end, FIRST_MOMENTS)]),
        last_tflops=median(moment.tflops for moment in trend[-end:]),
        last_throttle_reasons=sorted(reason for reason, times in reasons.items() if times > end / 2),
        trend=[_merged(trend[start : start + step]) for start in range(0, len(trend), step)],
    )


def _merged(moments: Sequence[Moment]) -> Moment:
    temperatures = [moment.temperature_celsius for moment in moments if moment.temperature_celsius is not None]
    watts = [moment.power_watts for moment in moments if moment.power_watts is not None]
    return Moment(
        seconds=moments[-1].seconds,
        tflops=fmean(moment.tflops for moment in moments),
        temperature_celsius=max(temperatures, default=None),
        power_watts=fmean(watts) if watts else None,
        throttle_reasons=sorted({reason for moment in moments for reason in moment.throttle_reasons}),
    )


def judge_burn_in(burn_in: BurnIn, devices: Sequence[DeviceReport], siblings: Siblings) -> BurnIn:
    pairs = zip(burn_in.devices, devices, strict=True)
    judged = [structs.replace(burnt, verdict=_verdict(burnt, device, siblings)) for burnt, device in pairs]
    return structs.replace(burn_in, devices=judged)


def _verdict(burnt: BurnInDevice, device: DeviceReport, siblings: Siblings) -> Verdict:
    if burnt.wrong_results:
        return "faulty"
    if device.state.other_use:
        return "unknown"
    # A CPU's rate depends on whatever else the host is doing.
    if not (device.uuid and burnt.checked_results and burnt.first_tflops) or len(burnt.trend) < LEAST_MOMENTS:
        return "unknown"
    last = burnt.last_tflops or 0.0
    fades = last / burnt.first_tflops < (KEPT_WHEN_HOT_LOW if HEAT & set(burnt.last_throttle_reasons) else KEPT_LOW)
    share = siblings.share(device, "burn-in", last)
    lags = share is not None and share < SIBLING_LOW
    return "slow" if fades or lags or EMERGENCIES & set(burnt.last_throttle_reasons) else "ok"
