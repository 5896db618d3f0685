import json

import pytest
from msgspec import structs

from gpubench.errors import UsageError
from gpubench.report.files.benchmark_log import write_benchmark_log
from gpubench.result import Attempt, Block
from tests.made_up import made_up_result
from tests.report.stored import on_gpus, trained_result


def metrics(folder):
    return [json.loads(line) for line in (folder / "metric.log").read_text().splitlines()]


def test_each_line_is_a_measured_metric(tmp_path):
    write_benchmark_log(trained_result(), tmp_path / "new")
    lines = metrics(tmp_path / "new")
    assert {tuple(line) for line in lines} == {("name", "value", "unit", "global_step", "timestamp", "extras")}
    last = {line["name"]: line for line in lines}
    assert (last["accuracy"]["value"], last["accuracy"]["global_step"]) == (0.875, 210)
    assert last["accuracy"]["timestamp"] == "2026-01-01T02:00:34.000000Z"
    assert "top5_accuracy" not in last


def test_repeats_add_to_the_metrics(tmp_path):
    for rate in (100, 200):
        write_benchmark_log(made_up_result(rate), tmp_path)
    assert [line["value"] for line in metrics(tmp_path) if line["name"] == "average_examples_per_sec"] == [
        100,
        200,
    ]


def test_the_run_is_described_from_the_result_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_TOKEN_app", "made-up")
    config = {"lr": 0.1, "lr_drops": (1.0,), "model": "cnn", "seed": 3, "tag": None, "xla": False}
    result = made_up_result(tuning={"tensorflow_git_hash": "abc"}, **on_gpus(2))
    write_benchmark_log(structs.replace(result, config=config), tmp_path)
    run = json.loads((tmp_path / "benchmark_run.log").read_text())
    assert (run["model_name"], run["dataset"]) == ("cnn", {"name": "mnist"})
    assert run["tensorflow_version"] == {"version": "2.22.0", "git_hash": "abc"}
    assert run["tensorflow_environment_variables"] == []
    assert run["machine_config"]["gpu_info"] == {"count": 2, "model": "Test GPU"}
    assert run["run_parameters"] == [
        {"name": "lr", "float_value": 0.1},
        {"name": "lr_drops", "string_value": "[1.0]"},
        {"name": "model", "string_value": "cnn"},
        {"name": "seed", "long_value": 3},
        {"name": "xla", "bool_value": False},
    ]


def test_a_file_in_the_folders_place_is_a_usage_error(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UsageError, match="Cannot write"):
        write_benchmark_log(made_up_result(), tmp_path / "taken")


@pytest.mark.parametrize("first_attempt_logged", [True, False])
def test_a_resumed_run_logs_each_block_once(first_attempt_logged, tmp_path):
    blocks = [Block(first_step=step, steps=10, examples=100, seconds=1.0, loss=1.0) for step in (0, 10, 20)]
    attempt = Attempt(started_at="2026-01-01T00:00:00Z", first_step=0, last_step=20, status="failed", wall_seconds=3)
    resumed = structs.replace(made_up_result(), blocks=blocks, attempts=[attempt, attempt])
    write_benchmark_log(structs.replace(resumed, id=f"{resumed.id}-other"), tmp_path)
    if first_attempt_logged:
        write_benchmark_log(structs.replace(resumed, blocks=blocks[:2], attempts=[attempt]), tmp_path)
    write_benchmark_log(resumed, tmp_path)
    assert [line["global_step"] for line in metrics(tmp_path) if line["name"] == "train_loss"] == [10, 20, 30] * 2


def test_a_line_torn_by_a_full_disk_spoils_no_later_one(tmp_path):
    (tmp_path / "metric.log").write_text('{"name": "accur')
    write_benchmark_log(made_up_result(), tmp_path)
    torn, *whole = (tmp_path / "metric.log").read_text().splitlines()
    assert (torn, json.loads(whole[0])["name"]) == ('{"name": "accur', "current_examples_per_sec")
