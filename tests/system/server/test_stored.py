"""Stored hardware reports, in `report` and `compare`, and beside runs."""

import csv
import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpubench import api
from gpubench.storage.hardware_reports import load_report, report_file, save_report
from tests.nights import gpubench, night, store, today
from tests.storage.test_stored_formats import holds

# Three simulated H100s after `--full --burn-in 4s`. The last is on a x4 link.
FIXTURE = Path(__file__).parents[2] / "fixtures" / "hardware-1" / "report.json"
SLOW = load_report(FIXTURE)
HEALTHY = replace(SLOW, verdict="ok", devices=[replace(SLOW.devices[0], uuid=one.uuid) for one in SLOW.devices])


@pytest.fixture
def runs():
    return Path(os.environ["GPUBENCH_RUNS_DIR"])


def keep(runs, *reports):
    """Store the reports, oldest first, and return their ids."""
    ids = [f"2026010{day}-000000-hardware-ab12" for day in range(1, len(reports) + 1)]
    for report, name in zip(reports, ids, strict=True):
        save_report(replace(report, id=name), runs)
    return ids


def test_a_report_of_format_1_loses_nothing():
    assert holds(json.loads(gpubench("report", FIXTURE, "--json").stdout), json.loads(FIXTURE.read_text()))


@pytest.mark.parametrize("kind", ["table", "markdown", "html"])
def test_a_page_has_the_cause_and_the_figures_and_keeps_text_as_text(runs, kind):
    keep(runs, replace(SLOW, machine=replace(SLOW.machine, host="<b>[red]\x1b[2J")))
    result = gpubench("report", "hardware", "--format", kind)
    assert result.exit_code == 0 and all(text in result.stdout for text in ("x4, not x16", "13.0 GB/s", "2.70x"))
    assert "\x1b" not in result.stdout and ("<b>[red]" if kind == "table" else "&lt;b&gt;") in result.stdout


def test_csv_has_a_row_for_each_figure():
    rows = list(csv.DictReader(gpubench("report", FIXTURE, "--format", "csv").stdout.splitlines()))
    slow = [(row["device"], row["test"], row["value"]) for row in rows if row["verdict"] == "slow"]
    assert len(rows) == 21 and slow == [("2", "host_to_device", "13.0"), ("2", "device_to_host", "13.25")]


def test_a_report_is_named_by_id_by_age_or_by_a_folder_that_has_no_runs(runs):
    old, new = keep(runs, HEALTHY, SLOW)
    named = {(old,): old, ("hardware~1",): old, ("hardware",): new, (runs,): new, (runs / "hardware",): new, (): new}
    assert {names: json.loads(gpubench("report", *names, "--json").stdout)["id"] for names in named} == named


@pytest.mark.parametrize(("arguments", "words"), [
    (["report", "hardware~1"], "The oldest is hardware."),
    (["compare", "hardware", "latest"], "cannot be mixed"),
    (["report", "hardware", "--format", "github-action-benchmark"], "has no github-action-benchmark format"),
])  # fmt: skip
def test_what_cannot_be_shown_is_refused(runs, arguments, words):
    keep(runs, SLOW)
    result = gpubench(*arguments)
    assert result.exit_code == 2 and words in result.stderr


def test_a_report_is_not_replaced_by_its_own_page(runs):
    file = report_file(runs, keep(runs, SLOW)[0])
    assert gpubench("report", "hardware", "--format", "csv", "-o", file).exit_code == 2 and load_report(file)


@pytest.mark.parametrize(("damage", "words"), [
    (lambda text: text[:2000], "is damaged"),
    (lambda text: text.replace('"devices":[0,1]', '"devices":[0,7]'), "do not match"),
    (lambda text: text.replace('"format":1', '"format":2'), "Upgrade gpubench"),
])  # fmt: skip
def test_damage_and_a_newer_format_are_told_clearly(tmp_path, damage, words):
    (tmp_path / "copy.json").write_text(damage(FIXTURE.read_text()))
    result = gpubench("report", tmp_path / "copy.json")
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize(("a", "b", "flags", "exit_code", "words"), [
    (HEALTHY, SLOW, [], 3, "The machine is slow in B, and was ok in A."),
    (SLOW, HEALTHY, ["--strict"], 0, "+300.0%"),
    (SLOW, SLOW, [], 0, "x4, not x16"),
    (HEALTHY, replace(HEALTHY, training=[]), [], 0, "n/a"),
    (HEALTHY, replace(HEALTHY, training=[]), ["--strict"], 3, "B lacks 4"),
    (HEALTHY, replace(HEALTHY, status="running", verdict="unknown"), [], 1, "has not ended"),
])  # fmt: skip
def test_two_reports_are_set_side_by_side(runs, a, b, flags, exit_code, words):
    keep(runs, a, b)
    result = gpubench("compare", "hardware~1", "hardware", *flags)
    assert result.exit_code == exit_code and words in result.stdout
    assert bool(gpubench("compare", "hardware~1", "hardware", "--quiet", *flags).output) == bool(exit_code)


def test_a_comparison_comes_in_each_format(runs):
    ids = keep(runs, HEALTHY, SLOW)
    compared = json.loads(gpubench("compare", *ids, "--json").stdout)
    changed = {(one["where"], one["figure"]): one["change"] for one in compared["figures"] if one["change"]}
    assert changed == {("device 2", "host_to_device"): -0.75, ("device 2", "device_to_host"): -0.75}
    for kind, text in (("csv", "-0.75"), ("markdown", "-75.0%"), ("html", "-75.0%")):
        assert text in gpubench("compare", *ids, "--format", kind).stdout


def test_reports_beside_runs_change_nothing_for_the_commands_on_runs(runs):
    for folder in store(runs, [night(today() - back) for back in range(6)]):
        (folder / "weights.npz").write_bytes(b"weights")
    commands = [["check"], ["prune", "--keep", "0", "--dry-run"], ["report"], ["report", "latest", "--json"]]

    def answers():
        return [(result.exit_code, result.output) for result in (gpubench(*command) for command in commands)]

    before, [name] = answers(), keep(runs, SLOW)
    assert answers() == before and {code for code, _ in before} == {0}
    gpubench("prune", "--keep", "0")
    assert not list(runs.glob("*/weights.npz")) and load_report(report_file(runs, name)).verdict == "slow"


def test_the_api_compares_reports_as_the_command_does(runs):
    keep(runs, HEALTHY, SLOW)
    found = api.compare("hardware~1", "hardware")
    assert found["failures"] and found == json.loads(gpubench("compare", "hardware~1", "hardware", "--json").stdout)
