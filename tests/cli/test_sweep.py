"""The real command, plans and files, around a runner that makes up its times."""

import dataclasses
import json
import shlex
import shutil
import signal
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpubench.cli.main import main
from gpubench.execution.recorder import workload_of
from gpubench.execution.sweep.axes import parse_table
from gpubench.execution.sweep.estimate import START_UP_OVER_IMPORT
from gpubench.execution.sweep.state import load_sweep, locking
from gpubench.machine_info import Gpu, Machine, Resources
from gpubench.report.style import duration
from gpubench.result import Batch, Failure, Gate, Notice
from gpubench.storage import folders
from gpubench.storage.runs.history import load_history
from gpubench.storage.runs.results import save_result
from gpubench.system.gpus import Inventory
from tests.made_up import made_up_result

SAMPLES = Path(__file__).parents[1] / "fixtures" / "format-1"


class Bench:
    """`outcome(plan)` gives the fields in which a run differs from a sound one."""

    def __init__(self):
        self.calls, self.cards, self.outcome = [], [], lambda plan: {}

    def install(self, count):
        self.cards += [Gpu(uuid=f"GPU-{i}{i}{i}{i}abcd-0000", name="Test GPU") for i in range(count)]

    def run(self, plan, observer, *, group, cell, repeat, title):
        self.calls.append((cell, repeat))
        config, number = plan.config, len(self.calls)
        fields = {
            "id": f"run-{number}",
            "group": group,
            "started_at": f"2020-01-01T02:00:00.{number:03}Z",
            "run_dir": f"{config.runs_dir}/run-{number}",
            "mode": config.mode,
            "cell": cell,
            "config": {**dataclasses.asdict(config), "seed": config.seed + repeat},
            "workload": msgspec.to_builtins(workload_of(plan)),
            "devices": plan.devices,
            "machine": Machine(gpus=plan.gpus),
            "batch": Batch(per_replica=config.batch_size, global_=config.global_batch_size),
        }
        outcome = failure("device", str(plan.device_error)) if plan.device_error else self.outcome(plan)
        save_result(result := made_up_result(**fields | outcome))
        return result

    def interrupt_at(self, number):
        def outcome(plan):
            if len(self.calls) != number:
                return {}
            signal.raise_signal(signal.SIGTERM)
            return {"status": "interrupted"}

        self.outcome = outcome


def failure(kind, message="It broke."):
    return {"status": "failed", "error": Failure(kind, message), "throughput": None}


@pytest.fixture(autouse=True)
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr("gpubench.operations.run_once", bench.run)
    monkeypatch.setattr("gpubench.execution.sweep.estimate.import_seconds", lambda engine: 5.0)
    for module in ("gpubench.planning.devices", "gpubench.execution.sweep.plan"):
        monkeypatch.setattr(f"{module}.discover", lambda env: Inventory(bench.cards, bench.cards))
    return bench


def sweep(line):
    return CliRunner().invoke(main, ["sweep", *shlex.split(line)], catch_exceptions=False)


