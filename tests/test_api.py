"""The Python API, with a stand-in worker."""

import io
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpubench import api
from gpubench.execution import runner
from gpubench.execution.launch import process, signals
from gpubench.storage import folders
from tests.nights import gpubench, night, steady, store, trained

FAKE_WORKER = (sys.executable, str(Path(__file__).with_name("fake_worker.py")))


@pytest.fixture(autouse=True)
def fake_worker(monkeypatch):
    monkeypatch.setattr(process, "COMMAND", FAKE_WORKER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def in_a_thread(function, *arguments, **flags):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments, **flags).result()


def test_a_second_thread_gets_its_results_with_no_output_and_no_framework():
    script = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
from gpubench import api
from gpubench.execution.launch import process

process.COMMAND = {FAKE_WORKER!r}
results = ThreadPoolExecutor().submit(api.run, "synthetic", model="mlp", seconds=1, repeats=2).result()
assert [(one["status"], one["config"]["seed"]) for one in results] == [("ok", 0), ("ok", 1)]
assert "pandas" not in sys.modules
assert list(api.load()["id"]) == [one["id"] for one in results]
assert not {{"tensorflow", "keras", "torch"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_results_are_what_is_stored_and_flags_take_python_values(tmp_path):
    (result,) = api.run("train", runs_dir=tmp_path, batch_size=np.int64(16), tag=None, min_accuracy=0.5)
    assert result == json.loads(Path(result["run_dir"], "result.json").read_text())
    assert result["batch"] == {"per_replica": 16, "global": 16}
    (scored,) = api.run("eval", run=Path(result["run_dir"]))
    assert (scored["mode"], scored["source_run"]) == ("eval", result["id"])


def test_results_hide_a_secret_as_the_json_lines_do(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_4x9-Qz7kLm2")
    (result,) = api.run("synthetic", tag="with-hf_4x9-Qz7kLm2")
    assert result["tag"] == "with-[hidden HF_TOKEN]"


def test_a_failed_gate_is_in_the_results(monkeypatch):
    monkeypatch.setenv("FATE", "guess")
    (result,) = api.run("train", min_accuracy=0.9)
    assert [gate["passed"] for gate in result["gates"]] == [False]


@pytest.mark.parametrize(
    ("command", "flags", "line", "error"),
    [
        ("train", {"batch_size": 0}, "--batch-size 0", api.UsageError),
        ("train", {"modle": "mlp"}, "--modle mlp", api.UsageError),
        ("train", {"resume": "absent"}, "--resume absent", api.UsageError),
        ("synthetic", {"min_auc": 0.5}, "--min-auc 0.5", api.UsageError),
        ("synthetic", {"gpus": 8}, "--gpus 8", api.DeviceError),
        ("eval", {"run": "a", "predictions": "b"}, "a --predictions b", api.UsageError),
        ("sweep", {"resume": "a", "each_gpu": True}, "--resume a --each-gpu", api.UsageError),
        ("sweep", {"precision": ["fp32", "fp61"]}, "--precision fp32,fp61", api.UsageError),
        ("diagnose", {"seconds": "-1"}, "--seconds -1", api.UsageError),
        ("diagnose", {"gpus": 8}, "--gpus 8", api.DeviceError),
    ],
)
def test_a_bad_argument_raises_with_the_command_lines_message(command, flags, line, error):
    with pytest.raises(error) as raised:
        api.run(command, **flags)
    assert gpubench(command, *line.split()).stderr.endswith(f"Error: {raised.value}\n")


def test_an_unknown_command_and_a_switch_that_is_not_a_bool_are_refused():
    with pytest.raises(api.UsageError, match="Did you mean 'train'"):
        api.run("trian")
    with pytest.raises(api.UsageError, match="True or False"):
        api.run("sweep", dry_run="no")


def test_a_failed_run_is_stored_and_raised(monkeypatch):
    monkeypatch.setenv("FATE", "die")
    with pytest.raises(api.RunError) as raised:
        api.run("synthetic", repeats=3)
    assert raised.value.kind == "worker-died"
    assert api.load()[["status", "error"]].to_numpy().tolist() == [["failed", str(raised.value)]]


def test_a_sweep_takes_lists_and_a_failed_cell_is_a_result(capfd):
    results = in_a_thread(api.run, "sweep", gpus=("cpu", 1), repeats=1, each_gpu=False)
    assert [(one["cell"], one["status"]) for one in results] == [({"gpus": "cpu"}, "ok"), ({"gpus": "1"}, "failed")]
    assert [one["id"] for one in api.run("sweep", resume=results[0]["group"])] == [one["id"] for one in results]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(api.DeviceError):
        api.run("sweep", gpus=[1, 2])


def test_a_dry_run_returns_the_plan_and_warns_at_the_callers_line():
    with pytest.warns(api.GpubenchWarning, match="--no-eval") as warned:
        plan = api.run("sweep", batch_size=[8, 16], no_eval=True, dry_run=True)
    printed = gpubench("sweep", "--batch-size", "8,16", "--no-eval", "--dry-run", "--json").stdout
    assert plan == [json.loads(line) for line in printed.splitlines()]
    assert warned[0].filename == __file__
    assert not folders.runs_dir().exists()


def test_ctrl_c_stores_the_run_and_then_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("FATE", "signal")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            api.run("train", repeats=2)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert list(api.load()["status"]) == ["interrupted"]


def test_a_signal_that_one_thread_caught_does_not_stop_another():
    with signals.catching() as caught:
        signal.raise_signal(signal.SIGTERM)
        assert caught.received == signal.SIGTERM
        assert [one["status"] for one in in_a_thread(api.run, "synthetic", repeats=2)] == ["ok", "ok"]


def test_a_thread_waits_for_a_device_that_another_thread_holds():
    with runner.hold_devices([], timeout=0, progress=print), pytest.raises(api.RunError) as raised:
        in_a_thread(api.run, "synthetic", lock_timeout=0)
    assert raised.value.kind == "device-busy"


def test_the_timeout_ends_slow_preparation_on_a_second_thread(monkeypatch):
    finished = []

    def open_data(config, progress):
        for done in range(1000):
            time.sleep(0.01)
            progress("Packing", done, 1000, "images")
        finished.append(True)

    monkeypatch.setattr(runner, "open_data", open_data)
    with pytest.raises(api.RunError) as raised:
        in_a_thread(api.run, "train", timeout=0.05)
    assert (raised.value.kind, finished) == ("timeout", [])


def test_load_has_the_columns_and_figures_of_the_csv(tmp_path):
    store(tmp_path, [*steady(2), night(2, 500, tag="=x", **trained(0.9))])
    frame = api.load(tmp_path)
    csv = pd.read_csv(io.StringIO(gpubench("report", tmp_path, "--format", "csv").stdout))
    assert list(frame.columns) == list(csv.columns)
    numbers = csv.drop(columns="warnings").select_dtypes("number")
    pd.testing.assert_frame_equal(frame[numbers.columns], numbers)
    assert frame["started_at"].dt.tz is not None
    assert list(api.load(runs_dir=tmp_path, tag="=x")["tag"]) == ["=x"]  # without the CSV's apostrophe


def test_load_takes_every_kind_of_target_and_warns_of_a_damaged_run(tmp_path):
    runs = steady(5)
    stored = store(tmp_path, runs)
    targets = stored[0] / "result.json", stored[1], runs[2].id, runs[3].group
    assert list(api.load(*targets, runs_dir=tmp_path)["id"]) == [run.id for run in runs[:4]]
    (stored[4] / "result.json").write_text("{")
    with pytest.warns(api.GpubenchWarning, match="damaged"):
        assert len(api.load(tmp_path)) == 4
    with pytest.raises(api.DataError):
        api.load(stored[4])
    with pytest.raises(api.UsageError, match="not a file or a folder"):
        api.load("absent")


def test_compare_returns_the_commands_json(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    store(a, steady(4))
    store(b, [night(5, 800)])
    found = api.compare(a, b, strict=True, threshold=10)
    assert found == json.loads(gpubench("compare", a, b, "--strict", "--threshold", "10%", "--json").stdout)
    assert (found["thresholds"]["rate"], found["comparisons"][0]["verdict"]) == (0.1, "slower")
    with pytest.raises(api.UsageError) as raised:
        api.compare(a, b, threshold=0.05)
    assert str(raised.value) in gpubench("compare", a, b, "--threshold", "0.05").stderr
