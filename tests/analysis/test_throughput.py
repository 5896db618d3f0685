import functools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.analysis.throughput import add_block, rate_notices, spread, step_seconds, throughput
from gpubench.result import Block


def block(examples, seconds, steps=1, loss=1.0, first_step=0):
    return Block(first_step=first_step, steps=steps, examples=examples, seconds=seconds, loss=loss)


def at_rates(rates):
    return [block(500, 500 / rate) for rate in rates]


def piled_up(blocks, limit):
    return functools.reduce(lambda kept, new: add_block(kept, new, limit), blocks, [])


def test_the_rate_is_all_examples_over_all_seconds():
    blocks = [block(100, 1.0, steps=2), block(100, 4.0, steps=2)]
    assert throughput(blocks).examples_per_second == 40  # the mean of the two rates is 62.5
    assert step_seconds(blocks) == 1.25


@pytest.mark.parametrize("blocks", [[], [block(10, 0.0)]])
def test_nothing_timed_gives_no_figure(blocks):
    for figure in (throughput, spread, step_seconds):
        assert figure(blocks) is None
    assert rate_notices(blocks) == []


def test_equally_long_blocks_have_the_usual_standard_deviation():
    scatter = spread([block(90, 1.0), block(100, 1.0), block(110, 1.0)])
    assert (scatter.examples_per_second, scatter.relative) == pytest.approx((10, 0.1))
    assert scatter.label == "within one process"
    assert spread([block(90, 1.0)]) is None


def test_one_very_short_block_does_not_distort_the_spread():
    assert spread([*at_rates([1000] * 10), block(1, 0.004)]).relative < 0.03  # unweighted: 0.24


def test_under_two_timed_seconds_is_a_short_run():
    (notice,) = rate_notices([block(10, 1.9999)])
    assert notice.code == "short-run"
    assert "1.999 s" in notice.message
    assert rate_notices([block(10, 1.0), block(10, 1.0)]) == []


@pytest.mark.parametrize(("late", "words"), [(800, "fell by 20%"), (1300, "rose by 30%")])
def test_a_drift_is_named_with_its_size(late, words):
    (notice,) = rate_notices(at_rates([1000] * 15 + [late] * 15))
    assert notice.code == "rate-drift"
    assert words in notice.message


def test_noise_a_small_change_or_a_few_blocks_are_not_drift():
    noise = random.Random(0)
    runs = [at_rates([1000 * noise.lognormvariate(0, 0.2) for _ in range(40)]) for _ in range(300)]
    assert sum(len(rate_notices(run)) for run in runs) <= 3
    assert rate_notices(at_rates([1000] * 15 + [970] * 15)) == []
    assert rate_notices(at_rates([1000, 1000, 500, 500])) == []


@given(
    st.lists(st.tuples(st.integers(1, 999), st.floats(1e-3, 10), st.floats(0, 9)), min_size=1, max_size=60),
    st.integers(1, 12),
)
def test_merging_keeps_every_sum_and_the_order(drawn, limit):
    blocks = [block(32 * n, seconds, n, loss, 1000 * i) for i, (n, seconds, loss) in enumerate(drawn)]
    merged = piled_up(blocks, limit)
    assert len(merged) == min(limit, len(blocks))
    assert merged[0].first_step == 0
    assert [b.first_step for b in merged] == sorted(b.first_step for b in merged)
    for part in (lambda b: b.steps, lambda b: b.examples, lambda b: b.seconds, lambda b: b.loss * b.steps):
        assert sum(map(part, merged)) == pytest.approx(sum(map(part, blocks)), rel=1e-12)


def test_merging_leaves_even_detail_over_the_run():
    seconds = [kept.seconds for kept in piled_up([block(1, 0.5)] * 3000, 32)][:-1]
    assert max(seconds) <= 2.5 * min(seconds)


def test_an_unkncustom_loss_stays_unknown_and_the_given_list_is_untouched():
    before = [block(1, 1.0, loss=None)]
    assert add_block(before, block(1, 1.0), limit=1) == [block(2, 2.0, steps=2, loss=None)]
    assert len(before) == 1
