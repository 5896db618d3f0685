import csv
import io
import json

import pytest
from click.testing import CliRunner
from msgspec import structs

from gpubench.cli.main import main
from gpubench.cli.run_and_print import Terminal, print_repeats, print_run
from gpubench.machine_info import Resources
from gpubench.protocol import Ready, Record, Recorded, Stepped
from gpubench.report import style
from gpubench.report.files.benchmark_log import write_benchmark_log
from gpubench.report.terminal.progress import ProgressDisplay
from gpubench.result import DataInfo, Gate, Inference, Target
from tests.made_up import made_up_result
from tests.report.stored import (
    custom_result,
    language_result,
    on_gpus,
    printed,
    regression_result,
    store,
    trained_result,
    words,
)
from tests.report.test_report_command import Page, report

RELEASED_COLUMNS = (
    "id,group,tag,started_at,mode,status,model,dataset,subset,device_kind,device_name,replicas,workers,"
    "batch_per_replica,batch_global,precision,xla,optimizer,lr,seed,steps,examples_per_second,spread_within_process,"
    "step_seconds,inference_examples_per_second,inference_latency_median_seconds,startup_seconds,warmup_seconds,"
    "train_seconds,eval_seconds,wall_seconds,split,split_examples,scored_examples,loss,accuracy,top5_accuracy,mean_auc,"
    "mean_auc_low,mean_auc_high,target_seconds,gates_passed,peak_rss_bytes,peak_heap_bytes,tensorflow_peak_bytes,"
    "examples_per_joule,tensorflow,driver,cell,warnings,error,run_dir,auc_cat,auc_dog,auc_owl,"
)


def shown(result):
    return words(printed(print_run, result))


def test_a_pytorch_run_names_its_engine_and_nothing_of_tensorflow():
    text = shown(language_result())
    assert all(part in text for part in ("with PyTorch", "PyTorch 2.13.0", "torch.compile on", "3.00 GiB at PyTorch's"))
    assert not any(word in text for word in ("TensorFlow", "Keras", "XLA", "oneDNN"))


def test_a_result_from_before_engines_is_tensorflows():
    text = shown(trained_result(resources=Resources(tensorflow_peak_bytes=2**30)))
    assert "TensorFlow 2.22.0" in text
    assert "1.00 GiB at TensorFlow's peak" in text


@pytest.mark.parametrize(
    "part",
    [
        "64,000 tokens/s, 1,000 examples/s",
        "400 TFLOP/s",
        "MFU 40.4%",
        "25 per replica, accumulated 4 times, 100 global (6,400 tokens)",
        "Quality on 300 test windows Loss 2.0000 nats per token Perplexity 7.3891",
        "Valid loss Perplexity LR Tokens/s",
    ],
)
def test_a_language_run_shows_tokens_flops_and_perplexity(part):
    assert part in shown(language_result())


def test_an_unknown_cards_mfu_is_missing_and_a_cpus_is_not_mentioned():
    on_cpu = language_result()
    on_cpu = structs.replace(on_cpu, throughput=structs.replace(on_cpu.throughput, mfu=None))
    assert "MFU" not in shown(on_cpu)
    assert "MFU n/a" in shown(structs.replace(on_cpu, devices=on_gpus(1)["devices"]))


def test_a_regression_shows_its_errors_also_on_an_ascii_console():
    assert "Loss 0.2500 MAE 0.4000 RMSE 0.5000 R² 0.7500" in shown(regression_result())
    assert "R2 0.7500" in words(printed(print_run, regression_result(), encoding="ascii"))


@pytest.mark.parametrize(("value", "text"), [(0, "0.0000"), (2.5e-6, "2.5e-06"), (21843.2, "21,843"), (3e30, "3e+30")])
def test_a_loss_of_any_scale_keeps_its_digits(value, text):
    assert style.score(value) == text


@pytest.mark.parametrize("result", [language_result(), regression_result(), custom_result()])
def test_only_a_classifier_is_shown_with_accuracy_and_auc(tmp_path, result):
    for night, place in ((0, 0), (1, 0), (1, 1)):
        store(tmp_path, result, night, place)
    for text in (report(tmp_path).stdout, report(tmp_path / "run-0-0").stdout, " ".join(Page(tmp_path).text)):
        assert style.score(result.quality.loss) in text
        assert "accuracy" not in text.lower()
        assert "AUC" not in text


