"""Validation, keep-best, checkpoints and scoring, on the stand-in engine."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpubench.scoring.by_task import score_outputs
from gpubench.storage.arrays import load_arrays
from gpubench.storage.runs.checkpoints import checkpoint_files
from gpubench.worker.engine_api import Replicas
from gpubench.worker.jobs.diagnose import turns
from tests import numpy_engine
from tests.jobs import assert_same, job_for, train_on

# The command, with workers of the stand-in engine that cannot import a framework.
WORKER = """
import sys
sys.modules.update(tensorflow=None, keras=None, torch=None)
from gpubench.worker.serve import run_job, serve
from tests import numpy_engine
serve(lambda job, channel: run_job(numpy_engine, job, channel))
"""
COMMAND = f"""
import sys
from gpubench.cli.main import main
from gpubench.execution.launch import process
process.COMMAND = (sys.executable, "-c", {WORKER!r})
main()
"""


def trained(**flags):
    return train_on(numpy_engine, Replicas(), job_for(**{"lr": 0.03, **flags}))


def start(*arguments):
    command = [sys.executable, "-c", COMMAND, *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def result_of(*arguments):
    return json.loads(start(*arguments).communicate(timeout=200)[0])


def test_an_engine_without_a_framework_trains_validates_is_killed_resumes_and_is_scored(tmp_path):
    flags = ["train", "--gpus", "cpu", "--lr", 0.03, "--epochs", 150, "--eval-every", 5]
    unbroken = result_of(*flags)
    assert (len(unbroken["validation"]), unbroken["quality"]["accuracy"] > 0.93) == (30, True)

    with start(*flags, "--runs-dir", tmp_path, "--checkpoint-every", 1e-6) as killed:
        while not (checkpoint := next(tmp_path.glob("*/checkpoints/step-*.npz"), None)):
            assert killed.poll() is None
            time.sleep(0.005)
        killed.kill()
    resumed = result_of("train", "--resume", checkpoint.parents[1], "--checkpoint-every", 600)
    assert [attempt["status"] for attempt in resumed["attempts"]] == ["failed", "ok"]
    assert_same(*(load_arrays(Path(run["run_dir"], "weights.npz")) for run in (resumed, unbroken)))
    assert result_of("eval", resumed["run_dir"], "--gpus", "cpu")["quality"] == unbroken["quality"]


def test_stop_at_ends_with_the_first_cycle_that_reaches_the_target():
    record = trained(stop_at=0.85).record
    assert [cycle.accuracy >= 0.85 for cycle in record.validation[-2:]] == [False, True]
    assert record.target.reached
    assert record.steps == record.target.steps == record.validation[-1].step
    assert record.target.seconds == pytest.approx(record.warmup_seconds + sum(b.seconds for b in record.blocks))
    missed = trained(stop_at=0.999, epochs=1).record.target
    assert (missed.reached, missed.steps, missed.seconds) == (False, None, None)


def test_keep_best_scores_the_best_cycle_not_the_last(small_cifar):
    flags = {"model": "mlp", "dataset": "cifar10", "data_dir": small_cifar, "epochs": 20}  # nothing to learn
    run = trained(**flags, keep_best=True, split="valid")
    best = max(run.record.validation, key=lambda cycle: cycle.accuracy)
    assert run.record.best_step == best.step < run.record.steps
    assert score_outputs(run.job).loss == pytest.approx(best.loss)


def test_a_damaged_checkpoint_falls_back_to_the_one_before():
    run = trained(steps=30, checkpoint_every=1e-6, keep_checkpoints=3, no_eval=True)
    expected, files = run.weights, checkpoint_files(Path(run.job.run_dir))
    assert len(files) == 3
    files[0].write_bytes(files[0].read_bytes()[:-100])
    resumed = run.resumed()
    assert resumed.warnings == ["damaged-checkpoint"]
    assert_same(resumed.weights, expected)


@pytest.mark.parametrize(
    ("steps", "chunk_steps", "split", "expected"),
    [
        ((31, 900, 31), 1, 1, (31, 900, 31)),
        ((400, 9000, 400), 9, 5, (80, 1800, 80)),
        ((1100, 9000, 1100), 64, 2, (550, 4500, 550)),
        ((5000, 12, 12), 64, 1, (5000, 512, 512)),  # slow storage: a turn within one chunk would see no waiting
        ((2, 9000, 2), 64, 1, (2, 9000, 2)),
    ],
)
def test_diagnose_takes_short_turns_that_still_outlast_the_inputs_head_start(steps, chunk_steps, split, expected):
    names = ("compute_alone", "input_alone", "together")
    found = turns(dict(zip(names, steps, strict=True)), chunk_steps, may_split=True)
    assert found == (split, dict(zip(names, expected, strict=True)))
