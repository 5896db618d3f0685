"""A watched job's figures, verdict and advice, from made-up steps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpubench.analysis.history.series import all_series
from gpubench.analysis.history.trend import trend
from gpubench.analysis.script.messages import Batches, Facts, Step
from gpubench.analysis.script.summary import diagnosed
from gpubench.analysis.script.totals import MOST_BLOCKS, WatchedProcess
from gpubench.machine_info import GpuUsage, Machine, Resources
from gpubench.options import Thresholds
from gpubench.result import DataInfo, Devices, Result, Workload
from gpubench.script_result import Script
from gpubench.storage.scrubbing import scrub_arguments

H100 = Devices(kind="gpu", name="NVIDIA H100 80GB HBM3")
LOOP, ITEM = ("train.py", 9, "main"), ("data.py", 4, "__getitem__")
BARE = Result(
    id="a",
    group="a",
    started_at="2026-01-01T00:00:00.000Z",
    run_dir="a",
    mode="script",
    status="ok",
    data=DataInfo(name="unknown"),
    workload=Workload(mode="script", model="train.py", command="python train.py"),
    machine=Machine(cores=8),
    script=Script(command=["python", "train.py"]),
)


def process(parts, steps=50, facts=None, warmup=None, **step):
    found = WatchedProcess(warmup)
    found.facts = Facts(**facts or {})
    for number in range(steps):
        found.add_step(Step(steps=1, began=number, ended=number + 1, parts=dict(parts), **{"examples": 8} | step))
    found.finish()
    return found


def judged(*processes, devices=Devices(kind="cpu", name="cpu"), **resources):  # noqa: B008
    return diagnosed(structs.replace(BARE, devices=devices, resources=Resources(**resources)), processes)


def advice(result):
    return {change.code: change.max_gain for change in result.script.suggestions}


@pytest.mark.parametrize(
    ("part", "verdict"),
    [
        ("input", "input-bound"),
        ("other", "host-bound"),
        ("checkpoint", "host-bound"),
        ("communication", "communication-bound"),
        ("evaluation", "compute-bound"),
    ],
)
def test_a_part_is_the_limit_from_a_fifth_of_the_step(part, verdict):
    assert judged(process({"forward": 0.79, part: 0.21})).script.verdict == verdict
    assert judged(process({"forward": 0.81, part: 0.19})).script.verdict == "compute-bound"


@pytest.mark.parametrize(
    ("steps", "warmup", "timed"), [(50, None, 40), (20, None, 10), (11, None, 6), (11, 2, 9), (5, 0, 4)]
)
def test_the_warm_up_is_ten_steps_or_half_a_short_run(steps, warmup, timed):
    assert judged(process({"forward": 1}, steps, warmup=warmup)).throughput.examples == timed * 8


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.floats(0.001, 5), st.integers(1, 99)), min_size=21, max_size=600))
def test_blocks_are_bounded_and_lose_nothing(steps):
    seen = WatchedProcess(None)
    for seconds, examples in steps:
        seen.add_step(Step(steps=1, began=0, ended=0, parts={"forward": seconds}, examples=examples))
    result = judged(seen)
    assert len(result.blocks) <= MOST_BLOCKS
    assert result.throughput.examples == sum(examples for _, examples in steps[10:])
    assert result.throughput.seconds == pytest.approx(sum(seconds for seconds, _ in steps[10:]))


def test_a_suspended_step_is_left_out():
    seen = process({"forward": 1})
    seen.add_step(Step(steps=1, began=0, ended=0, parts={"forward": 600}, examples=8), paused=True)
    result = judged(seen)
    assert (result.throughput.examples_per_second, result.time.paused_seconds) == (8, 600)


def test_ranks_add_up_and_the_one_that_waits_least_is_the_slow_one():
    waiting = [process({"forward": 0.5, "communication": 0.5}, facts={"rank": rank, "ranks": 3}) for rank in (0, 2)]
    result = judged(*waiting, process({"forward": 0.5, "input": 0.5}, facts={"rank": 1, "ranks": 3}, examples=4))
    assert (result.script.slowest_rank, result.script.verdict) == (1, "input-bound")
    assert (result.throughput.examples_per_second, advice(result)["slow-rank"]) == (20, pytest.approx(2))


def test_ranks_on_other_hosts_leave_no_throughput_rather_than_a_part_of_it():
    result = judged(process({"forward": 1}, facts={"ranks": 2}))
    assert (result.throughput, result.script.step_seconds) == (None, 1)
    assert "1 of the job's 2 ranks" in result.script.unavailable["examples_per_second"]


@pytest.mark.parametrize(
    ("workers", "cpu_share", "host_percent", "code"),
    [
        (0, 1, 20, "loader-workers"),
        (2, 1, 30, "loader-workers"),
        (8, 1, 70, "loader-cores"),
        (2, 0.1, 10, "loader-waits"),
        (2, 0.1, 99, "loader-cores"),
    ],
)
def test_the_workers_cpu_time_is_counted_before_storage_is_blamed(workers, cpu_share, host_percent, code):
    facts = {"loader_workers": workers}
    seen = process({"forward": 0.25, "input": 0.75}, facts=facts, samples=[("input", "input", LOOP, 0.75)])
    seconds = 40 * max(workers, 1)
    samples = [("input", "input", ITEM, 1.0)] * bool(workers)
    seen.add_batches(
        Batches(in_worker=bool(workers), seconds=seconds, cpu_seconds=seconds * cpu_share, samples=samples)
    )
    result = judged(seen, host_cpu_percent=host_percent)
    assert advice(result) == {code: pytest.approx(4)}
    assert (result.script.lines[0].file, result.script.lines[0].share) == ((ITEM if workers else LOOP)[0], 0.75)


def test_a_busy_gpu_is_not_waiting_for_the_scripts_lines():
    seen, busy = process({"forward": 0.5, "other": 0.5}), [GpuUsage(uuid="a", name="a", utilization_percent=97)]
    assert judged(seen, devices=H100, gpus=busy).script.verdict == "compute-bound"
    assert judged(seen, devices=H100).script.verdict == "host-bound"


def test_mfu_needs_a_steady_count_and_one_peak():
    half = judged(process({"forward": 1}, facts={"precision": "bf16"}, flops=int(98.95e12)), devices=H100)
    assert half.throughput.mfu == pytest.approx(0.1, rel=0.01)
    full = judged(process({"forward": 1}, facts={"precision": "fp32"}, flops=1000), devices=H100)
    assert (full.throughput.flops_per_second, full.throughput.mfu, list(advice(full))) == (
        1000,
        None,
        ["half-precision"],
    )


def test_a_night_on_which_the_script_fails_before_a_step_joins_its_series():
    failed = structs.replace(BARE, id="b", group="b", status="failed", started_at="2026-01-02T00:00:00.000Z")
    (series,) = all_series([judged(process({"forward": 1})), failed])
    assert [night.ok for night in series.nights] == [True, False]


@pytest.mark.parametrize("processes", [[], [process({"forward": 1}, steps=1)]], ids=["no step", "only warm-up"])
def test_check_fails_a_night_on_which_the_script_exits_0_without_a_timed_step(processes):
    idle = structs.replace(judged(*processes), id="b", group="b", started_at="2026-01-02T00:00:00.000Z")
    (series,) = all_series([judged(process({"forward": 1})), idle])
    assert [point.verdict for point in trend(series.nights, [], Thresholds())] == ["inconclusive", "failed"]


def test_a_line_that_waits_for_the_gpu_is_not_charged_with_the_work_that_it_waits_for():
    samples = [("other", "other", LOOP, 0.7), ("other", "other", ITEM, 0.3)]
    seen = process({"forward": 0.7, "other": 0.3}, facts={"waits": [LOOP]}, samples=samples)
    shares = {line.line: line.share for line in judged(seen, devices=H100).script.lines}
    assert shares == pytest.approx({LOOP[1]: 0, ITEM[1]: 0.3})


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "Xy12secret"],
        ["--hf-token=Xy12secret"],
        ["--db_password", "two Xy12secret words"],
        ["wandb.api_key=Xy12secret"],
        ["-c", "API_KEY=Xy12secret python a.py --password 'a Xy12secret'"],
        ["--data", "https://me:Xy12secret@example.org/a?sig=Xy12secret"],
        ["--header", "Authorization: Bearer Xy12secret"],
        ["--config", '{"api_key": "Xy12secret"}'],
        ["hf_Xy12secretXy12secretXy12"],
    ],
)
def test_secrets_in_arguments_are_hidden(words):
    assert "Xy12" not in " ".join(scrub_arguments(["python", *words]))


def test_ordinary_arguments_are_kept():
    words = [
        "python",
        "a.py",
        "--tokenizer",
        "gpt2-large",
        "--max-tokens",
        "100000",
        "--token-file",
        "t.txt",
        "lr=1e-3",
    ]
    assert scrub_arguments(words) == words


def test_a_line_that_runs_the_whole_loop_can_gain_only_its_own_python():
    samples = [("other", "other", LOOP, 0.3), ("compute", "compute", LOOP, 0.7)]
    (change,) = judged(process({"other": 0.3, "compute": 0.7}, samples=samples)).script.suggestions
    assert change.max_gain == pytest.approx(1 / 0.7)
    assert "library's own Python" in change.reason


def test_a_compute_bound_script_that_mostly_evaluates_is_told_so():
    reason = judged(process({"forward": 0.2, "evaluation": 0.8})).script.reason
    assert reason == "Compute takes 20% of a step, and evaluation 80%."


def test_compute_that_may_hide_input_says_so():
    assert "any wait for input" in judged(process({"compute": 1}, facts={"input_hidden": True})).script.reason


@pytest.mark.parametrize(("seconds", "warned"), [(0.001, True), (0.003, False)])
def test_steps_so_short_that_watching_shows_get_a_warning(seconds, warned):
    assert ("short-steps" in [notice.code for notice in judged(process({"forward": seconds})).warnings]) == warned
