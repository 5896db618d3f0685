import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from gpubench.result import Notice
from gpubench.storage.marks import Mark, add_marks, load_marks
from tests.nights import FAILED, gpubench, night, steady, store

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def check(tmp_path):
    return lambda *flags: gpubench("check", "--runs-dir", tmp_path, *flags)


def test_no_results_is_bad_input(check, tmp_path):
    assert check().exit_code == 2
    store(tmp_path, steady(1, tag="nightly"))
    misspelt = check("--tag", "nightyl")
    assert misspelt.exit_code == 2
    assert "'nightly'" in misspelt.stderr


def test_quiet_speaks_only_of_trouble(check, tmp_path):
    store(tmp_path, [*steady(10, tag="calm"), *steady(10, tag="[red]x\x1b[2J")])
    assert (check("--quiet").exit_code, check("--quiet").output) == (0, "")
    store(tmp_path, [night(10, 800, tag="[red]x\x1b[2J")])
    found = check("--quiet")
    assert found.exit_code == 3
    assert "The rate fell 19.9%" in found.stdout
    assert "[red]x\\x1b[2J" in found.stdout
    assert "calm" not in found.stdout
    assert max(map(len, found.stdout.splitlines())) <= 80
    assert check("--tag", "calm").exit_code == check("--threshold", "25%").exit_code == 0


def test_json_is_one_versioned_object(check, tmp_path):
    store(tmp_path, [*steady(10), night(10, 800)])
    found = json.loads(check("--json").stdout)
    assert (found["format"], found["passed"], found["series"][0]["verdict"]) == (1, False, "slower")
    assert found["series"][0]["figures"][0]["baseline"] == pytest.approx(999, abs=1)


def test_a_running_night_waits_while_it_lives_and_fails_once_it_is_dead(check, tmp_path):
    *_, running = store(tmp_path, [*steady(6), night(6, status="running", throughput=None)])
    with FileLock(running / ".lock"):
        assert check("--strict").exit_code == 0
    dead = check()
    assert dead.exit_code == 3
    assert "never finished" in dead.stdout


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:300],
        lambda text: "",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"started_at": "2020', '"started_at": "soon'),
    ],
)
def test_a_damaged_result_fails_the_check_only_while_it_is_the_newest(check, tmp_path, damage):
    file = store(tmp_path, steady(8))[-1] / "result.json"
    file.write_text(damage(file.read_text()))
    assert check("--quiet").exit_code == 3
    assert str(file) in check("--quiet").stdout
    store(tmp_path, [night(8)])
    assert (check("--quiet").exit_code, check("--quiet").output) == (0, "")
    assert str(file) in check().stderr


def test_marks_travel_with_a_copied_folder(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    store(here, [*steady(10), night(10, 800)])
    assert gpubench("check", "--runs-dir", here, "--accept", "cnn").exit_code == 0
    shutil.move(here, there)
    assert gpubench("check", "--runs-dir", there).exit_code == 0
    assert load_marks(there) == load_marks(FIXTURES)


def test_a_retired_series_is_never_stale(check, tmp_path):
    store(tmp_path, steady(6))
    assert check("--max-age", "36h").exit_code == 3
    assert check("--retire", "cnn-c17ff9c8").exit_code == 0
    assert check("--max-age", "36h").exit_code == 0


def test_marks_made_at_once_are_all_kept(tmp_path):
    marks = [Mark(action="retire", series=str(number), night="2020") for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda mark: add_marks(tmp_path, [mark]), marks))
    assert set(load_marks(tmp_path)) == set(marks)


@pytest.mark.parametrize("contents", ["{", '{"format": 2}'])
def test_unreadable_marks_are_refused_and_kept(check, tmp_path, contents):
    store(tmp_path, steady(1))
    (tmp_path / "marks.json").write_text(contents)
    assert check().exit_code == check("--retire", "cnn").exit_code == 2
    assert (tmp_path / "marks.json").read_text() == contents


@pytest.mark.parametrize(
    "flags",
    [
        "--max-age 2",
        "--threshold 0.05",
        "--threshold nan",
        "--threshold 100",
        "--accept x",
        "--accept c --retire c",
    ],
)
def test_bad_flags_exit_2(check, tmp_path, flags):
    store(tmp_path, steady(1))
    assert check(*flags.split()).exit_code == 2


def test_the_commands_load_no_heavy_library():
    code = (
        "import sys, gpubench.cli.check, gpubench.cli.compare, gpubench.cli.prune;"
        "sys.exit(any(name in sys.modules for name in ('tensorflow', 'keras', 'scipy', 'pandas')))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_alarm_repeats_the_warnings_of_its_night(check, tmp_path):
    store(tmp_path, [*steady(10), night(10, 500, warnings=[Notice("busy-host", "Other work took 2 cores.")])])
    assert "That night warned: Other work took 2 cores." in check("--quiet").stdout


def test_what_a_failed_night_never_learned_is_not_a_change(check, tmp_path):
    store(tmp_path, [night(0, tuning={"strategy": "Mirrored"}), night(1, tuning={}, **FAILED)])
    (series,) = json.loads(check("--json").stdout)["series"]
    assert (series["verdict"], series["changes"]) == ("failed", [])


def test_a_series_that_never_ended_well_says_how_to_end_it(check, tmp_path):
    store(tmp_path, [night(0, **FAILED)])
    assert "--retire cnn-c17ff9c8" in json.loads(check("--json").stdout)["series"][0]["reasons"][-1]
