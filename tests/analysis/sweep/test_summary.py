import io
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from rich.console import Console

from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.machine_info import Gpu, GpuUsage, Machine, Resources
from gpubench.report.sections.sweep import sweep_sections
from gpubench.report.style import print_section
from gpubench.result import Batch, DataInfo, Devices, Failure, Gate, ModelInfo, Notice, Quality, Throughput, Times
from tests.made_up import WORKLOAD, made_up_result

TICKS = itertools.count()


def runs(cell, *rates, replicas=1, kind="gpu", per_replica=64, **changes):
    fields = {
        "cell": cell,
        "mode": cell.get("mode", "synthetic"),
        "devices": Devices(kind=kind, name=f"Test {kind.upper()}", replicas=replicas),
        "batch": Batch(per_replica=per_replica, global_=per_replica * replicas),
        "resources": Resources(peak_rss_bytes=2**30, tensorflow_peak_bytes=2**33 if kind == "gpu" else None),
        **changes,
    }
    return [made_up_result(rate, started_at=f"2026-01-01T02:00:00.{next(TICKS):06}Z", **fields) for rate in rates]


def scored(accuracy):
    return Quality(split="test", examples=100, accuracy=accuracy)


def codes(results):
    return [notice.code for notice in SweepSummary(results).notices]


def shown(results):
    console = Console(file=io.StringIO(), width=80)
    for section in sweep_sections(SweepSummary(results)):
        print_section(console, section)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= 80
    return text


def published():
    return [
        *runs({"mode": "train", "gpus": "1"}, 145),
        *runs({"mode": "train", "gpus": "4"}, 289, replicas=4),
        *runs({"mode": "synthetic", "gpus": "4"}, 425, replicas=4),
    ]


def test_145_289_and_425_are_half_efficiency_and_a_gap_of_32_percent():
    summary = SweepSummary(published())
    [scaling], [gap] = summary.scaling, summary.gaps
    assert (scaling.held, scaling.shared_cpu) == ("per-replica", False)
    assert scaling.points[1].speed_up.value == pytest.approx(289 / 145)
    assert scaling.points[1].efficiency == pytest.approx(0.498, abs=0.001)
    assert 1 - gap.ratio.value == pytest.approx(0.32)
    lines = [line.split() for line in shown(published()).splitlines()]
    assert ["4", "GPUs", "64/256", "~1.99x", "50%"] in [line[:5] for line in lines]
    assert ["4", "GPUs", "289", "425", "32%", "n/a"] in lines


def test_a_row_has_an_interval_across_repeats_and_a_ratio_to_the_first_row_that_ran():
    failed = runs({"gpus": "8"}, 1, status="failed", error=Failure("device", "Asked for 8 GPUs [/red]."))
    results = failed + runs({"gpus": "cpu"}, 50, 100, 200, kind="cpu") + runs({"gpus": "1"}, 500, 1000, 2000)
    absent, cpu, gpu = SweepSummary(results).rows
    assert (absent.status, absent.rate, cpu.is_baseline) == ("failed", None, True)
    assert (cpu.rate.low, cpu.rate.value, cpu.rate.high) == pytest.approx((17.87, 100, 559.5), rel=1e-3)
    assert gpu.ratio.value == pytest.approx(10)
    assert SweepSummary(results).scaling == []  # a CPU is no baseline for GPU scaling
    for expected in ("Asked for 8 GPUs [/red].", "10.0x", "1.00 GiB", "8.00 GiB"):
        assert expected in shown(results)


@given(st.permutations(published()))
def test_rows_follow_the_plan_in_whatever_order_results_are_loaded(results):
    assert [row.label for row in SweepSummary(results).rows] == [
        "train, 1 GPU",
        "train, 4 GPUs",
        "synthetic, 4 GPUs",
    ]


