"""Completion as a shell asks for it, and the opening of each command's help."""

import importlib
import os
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from gpubench.cli.help import EXAMPLES, MOST_NEEDED
from gpubench.cli.main import COMMANDS, main
from gpubench.storage import folders

RUN = "20260101-020000-cnn-0001"


def command_of(name):
    return importlib.import_module(f"gpubench.cli.commands.{name}").command


def request(line):
    words = f"gpubench {line}"
    return {"_GPUBENCH_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}


def completed(line):
    output = CliRunner().invoke(main, env=request(line), catch_exceptions=False).stdout
    return [item.removeprefix("plain,") for item in output.split()]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("s", ["synthetic", "sweep"]),
        ("train --no-co", ["--no-compile"]),
        ("compare --st", ["--strict"]),
        ("report --format m", ["markdown"]),
        ("train --engine t", ["tensorflow", "torch"]),
        ("train --model resnet5", ["resnet50"]),
        ("download --dataset mn", ["mnist"]),
        ("synthetic --config mnist-", ["mnist-cnn", "mnist-mlp"]),
        ("sweep --precision fp32,b", ["fp32,bf16"]),
        ("sweep --suite sm", ["smoke"]),
        ("eval 2026", [RUN]),
        ("compare latest 2026", [RUN]),
        ("report la", ["latest", "latest~1"]),
        ("train --resume 2026", [RUN]),
        ("report --runs-dir absent 2026", ["file,2026"]),
        ("train --config ./mi", ["file,./mi"]),
    ],
)
def test_commands_flags_and_values_are_completed(line, words):
    (folders.runs_dir() / RUN).mkdir(parents=True)
    assert completed(line) == words


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_gets_its_script(shell):
    assert f"{shell}_complete" in CliRunner().invoke(main, env={"_GPUBENCH_COMPLETE": f"{shell}_source"}).stdout


def test_completion_imports_nothing_heavy():
    lines = ["", *(f"{name} --" for name in COMMANDS), *(f"train --{n} " for n in ("model", "dataset", "config"))]
    script = f"""
import contextlib, os, sys
from gpubench.cli.main import main
for request in {list(map(request, lines))!r}:
    os.environ.update(request)
    with contextlib.suppress(SystemExit):
        main(prog_name="gpubench")
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ, check=True)
    assert "plain,mnist-cnn" in done.stdout
    assert not {"numpy", "rich", "psutil", "filelock", "gpubench.planning"} & set(done.stderr.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_examples_that_parse_and_lists_each_flag_once(name):
    command, examples = command_of(name), EXAMPLES[name]
    text = CliRunner().invoke(main, [name, "--help-all"], catch_exceptions=False).stdout
    assert [line for line in text.splitlines() if line.endswith(":") and line[0] != " "][:2] == [
        "Examples:",
        "Most needed:" if name in MOST_NEEDED else "Options:",
    ]
    assert 2 <= len(examples) <= 3
    for example in examples:
        command.make_context(name, shlex.split(example))
    flags = [param.opts[0] for param in command.params if isinstance(param, click.Option) and not param.hidden]
    assert set(MOST_NEEDED.get(name, "").split()) <= set(flags)
    listed = [word.rstrip(",") for line in text.splitlines() if line.startswith("  -") for word in line.split()[:2]]
    assert [flag for flag in flags if listed.count(flag) != 1] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_and_says_where_the_other_flags_are(name):
    brief, whole = (CliRunner().invoke(main, [name, flag], terminal_width=78).stdout for flag in ("-h", "--help-all"))
    assert len(brief.splitlines()) <= 36
    assert brief == whole or f"gpubench {name} --help-all" in brief
