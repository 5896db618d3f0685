import csv
import io
import json
import os
import shutil
import stat
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock
from msgspec import structs

from gpubench.analysis.history.series import all_series
from gpubench.cli.main import main
from gpubench.report.sections.outline import outline
from gpubench.result import Failure, Notice
from gpubench.storage.runs.baseline_marks import Mark, add_marks
from gpubench.storage.runs.results import save_result
from gpubench.storage.runs.store import RunStore
from tests.made_up import made_up_result
from tests.report.stored import (
    AWKWARD,
    made_up_quality,
    on_gpus,
    store,
    store_side_files,
    trained_result,
    words,
)

FAILED = {"status": "failed", "error": Failure("timeout", "Took too long.")}


@pytest.fixture
def runs():
    return Path(os.environ["GPUBENCH_RUNS_DIR"])


def report(*arguments, code=0):
    outcome = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
    assert outcome.exit_code == code, outcome.output
    return outcome


def ids(*arguments):
    return [json.loads(line)["id"] for line in report(*arguments, "--format", "json").stdout.splitlines()]


def nightly(runs, rates):
    return [store(runs, made_up_result(rate, tag="nightly"), night) for night, rate in enumerate(rates)]


class Page(HTMLParser):
    """A report's tags, references to anything outside it, and text inside and outside its charts."""

    def __init__(self, *arguments):
        super().__init__()
        self.tags, self.outside, self.text, self.drawn, self.in_chart = [], [], [], [], False
        self.source = report(*arguments, "--format", "html").stdout
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.in_chart |= tag == "svg"
        self.outside += [value for name, value in attrs if name.endswith(("href", "src")) and value[0] != "#"]

    def handle_endtag(self, tag):
        self.in_chart &= tag != "svg"

    def handle_data(self, data):
        (self.drawn if self.in_chart else self.text).append(data.strip())


def test_a_run_is_found_by_id_folder_or_file_and_a_group_by_its_id(runs, tmp_path):
    for night, place in ((0, 0), (0, 1), (1, 0)):
        store(runs, made_up_result(tag=f"t{night}"), night, place)
    copied = shutil.copy(runs / "run-1-0" / "result.json", tmp_path / "sent.json")
    for target in ("run-1-0", runs / "run-1-0", copied, "group-1"):
        assert ids(target) == ["run-1-0"]
    assert ids("group-0", "run-0-0") == ids("--tag", "t0") == ["run-0-0", "run-0-1"]
    assert ids() == ids(runs) == ["run-0-0", "run-0-1", "run-1-0"]
    assert "Across 2 processes" in report("group-0").stdout
    assert "group-0 synthetic: cnn on mnist 2" in words(report().stdout)


def test_nothing_to_show_is_bad_usage(runs):
    assert "No readable results" in report(code=2).stderr
    nightly(runs, [1000])
    assert "'nowhere'" in report("nowhere", code=2).stderr
    assert "Did you mean 'nightly'?" in report("--tag", "nighly", code=2).stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:99], "is damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade gpubench"),
        (lambda text: text.replace("2020-01-01T", "yesterday"), "is damaged"),
    ],
)
def test_a_result_that_cannot_be_read_is_named_and_skipped(runs, damage, message):
    nightly(runs, [1000, 1000])
    file = runs / "run-0-0" / "result.json"
    file.write_text(damage(file.read_text()))
    assert ids() == ["run-1-0"]
    for warning in (report().stderr, report(file, code=2).stderr):
        assert "run-0-0" in warning
        assert message in warning


@pytest.mark.parametrize("kind", ["table", "markdown", "html"])
def test_stored_errors_and_warnings_are_part_of_the_report(runs, kind):
    store(runs, made_up_result(warnings=[Notice("busy", "The host was busy.")], **FAILED))
    text = report("--format", kind).stdout
    assert "Error: Took too long." in text
    assert "Warning: The host was busy." in text