def test_the_best_loss_is_the_lowest():
    missed = language_result(target=Target(metric="loss", value=1.5, reached=False))
    assert "Target validation loss 1.5 Time not reached (the best was 2.0000)" in shown(missed)


def test_a_loss_gate_has_a_maximum(capsys):
    gate = Gate(metric="loss", minimum=None, maximum=1.95, value=2.0, passed=False)
    Terminal(as_json=False, quiet=True).finished(language_result(gates=[gate]))
    out, err = capsys.readouterr()
    assert "Gate failed: loss is 2.0000; the maximum is 1.95." in err
    assert "the maximum is 1.95" in out
    floor = Gate(metric="accuracy", minimum=0.5, value=0.9, passed=True)
    text = shown(trained_result(gates=[floor, gate]))
    assert "passed accuracy is 0.9000; the minimum is 0.5. FAILED loss is 2.0000; the maximum is 1.95." in text


def test_repeats_of_a_language_model_are_in_tokens():
    text = words(printed(print_repeats, [language_result(1000, 2.0), language_result(4000, 3.0)]))
    assert "128,000 tokens/s (geometric mean, 2,000 examples/s;" in text
    assert "Loss 2.5000 (mean; from 2.0000 to 3.0000, on " in text
    assert "2 0 256,000 3.0000" in text


def test_the_live_line_counts_tokens_and_gives_the_tasks_metrics(capsys):
    result, ticks = language_result(), iter(range(0, 1000, 20))
    block = structs.replace(result.blocks[0], examples=500, seconds=0.5)
    with ProgressDisplay("run", False, clock=lambda: next(ticks)) as display:
        display.on_event(Ready(model=result.model, tuning={}))
        display.on_event(Stepped(block=block, timed=True, ended_at=1.0))
        display.on_event(Recorded(record=Record(validation=result.validation[:4])))
    text = capsys.readouterr().err
    assert "64,000 tokens/s" in text
    assert "Validation: epoch 4, loss 2.0000, perplexity 7.3891" in text


def test_charts_have_the_tasks_units_and_keep_errors_apart_from_scores(tmp_path):
    store(tmp_path, language_result(target=Target(metric="loss", value=1.5, reached=False)), 0)
    store(tmp_path, regression_result(), 1)
    language, regression = Page(tmp_path / "run-0-0"), Page(tmp_path / "run-1-0")
    assert {"tokens/s", "whole run: 64,000", "nats per token", "perplexity"} <= set(language.drawn)
    assert language.drawn.count("target") == 1
    headlines = {"64,000", "tokens/s, 1,000 examples/s", "40.4%", "at PyTorch's peak, on the fullest GPU"}
    assert {*headlines, "Loss on 300 test windows"} <= set(language.text)
    assert {"MAE", "RMSE", "R²", "loss"} <= set(regression.drawn)
    assert regression.tags.count("svg") == 4


@pytest.mark.parametrize("kind", ["table", "markdown", "html"])
def test_every_format_for_people_shows_the_loss_tokens_and_mfu(tmp_path, kind):
    store(tmp_path, language_result(loss=2.25))
    text = words(report(tmp_path / "run-0-0", "--format", kind).stdout)
    for figure in ("64,000 tokens/s", "400 TFLOP/s", "40.4% of the rated peak", "2.2500 nats per token", "9.4877"):
        assert figure in text


def test_every_format_for_programs_has_the_loss_tokens_and_mfu(tmp_path):
    store(tmp_path, language_result(loss=2.25))
    (row,) = csv.DictReader(io.StringIO(report(tmp_path, "--format", "csv").stdout))
    line = json.loads(report(tmp_path, "--json").stdout)
    for figures in (row, line["throughput"] | line["quality"]):
        assert [float(figures[name]) for name in ("loss", "tokens_per_second", "mfu")] == [2.25, 64_000, 0.404]
    (entry,) = json.loads(report(tmp_path, "--format", "github-action-benchmark").stdout)
    assert (entry["unit"], entry["value"]) == ("tokens/s", pytest.approx(64_000))


