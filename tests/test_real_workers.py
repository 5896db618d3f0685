"""The installed command with real TensorFlow workers. Each costs many seconds, so they are few."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpubench.cluster.membership import local_cluster
from gpubench.planning.engine_choice import is_installed
from gpubench.system.gpus import discover
from tests.real_command import checkpoint_in, finish, gone, gpubench, start, wait_for, weights_of

pytestmark = pytest.mark.worker


SERVE = """
import sys
sys.modules["gpubench"] = None
import numpy as np, tensorflow as tf
model, images = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2])
outputs = model.signatures["serving_default"](images=images)
one = model(images[:1])
files = model.from_files([tf.io.encode_png(image) for image in images[:3]])
np.savez(sys.argv[3], one=one["probabilities"], files=files["probabilities"], all=outputs["probabilities"],
         names=outputs["class_names"].numpy().astype(str), classes=outputs["classes"])
"""


def test_the_demo_learns_and_eval_and_export_agree_with_it(tmp_path):
    run = gpubench("train", "--gpus", "cpu", "--json", "--min-accuracy", 0.95, "--min-auc", 0.99, "--tensorboard")
    scored = gpubench("eval", "--gpus", "cpu", "--json")
    assert (scored["quality"], scored["throughput"]) == (run["quality"], None)
    assert 0 < scored["inference"]["latency_median_seconds"] <= scored["inference"]["latency_p99_seconds"]

    gpubench("export", run["id"], tmp_path / "model")
    (pack,) = Path(os.environ["GPUBENCH_CACHE_DIR"]).glob("packs/digits-*/*.npy")
    np.save(tmp_path / "images.npy", np.load(pack)[np.load(pack.with_name("test.npz"))["rows"]])
    paths = [tmp_path / name for name in ("model", "images.npy", "served.npz")]
    subprocess.run([sys.executable, "-c", SERVE, *paths], check=True)
    served = np.load(paths[2])
    expected = np.loadtxt(Path(scored["run_dir"], "predictions.csv"), delimiter=",", skiprows=1, usecols=range(1, 11))
    for name, count in (("all", 359), ("one", 1), ("files", 3)):
        np.testing.assert_allclose(served[name], expected[:count], atol=1e-5)
    assert served["names"].tolist() == [str(digit) for digit in expected.argmax(axis=1)]


def test_two_hosts_learn_what_one_replica_does_and_only_the_chief_reports(own, tmp_path):
    flags = ["train", "--gpus", "cpu", "--json", "--model", own("plain"), "--steps", 12]
    alone = gpubench(*flags, "--runs-dir", tmp_path / "alone")
    hosts = [start(*flags, "--runs-dir", tmp_path / "both", TF_CONFIG=task.tf_config()) for task in local_cluster(2)]
    chief, other = map(finish, hosts)
    assert (other, len(list(tmp_path.glob("both/*/result.json")))) == ("", 1)
    assert (chief["devices"]["workers"], len(chief["worker_machines"]), chief["batch"]["per_replica"]) == (2, 2, 64)
    for name, array in weights_of(alone).items():
        np.testing.assert_allclose(weights_of(chief)[name], array, atol=1e-5)
    assert chief["quality"]["loss"] == pytest.approx(alone["quality"]["loss"], abs=1e-5)


def test_hosts_with_different_settings_are_refused():
    hosts = [
        start("synthetic", "--gpus", "cpu", "--seed", task.index, TF_CONFIG=task.tf_config())
        for task in local_cluster(2)
    ]
    for host in hosts:
        assert "seed" in host.communicate(timeout=100)[1]
        assert host.returncode == 2


def test_a_cluster_survives_a_killed_worker_and_a_killed_parent_by_resuming(own, small_cifar, tmp_path):
    flags = ["train", "--gpus", "cpu", "--json", "--model", own("stateful"), "--dataset", "cifar10"]
    flags += ["--data-dir", small_cifar, "--local-workers", 2, "--batch-size", 8, "--lr", 0.001, "--epochs", 40]
    flags += ["--eval-every", 10]
    unbroken = gpubench(*flags)

    first = start(*flags, "--runs-dir", tmp_path, "--checkpoint-every", 0.05)
    older = checkpoint_in(tmp_path)
    children = psutil.Process(first.pid).children()  # one more keeps the private network
    workers = [child for child in children if "gpubench.worker.serve" in child.cmdline()]
    workers[1].kill()
    failed = finish(first, code=1)
    assert (failed["status"], failed["error"]["kind"], len(workers)) == ("failed", "worker-died", 2)
    assert gone(children)

    newest = max(older.parent.glob("step-*.npz"))
    second = start("train", "--resume", failed["run_dir"])
    wait_for(lambda: max(older.parent.glob("step-*.npz")) > newest)
    workers = psutil.Process(second.pid).children()
    second.kill()
    finish(second, code=-signal.SIGKILL)
    assert gone(workers)

    resumed = gpubench("train", "--resume", failed["run_dir"], "--json", "--checkpoint-every", 600)
    assert [attempt["status"] for attempt in resumed["attempts"]] == ["failed", "failed", "ok"]
    assert resumed["quality"] == unbroken["quality"]
    for name, array in weights_of(unbroken).items():
        np.testing.assert_array_equal(weights_of(resumed)[name], array)


def test_diagnose_finds_a_planted_delay():
    diagnosis = gpubench(
        "diagnose",
        "--gpus",
        "cpu",
        "--json",
        "--seconds",
        0.1,
        "--input-delay",
        0.3,
        "--batch-size",
        4,
        "--local-workers",
        2,
    )
    assert (diagnosis["verdict"], "one_replica" in diagnosis["rates"]) == ("input-bound", True)
    assert 0 < diagnosis["flops"]["achieved_per_second"] < diagnosis["flops"]["ceiling_per_second"]


def test_a_step_that_branches_finishes_on_one_thread():
    run = gpubench("synthetic", "--model", "mlp", "--precision", "fp16", "--steps", 20, "--gpus", "cpu", "--json")
    assert (run["tuning"]["executor"], run["steps"]) == ("SINGLE_THREADED_EXECUTOR", 20)


def test_a_run_outlives_the_reader_of_its_progress():
    process = start("synthetic", "--gpus", "cpu", "--model", "mlp", "--steps", 2, "--json")
    process.stderr.close()
    assert (json.loads(process.stdout.read())["status"], process.wait()) == ("ok", 0)


def test_doctor_passes_a_healthy_cpu():
    assert "all-reduce" in gpubench("doctor", "--gpus", "cpu")


@pytest.mark.parametrize("command", [[], ["train"], ["sweep"], ["report"], ["check"], ["compare"], ["doctor"]])
def test_help_loads_no_tensorflow(command):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpubench", *command, "--help"], capture_output=True, text=True
    )
    assert ("Usage" in process.stdout, " tensorflow" in process.stderr) == (True, False)


@pytest.mark.gpu
@pytest.mark.parametrize("count", ["1", "all"])
@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        *(("tensorflow", flags) for flags in ([], ["--no-xla"], ["--precision", "fp16"])),
        *(("torch", flags) for flags in ([], ["--precision", "fp16"])),
    ],
)
def test_real_gpus_train_and_are_monitored(count, engine, flags):
    if not discover(os.environ).visible:
        pytest.skip("needs an NVIDIA GPU")
    if not is_installed(engine):
        pytest.skip(f"needs {engine}")
    flags = ["--engine", engine, *flags]
    visible = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH") if name in os.environ}
    arguments = ["--model", "cifar-resnet8", "--dataset", "digits", "--global-batch-size", 120, "--epochs", 30]
    run = gpubench("train", "--json", "--gpus", count, *arguments, *flags, "--min-accuracy", 0.9, **visible)
    assert [gpu["uuid"] for gpu in run["resources"]["gpus"]] == run["devices"]["uuids"] != []
    assert run["resources"]["framework_peak_bytes"] > 0