def test_unfinished_and_failed_runs_never_enter_a_rate():
    cell = {"xla": True}
    results = runs(cell, 1, status="interrupted") + runs(cell, 100) + runs({"xla": False}, 1, status="running")
    assert [(row.status, row.rates) for row in SweepSummary(results).rows] == [("ok", [100]), ("unfinished", [])]
    results += runs(cell, 2, status="failed", error=Failure("timeout", "Too slow."))
    assert next((row.status, row.rates) for row in SweepSummary(results).rows) == ("failed", [100])
    assert "1 failed" in shown(results)


def test_each_named_part_of_a_suite_has_its_own_baseline():
    cells = [("a", 32, 10), ("a", 64, 20), ("b", 32, 1000), ("b", 64, 3000)]
    results = [run for name, size, rate in cells for run in runs({"name": name, "batch_size": size}, rate)]
    assert [row.ratio and row.ratio.value for row in SweepSummary(results).rows] == [None, 2, None, 3]


def test_scaling_compares_only_rows_that_agree_on_other_axes_and_starts_from_the_fewest():
    cells = [("fp32", 4, 300), ("fp32", 2, 200), ("fp16", 4, 800), ("fp16", 2, 400)]
    results = [
        run for precision, n, rate in cells for run in runs({"precision": precision, "gpus": str(n)}, rate, replicas=n)
    ]
    found = {each.label: [point.efficiency for point in each.points] for each in SweepSummary(results).scaling}
    assert found == {"fp32": [1, 0.75], "fp16": [1, 1]}


