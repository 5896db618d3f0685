"""`--format` and `--output` of `compare` and `check`."""

import csv
import io
import json

import pytest

from gpubench.cli.flags import FORMATS
from tests.made_up import WORKLOAD
from tests.nights import FAILED, gpubench, night, steady, store

TAG = "=1+1 <script>x</script> | **b** [l](u) @team"


def repeats(day, rate, **changes):
    return [night(day, rate * share, minute=minute, **changes) for minute, share in enumerate((0.99, 1, 1.01))]


@pytest.fixture(params=["compare", "check"])
def judged(request, tmp_path):
    """Store a history at 1,000 examples/s and a newest night, and return the command that judges that night."""

    def judged(rate, **changes):
        store(tmp_path / "runs" / "before", steady(10, tag=TAG))
        store(tmp_path / "runs" / "after", repeats(10, rate, tag=TAG, **changes))
        if request.param == "check":
            return "check", "--runs-dir", tmp_path / "runs"
        return "compare", tmp_path / "runs" / "before", tmp_path / "runs" / "after", "--strict"

    return judged


@pytest.mark.parametrize(("rate", "changes", "passes"), [(1000, {}, True), (800, {}, False), (800, FAILED, False)])
def test_every_format_has_the_same_exit_code(judged, rate, changes, passes):
    command = judged(rate, **changes)
    outcomes = [gpubench(*command, "--format", kind) for kind in FORMATS]
    assert len({one.exit_code for one in outcomes}) == 1
    assert (outcomes[0].exit_code == 0) == passes == json.loads(outcomes[1].stdout)["passed"]


def test_markdown_opens_with_the_verdict_and_has_the_table(judged):
    found = gpubench(*judged(800), "--format", "markdown")
    lines = found.stdout.splitlines()
    assert found.exit_code == 3
    assert lines[0].startswith("## Failed: ")
    assert "slower" in lines[0]
    assert any(line.startswith("| ") and "| slower" in line.lower() and "| 800" in line for line in lines)


def test_a_tag_stays_text(judged):
    command = judged(800)
    markdown, page, table = (gpubench(*command, "--format", kind).stdout for kind in ("markdown", "html", "csv"))
    assert r"=1+1 &lt;script&gt;x&lt;/script&gt; \| \*\*b\*\* \[l\](u) \@team" in markdown
    assert "&lt;script&gt;" in page
    assert "<script>" not in page + markdown
    cells = [cell for row in csv.reader(io.StringIO(table)) for cell in row if TAG in cell]
    assert cells
    assert all(cell.startswith("'=") for cell in cells)


def test_a_file_takes_its_format_from_its_name_and_is_whole_under_quiet(judged, tmp_path):
    command = judged(1000)
    for name, start in (("a.md", "## Passed"), ("a.json", "{")):
        assert gpubench(*command, "--quiet", "--output", tmp_path / name).stdout == ""
        assert (tmp_path / name).read_text().startswith(start)
    gpubench(*command, "--quiet", "--output", tmp_path / "a.txt")
    assert "examples/s" in (tmp_path / "a.txt").read_text()


def test_stored_results_are_never_replaced_and_contradictions_are_refused(judged, tmp_path):
    command = judged(1000)
    stored = next(tmp_path.rglob("result.json"))
    before = stored.read_bytes()
    for flags in (("--output", stored), ("--output", tmp_path / "a.pdf"), ("--json", "--format", "csv")):
        assert gpubench(*command, *flags).exit_code == 2
    assert stored.read_bytes() == before


def test_markdown_names_a_result_that_could_not_be_read(judged, tmp_path):
    command = judged(1000)
    min((tmp_path / "runs" / "before").rglob("result.json")).write_text("{")
    assert "Skipped: " in gpubench(*command, "--format", "markdown").stdout


def test_hundreds_of_workloads_fit_a_comment_with_the_slow_one_first(tmp_path):
    for side, last_rate in (("a", 1000), ("b", 500)):
        rates = {f"model{index:03}": 1000 for index in range(150)} | {"zebra": last_rate}
        runs = [run for name, rate in rates.items() for run in repeats(0, rate, workload=WORKLOAD | {"model": name})]
        store(tmp_path / side, runs)
    text = gpubench("compare", tmp_path / "a", tmp_path / "b", "--format", "markdown").stdout
    assert text.startswith("## Failed: 1 slower, 150 same")
    assert text.index("zebra") < text.index("model000")
    assert "30 of 151 rows" in text
    assert len(text) < 10_000


def test_marking_a_series_writes_no_report_and_then_records_nothing(tmp_path):
    store(tmp_path, steady(6))
    assert gpubench("check", "--runs-dir", tmp_path, "--retire", "cnn", "--format", "csv").exit_code == 2
    assert not (tmp_path / "marks.json").exists()
