"""Hold the manual's reference to the code: docs/flags.md, docs/json.md and docs/codes.md."""

import ast
import dataclasses
import json
import re
import runpy
import shutil
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from msgspec import inspect

from gpubench import errors
from gpubench.analysis.bottleneck import Diagnosis
from gpubench.analysis.compare.verdicts import PairedAucs
from gpubench.analysis.estimate.rows import Estimates
from gpubench.analysis.hardware.changes import HardwareComparison
from gpubench.cli.main import main
from gpubench.hardware_report import HardwareReport
from gpubench.machine_info import Machine, Resources, Sample
from gpubench.result import Result
from gpubench.scoring.classification.paired import AucChange
from gpubench.script_result import Script

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
RUNS = ROOT / "tests/fixtures/release-0.2"


def sections(page):
    return dict(part.split("\n", 1) for part in (DOCS / page).read_text().split("\n## ")[1:])


def test_the_flags_are_those_of_the_commands():
    page = runpy.run_path(str(DOCS / "make_reference.py"))["page"]()
    assert (DOCS / "flags.md").read_text() == page, "Run `make reference`."


KEYS = sections("json.md")
# Each section's type, and the keys whose contents another section describes.
STRUCTS = {
    "Result": (Result, "machine worker_machines resources script"),
    "Machine": (Machine, ""),
    "Resources": (Resources, ""),
    "Monitor sample": (Sample, ""),
    "Diagnosis of a script": (Script, ""),
    "Diagnosis of a configuration": (Diagnosis, "batch warnings ranks"),
    "Hardware report": (HardwareReport, "machine warnings error"),
    "Comparison of hardware": (HardwareComparison, ""),
    "Estimate": (Estimates, "warnings"),
}


def named_keys(text):
    return set(re.findall(r"`(\w+)`", text))


def keys_of_type(kind, closed):
    keys = {kind.tag_field} - {None} if isinstance(kind, inspect.StructType) else set()
    for field in getattr(kind, "fields", ()):
        keys |= {field.encode_name} | (set() if field.name in closed else keys_of_type(field.type, closed))
    inner = [*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "value_type", None)]
    return keys.union(*(keys_of_type(part, closed) for part in inner if part))


def keys_of_value(value, closed=()):
    if isinstance(value, dict):
        return set(value).union(*(keys_of_value(part, closed) for key, part in value.items() if key not in closed))
    return set().union(*(keys_of_value(part, closed) for part in value)) if isinstance(value, list) else set()