def test_cpu_replicas_show_overhead_and_a_rounded_global_batch_counts_as_held():
    workload = {**WORKLOAD, "batch": {"global": 128}}
    results = [
        run
        for n in (1, 3)
        for run in runs({"cpu_replicas": n}, 90, kind="cpu", replicas=n, per_replica=128 // n, workload=workload)
    ]
    assert SweepSummary(results).scaling[0].held == "global"
    assert "overhead, not" in shown(results)


@pytest.mark.parametrize(
    ("accuracies", "warned"),
    [((0.90, 0.91, 0.89), True), ((0.945, 0.945, 0.945), False), ((0.99, 0.80, 0.99), False)],
)
def test_quality_that_falls_with_more_devices_is_flagged_unless_small_or_noisy(accuracies, warned):
    results = runs({"gpus": "1"}, 100, 100, 100, quality=scored(0.95))
    results += [runs({"gpus": "4"}, 300, replicas=4, quality=scored(each))[0] for each in accuracies]
    assert codes(results) == (["quality-falls"] if warned else [])


@pytest.mark.parametrize(("steps", "warned"), [(100, True), (400, False)])
def test_losing_on_the_wall_clock_is_flagged_only_for_the_same_work(steps, warned):
    workload = {**WORKLOAD, "length": {"epochs": 1, "steps": None, "seconds": None}}
    results = runs({"gpus": "1"}, 100, steps=400, workload=workload, time=Times(wall_seconds=30))
    results += runs({"gpus": "4"}, 300, replicas=4, steps=steps, workload=workload, time=Times(wall_seconds=45))
    assert codes(results) == (["slower-wall-clock"] if warned else [])


def test_every_pipeline_is_set_against_the_one_synthetic_row():
    results = runs({"mode": "synthetic"}, 100)
    for pipeline, rate in (("packed", 95), ("python", 40)):
        results += runs({"mode": "train", "pipeline": pipeline}, rate)
    assert [1 - gap.ratio.value for gap in SweepSummary(results).gaps] == pytest.approx([0.05, 0.6])


def test_failed_gates_changed_data_and_run_warnings_are_each_said_once():
    gate = Gate(metric="accuracy", minimum=0.9, value=0.5, passed=False)
    results = runs({"xla": True}, 1, 1, gates=[gate], warnings=[Notice("short-run", "Too short.")])
    results += runs({"xla": True}, 1, workload={**WORKLOAD, "fingerprint": "other"})
    assert codes(results) == ["gate-failed", "unlike-repeats", "short-run"]


def test_data_that_differs_without_being_an_axis_is_pointed_out():
    other = {"data": DataInfo(name="cifar10")}
    assert codes(runs({"model": "mlp"}, 1) + runs({"model": "dnn"}, 1, **other)) == ["unlike-data"]
    assert codes(runs({"dataset": "mnist"}, 1) + runs({"dataset": "cifar10"}, 1, **other)) == []


def test_xla_that_comes_and_goes_along_another_axis_is_pointed_out():
    on, off = {"config": {"model": "dnn", "xla": True}}, {"config": {"model": "dnn", "xla": False}}
    assert codes(runs({"accumulate": 1}, 1, **on) + runs({"accumulate": 2}, 1, **off)) == ["unlike-xla"]
    compiled, eager = ({"config": {"model": "dnn", "engine": "torch", "compile": flag}} for flag in (True, False))
    assert codes(runs({"accumulate": 1}, 1, **compiled) + runs({"accumulate": 2}, 1, **eager)) == ["unlike-xla"]
    assert codes(runs({"xla": True}, 1, **on) + runs({"xla": False}, 1, **off)) == []


def machine_of(*cards):
    results = []
    for index, (name, *rates) in enumerate(cards):
        uuid = f"GPU-{index:08}-aaaa-bbbb-cccc-123456789012"
        link = {"pcie_generation": 4, "pcie_width": 16, "bus_id": f"00000000:0{index}:00.0"}
        usage = GpuUsage(uuid=uuid, name=name, peak_temperature_celsius=70 + index, throttle_reasons=["thermal"])
        machine = Machine(gpus=[Gpu(uuid=uuid, name=name, power_limit_watts=400, **link)])
        results += runs({"card": uuid}, *rates, machine=machine, resources=Resources(gpus=[usage]))
    return results


def test_a_slow_card_is_named_and_a_smaller_model_is_not():
    results = machine_of(("Big", 100), ("Big", 70), ("Big", 102), ("Small", 30))
    summary = SweepSummary(results)
    assert [(card.ratio, card.slow) for card in summary.cards] == [
        (1, False),
        (0.7, True),
        (1.02, False),
        (None, False),
    ]
    assert codes(results) == ["slow-card", "lone-card"]
    for expected in (
        "GPU-00000001-aaaa-bbbb-cccc-123456789012 is at bus id 00000000:01:00.0",
        "gen4 x16  400 W",
        "71°C",
        "thermal",
    ):
        assert expected in shown(results)


def test_the_slow_card_of_a_pair_cannot_hide_in_their_median():
    assert [card.slow for card in SweepSummary(machine_of(("Big", 100), ("Big", 85))).cards] == [False, True]


def test_one_bad_repeat_does_not_condemn_a_card():
    assert codes(machine_of(("Big", 100, 100, 100), ("Big", 101, 50, 100))) == ["unsteady-card"]


def test_a_wide_sweep_keeps_its_numbers_whole_in_80_columns():
    cell = {"mode": "train", "model": "densenet121", "gpus": "8", "batch_size": 1024, "precision": "fp16"}
    quality = structs.replace(scored(0.9876), split_examples=1000)
    text = shown(runs(cell, 120_000, 121_000, 122_000, replicas=8, per_replica=1024, quality=quality))
    for expected in ("120,997", "±2.1%", "1024/8192", "0.9876*", "densenet121", "Examples/s"):
        assert expected in text


def test_runs_outside_any_sweep_make_one_row():
    assert [row.label for row in SweepSummary([made_up_result(), made_up_result()]).rows] == ["cnn on mnist"]
    assert SweepSummary([]).rows == []


def lost(loss):
    return Quality(split="test", examples=100, loss=loss)


def advice(results):
    [found] = SweepSummary(results).recommendations
    return found.best and found.best.label, [row.label for row in found.level], [row.label for row in found.worse]


@pytest.mark.parametrize(("loss", "warns"), [(2.1, True), (2.015, False), (1.5, False)])
def test_a_loss_is_worse_when_it_rises_by_a_share_of_itself(loss, warns):
    results = runs({"gpus": "1"}, 100, quality=lost(2.0)) + runs({"gpus": "2"}, 190, replicas=2, quality=lost(loss))
    assert ("quality-falls" in codes(results), "loss worsens from 2.0000" in shown(results)) == (warns, warns)
    assert advice(results)[0] == ("1 GPU" if warns else "2 GPUs")


def test_a_missed_ceiling_is_named():
    gate = Gate(metric="loss", minimum=None, maximum=1.9, value=2.0, passed=False)
    assert "loss was 2.0000; the ceiling is 1.9." in shown(runs({"lr": 1}, 100, quality=lost(2.0), gates=[gate]))


def test_text_is_shown_and_compared_in_tokens_with_either_engines_memory():
    def text(length, rate):
        speed = Throughput(examples_per_second=rate, examples=1, seconds=1, tokens_per_second=rate * length, mfu=0.4)
        model = ModelInfo(name="gpt-mini", input_shape=[length], parameters=1, sequence_length=length)
        return runs(
            {"sequence_length": length},
            rate,
            model=model,
            throughput=speed,
            resources=Resources(framework_peak_bytes=2**32),
        )

    words = shown(text(64, 100) + text(256, 50)).split()
    assert {"Tokens/s", "6,400", "12,800", "~2.00x", "MFU", "40.0%", "4.00"} <= set(words)
    assert not {"Tokens/s", "MFU"} & set(shown(published()).split())


def test_the_fastest_cell_that_kept_its_quality_is_recommended_with_those_level_with_it():
    results = [
        *runs({"batch_size": 16}, 500, 505, 510, quality=scored(0.95)),
        *runs({"batch_size": 32}, 950, 990, 1030, quality=scored(0.95)),
        *runs({"batch_size": 64}, 960, 1000, 1040, quality=scored(0.945)),
        *runs({"batch_size": 512}, 3000, 3010, 3020, quality=scored(0.80)),
    ]
    assert advice(results) == ("batch 64", ["batch 32"], ["batch 512"])


@pytest.mark.parametrize(
    "flaw",
    [
        {"quality": lost(None)},
        {"quality": lost(1.0), "gates": [Gate(metric="loss", minimum=None, maximum=0.5, value=1.0, passed=False)]},
    ],
)
def test_a_cell_without_a_score_or_past_its_gate_is_not_recommended(flaw):
    fast = runs({"lr": 2}, 900, **flaw)
    assert advice(runs({"lr": 1}, 100, quality=lost(1.0)) + fast) == ("lr 1", [], ["lr 2"])
    assert advice(runs({"lr": 1}, 100, **flaw) + fast)[0] is None


def test_a_cell_with_a_failed_repeat_is_not_recommended():
    flaky = runs({"lr": 2}, 900) + runs({"lr": 2}, 1, status="failed", error=Failure("non-finite-loss", "NaN."))
    assert advice(runs({"lr": 1}, 100) + flaky)[0] == "lr 1"


def test_single_runs_are_never_called_level():
    [found] = SweepSummary(runs({"xla": True}, 101) + runs({"xla": False}, 100)).recommendations
    assert (found.level, [row.label for row in found.untested]) == ([], ["xla off"])


def test_only_cells_of_one_workload_compete():
    def model(name, xla, rate):
        return runs({"model": name, "xla": xla}, rate, workload=WORKLOAD | {"model": name})

    assert SweepSummary(model("mlp", True, 900) + model("cnn", True, 100)).recommendations == []
    results = model("mlp", True, 900) + model("mlp", False, 800) + model("cnn", True, 100) + model("cnn", False, 200)
    found = [(one.label, one.best.label) for one in SweepSummary(results).recommendations]
    assert found == [("mlp", "mlp, xla on"), ("cnn", "cnn, xla off")]
