"""Seeded simulations of noisy machines. `pytest -s` prints the rates that docs/nightly.md quotes."""

import math
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from gpubench.analysis.history.series import Night
from gpubench.analysis.history.trend import trend
from gpubench.machine_info import Resources
from gpubench.result import Quality, Throughput
from tests.nights import night

MACHINES = int(os.environ.get("GPUBENCH_TEST_MACHINES", "200"))
RUNS = [night(day, resources=Resources()) for day in range(60)]


def verdicts(nightly_runs):
    nights = [Night(runs[0].group, runs) for runs in nightly_runs]
    return [point.alarm for point in trend(nights)]


def run(day, rate, **changes):
    throughput = Throughput(examples_per_second=rate, examples=1, seconds=1 / rate)
    return structs.replace(RUNS[day], throughput=throughput, **changes)


def simulate(levels, *, noise=0.03, repeats=1, every_figure=False):
    """For each machine, whether each night raised an alarm. Repeats agree to 0.1%."""
    draw = random.Random(7).gauss

    def one_night(day, level):
        rate, changes = 1000 * level * math.exp(draw(0, noise)), {}
        if every_figure:
            heap, device = (round(1e9 * math.exp(draw(0, noise))) for _ in range(2))
            changes["resources"] = Resources(peak_heap_bytes=heap, tensorflow_peak_bytes=device)
            changes["quality"] = Quality(split="test", examples=100, accuracy=draw(0.9, 0.005))
        return [run(day, rate * math.exp(draw(0, 0.001)), **changes) for _ in range(repeats)]

    return [verdicts([one_night(*each) for each in enumerate(levels)]) for _ in range(MACHINES)]


def share(alarms, first, last):
    """Count only nights `first` to `last`, numbered from 1."""
    found = sum(sum(machine[first - 1 : last]) for machine in alarms) / len(alarms) / (last - first + 1)
    print(f"nights {first} to {last}: {found:.2%}")
    return found


@pytest.mark.parametrize("conditions", [{}, {"repeats": 3}, {"noise": 0.1}, {"every_figure": True}], ids=str)
def test_unchanged_nights_rarely_raise_an_alarm(conditions):
    alarms = simulate([1] * 50, **conditions)
    assert share(alarms, 21, 50) <= 0.01
    assert share(alarms, 6, 20) <= 0.015


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("odd_night", [None, 2, 12])
def test_a_drop_of_15_percent_is_caught_on_its_first_night(odd_night, repeats):
    levels = [0.5 if day == odd_night else 1 for day in range(20)] + [0.85]
    assert share(simulate(levels, repeats=repeats), 21, 21) >= 0.95


def test_a_lasting_drop_never_becomes_normal():
    assert share(simulate([1] * 20 + [0.85] * 40), 51, 60) >= 0.95


def test_a_drop_is_not_absorbed_by_a_baseline_that_is_still_growing():
    alarms = simulate([1] * 10 + [0.85] * 30)
    assert share(alarms, 11, 11) >= 0.85
    assert share(alarms, 31, 40) >= 0.85


@pytest.mark.parametrize(("steady", "repeats"), [(0, 1), (10, 1), (20, 1), (20, 3)])
def test_a_creep_of_1_percent_a_night_is_caught_within_20_nights(steady, repeats):
    alarms = simulate([1] * steady + [0.99**day for day in range(1, 21)], repeats=repeats)
    firsts = sorted(machine.index(True, steady) + 1 - steady for machine in alarms if any(machine[steady:]))
    print(f"caught: {len(firsts) / MACHINES:.2%}; median night: {firsts[len(firsts) // 2]}")
    assert len(firsts) >= 0.99 * MACHINES


@given(st.lists(st.floats(990, 1010), min_size=5, max_size=30), st.floats(1e-3, 1e3))
def test_small_changes_never_alarm_and_a_halving_always_does(rates, scale):
    alarms = verdicts([[run(day, rate * scale)] for day, rate in enumerate([*rates, 500])])
    assert alarms == [False] * len(rates) + [True]
