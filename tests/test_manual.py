"""Run the manual's main examples, shortened. Parse all its other commands, and check that its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from gpubench.cli.main import main
from gpubench.config import SETTINGS
from gpubench.storage.toml import shipped

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
SHORTER = {
    r"--seconds \d+": "--seconds 0.3",
    r"--burn-in \w+": "--burn-in 1s",
    r"--repeats \d+": "--repeats 1",
    r"(--config [\w-]+),\S+": r"\1",
    r"in base head [\w ]+;": "in base head head;",
}
# By page and heading: what the page shows, and even a short run on a busy machine prints.
SHOWN = {
    ("hardware", "Check a new server"): "Burn-in",
    ("reports", "Compare machines"): "Cost of a million examples",
    ("compare", "Gate a pull request"): "B against the baseline A",
    ("nightly", "Watch a machine"): "Alarm at",
    ("diagnose", "Diagnose your script"): "Waiting for input",
}


def move_to_host(folder, host):
    for file in folder.glob("*/result.json"):
        result = json.loads(file.read_text())
        result["machine"]["host"] = host
        file.write_text(json.dumps(result))


@pytest.mark.worker
@pytest.mark.parametrize(("page", "title"), SHOWN)
def test_walkthrough(page, title, tmp_path):
    text = (ROOT / f"docs/{page}.md").read_text().split(f"\n## {title}\n")[1].split("\n\n## ")[0]
    printed = ""
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    for host, command in re.findall(r"^(\w*)\$ (.*)", text, re.M):
        for long, short in SHORTER.items():
            command = re.sub(long, short, command)
        done = subprocess.run(["bash", "-ec", command], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode in ((0, 3) if " compare " in command else (0,)), command + done.stdout + done.stderr
        printed += done.stdout
        if host:
            move_to_host(tmp_path / host, host)
    assert SHOWN[page, title] in printed
    assert SHOWN[page, title] in text


FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
CONTEXT = click.Context(main)
COMMANDS = {name: main.get_command(CONTEXT, name) for name in main.list_commands(CONTEXT)}
each_page = pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)


def inline_code(page):
    return re.findall(r"`([^`]+)`", FENCED.sub("", page.read_text()))


def shell_lines(page):
    yield from inline_code(page)
    for language, code in FENCED.findall(page.read_text()):
        if language == "console":
            yield from re.findall(r"^\w*\$ (.*)", code, re.M)
        elif language in ("sh", "yaml", "crontab"):
            yield from code.replace("\\\n", "").splitlines()


def commands_in(page):
    """Yield the words after each `gpubench`, up to the end of that command."""
    for line in shell_lines(page):
        for words in re.findall(r"(?:^|[ /])gpubench\"? +([a-z][^;|&#)]*)", line):
            yield shlex.split(words)


@each_page
def test_every_command_parses(page):
    for name, *words in commands_in(page):
        assert name in COMMANDS
        arguments = [word for word in words if not word.startswith("--help")]
        given = COMMANDS[name].make_context(name, list(arguments), CONTEXT).params  # parses, and runs nothing
        for key in (key for key, setting in SETTINGS.items() if setting.choices and given.get(key)):
            assert set(given[key].split(",")) <= set(map(str, SETTINGS[key].choices)), arguments
        if given.get("config") and not given["config"].endswith(".toml"):
            assert set(given["config"].split(",")) <= set(shipped()), arguments


def test_commands_are_found_wherever_they_stand():
    assert {"sweep", "check", "prune", "synthetic"} <= {words[0] for words in commands_in(ROOT / "docs/nightly.md")}
    assert len(list(commands_in(ROOT / "README.md"))) >= 10


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "performance"], ids=lambda page: page.name)
def test_every_flag_in_the_prose_exists(page):
    """The page on performance is left out, because it names the flags of the scripts in benchmarks/."""
    params = [param for command in COMMANDS.values() for param in command.get_params(CONTEXT)]
    known = {flag for param in params for flag in (*param.opts, *param.secondary_opts)} | {"--shm-size"}  # Docker's
    ours = [code for code in inline_code(page) if code.startswith("--") or code.split()[0] in COMMANDS]
    assert set(re.findall(r"--\w[\w-]*", " ".join(ours))) <= known


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"(?:\]\(|src=\")(?!http)([^)#\"]*)#?([^)\"]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 24_000
