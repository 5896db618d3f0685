"""What a transformer and its training must do, on each engine."""

import numpy as np
import pytest

from gpubench.scoring.by_task import score_outputs
from gpubench.worker.jobs.common import describe
from tests.jobs import QUIET, assert_same


def test_the_small_gpt_has_nanogpts_parameters_and_flops(harness):
    info = describe(harness.model_for(model="gpt-mini"), QUIET)
    assert (info.parameters, info.sequence_length, info.flops_per_example) == (804_096, 64, 64 * 5_168_640)


def test_no_position_sees_a_later_token(harness):
    """A window's loss is a sum over positions, so changing one target shows that position's logits alone."""
    model = harness.model_for(model="gpt-mini", batch_size=2, sequence_length=8)
    model.write_weights({name: array * (5 if array.ndim > 1 else 1) for name, array in model.read_weights().items()})

    def logit_gap(tokens, position):
        targets = np.zeros((2, 8), np.int64)
        targets[1, position] = 1
        return 8 * np.diff(model.predict(model.batch_of(np.array([tokens, tokens]), targets))).item()

    tokens, changed = [3, 4, 5, 6, 7, 8, 9, 10], [3, 4, 5, 6, 30, 8, 9, 10]
    moved = [abs(logit_gap(tokens, place) - logit_gap(changed, place)) > 1e-4 for place in range(8)]
    assert moved == [False] * 4 + [True] * 4


def test_four_accumulated_batches_of_8_give_the_weights_of_one_of_32(harness, short_text):
    flags = {"model": "gpt-mini", "dataset": "text", "data_dir": short_text, "sequence_length": 16, "steps": 6}
    flags |= {"lr": 0.02, "no_eval": True}
    whole, parts = harness.trained(**flags, batch_size=32), harness.trained(**flags, batch_size=8, accumulate=4)
    assert parts.job.config.global_batch_size == 32
    assert_same(whole.weights, parts.weights, 1e-4)  # Adam magnifies the rounding of a gradient near zero
    assert np.abs(whole.weights["final_norm/gamma"] - 1).max() > 1e-3


def test_a_language_model_learns_and_keeps_one_loss_for_each_window(harness, short_text):
    run = harness.trained(model="gpt-mini", dataset="text", data_dir=short_text, sequence_length=16, steps=60, lr=5e-3)
    assert run.logits.shape == (1199 // 16,)
    quality = score_outputs(run.job)
    assert quality.loss < np.log(27) - 1
    assert quality.metrics["perplexity"] == pytest.approx(np.exp(quality.loss))
