"""The command's side of a run, with a stand-in worker: results, exit codes, signals and refusals."""

import errno
import json
import os
import shlex
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from msgspec import structs

from gpubench.cli.main import main
from gpubench.execution import runner
from gpubench.execution.launch import process
from gpubench.machine_info import Resources
from gpubench.result import Notice
from gpubench.storage.atomic import write_error
from gpubench.storage.runs.ids import owning
from tests.datasets.made_up_images import write_classes
from tests.planted import write_planted_xrays


@pytest.fixture(autouse=True)
def fake_worker(monkeypatch):
    monkeypatch.setattr(process, "COMMAND", (sys.executable, str(Path(__file__).parents[1] / "fake_worker.py")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def gpubench(*arguments, fate="", **env):
    outcome = CliRunner().invoke(main, list(map(str, arguments)), env={"FATE": fate, **env}, catch_exceptions=False)
    if "--json" in arguments:
        outcome.results = [json.loads(line) for line in outcome.stdout.splitlines()]
        outcome.result = outcome.results[0] if outcome.results else None
    return outcome


def stored(result):
    return json.loads(Path(result["run_dir"], "result.json").read_text())


def codes(result):
    return [warning["code"] for warning in result["warnings"]]


def test_a_run_stores_what_it_prints():
    outcome = gpubench("train", "--json", "--repeats", 2, "--seed", 5, TF_SECRET="hunter2")
    first, second = outcome.results
    assert (outcome.exit_code, stored(first)) == (0, first)
    unknown = dict.fromkeys(["flops_per_second", "mfu", "tokens_per_second", "tokens_per_second_per_gpu"])
    assert first["throughput"] == {"examples_per_second": 1000, "examples": 3000, "seconds": 3, **unknown}
    assert (first["quality"]["accuracy"], first["quality"]["examples"]) == (1, 359)
    assert (first["config"]["seed"], second["config"]["seed"]) == (5, 6)
    assert (first["group"], first["workload"]) == (second["group"], second["workload"])
    assert "hunter2" not in outcome.stdout
    assert {"predictions.csv", "weights.npz", "worker.log"} <= {file.name for file in Path(first["run_dir"]).iterdir()}


def test_a_secret_that_a_worker_prints_or_fails_with_is_stored_nowhere():
    outcome = gpubench("train", "--json", fate="leak", HF_TOKEN="hunter2")
    folder = Path(outcome.result["run_dir"])
    assert outcome.result["error"]["message"] == "Refused: [hidden HF_TOKEN]"
    assert (folder / "worker.log").read_text() == "Fetching with [hidden HF_TOKEN]\n"
    assert not [file for file in folder.iterdir() if b"hunter2" in file.read_bytes()]


def test_quiet_is_silent_unless_something_is_wrong():
    assert gpubench("train", "--quiet").stdout == ""
    outcome = gpubench("train", "--quiet", "--min-accuracy", 0.9, "--min-auc", 0.1, fate="guess")
    assert outcome.exit_code == 3
    assert outcome.stderr.count("Gate failed") == 1


def test_a_model_at_chance_gets_a_warning():
    assert "at-chance" in codes(gpubench("train", "--json", fate="guess").result)


@pytest.mark.parametrize(
    ("fate", "flags", "kind", "words"),
    [
        ("die", [], "worker-died", "killed by signal 9"),
        ("die", ["--local-workers", 2], "worker-died", "Worker 1 was killed"),
        ("abort", [], "out-of-memory", "try --batch-size 64"),
        ("hang", ["--hang-timeout", 3], "hang", "no progress for 3 s"),
        ("stuck-all-reduce", [], "hang", "checking the all-reduce"),
        ("slow", ["--timeout", 3], "timeout", "--timeout of 3 s"),
    ],
)
def test_a_worker_that_fails_leaves_a_failed_result(fate, flags, kind, words):
    outcome = gpubench("synthetic", "--json", *flags, fate=fate)
    result = stored(outcome.result)
    assert (outcome.exit_code, result["status"], result["error"]["kind"]) == (1, "failed", kind)
    assert words in outcome.stderr


def test_the_hosts_killer_is_told_from_another_kill(monkeypatch):
    monkeypatch.setattr(process, "oom_kills", iter([4, 5]).__next__)
    assert gpubench("synthetic", "--json", fate="die").result["error"]["kind"] == "out-of-memory"


@pytest.mark.parametrize("fate", ["signal", "signal-twice"])
def test_a_signal_leaves_an_interrupted_result_with_what_was_measured(fate):
    outcome = gpubench("train", "--json", "--repeats", 3, fate=fate)
    (result,) = outcome.results
    assert (outcome.exit_code, result["status"], result["throughput"]["examples"]) == (130, "interrupted", 3000)
    assert result["skipped_steps"] == (0 if fate == "signal" else None)  # only one signal lets the worker finish


def test_a_resumed_run_keeps_its_identity_and_refuses_contradictions():
    first = gpubench("train", "--json", "--epochs", 3, "--tag", "night", fate="die").result
    for flags, words in ((["--epochs", 4], "contradicts"), (["--lr", 1], "contradicts")):
        refused = gpubench("train", "--resume", first["id"], *flags)
        assert (refused.exit_code, words in refused.stderr, stored(first)) == (2, True, first)
    with owning(Path(first["run_dir"])):
        assert "in use" in gpubench("train", "--resume", first["id"]).stderr
    second = gpubench("train", "--resume", first["run_dir"], "--epochs", 3, "--json").result
    assert [second[key] for key in ("id", "group", "workload", "tag")] == [
        first[k] for k in ("id", "group", "workload", "tag")
    ]
    assert [attempt["status"] for attempt in second["attempts"]] == ["failed", "ok"]
    assert "has finished" in gpubench("train", "--resume", first["id"]).stderr


def on_machine(monkeypatch, real=runner.describe, **facts):
    monkeypatch.setattr(runner, "describe", lambda *args: structs.replace(real(*args), **facts))


@pytest.mark.parametrize(
    ("later", "changed"),
    [
        ({"cores": 2}, "cores 1, then 2"),
        ({"versions": {"keras": "3.9"}}, "keras 3.8, then 3.9"),
        ({"environment": {"XLA_FLAGS": "-x"}}, "XLA_FLAGS none, then -x"),
        ({"host": "twin", "memory_available_bytes": 1, "environment": {"CUDA_VISIBLE_DEVICES": "3"}}, None),
    ],
)
def test_a_resumed_run_records_each_machine_and_warns_if_they_differ_in_speed(monkeypatch, later, changed):
    earlier = {"cores": 1, "versions": {"keras": "3.8"}, "environment": {}}
    on_machine(monkeypatch, **earlier)
    first = gpubench("train", "--json", fate="die").result
    on_machine(monkeypatch, **earlier | later)
    second = gpubench("train", "--json", "--resume", first["id"], CHECKPOINT_STEP="30").result
    before, after = (attempt["machine"] for attempt in second["attempts"])
    assert before == first["machine"] == second["machine"]
    assert {name: after[name] for name in later} == later
    assert codes(second).count("mixed-attempts") == bool(changed)
    assert len(set(codes(second))) == len(codes(second))
    if changed:
        assert changed in gpubench("report", second["run_dir"]).stdout


def test_a_run_that_starts_over_belongs_to_the_later_machine_alone(monkeypatch):
    on_machine(monkeypatch, cores=1)
    first = gpubench("train", "--json", fate="die").result
    on_machine(monkeypatch, cores=2)
    second = gpubench("train", "--json", "--resume", first["id"]).result
    assert [attempt["machine"]["cores"] for attempt in second["attempts"]] == [1, 2]
    assert (second["machine"]["cores"], "mixed-attempts" in codes(second)) == (2, False)


def test_a_later_attempts_warning_replaces_an_earlier_one_of_its_code(monkeypatch):
    def sampled(message):
        monkeypatch.setattr(runner.Sampler, "summary", lambda *_: (Resources(), [Notice("busy-host", message)]))

    sampled("of 1 core")
    first = gpubench("train", "--json", fate="die").result
    sampled("of 2 cores")
    second = gpubench("train", "--json", "--resume", first["id"]).result
    assert [each["message"] for each in second["warnings"] if each["code"] == "busy-host"] == ["of 2 cores"]


def test_a_run_whose_worker_turned_xla_off_says_that_it_was_off():
    assert gpubench("synthetic", "--json", "--xla").result["config"]["xla"] is True
    assert gpubench("synthetic", "--json", "--xla", WARNING="xla-off").result["config"]["xla"] is False


def test_the_hint_to_resume_can_be_pasted(tmp_path):
    result = gpubench("train", "--json", "--timeout", 3, "--runs-dir", tmp_path / "Bob's runs", fate="slow").result
    assert shlex.split(result["error"]["message"].split("`")[1])[-1] == result["run_dir"]


def test_a_users_own_gpu_tuning_variables_are_recorded():
    names = ("TF_GPU_THREAD_MODE", "TF_GPU_THREAD_COUNT", "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT")
    given = dict(zip(names, ("global", "4", "0"), strict=True))
    assert given.items() <= gpubench("synthetic", "--json", **given).result["machine"]["environment"].items()


def test_an_interactive_slurm_shell_runs_alone_and_says_so():
    step = {"PROCID": "0", "PTY_PORT": "40001", "STEP_NUM_TASKS": "4", "STEP_NODELIST": "localhost"}
    env = {f"SLURM_{name}": value for name, value in (step | {"STEP_TASKS_PER_NODE": "4"}).items()}
    result = gpubench("synthetic", "--json", "--peer-timeout", 1, **env).result
    assert (result["status"], result["devices"]["workers"], "slurm-shell" in codes(result)) == ("ok", 1, True)


def test_a_run_can_be_replayed():
    first = gpubench("train", "--json", "--model", "mlp", "--dataset", "digits", "--epochs", 2, "--seed", 4).result
    again = gpubench("train", "--json", "--config", first["id"]).result
    assert again["config"] == first["config"] | {"config": first["id"]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "--gpus", 1], "GPU"),
        (["train", "--dataset", "mnist"], "gpubench download --dataset mnist"),
        (["train", "--batch-size", 5000], "larger than the 1,258"),
        (["train", "--epochs", 1, "--warmup-steps", 9], "No step would be timed"),
        (["train", "--weights", "absent.h5"], "no such file"),
        (["train", "--runs-dir", Path(__file__) / "runs"], "Cannot write"),
        (["train", "--steps", 20, "--profile", "5:30"], "leaves no step"),
        (["train", "--resume", ""], "A name is empty"),
        (["eval"], "No trained run"),
        (["export", "absent", "folder"], "No run 'absent'"),
    ],
)
def test_bad_input_exits_2_before_a_worker_starts(arguments, words, monkeypatch):
    monkeypatch.setattr(process, "COMMAND", ("false",))
    outcome = gpubench(*arguments)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert words in outcome.stderr


