"""Sections for a watched script: the parts of its step, its costliest lines, its ranks, the verdict and advice."""

import os

from gpubench.report import style
from gpubench.report.style import Section
from gpubench.script_result import Line, Script

_PART_NAMES = {"other": "The script's own Python", "checkpoint": "Checkpoints", "input": "Waiting for input"}


def script_sections(script: Script) -> list[Section]:
    """Return the sections in reading order, which ends with what to do."""
    changes = [(style.multiple(change.max_gain), change.reason) for change in script.suggestions]
    return [
        _parts(script),
        _lines(script),
        *([_ranks(script)] if len(script.ranks) > 1 else []),
        Section(f"Verdict: {script.verdict}", notes=[script.reason] if script.reason else []),
        Section("Try", changes, ("Most to gain", "Change")),
    ]


def _parts(script: Script) -> Section:
    step = script.step_seconds or 0
    rows = [
        (_PART_NAMES.get(part, part.capitalize()), style.duration(share * step), style.percent(share, digits=0))
        for part, share in script.shares.items()
        if share >= 0.005
    ]
    of_rank = "" if script.slowest_rank is None else f" on rank {script.slowest_rank}"
    return Section(f"One step{of_rank}: {style.duration(step)}", rows, ("", "Time", "Share"))


def _lines(script: Script) -> Section:
    folders = [os.path.dirname(line.file) for line in script.lines]  # noqa: PTH120
    root = os.path.commonpath(folders) if folders and all(map(os.path.isabs, folders)) else ""
    rows = [
        (line.place.removeprefix(root + os.sep), line.function, _during(line), style.percent(line.share, digits=0))
        for line in script.lines
    ]
    notes = [f"Files are in {root}."] if root else []
    return Section("Your lines", rows, ("Line", "Function", "Part", "Share"), notes)


def _during(line: Line) -> str:
    if line.waits_for_gpu:
        return "waits for the GPU"
    return "input, in a worker" if line.in_loader_worker else line.part


def _ranks(script: Script) -> Section:
    parts = [part for part in script.shares if any(rank.shares.get(part, 0) >= 0.005 for rank in script.ranks)]
    rows = [
        (
            f"{rank.rank} (slowest)" if rank.rank == script.slowest_rank else str(rank.rank),
            *(style.percent(rank.shares.get(part), digits=0) for part in parts),
        )
        for rank in script.ranks
    ]
    return Section("Ranks", rows, ("Rank", *map(str.capitalize, parts)))
