"""What users type is read as they meant it, or refused in one line; hints can be pasted."""

import io
import os
import re
import shlex

import pytest
from rich.console import Console

from gpubench.analysis.advice import for_communication
from gpubench.cli.run_and_print import Terminal
from gpubench.models import custom
from gpubench.planning.from_stored_run import trained_run
from gpubench.report.terminal.console import wrapped
from gpubench.result import WEIGHTS_FILE
from gpubench.storage import folders
from tests.analysis.test_bottleneck import job_facts
from tests.made_up import made_up_result
from tests.nights import gpubench, night, steady, store

LATIN = os.fsdecode(b"caf\xe9")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "has", "lacks"),
    [
        ("trian", "Did you mean 'train'?", "Choose"),
        ("xyzzy", "Choose from: check, compare", "Did you mean"),
        ("train --model resnet5o", "Did you mean 'resnet50'?", "Choose"),
        ("train --model bert-base", "hf:bert-base", "Did you mean"),
        ("train --model google/vit-base", "hf:google/vit-base", "Did you mean"),
    ],
)
def test_an_unknown_name_gets_a_fitting_suggestion(words, has, lacks):
    outcome = gpubench(*words.split())
    assert outcome.exit_code == 2 and has in outcome.stderr and lacks not in outcome.stderr


def hint_in(text):
    return shlex.split(re.search(r"`(.+?)`", text)[1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("synthetic --batch-size 1,024", "no comma"),
        ("synthetic --batch-size 1e12", "at most"),
        ("train --epochs 1e308", "at most"),
        ("train --steps 1e30", "at most"),
        ("synthetic --intra-op-threads 1000000", "at most"),
        ("synthetic --model cifar-resnet6002", "at most 1202"),
        ("train --config ~no-such-user", "~no-such-user"),
        ("sweep --suite ~no-such-user", "~no-such-user"),
        ("eval --runs-dir ~no-such-user", "~no-such-user"),
        ("eval ~no-such-user", "~no-such-user"),
        ("train --model ~no-such-user.py", "~no-such-user"),
        (f"train --tag {LATIN}", r"caf\xe9"),
        (f"synthetic --runs-dir {LATIN}", r"caf\xe9"),
        (f"sweep --tag {LATIN}", r"caf\xe9"),
        (f"eval --predictions {LATIN}.csv", r"caf\xe9"),
        (f"train --config {'x' * 300}", "xxx"),
        ("report -o x.pdf", ".html"),
    ],
    ids=ascii,
)
def test_a_bad_value_gets_one_line_and_leaves_nothing_behind(tmp_path, line, cause):
    outcome = gpubench(*line.split())
    assert outcome.exit_code == 2
    [message] = outcome.stderr.splitlines()
    assert cause in message
    assert not list(tmp_path.iterdir())
    assert not folders.runs_dir().exists()


def test_a_fault_of_our_own_is_one_line_too(monkeypatch):
    monkeypatch.setattr("gpubench.storage.toml.shipped", lambda: {}["presets"])
    outcome = gpubench("list")
    [message] = outcome.stderr.splitlines()
    assert outcome.exit_code == 1
    assert "KeyError: 'presets' (test_typed_values.py, line" in message


@pytest.mark.parametrize("options", ["-o x.txt", "-o x", "-o report.2026-01-01", "-o x.pdf --format table"])
def test_a_table_is_written_to_a_name_that_promises_nothing_else(tmp_path, options):
    store(folders.runs_dir(), steady(2))
    assert gpubench("report", *options.split()).exit_code == 0
    assert (tmp_path / options.split()[1]).read_text().startswith("History")


def test_hints_survive_a_shell(tmp_path, capsys):
    [folder] = store(tmp_path / "Ann's $runs", [night(0, mode="train", status="interrupted")])
    resume = ["gpubench", "train", "--resume", str(folder)]
    Terminal(as_json=False, quiet=True).finished(
        made_up_result(mode="train", status="interrupted", run_dir=str(folder))
    )
    assert hint_in(capsys.readouterr().err) == resume
    assert hint_in(gpubench("eval", folder).stderr) == resume
    choice = ["--tag", "a b", "--runs-dir", str(tmp_path / "my runs")]
    assert hint_in(gpubench("eval", *choice).stderr) == ["gpubench", "train", *choice]


@pytest.mark.parametrize("name", ["net.py:build", "net.py", "./sub/../net.py"])
def test_eval_finds_ones_own_model_by_any_spelling_of_its_path(tmp_path, name):
    (tmp_path / "sub").mkdir()
    (tmp_path / "net.py").write_text("def build(shape, classes): ...")
    model = custom.parse("net.py:build")
    mine = night(0, mode="train", config={"model": str(model)}, workload={"model": model.identity()})
    for folder in store(folders.runs_dir(), [mine, night(1, mode="train")]):
        (folder / WEIGHTS_FILE).touch()
    assert trained_run(None, {"model": name}).id == mine.id


@pytest.mark.parametrize(("gpus", "offered"), [(2, True), (3, False), (4, True)])
def test_a_hierarchical_sum_is_advised_only_for_an_even_count(gpus, offered):
    assert ("--all-reduce hierarchical" in [one.flags for one in for_communication(job_facts(gpus, "gpu"))]) == offered


def test_a_warning_breaks_between_words_on_a_terminal_and_never_inside_a_command():
    text = "The rate drifted downwards. Try `gpubench doctor --gpus 1` again."
    terminal, log = (Console(file=io.StringIO(), width=20, force_terminal=on) for on in (True, False))
    assert wrapped(terminal, text) == "The rate drifted\ndownwards. Try\n`gpubench doctor --gpus 1`\nagain."
    assert wrapped(log, text) == text