def test_a_night_without_its_gpu_is_stored_as_a_failure_of_its_workload():
    good, bad = (gpubench("synthetic", "--json", "--gpus", count).result for count in ("cpu", "1"))
    assert (bad["status"], bad["devices"]["kind"], bad["workload"]) == ("failed", "gpu", good["workload"])


def test_a_full_disk_fails_the_run_and_still_shows_its_figures(monkeypatch):
    def save(result, real=runner.save_result):
        if result.status != "running":
            raise write_error(Path(result.run_dir), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        real(result)

    monkeypatch.setattr(runner, "save_result", save)
    outcome = gpubench("train", "--json")
    assert (outcome.exit_code, outcome.result["error"]["kind"]) == (1, "disk-full")
    assert (outcome.result["quality"]["accuracy"], stored(outcome.result)["status"]) == (1, "running")


def test_eval_checks_the_data_against_the_run(tmp_path):
    flags = ["--dataset", "chestxray", "--model", "cnn", "--batch-size", 4, "--json"]
    run = gpubench("train", *flags, "--data-dir", write_planted_xrays(tmp_path / "own", patients=20)).result
    same = gpubench("eval", "--json").result
    assert (same["source_run"], same["quality"], "other-data" in codes(same)) == (run["id"], run["quality"], False)
    more = gpubench("eval", "--json", "--data-dir", write_planted_xrays(tmp_path / "more", patients=30))
    assert (more.exit_code, "other-data" in codes(more.result)) == (0, True)
    fewer = gpubench("eval", "--data-dir", write_planted_xrays(tmp_path / "fewer", patients=10))
    assert (fewer.exit_code, "trained on 2 of the 2 patients" in fewer.stderr) == (2, True)
    for other in (["--dataset", "digits"], ["--model", "mlp"]):
        assert "do not fit" in gpubench("eval", run["id"], *other).stderr

    file = Path(run["run_dir"], "predictions.csv")
    scored = gpubench("eval", "--json", "--predictions", file, "--data-dir", tmp_path / "own").result
    assert (scored["mode"], scored["quality"]["classes"]) == ("score", run["quality"]["classes"])


def test_eval_scores_every_example_and_states_no_training_settings():
    gpubench("train", "--eval-examples", 50)
    config = gpubench("eval", "--json").result["config"]
    assert (config["eval_examples"], config["optimizer"], config["lr"], config["image_size"]) == (None, None, None, 8)


def test_eval_refuses_a_new_split_that_holds_training_images(tmp_path):
    write_classes(tmp_path / "pets", count=20)
    gpubench("train", "--dataset", "folder", "--data-dir", tmp_path / "pets", "--batch-size", 2)
    assert gpubench("eval").exit_code == 0
    reshuffled = gpubench("eval", "--split-seed", 1)
    assert (reshuffled.exit_code, "images in this test split" in reshuffled.stderr) == (2, True)


def test_a_url_in_a_setting_is_neither_echoed_nor_stored():
    outcome = gpubench("train", "--weights", "https://bob:hunter2@127.0.0.1/w.h5")
    assert (outcome.exit_code, "hunter2" in outcome.output) == (2, False)
    assert not Path(os.environ["GPUBENCH_RUNS_DIR"]).exists()


def test_the_time_limit_covers_preparing_the_data(monkeypatch):
    monkeypatch.setattr(runner, "open_data", lambda *_: time.sleep(20))
    assert gpubench("train", "--json", "--timeout", 0.1).result["error"]["kind"] == "timeout"


def test_list_names_every_kind_of_thing():
    known = json.loads(gpubench("list", "--json").stdout)
    assert known["presets"]["mnist-mlp"]["model"] in known["models"]
    assert all(name in gpubench("list").stdout for kind in ("datasets", "models", "presets") for name in known[kind])
