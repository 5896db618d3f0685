"""Examine this machine, and print what doctor found."""

import os
from collections.abc import Sequence

import click
from rich.table import Column, Table
from rich.text import Text

from gpubench.engine_specs import ENGINES
from gpubench.errors import EXIT_USAGE, DeviceError
from gpubench.execution.probe import probe
from gpubench.planning.engine_choice import chosen_engine
from gpubench.report.files.exports import json_text
from gpubench.report.terminal.console import printable, say, stderr, stdout
from gpubench.system.doctor import Facts, Finding, examined, findings
from gpubench.system.gpus import ASK_DOCTOR, choose, discover, names
from gpubench.system.machine import describe

_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "failed": "bold red"}


def doctor(gpus: str | None, gpu_ids: str | None, engine: str | None, as_json: bool, quiet: bool) -> int:
    """Return the exit code."""
    facts = _gather("auto" if gpus is None else gpus, gpu_ids, engine, quiet)
    found = findings(facts)
    ready = all(finding.state != "failed" for finding in found)
    if as_json:
        click.echo(
            json_text(ready=ready, engine=facts.engine, gpus=facts.chosen, findings=found, machine=facts.machine)
        )
    elif shown := [finding for finding in found if not quiet or finding.state in ("warning", "failed")]:
        stdout().print(_table(shown))
        verdict = f"Ready to run on {names(facts.chosen) or 'the CPU'}." if ready else "Not ready."
        stdout().print(printable(f"\n{verdict}"))
    return 0 if ready else EXIT_USAGE


def _gather(gpus: str, gpu_ids: str | None, engine: str | None, quiet: bool) -> Facts:
    """Choose the GPUs as a run would, probe them in a worker, and return all that was learned."""
    inventory, refusal = discover(os.environ), None
    try:
        chosen, _ = choose(inventory, gpus, gpu_ids)
    except DeviceError as error:
        chosen, refusal = [], str(error).removesuffix(ASK_DOCTOR).strip()
    engine = chosen_engine(engine, maker=inventory.maker if chosen else None)
    if not quiet and stderr().is_terminal:
        say(f"Starting {ENGINES[engine].title} on {names(chosen) or 'the CPU'}...")
    probed, machine = probe(chosen, engine), describe(inventory, os.environ)
    facts = Facts(inventory, chosen, probed, machine=machine, refusal=refusal, engine=engine)
    return examined(facts, os.environ)


def _table(found: Sequence[Finding]) -> Table:
    table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for finding in found:
        text = f"{finding.seen}\nFix: {finding.fix}" if finding.fix else finding.seen
        table.add_row(Text(finding.state, _STYLES[finding.state]), finding.code, Text(printable(text)))
    return table
