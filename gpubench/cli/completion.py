"""Complete flags and their values in a shell. This runs at each press of Tab, so it imports little and reads no run."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from gpubench.config import SETTINGS, Is, settings_where
from gpubench.errors import UsageError
from gpubench.storage.folders import runs_dir
from gpubench.storage.toml import shipped

_RUN_NAMES = ("run", "resume", "targets", "a", "b")
_PATHS = (*settings_where(Is.FOLDER | Is.SOURCE), *_RUN_NAMES, "suite", "predictions", "output", "samples", "folder")
_USUAL_DEPTHS = (18, 20, 32, 34, 50, 56, 101, 110, 152)
_WORDS = {"mode": ["synthetic", "train"], "gpus": ["auto", "all", "cpu"]}
_RUN_ID = re.compile(r"\d{8}-\d{6}-.")


def with_suggestions(command: click.Command) -> click.Command:
    """Let the command's free-text values be completed. They are parsed as before."""
    for param in command.params:
        if param.type is click.STRING:
            param.type = _Suggested()
    return command


class _Suggested(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        name = param.name or ""
        done = incomplete[: incomplete.rfind(",") + 1] if ctx.info_name == "sweep" else ""  # a list's earlier values
        words: Iterable[str] = ()
        with suppress(OSError, UsageError):  # a missing runs folder has nothing to offer
            words = _suggestions(name, ctx)
        items = [CompletionItem(done + word) for word in words if (done + word).startswith(incomplete)]
        return items or ([CompletionItem(incomplete, type="file")] if name in _PATHS else [])  # the shell lists files


def _suggestions(name: str, ctx: click.Context) -> list[str]:
    if name in _RUN_NAMES:
        runs = [] if ctx.info_name == "sweep" else _ids(ctx)
        groups = _ids(ctx, "sweeps") if ctx.info_name in ("sweep", "report", "compare") else []
        return ["latest", "latest~1", *runs, *groups]
    if name == "config":
        return [*shipped(), "latest", *_ids(ctx)]
    if name == "weights":
        return ["imagenet"] if ctx.info_name == "download" else ["none", "imagenet", "latest", *_ids(ctx)]
    if name == "dataset":
        from gpubench import datasets

        return datasets.names()
    if name == "model":
        return _models()
    if name == "suite":
        return list(shipped("suites"))
    if name in _WORDS:
        return _WORDS[name]
    setting = SETTINGS.get(name)
    return [] if setting is None else ["on", "off"] if setting.kind is bool else list(map(str, setting.choices))


def _ids(ctx: click.Context, subfolder: str = "") -> list[str]:
    """Return the names in the runs folder that are ids, newest first."""
    folder = runs_dir(typed if isinstance(typed := ctx.params.get("runs_dir"), str) else None) / subfolder
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - no Path for each of many runs
    return sorted((name.removesuffix(".json") for name in names if _RUN_ID.match(name)), reverse=True)


def _models() -> list[str]:
    from gpubench import models

    names = []
    for family in models.all_families():
        if family.check_depth is None:
            names.append(family.name)
            continue
        for depth in _USUAL_DEPTHS:
            with suppress(UsageError):
                family.check_depth(depth)
                names.append(family.name.replace("N", str(depth)))
    return names