def lines(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def planned(line):
    outcome = sweep(f"{line} --dry-run --json --repeats 1")
    assert outcome.exit_code == 0, outcome.output
    return lines(outcome)


def resume_command(outcome):
    return outcome.stderr.split("Finish with: gpubench sweep ")[1]


def test_three_repeats_are_interleaved_across_cells(bench):
    outcome = sweep("--batch-size 32,64")
    assert bench.calls == [({"batch_size": size}, repeat) for repeat in range(3) for size in (32, 64)]
    assert outcome.exit_code == 0
    assert "batch 64" in outcome.stdout


def test_json_is_one_line_for_each_run_and_quiet_is_silent():
    assert [run["cell"] for run in lines(sweep("--xla on,off --repeats 1 --json"))] == [
        {"xla": True},
        {"xla": False},
    ]
    assert sweep("--repeats 1 --quiet").output == ""


def test_a_dry_run_shows_the_plan_and_writes_nothing(bench):
    outcome = sweep("--gpus cpu,1,2,4 --batch-size 32,64 --precision fp32,fp16 --dry-run")
    assert "16 cells, 48 runs" in outcome.stdout
    assert "will fail" in outcome.stdout
    assert not bench.calls
    assert not folders.runs_dir().exists()


@pytest.mark.parametrize(("line", "xla"), [("--xla", True), ("--no-xla", False), ("--xla=off", False), ("", None)])
def test_a_switch_still_works_bare(line, xla):
    assert [run["flags"].get("xla") for run in planned(line)] == [xla]


def test_a_setting_that_a_mode_lacks_makes_no_duplicate_cells():
    assert [run["cell"] for run in planned("--pipeline packed,python,packed --mode synthetic,train")] == [
        {"mode": "synthetic"},
        {"mode": "train", "pipeline": "packed"},
        {"mode": "train", "pipeline": "python"},
    ]


def test_one_cpu_replica_stays_on_the_cpu_beside_gpus(bench):
    bench.install(2)
    assert {run["devices"]["kind"] for run in lines(sweep("--cpu-replicas 1,2 --json"))} == {"cpu"}
    assert [list(run["cell"].values()) for run in planned("--gpus cpu,2 --cpu-replicas 1,2")] == [
        ["cpu", 1],
        ["cpu", 2],
        ["2"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model mlp,cnm", "Did you mean 'cnn'"),
        ("--precision fp32,fp61", "fp16"),
        ("--batch-size 32,,64", "whole number"),
        ("--model mlp,", "empty value"),
        ("--gpus cpu,two", "'two'"),
        ("--mode trian", "Did you mean 'train'"),
        ("--repeats 1,2", "one value"),
        ("--xla --no-xla", "on,off"),
        ("--pipeline packed,python", "Add --mode train"),
        ("--min-accuracy 0.9", "Add --mode train"),
        ("--max-loss 2", "Add --mode train"),
        ("--suite smok", "Did you mean 'smoke'"),
        ("--suite absent.toml", "Cannot read"),
        ("--batch-size max", "needs a GPU"),
        ("--each-gpu", "no GPU"),
        ("--each-gpu --gpus 1,2", "each card alone"),
        ("--resume absent", "No sweep 'absent'"),
        ("--resume any --steps 5", "Leave out --steps"),
        ("--seed {0} --steps {0}".format(",".join(map(str, range(1, 41)))), "1,600 cells"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_refused_before_anything_runs(bench, line, message):
    outcome = sweep(line)
    assert (outcome.exit_code, bench.calls) == (2, [])
    assert message in outcome.stderr


def test_a_cell_that_cannot_run_here_is_a_row_and_is_tried_once(bench):
    outcome = sweep("--gpus 2,cpu --quiet")
    assert [cell["gpus"] for cell, _ in bench.calls] == ["2", "cpu", "cpu", "cpu"]
    assert outcome.exit_code == 1
    assert "Asked for 2 GPUs" in outcome.stdout
    assert "--resume" not in outcome.stderr


def test_an_impossible_corner_of_the_product_is_a_stored_row(bench):
    outcome = sweep("--cpu-replicas 1,2 --local-workers 1,2")
    assert (outcome.exit_code, len(bench.calls)) == (1, 9)
    [refused] = [run for run in load_history(folders.runs_dir()).results if run.status == "failed"]
    assert refused.cell == {"cpu_replicas": 2, "local_workers": 2}
    assert "needs a single worker" in refused.error.message


@pytest.mark.parametrize("command", ["sweep --dry-run --config", "train --resume", "train --config", "eval"])
def test_a_refused_cell_gives_its_refusal_to_whatever_starts_from_it(command):
    sweep("--mode train --cpu-replicas 1,3 --global-batch-size 128,96 --repeats 1")
    [refused] = [run for run in load_history(folders.runs_dir()).results if run.error]
    outcome = CliRunner().invoke(main, [*command.split(), refused.run_dir])
    assert outcome.exit_code == 2
    assert refused.error.message in outcome.stderr


@pytest.mark.parametrize(("line", "code"), [("--gpus 1", 2), ("--gpus 1,2", 2), ("--each-gpu", 2), ("--gpus cpu,1", 1)])
def test_a_missing_gpu_exits_2_unless_other_cells_could_run(line, code):
    assert sweep(line).exit_code == code


@pytest.mark.parametrize(
    "line",
    [
        "--batch-size 1,024",
        "--batch-size 512,2,048",
        "--global-batch-size 8,192",
        "--batch-size 1,536",
        "--global-batch-size 1,280",
        "--batch-size 65,536",
        "--steps 12,500",
        "--steps 1,000",
        "--steps 2,500",
        "--weight-decay 0,0005",
        "--seconds 1,05",
    ],
)
def test_a_comma_that_may_be_part_of_a_number_is_refused(line):
    outcome = sweep(f"{line} --dry-run")
    assert outcome.exit_code == 2
    assert "is ambiguous" in outcome.stderr


@pytest.mark.parametrize(
    "line",
    [
        "--batch-size 64,128",
        "--batch-size 1,256",
        "--batch-size '8, 192'",
        "--batch-size 192,100",
        "--steps 50,500",
        "--lr 0.1,0.01",
    ],
)
def test_a_plain_list_of_two_numbers_is_two_cells(line):
    assert len(planned(line)) == 2


@given(st.lists(st.integers(0, 16).map(lambda power: 2**power), min_size=1, unique=True))
def test_any_list_of_powers_of_two_is_read_as_typed(sizes):
    assert parse_table({"batch_size": ",".join(map(str, sizes))}) == {"batch_size": sizes}


def test_a_failed_gate_exits_3_unless_a_run_failed_too(bench):
    missed = {"gates": [Gate(metric="accuracy", minimum=0.9, value=0.1, passed=False)]}
    bench.outcome = lambda plan: failure("timeout") if plan.config.xla else missed
    assert sweep("--mode train --no-xla").exit_code == 3
    assert sweep("--mode train --xla on,off").exit_code == 1


def test_an_interrupted_sweep_is_finished_from_another_directory(bench, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUBENCH_RUNS_DIR")
    (first := tmp_path / "my files").mkdir()
    (first / "mine.toml").write_text("seed = 7")
    (first / "net.py").write_text("def build(): ...")
    monkeypatch.chdir(first)
    bench.interrupt_at(4)
    stopped = sweep("--config mine.toml --model net.py --data-dir . --batch-size 8,16")
    assert stopped.exit_code == 128 + signal.SIGTERM
    assert "batch 16 (1 run)" in stopped.stdout

    monkeypatch.chdir(tmp_path)
    resumed = sweep(resume_command(stopped) + " --json")
    runs = [(run["batch"]["global"], run["config"]["seed"], run["config"]["data_dir"]) for run in lines(resumed)]
    assert runs == [(16, 8, str(first)), (8, 9, str(first)), (16, 9, str(first))]
    assert len({run.group for run in load_history(first / "gpubench-runs").results}) == 1
    again = sweep(resume_command(stopped))
    assert (resumed.exit_code, again.exit_code, len(bench.calls)) == (0, 0, 7)
    assert "across 3 repeats" in again.stdout


def test_a_run_that_never_finished_is_run_again(bench):
    bench.outcome = lambda plan: {"status": "running"} if len(bench.calls) == 2 else {}
    first = sweep("")
    assert (first.exit_code, sweep(resume_command(first)).exit_code) == (1, 0)
    assert [repeat for _, repeat in bench.calls] == [0, 1, 2, 1]


def test_a_resume_refuses_to_mix_two_experiments(bench, tmp_path):
    (preset := tmp_path / "mine.toml").write_text("batch_size = 8")
    bench.interrupt_at(2)
    command = resume_command(sweep(f"--config {preset}"))
    preset.write_text("batch_size = 16")
    assert "batch_size 8, which is now 16" in sweep(command).stderr
    bench.install(1)
    assert "now 1 x Test GPU" in sweep(command).stderr
    assert len(bench.calls) == 2


def stored_sample():
    (folder := folders.runs_dir() / "sweeps").mkdir(parents=True)
    return Path(shutil.copy(SAMPLES / "sweep.json", folder / "20260101-020000-0001.json"))


def test_a_format_1_plan_is_resumed_but_never_by_two_at_once(bench):
    group = stored_sample().stem
    assert load_sweep(folders.runs_dir(), group).format == 1
    with locking(folders.runs_dir(), group):
        assert "running in another process" in sweep(f"--resume {group}").stderr
    assert sweep(f"--resume {group}").exit_code == 0
    assert bench.calls == [({"batch_size": size}, repeat) for repeat in range(2) for size in (32, 64)]


@pytest.mark.parametrize(("contents", "message"), [('{"format": 2}', "Upgrade"), ('{"form', "damaged")])
def test_a_newer_or_damaged_plan_is_named(contents, message):
    (path := stored_sample()).write_text(contents)
    outcome = sweep(f"--resume {path.stem}")
    assert outcome.exit_code == 2
    assert message in outcome.stderr


def test_each_gpu_names_the_slow_card_and_exits_3(bench):
    bench.install(3)
    bench.outcome = lambda plan: {"rate": 700.0 if plan.gpus == bench.cards[1:2] else 1000.0}
    outcome = sweep("--each-gpu")
    assert (outcome.exit_code, len(bench.calls)) == (3, 9)
    assert "GPU-1111abcd-0000 (Test GPU) is slow" in outcome.stdout
    assert sweep("--each-gpu --gpu-ids 0,2").exit_code == 0


@pytest.mark.parametrize("mode", ["synthetic", "train"])
def test_the_largest_batch_is_found_once_and_its_trials_leave_no_history(bench, mode):
    bench.install(1)
    bench.outcome = lambda plan: failure("out-of-memory") if plan.config.batch_size > 100 else {}
    outcome = sweep(f"--batch-size max --mode {mode} --json")
    assert [run["batch"]["global"] for run in lines(outcome)] == [100] * 3
    assert (outcome.exit_code, len(load_history(folders.runs_dir()).results)) == (0, 3)
    assert [cell for cell, _ in bench.calls[-4:]] == [None, {}, {}, {}]


def test_the_trials_peak_memory_shortens_the_search(bench):
    bench.cards.append(Gpu(uuid="GPU-0000abcd-0000", name="Test GPU", memory_bytes=1000))
    tried = []

    def outcome(plan):
        tried.append(batch := plan.config.batch_size)
        return failure("out-of-memory") if batch > 870 else {"resources": Resources(framework_peak_bytes=100 + batch)}

    bench.outcome = outcome
    assert [run["batch"]["global"] for run in lines(sweep("--batch-size max --repeats 1 --json"))] == [860]
    assert tried[2:] == [860, 873, 860]


@pytest.mark.parametrize(("kind", "trials"), [("out-of-memory", 8), ("data", 1)])
def test_where_no_batch_works_the_row_has_the_reason(bench, kind, trials):
    bench.install(1)
    bench.outcome = lambda plan: failure(kind)
    outcome = sweep("--batch-size max --json")
    assert [run["error"]["kind"] for run in lines(outcome)] == [kind]
    assert (outcome.exit_code, len(bench.calls)) == (1, trials)


def test_a_broken_trial_never_passes_the_recipes_batch_off_as_the_largest(bench):
    bench.install(1)

    def outcome(plan):
        if len(bench.calls) == 1:
            return failure("timeout")
        return failure("out-of-memory") if plan.config.batch_size > 256 else {}

    bench.outcome = outcome
    first, *others = lines(sweep("--batch-size max --json"))
    assert (first["error"]["kind"], [run["batch"]["global"] for run in others]) == ("timeout", [256, 256])


def test_a_signal_during_the_trials_ends_the_sweep(bench):
    bench.install(1)
    bench.interrupt_at(2)
    outcome = sweep("--batch-size max")
    assert (outcome.exit_code, len(bench.calls)) == (128 + signal.SIGTERM, 2)
    assert "3 runs left" in outcome.stderr


@pytest.mark.parametrize("cards", [0, 1, 3, 8])
@pytest.mark.parametrize("suite", ["smoke", "nightly"])
def test_shipped_suites_need_no_download_and_train_against_a_floor(bench, suite, cards):
    bench.install(cards)
    outcome = sweep(f"--suite {suite} --repeats 1 --json")
    configs = [run["config"] for run in lines(outcome)]
    trained = [config for config in configs if config["mode"] == "train"]
    assert outcome.exit_code == 0
    assert {(config["dataset"], config["min_accuracy"]) for config in trained} == {("digits", 0.9)}
    assert {(config["weights"], config["tag"]) for config in configs} == {("none", suite)}
    assert suite == "nightly" or {run["devices"]["kind"] for run in lines(outcome)} == {"cpu"}


def test_flags_outrank_a_suites_tables_which_outrank_its_top(tmp_path):
    (suite := tmp_path / "mine.toml").write_text(
        'seconds = 5\nprecision = "bf16"\n[[sweep]]\nsteps = 50\nmodel = "mlp, cnn"\n[[sweep]]\nname = "b"'
    )
    runs = planned(f"--suite {suite} --precision fp32")
    assert [list(run["cell"].values()) for run in runs] == [["sweep 1", "mlp"], ["sweep 1", "cnn"], ["b"]]
    assert [(run["flags"].get("steps"), run["flags"].get("seconds")) for run in runs[1:]] == [
        (50, None),
        (None, 5),
    ]
    assert {run["flags"]["precision"] for run in runs} == {"fp32"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("[[sweep]]\nbatchsize = 1", "sweep 1: Unknown setting 'batchsize'"),
        ("[[sweeps]]\nsteps = 1", "Unknown setting 'sweeps'"),
        ("[model]\nsteps = 1", "model must be"),
        ("sweep = 3", "[[sweep]]"),
        ("model = []", "empty value"),
        ("steps = [[1]]", "whole number"),
        ("momentum = 0.5", "belongs in a preset"),
        ('[[sweep]]\nname = "a"\n[[sweep]]\nname = "a"', "two sweeps are named 'a'"),
    ],
)
def test_a_bad_suite_is_refused_with_its_file_and_cause(tmp_path, text, message):
    (suite := tmp_path / "mine.toml").write_text(text)
    outcome = sweep(f"--suite {suite}")
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert str(suite) in outcome.stderr


def test_a_run_is_replayed_from_the_runs_folder_that_was_named(tmp_path):
    requested = {"model": "mlp", "dataset": "mnist", "optimizer": "adam"}
    save_result(made_up_result(id="first", run_dir=str(tmp_path / "other" / "first"), requested=requested))
    outcome = sweep(f"--runs-dir {tmp_path / 'other'} --config first --repeats 1 --json")
    assert [run["config"]["model"] for run in lines(outcome)] == ["mlp"]


def test_data_is_packed_before_the_first_cells_clock_starts(bench):
    seen = []
    bench.outcome = lambda plan: seen.append(any(Path(plan.config.cache_dir).rglob("*.npy"))) or {}
    sweep("--mode train --cpu-replicas 1,2 --repeats 1")
    assert seen == [True, True]


def test_a_trial_that_ran_but_timed_no_step_still_fits(bench):
    bench.install(1)
    untimed = failure("usage", "All 6 steps went untimed.") | {"steps": 6}
    bench.outcome = lambda plan: (
        failure("out-of-memory") if plan.config.batch_size > 100 else untimed if plan.config.steps else {}
    )
    outcome = sweep("--batch-size max --mode train --pipeline tfrecord --repeats 1 --json")
    assert [(run["status"], run["batch"]["global"]) for run in lines(outcome)] == [("ok", 100)]


def test_a_failed_trial_does_not_point_to_its_deleted_log(bench):
    bench.install(1)
    bench.outcome = lambda plan: (
        failure("worker-error")
        | {"error": Failure.with_log("worker-error", "It broke.", f"{plan.config.runs_dir}/x/worker.log")}
    )
    [run] = lines(sweep("--batch-size max --repeats 1 --json"))
    assert run["error"]["message"] == "The trial of batch 128 failed: It broke."


def test_quiet_keeps_warnings_that_are_not_routine(bench):
    routine = [Notice(code, "As usual.") for code in ("cpu-fallback", "rate-drift", "busy-host")]
    bench.outcome = lambda plan: {"warnings": [*routine, Notice("at-chance", "Guesses.")]}
    outcome = sweep("--repeats 1 --quiet")
    assert (outcome.stdout, "Guesses." in outcome.stderr, "As usual." in outcome.stderr) == ("", True, False)


def test_a_cluster_is_refused(bench, monkeypatch):
    cluster = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    outcome = sweep("--batch-size 8,16")
    assert (outcome.exit_code, bench.calls, "one host" in outcome.stderr) == (2, [], True)


def test_a_dry_run_estimates_its_time_and_says_from_what(bench):
    first = " ".join(sweep("--batch-size 32,64 --seconds 10 --dry-run").stdout.split())
    each = 10 + 5 * START_UP_OVER_IMPORT
    assert f"Estimated time: about {duration(6 * each)}" in first
    assert "the engine's start-up" in first
    assert "Estimated time: at least" in sweep("--steps 100 --dry-run").stdout
    sweep("--batch-size 32 --repeats 1")  # 11 of its 15 seconds are not timed
    assert [run["estimate"] for run in planned("--batch-size 32,64 --seconds 10")] == [
        {"seconds": 21, "basis": basis, "is_lower_bound": False} for basis in ("like-runs", "similar-runs")
    ]


@pytest.mark.parametrize(("length", "timed"), [("--seconds 20", 20), ("--seconds 20 --steps 5", 0)])
def test_without_history_only_a_length_in_seconds_is_known(length, timed):
    [run] = planned(length)
    seconds = timed + 5 * START_UP_OVER_IMPORT
    assert run["estimate"] == {"seconds": seconds, "basis": "start-up", "is_lower_bound": not timed}


def test_a_finished_sweep_ends_with_a_command_that_runs_its_best_cell(bench, tmp_path, monkeypatch):
    (folder := tmp_path / "my files").mkdir()
    (folder / "mine.toml").write_text("seed = 7")
    monkeypatch.chdir(folder)
    configs = []

    def outcome(plan):
        configs.append(plan.config)
        return {"rate": plan.config.batch_size * (1 if plan.config.onednn else 3)}

    bench.outcome = outcome
    command = sweep("--config mine.toml --batch-size 8,16 --onednn on,off --summary --tag t").stdout.splitlines()[-1]
    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(command)
    assert (program, CliRunner().invoke(main, words).exit_code) == ("gpubench", 0)
    assert (configs[-1].batch_size, configs[-1].onednn) == (16, False)
    assert configs[-1] == dataclasses.replace(configs[-2], repeats=1, tag=None)


def test_an_unfinished_sweep_recommends_nothing_and_is_resumed_as_latest(bench):
    sweep("--repeats 1 --tag old")
    bench.interrupt_at(4)
    assert "Recommended" not in sweep("--batch-size 8,16 --tag new").stdout
    names = ("latest", "tag:new", "latest~1", "tag:old")
    assert [len(lines(sweep(f"--resume {name} --dry-run --json"))) for name in names] == [4, 4, 0, 0]
    assert "Recommended" in sweep("--resume latest").stdout


def test_latest_stays_the_run_that_it_was_when_the_sweep_began():
    requested = {"model": "mlp", "dataset": "mnist", "optimizer": "adam"}
    save_result(made_up_result(run_dir=str(folder := folders.runs_dir() / "first"), requested=requested))
    assert [run["flags"]["config"] for run in planned("--config latest --batch-size 8,16")] == [str(folder)] * 2
