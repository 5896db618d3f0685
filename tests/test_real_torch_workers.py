"""The installed command with real PyTorch workers. Each costs seconds, so they are few."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from gpubench.cluster.membership import local_cluster
from tests import custom_work
from tests.jobs import assert_same
from tests.real_command import checkpoint_in, finish, gone, gpubench, start, wait_for, weights_of

pytestmark = pytest.mark.worker

TRAIN = ["train", "--engine", "torch", "--gpus", "cpu", "--json"]


def predictions(run):
    return pd.read_csv(Path(run["run_dir"], "predictions.csv"), index_col=0)


def test_three_replicas_score_each_example_once_and_tensorflow_scores_their_weights_alike():
    run = gpubench(*TRAIN, "--cpu-replicas", 3, "--global-batch-size", 96, "--epochs", 8, "--min-accuracy", 0.9)
    assert (run["workload"]["engine"], run["devices"]["replicas"], run["quality"]["examples"]) == ("torch", 3, 359)
    scored = gpubench("eval", run["id"], "--engine", "tensorflow", "--gpus", "cpu", "--json")
    assert scored["quality"]["loss"] == pytest.approx(run["quality"]["loss"], abs=1e-4)
    np.testing.assert_allclose(predictions(scored), predictions(run), atol=1e-4)


def test_two_hosts_learn_what_one_replica_does(short_text, tmp_path):
    flags = [*TRAIN, "--model", "gpt-mini", "--dataset", "text", "--data-dir", short_text, "--sequence-length", 8]
    flags += ["--steps", 12, "--global-batch-size", 8, "--accumulate", 2, "--lr", 0.01]
    alone = gpubench(*flags, "--runs-dir", tmp_path / "alone")
    hosts = [start(*flags, "--runs-dir", tmp_path / "both", TF_CONFIG=task.tf_config()) for task in local_cluster(2)]
    chief, other = map(finish, hosts)
    assert (other, chief["devices"]["workers"], chief["batch"]["per_replica"]) == ("", 2, 2)
    assert_same(weights_of(chief), weights_of(alone), 1e-4)
    rates = chief["throughput"]
    assert rates["tokens_per_second"] == pytest.approx(8 * rates["examples_per_second"])


def test_a_run_survives_a_killed_replica_and_a_stuck_one_by_resuming(tmp_path):
    flags = [*TRAIN, "--cpu-replicas", 2, "--batch-size", 16, "--steps", 400, "--eval-every", 0]
    unbroken = gpubench(*flags)

    first = start(*flags, "--runs-dir", tmp_path, "--checkpoint-every", 0.05)
    older = checkpoint_in(tmp_path)
    workers = psutil.Process(first.pid).children()
    workers[1].kill()
    failed = finish(first, code=1)
    assert (failed["error"]["kind"], "Worker 1 was killed" in failed["error"]["message"]) == ("worker-died", True)
    assert gone(workers)

    newest = max(older.parent.glob("step-*.npz"))
    second = start("train", "--resume", failed["run_dir"], "--json", "--hang-timeout", 20)
    wait_for(lambda: max(older.parent.glob("step-*.npz")) > newest)
    workers = psutil.Process(second.pid).children()
    workers[1].send_signal(signal.SIGSTOP)
    error = finish(second, code=1)["error"]
    assert (error["kind"], error["message"][:16], Path(error["log"]).name) == (
        "hang",
        "Worker 1 made no",
        "worker-1.log",
    )
    assert gone(workers)

    resumed = gpubench("train", "--resume", failed["run_dir"], "--json", "--checkpoint-every", 600)
    assert resumed["quality"] == unbroken["quality"]
    assert_same(weights_of(resumed), weights_of(unbroken))


def test_a_replica_whose_shard_is_empty_adds_nothing_to_the_score():
    data = f"{custom_work.__file__}:last_rank_scores_pipeline"
    run = gpubench(*TRAIN, "--model", "mlp", "--dataset", data, "--batch-size", 48, "--steps", 30, "--cpu-replicas", 2)
    right = predictions(run).to_numpy().argmax(axis=1) == custom_work.points("test")[1]
    assert (run["quality"]["examples"], run["quality"]["accuracy"]) == (256, right.mean())
    assert right.mean() > 0.8


@pytest.mark.parametrize(("model", "accumulate"), [("dnn", 1), ("mlp", 2)], ids=["whole step", "loss and backward"])
def test_a_compiled_run_gives_the_eager_weights(model, accumulate):
    flags = [*TRAIN, "--model", model, "--dataset", "digits", "--optimizer", "momentum", "--lr", 0.01, "--steps", 20]
    flags += ["--accumulate", accumulate, "--batch-size", 256]
    eager, compiled = gpubench(*flags), gpubench(*flags, "--compile", "--no-eval", PATH=os.defpath)
    assert (eager["tuning"]["step"], compiled["tuning"]["step"]) == ("eager", "compiled")
    assert compiled["tuning"].get("whole_step") == (accumulate == 1 or None)
    assert_same(weights_of(compiled), weights_of(eager), 1e-4)


def test_doctor_passes_a_healthy_cpu():
    assert "all-reduce" in gpubench("doctor", "--engine", "torch", "--gpus", "cpu")


def test_hardware_sums_and_burns_in_on_three_replicas():
    report = gpubench("hardware", "--engine", "torch", "--cpu-replicas", 3, "--burn-in", "1s", "--json")
    assert (report["verdict"], report["burn_in"]["wrong_results"]) == ("unknown", 0)
    assert report["burn_in"]["checked_results"] >= 6
    assert {len(one["devices"]) for one in report["all_reduce"]} == {2, 3}
    for one in report["all_reduce"]:
        count = len(one["devices"])
        assert not one["wrong"]
        assert one["bus_gb_per_second"] == pytest.approx(one["bytes"] / one["seconds"] / 1e9 * 2 * (count - 1) / count)