def test_a_runs_report_names_its_folder(runs):
    (stored,) = nightly(runs, [1000])
    assert f"Run folder: {stored.run_dir}\n" in report(stored.id).stdout


def test_a_historys_page_opens_with_its_alarms_and_failed_runs(runs):
    nightly(runs, [1000] * 5)
    store(runs, made_up_result(tag="nightly", **FAILED), 5)
    assert {"among 1 series, 1 with a verdict", "1 failed"} <= set(Page().text)


def test_the_history_gives_the_verdict_and_honours_an_accepted_baseline(runs):
    stored = nightly(runs, [1000, 1010, 990] * 4 + [700])
    assert "SLOWER 700 examples/s -30.0%" in words(report().stdout)
    assert {"noise band", "regression"} <= set(Page().drawn)
    add_marks(runs, [Mark(action="accept", series=all_series(stored)[0].id, night=stored[-1].started_at)])
    assert "SLOWER" not in report().stdout
    assert "new baseline" in Page().drawn


def test_the_history_raises_the_alarm_when_a_workload_loses_its_gpus(runs):
    for night in range(3):
        store(runs, made_up_result(**on_gpus(2)), night)
    store(runs, made_up_result(), 3)
    assert "FEWER-GPUS" in report().stdout


def test_a_sweep_shows_scaling_against_the_ideal_beside_a_failed_cell(runs):
    for place, (gpus, rate, ending) in enumerate([(8, 1, FAILED), (1, 145, {}), (4, 289, {})]):
        store(runs, made_up_result(rate, cell={"gpus": str(gpus)}, **on_gpus(gpus), **ending), 0, place)
    assert "Took too long." in report("group-0").stdout
    assert {"ideal", "measured", "50%", "289"} <= set(Page("group-0").drawn)


def test_csv_holds_numbers_as_they_are_and_no_formulas(runs):
    store(runs, trained_result(tag="=SUM(A1)"), 0)
    store(runs, made_up_result(tag=' @x,"y"', throughput=None, **FAILED), 1)
    first, second = csv.DictReader(io.StringIO(report("--format", "csv").stdout))
    assert (first["tag"], first["accuracy"], first["auc_cat"]) == ("'=SUM(A1)", "0.875", "0.95")
    assert (second["tag"], second["examples_per_second"], second["status"]) == ('\' @x,"y"', "", "failed")


def test_markdown_keeps_names_as_text(runs):
    store(runs, trained_result(quality=made_up_quality(AWKWARD), tag="a\n# b"))
    text = report("--format", "markdown").stdout
    assert "| &lt;script&gt;alert(1)&lt;/script&gt; | 100 |" in text
    assert r"| a\|b \*c\* \`d\` | 100 |" in text
    assert "\n# b" not in text


def test_the_action_gets_each_series_newest_figures_under_a_steady_name(runs):
    def entries():
        return json.loads(report("--format", "github-action-benchmark").stdout)

    nightly(runs, [1000])
    (before,) = entries()
    nightly(runs, [1000, 1200])
    (after,) = entries()
    assert list(after) == ["name", "unit", "value", "range", "extra"]
    assert (after["name"], after["value"]) == (before["name"], 1200)
    store(runs, made_up_result(tag="nightly", **FAILED), 2)
    assert entries() == []
    store(runs, trained_result(), 3)
    assert [entry["unit"] for entry in entries()] == ["examples/s", "accuracy", "mean AUC"]


def test_a_runs_page_has_every_chart_and_needs_nothing_else(runs):
    result = store(runs, trained_result(quality=made_up_quality(AWKWARD), tag=AWKWARD[0], **on_gpus(2)))
    store_side_files(runs / result.id, result)
    with (runs / result.id / "monitor.jsonl").open("a") as file:
        file.write('{"time": 10')
    page = Page()
    titles = {"Throughput over time", "Loss", "Validation quality", "ROC curves", "AUC by class", "CPU", "Memory"}
    assert {*titles, "GPU utilisation"} <= set(page.text)
    assert page.tags.count("svg") == 8
    assert set(AWKWARD) <= set(page.text) & set(page.drawn)
    assert "script" not in page.tags
    assert not page.outside
    assert "://" not in page.source


