"""Naming the rank that holds the others back, on made-up times."""

import random
from statistics import fmean

import pytest

from gpubench.analysis.bottleneck import diagnose
from gpubench.analysis.slow_rank import slow_rank_notice, slowest, standard_error
from gpubench.result import RankWork
from tests.analysis.test_bottleneck import job_facts, measured


def ranks(*work, error=0.001, steps=100, hosts=None):
    """Ranks whose steps take a second."""
    return [
        RankWork(rank=at, host=hosts and hosts[at], steps=steps, step_seconds=1, work_seconds=own, error_seconds=error)
        for at, own in enumerate(work)
    ]


@pytest.mark.parametrize(("figures", "named"), [
    (ranks(0.5, 0.71, 0.5), (1, 0.21)),
    (ranks(0.5, 0.69, 0.5), None),
    (ranks(0.9, 0.45), (0, 0.45)),
    (ranks(0.1, 0.9, 0.9, 0.9), None),  # one that is fast makes no other slow
    (ranks(0.5, 0.9, 0.5, error=0.1), None),
    (ranks(0.5, 0.9, 0.5, steps=2), None),
    (ranks(0.9), None),
])  # fmt: skip
def test_a_rank_is_named_from_a_fifth_of_a_step_and_beyond_noise(figures, named):
    found = slowest(figures)
    assert (found and (found[0].rank, round(found[1], 6))) == named


@pytest.mark.parametrize("steps", [3, 5])
def test_a_few_uneven_steps_seldom_name_one_of_64_equal_ranks(steps):
    draw, named = random.Random(0), 0
    for _ in range(200):
        times = [[draw.lognormvariate(0, 0.3) for _ in range(steps)] for _ in range(64)]
        step = fmean(map(max, zip(*times, strict=True)))
        errors = [standard_error(steps, sum(own), sum(one**2 for one in own)) for own in times]
        figures = [
            RankWork(rank=at, steps=steps, step_seconds=step, work_seconds=fmean(own), error_seconds=errors[at])
            for at, own in enumerate(times)
        ]
        named += bool(slowest(figures))
    assert named <= 1
    assert slowest(ranks(0.5, 0.9, 0.5, error=0.02, steps=steps))[0].rank == 1


def test_the_error_is_that_of_the_mean():
    assert standard_error(4, 1 + 1 + 3 + 3, 1 + 1 + 9 + 9) == 0.5


@pytest.mark.parametrize(("work", "hosts", "who"), [
    ((0.5, 0.5, 0.5, 0.9), "aaaa", "Rank 3 holds"),
    ((0.5, 0.5, 0.5, 0.9), "aabb", "Rank 3, on b, holds"),
    ((0.5, 0.5, 0.9, 0.9), "aabb", "Host b, with all its 2 ranks, holds"),
])  # fmt: skip
def test_a_host_is_named_if_all_its_ranks_are_slow(work, hosts, who):
    assert slow_rank_notice(ranks(*work, hosts=hosts)).message.startswith(
        f"{who} the others back: they wait for it for 40%"
    )


@pytest.mark.parametrize(("work", "one_replica", "verdict", "communication", "named"), [
    ((0.45, 0.45, 0.45), 0.45, "communication-bound", 0.55, None),
    ((0.45, 0.9, 0.45), 0.45, "compute-bound", 0.1, 1),
    ((0.9, 0.45, 0.45), 0.9, "compute-bound", 0.1, 0),
])  # fmt: skip
def test_diagnose_does_not_call_the_wait_for_a_slow_rank_communication(
    work, one_replica, verdict, communication, named
):
    figures = {"ranks": ranks(*work), "ranks_without_input": ranks(*work)}
    found = diagnose(measured(0.1, 1, 1, one_replica, job=job_facts(3, "gpu"), **figures))
    assert (found.verdict, found.slowest_rank) == (verdict, named)
    assert found.step.communication.share == pytest.approx(communication)
    assert [notice.code for notice in found.warnings] == ["slow-rank"] * (named is not None)
