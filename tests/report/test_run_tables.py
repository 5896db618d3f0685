import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from gpubench.cli.run_and_print import print_repeats, print_run
from gpubench.report import style
from gpubench.result import ClassQuality, DataInfo, Examples, Failure, Gate, Inference, Notice, Result, Target
from tests.made_up import made_up_result
from tests.report.stored import AWKWARD, made_up_quality, on_gpus, printed, trained_result, words


def shown(result):
    return words(printed(print_run, result))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (style.number(21843.2), "21,843"),
        (style.number(1.4249), "1.42"),
        (style.number(99.99), "100"),
        (style.number(float("nan")), "n/a"),
        (style.duration(0.00147), "1.47 ms"),
        (style.duration(0.9999), "1.00 s"),
        (style.duration(179.7), "3m 00s"),
        (style.duration(12000), "3h 20m"),
        (style.size(1.5 * 2**30), "1.50 GiB"),
        (style.size(None), "n/a"),
        (style.span(1, None), "n/a"),
    ],
)
def test_figures_read_well(text, expected):
    assert text == expected


@given(st.floats(1e-6, 1e12))
def test_a_shown_number_is_within_half_a_percent(value):
    assert float(style.number(value).replace(",", "")) == pytest.approx(value, rel=0.005)


def test_a_synthetic_run_shows_its_conditions_and_speed_but_no_quality():
    text = shown(made_up_result(rate=2000))
    for expected in (
        "input 28x28x1, 1,199,882 trainable parameters",
        "100 per replica, 100 global",
        "learning rate 0.002",
        "Training 2,000 examples/s",
        "within one process",
        "Step time 50.0 ms",
        "Start-up 9.00 s Warm-up 1.00 s Training time 2.00 s",
    ):
        assert expected in text
    assert "Quality" not in text


def test_a_class_without_positives_is_left_out_of_the_mean_and_a_partial_score_is_labelled():
    quality = made_up_quality(split_examples=10_000)
    quality = structs.replace(quality, classes=[*quality.classes, ClassQuality(name="elk", positives=0, auc=None)])
    text = shown(trained_result(quality=quality, data=DataInfo(name="mnist", subset=True)))
    assert "300 of 10,000 test examples (partial, subset)" in text
    assert "0.8500 (95%: 0.8400 to 0.8600, over 3 of 4 classes)" in text
    assert "cat 100 0.9500 0.9300 to 0.9600" in text
    assert "elk 0 n/a n/a" in text


def test_a_thousand_classes_and_epochs_show_the_worst_and_the_ends():
    quality = made_up_quality([f"c{i}" for i in range(1000)])
    text = printed(print_run, trained_result(epochs=1001, quality=quality, best_step=42 * 37))
    assert len(text.splitlines()) < 80
    for expected in ("c999 100", "highest 0.9500", "20 lowest AUCs of 1,000", " 37 * ", " 1001 ", "of 1,001 cycles"):
        assert expected in words(text)
    assert "c0 " not in text


def test_targets_and_gates_say_how_they_ended():
    gate = Gate(metric="mean_auc", minimum=0.9, value=0.85, passed=False)
    text = shown(trained_result(gates=[gate], target=Target(metric="accuracy", value=0.99, reached=False)))
    assert "not reached (the best was 0.8600)" in text
    assert "FAILED mean AUC is 0.8500; the minimum is 0.9." in text


def test_an_evaluation_shows_latency_and_no_training():
    inference = Inference(
        examples_per_second=5000,
        batches=30,
        latency_median_seconds=0.02,
        latency_p95_seconds=0.03,
        latency_p99_seconds=0.04,
    )
    text = shown(trained_result(mode="eval", throughput=None, blocks=[], inference=inference))
    assert "Inference 5,000 examples/s Batch latency median 20.0 ms, p95 30.0 ms, p99 40.0 ms" in text
    assert "Optimizer" not in text


def test_a_gpu_metric_that_is_missing_comes_with_its_reason():
    text = shown(trained_result(**on_gpus(2)))
    assert "GPU 0 97% 10.0 GiB 250 W 5.00 kJ 71°C" in text
    assert "GPU 1: n/a for power_watts: not supported" in text


@pytest.mark.parametrize("mode", ["train", "synthetic", "eval", "score"])
@pytest.mark.parametrize("status", ["running", "failed", "interrupted"])
def test_a_run_that_measured_nothing_shows_its_state_and_leaves_errors_to_the_caller(mode, status):
    bare = Result(id="a", group="g", started_at="", run_dir="here", mode=mode, status=status, data=DataInfo(name="x"))
    text = shown(structs.replace(bare, error=Failure("error", "boom"), warnings=[Notice("w", "boom")]))
    assert status in text
    assert "examples/s" not in text
    assert "boom" not in text


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "latin-1"])
def test_names_stay_text_within_80_columns_in_any_encoding(encoding):
    folder = "/runs/" + "long " * 30 + "end"
    quality = made_up_quality([*AWKWARD, "\x1b[31mred"])
    result = trained_result(quality=quality, run_dir=folder, **on_gpus(2))
    *lines, last = printed(print_run, result, encoding=encoding).splitlines()
    assert max(map(len, lines)) <= 80
    assert last == f"Run folder: {folder}"
    assert "[bold]x[/bold] :smile:" in "".join(lines)
    assert "\\x1b[31mred" in "".join(lines)


def test_repeats_show_the_interval_between_processes_and_leave_out_failures():
    def run(rate, seconds):
        return made_up_result(rate, target=Target(metric="accuracy", value=0.9, reached=True, seconds=seconds, steps=5))

    died = made_up_result(1, status="failed", error=Failure("timeout", ""), config={"stop_at": 0.9})
    text = words(printed(print_repeats, [run(900, 10), run(1000, 20), run(1000 / 0.9, 30), died]))
    assert "Across 3 processes Training 1,000 examples/s" in text
    assert "770 to 1,299, between processes" in text  # exp(4.303 * ln(1 / 0.9) / sqrt(3))
    assert "MLPerf score 25.0 s" in text
    assert "failed: timeout" in text


def test_validation_on_a_sample_says_so():
    result = trained_result(data=DataInfo(name="mnist", examples=Examples(train=900, valid=1000, test=100)))
    assert "validation examples" not in shown(result)
    sampled = structs.replace(result, config={**result.config, "eval_examples": 100})
    assert "Partial: scored on 100 of 1,000 validation examples." in shown(sampled)