def test_a_page_does_without_side_files_that_are_damaged(runs):
    result = store(runs, trained_result(blocks=[], validation=[]))
    (runs / result.id / "roc.json").write_text('{"curves": {"cat": [[0')
    (runs / result.id / "monitor.jsonl").write_bytes(b"\xff\x00")
    page = Page()
    assert page.tags.count("svg") == 1
    assert "ROC curves" not in page.text


def test_a_long_historys_page_stays_small(runs):
    nightly(runs, [1000, 1010, 990] * 200)
    source = Page().source
    assert "The newest 365 of 600 nights" in source
    assert len(source) < 250_000


def test_output_takes_its_format_from_the_name_and_never_replaces_a_result(runs, tmp_path):
    nightly(runs, [1000])
    assert report("--output", tmp_path / "new" / "runs.CSV").output == ""
    assert (tmp_path / "new" / "runs.CSV").read_text().startswith("id,group,")
    assert "would replace" in report("--output", runs / "run-0-0" / "result.json", code=2).stderr
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path, tmp_path / "loop", tmp_path / ("long" * 99)):
        assert "Cannot write" in report("--output", path, code=2).stderr


def test_output_writes_into_a_pipe_and_leaves_it_a_pipe(runs, tmp_path):
    nightly(runs, [1000])
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        report("--output", pipe)
        assert "1,000 examples/s" in reader.read()
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_run_is_running_only_while_it_lives(runs):
    nightly(runs, [1000.0] * 6 + [500.0])
    newest = store(runs, made_up_result(tag="nightly", status="running", throughput=None), 7)
    with FileLock(Path(newest.run_dir, ".lock")):
        assert "SLOWER 500 examples/s -50.0%" in words(report().stdout)
        assert json.loads(report(newest.id, "--json").stdout)["status"] == "running"
    for target in (newest.id, newest.group, runs):
        shown = json.loads(report(target, "--json").stdout.splitlines()[-1])
        assert (shown["status"], shown["error"]["kind"]) == ("failed", "abandoned")


def test_an_eval_run_has_no_learning_rate_in_csv(runs):
    store(runs, made_up_result(mode="eval", config={"optimizer": "adam", "lr": 0.001, "precision": "fp32"}), 0)
    (row,) = csv.DictReader(io.StringIO(report("--format", "csv").stdout))
    assert (row["optimizer"], row["lr"], row["precision"]) == ("", "", "fp32")


def test_a_sweep_counts_its_failures_but_not_a_dead_run_that_was_done_again(runs):
    fates = [(1, {"status": "running"}), (1, {}), (2, {"status": "running"})]
    for place, (batch, fate) in enumerate(fates):
        run = made_up_result(id=f"run-{place}", cell={"batch_size": batch}, config={"seed": 0}, **fate)
        save_result(structs.replace(run, run_dir=str(runs / run.id)))
    (part,) = outline(RunStore(runs).select([], print).results, [], as_history=True, in_full=False)
    assert [row.status for row in part.subject.rows] == ["ok", "failed"]
    assert ["1 failed" in row[0] for row in part.sections[0].rows] == [False, True]
    assert (part.headlines[-1].value, part.headlines[-1].detail) == ("2", "1 failed")


@pytest.mark.filterwarnings("error")
def test_a_young_history_keeps_ids_whole_and_draws_without_warnings(runs):
    name = "20260101-020000-synthetic-cifar-resnet20-9b16"
    save_result(structs.replace(store(runs, trained_result()), id=name, warnings=[Notice("short-run", "Short.")]))
    store(runs, trained_result(), night=1)
    assert name in report().stdout
    assert "<svg" in report("--format", "html").stdout
