"""The validation history stays bounded, evenly spread, and keeps its best cycle."""

from hypothesis import given
from hypothesis import strategies as st

from gpubench.result import Validation
from gpubench.worker.training import add_cycle


@given(st.lists(st.floats(0, 1), min_size=1, max_size=200))
def test_thinning_keeps_the_ends_and_the_best(accuracies):
    cycles, blank = [], dict.fromkeys(Validation.__struct_fields__) | {"metrics": {}}
    for step, accuracy in enumerate(accuracies):
        cycles = add_cycle(cycles, Validation(**blank | {"step": step, "accuracy": accuracy}), "accuracy", limit=16)
    steps = [cycle.step for cycle in cycles]
    assert len(steps) == min(16, len(accuracies))
    assert {0, len(accuracies) - 1, accuracies.index(max(accuracies))} <= set(steps)
    assert all(0 < steps[i + 1] - steps[i] <= 1 + len(accuracies) / 4 for i in range(len(steps) - 1))


def test_the_cycle_with_the_lowest_loss_is_kept():
    blank, cycles = dict.fromkeys(Validation.__struct_fields__) | {"metrics": {}}, []
    for step in range(1, 200):
        cycles = add_cycle(cycles, Validation(**blank | {"step": step, "loss": 0.1 + abs(step - 37)}), "loss", limit=8)
    assert 37 in [cycle.step for cycle in cycles]