def test_a_history_of_language_runs_is_in_tokens_and_a_mixed_one_has_a_column_for_each_unit(tmp_path):
    for night in range(2):
        store(tmp_path, language_result(), night)
    text = words(report(tmp_path).stdout)
    assert "Run Tokens/s Quality Status" in text
    assert "run-1-0 64,000 loss 2.0000" in text
    assert {"tokens/s", "64,000"} <= set(Page(tmp_path).drawn)
    store(tmp_path, made_up_result(500), 2)
    text = words(report(tmp_path).stdout)
    assert "Run Examples/s Tokens/s Quality Status" in text
    rows = report(tmp_path, "--format", "markdown").stdout
    assert (rows.count("|  | 64,000 |"), rows.count("| 500 |  |")) == (2, 1)
    assert (text.count("64,000 tokens/s"), text.count("500 examples/s")) == (1, 1)


def test_the_fastest_cell_of_a_sweep_over_windows_is_the_one_with_most_tokens(tmp_path):
    for place, (length, rate) in enumerate([(64, 1000), (256, 500)]):
        run = language_result(rate, cell={"sequence_length": length})
        throughput = structs.replace(run.throughput, tokens_per_second=rate * length)
        model = structs.replace(run.model, sequence_length=length)
        store(tmp_path, structs.replace(run, model=model, throughput=throughput), 0, place)
    page = Page(tmp_path)
    assert page.text[page.text.index("Fastest, in tokens/s") + 1] == "128,000"
    assert {"tokens/s", "64,000", "128,000"} <= set(page.drawn)


def test_csv_adds_its_columns_after_the_released_ones(tmp_path):
    for night, result in enumerate([language_result(), trained_result(), regression_result()]):
        store(tmp_path, result, night)
    text = report(tmp_path, "--format", "csv").stdout
    assert text.startswith(RELEASED_COLUMNS)
    language, images, regression = csv.DictReader(io.StringIO(text))
    names = ("engine", "engine_version", "task", "tokens_per_second", "mfu", "accumulate")
    assert [language[name] for name in names] == ["torch", "2.13.0", "language", "64000.0", "0.404", "4"]
    assert [images[name] for name in names] == ["tensorflow", "2.22.0", "classification", "", "", "1"]
    assert regression["r2"] == "0.75"


def test_the_bigger_is_better_action_gets_no_loss(tmp_path):
    store(tmp_path, regression_result())
    entries = json.loads(report(tmp_path, "--format", "github-action-benchmark").stdout)
    assert [entry["unit"] for entry in entries] == ["examples/s", "R²"]


def test_benchmark_logs_have_the_engine_and_the_tasks_metrics(tmp_path):
    write_benchmark_log(language_result(), tmp_path)
    lines = map(json.loads, (tmp_path / "metric.log").read_text().splitlines())
    values = {line["name"]: line["value"] for line in lines}
    assert (values["average_tokens_per_sec"], values["mfu"]) == (64_000, 0.404)
    assert {"perplexity", "validation_perplexity", "model_flops_per_sec"} <= values.keys()
    run = json.loads((tmp_path / "benchmark_run.log").read_text())
    assert (run["engine"], run["tensorflow_version"]["version"]) == ({"name": "torch", "version": "2.13.0"}, None)


def test_list_shows_every_form_of_model_and_a_preset_without_the_usual_keys(tmp_path, monkeypatch):
    (preset := tmp_path / "sparse.toml").write_text("sequence_length = 1024\naccumulate = 4\n")
    monkeypatch.setattr("gpubench.storage.toml.shipped", lambda *_: {"sparse": preset})
    text = words(CliRunner().invoke(main, ["list"], catch_exceptions=False).stdout)
    assert "sparse accumulated 4 times, windows of 1,024 tokens" in text
    assert all(form in text for form in ("keras:NAME", "timm:NAME", "hf:NAME", "FILE.py:build", "FILE.py:load"))


def test_a_language_models_eval_is_called_a_forward_pass():
    latencies = {f"latency_{name}_seconds": 0.1 for name in ("median", "p95", "p99")}
    inference = Inference(examples_per_second=10.0, batches=3, **latencies)
    result = language_result(mode="eval", throughput=None, blocks=[], inference=inference)
    for text in (printed(print_run, result), printed(print_repeats, [result, result])):
        assert "Forward pass 640 tokens/s" in words(text) and "Inference" not in text


def test_a_synthetic_run_with_no_data_set_names_none():
    text = words(printed(print_run, made_up_result(data=DataInfo(name="none"))))
    assert "cnn on random inputs" in text and "shaped like the model's input" in text