def printed(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def copied(source, folder, **changes):
    """Copy runs under new ids, as if another machine had made them."""
    shutil.copytree(source, folder)
    for file in folder.glob("*/result.json"):
        result = json.loads(file.read_text())
        result["machine"] |= changes
        file.write_text(json.dumps(result | {key: f"{result[key]}{folder.name}" for key in ("id", "group")}))
    return folder


@pytest.mark.parametrize("title", STRUCTS)
def test_the_keys_of_a_stored_record(title):
    kind, closed = STRUCTS[title]
    assert named_keys(KEYS[title]) == keys_of_type(msgspec.inspect.type_info(kind), closed.split())


def test_the_keys_of_compare(tmp_path):
    a, b = copied(RUNS / "torch-mlp", tmp_path / "a"), copied(RUNS / "torch-mlp", tmp_path / "b", cores=99)
    paired = {field.name for kind in (PairedAucs, AucChange) for field in dataclasses.fields(kind)} | {"scope"}
    assert named_keys(KEYS["Comparison of runs"]) == keys_of_value(printed("compare", a, b)) | paired


def test_the_keys_of_check(tmp_path):
    runs = copied(RUNS / "sweep", tmp_path / "runs")
    (runs / "damaged").mkdir()
    (runs / "damaged/result.json").write_text("{")
    [checked] = printed("check", "--runs-dir", runs)
    marked = printed("check", "--runs-dir", runs, "--retire", checked["series"][0]["id"])
    shared = {"code", "kind", "a", "b"}  # of warnings and differences, which the other tests cover
    assert named_keys(KEYS["Check"]) == keys_of_value([checked, marked], ["marks"]) | shared


def test_the_keys_of_compared_machines(tmp_path):
    lines = printed("report", *(copied(RUNS / "sweep", tmp_path / host, host=host) for host in "ab"))
    assert named_keys(KEYS["Machine comparison"]) == {"machine_comparison", *lines[0]["machine_comparison"]}


def keys_in_row(command):
    [row] = [line for line in KEYS["Other commands"].splitlines() if line.startswith(f"| {command} ")]
    return named_keys(row) | {"format"}


def test_the_keys_of_the_small_commands(tmp_path, short_text):
    [known] = printed("list")
    assert keys_in_row("list") == {*known, *known["datasets"]["mnist"]}
    prepared = printed("download", "--dataset", "text", "--data-dir", short_text)
    assert keys_in_row("download") == keys_of_value(prepared, ["examples", "tokens", "warnings"])
    runs = copied(RUNS / "torch-mlp", tmp_path / "runs")
    assert keys_in_row("prune") == keys_of_value(printed("prune", "--runs-dir", runs, "--keep", 0, "--dry-run"))


@pytest.mark.worker
def test_the_keys_of_the_commands_that_load_an_engine():
    found = printed("doctor", "--engine", "torch", "--gpus", "cpu")
    assert keys_in_row("doctor") == keys_of_value(found, ["machine"])
    plan = printed("sweep", "--engine", "torch", "--seconds", 1, "--dry-run")
    assert keys_in_row("sweep") == keys_of_value(plan, ["flags", "cell"])


def test_the_gauges():
    done = CliRunner().invoke(main, ["check", "--runs-dir", str(RUNS / "sweep"), "--format", "prometheus"])
    assert named_keys(KEYS["Prometheus gauges"]) == set(re.findall(r"# TYPE gpubench_(\w+)", done.stdout))


@pytest.mark.parametrize(
    "command", [["compare", RUNS / "sweep", RUNS / "sweep"], ["check", "--runs-dir", RUNS / "sweep"]]
)
def test_the_csv_columns(command):
    done = CliRunner().invoke(main, [*map(str, command), "--format", "csv"])
    [row] = [line for line in KEYS["CSV columns"].splitlines() if line.startswith(f"| {command[0]} ")]
    assert re.findall(r"`(\w+)`", row) == done.stdout.splitlines()[0].split(",")


def test_the_exit_codes():
    defined = {str(value) for name, value in vars(errors).items() if name.startswith("EXIT_")}
    assert set(re.findall(r"^\| (\d+) \|", sections("codes.md")["Exit codes"], re.M)) == {"0", *defined}


# Codes are plain strings, so they are found by their look: hyphenated words, or the first argument of these calls.
CODE_FIRST = {"Notice", "Cause", "Finding", "Failure", "warn", "_change"}
HYPHENATED = r"[a-z]+(-[a-z]+)+"
NOT_CODES = """
    between-sockets binary-cross-entropy built-in burn-in by-type card-watch cross-entropy github-action-benchmark
    gpubench-batches gpubench-runs host-bridge keras-nightly like-runs low-power mac-roman no-library not-loaded
    nvidia-cublas nvidia-cuda-runtime nvidia-fabricmanager one-device pad-crop pcie-switch pcie-switches per-replica
    reduce-overhead scikit-learn similar-runs speed-up start-up tensorflow-cpu tf-nightly tiny-shakespeare warm-up
    would-delete
"""
# Codes that the source puts together, each with its fixed part.
COMPOSED = {
    "duplicate-test-text": "duplicate-",
    "duplicate-valid-text": "duplicate-",
    "loose-images-PART": "loose-images-",
    "evaluation-less-often": "-less-often",
    "checkpoint-less-often": "-less-often",
    "tensorflow-broken": "-broken",
    "torch-broken": "-broken",
    "xla-compiler-files": "-compiler-files",
}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_the_codes_are_those_of_the_source():
    nodes = [node for file in (ROOT / "gpubench").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    texts = {node.value for node in nodes if is_text(node)}
    found = {text for text in texts if re.fullmatch(HYPHENATED, text)}
    for call in (node for node in nodes if isinstance(node, ast.Call) and node.args and is_text(node.args[0])):
        if ast.unparse(call.func).split(".")[-1] in CODE_FIRST and call.args[0].value.isalpha():
            found.add(call.args[0].value)
    [known] = printed("list")
    names = {*known["datasets"], *known["models"], *known["presets"], *NOT_CODES.split()}
    documented = set(re.findall(r"`(\w[\w-]*)`", (DOCS / "codes.md").read_text()))
    assert sorted(found - names - documented) == [], "Add these to docs/codes.md, or to NOT_CODES."
    assert sorted(code for code in documented if COMPOSED.get(code, code) not in texts) == [], "These are gone."
