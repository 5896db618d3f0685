"""Turn lists of settings, from flags or a suite file, into the cells of a sweep."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpubench.analysis.sweep.cells import CARD, NAME, cell_key
from gpubench.config import SETTINGS, Is, check_setting, flag, settings_where
from gpubench.errors import UsageError, unknown_name
from gpubench.execution.sweep.state import LARGEST, SweepCell
from gpubench.planning.engine_choice import applies
from gpubench.storage.folders import user_path
from gpubench.storage.toml import read_toml, shipped

MODES = ("synthetic", "train")
DEFAULT_REPEATS = 3
MAX_CELLS = 1000

Table = dict[str, list[Any]]  # each setting's values; one with several is an axis

# A comma in these is part of the value. A suite can still list several.
_NEVER_SPLIT = (NAME, "gpu_ids", "tag", *settings_where(Is.FOLDER))
_MAY_BE_PATHS = settings_where(Is.SOURCE)
_NEVER_AXES = (NAME, "repeats", "runs_dir")
# Giving one setting of a group overrides the whole group in the table below.
_ALTERNATIVES = (settings_where(Is.LENGTH), ("batch_size", "global_batch_size"), ("gpus", "gpu_ids"))
_LARGEST_STEP = 16  # the largest factor between two values that makes 64,128 a list rather than one number


def parse_table(settings: Mapping[str, Any], where: str | None = None) -> Table:
    """Return each setting's checked values. `where` names the file that they came from, and is None for flags."""
    table = {}
    for name, given in settings.items():
        label = f"{where}: {name}" if where else flag(name)
        _check_commas(name, given, label)
        values = list(dict.fromkeys(_checked(name, item, where) for item in _items(name, given)))
        if not values or "" in values:
            raise UsageError(f"{label} has an empty value in {given!r}. Give one, or leave the setting out.")
        if name in _NEVER_AXES and len(values) > 1:
            raise UsageError(f"{label} takes one value, not {given!r}.")
        if name in SETTINGS and not set(MODES) & set(SETTINGS[name].modes):
            raise UsageError(f"{label} belongs in a preset. Put it in one, and name that as `config`.")
        table[name] = values
    return table


def _check_commas(name: str, given: Any, label: str) -> None:
    """Refuse a list of numbers in which a comma may be a decimal mark or a thousands separator: 0,01 or 1,536.

    Three digits after a comma make a list if both values are of like size (96,192) or powers of two (1,128), unless
    the whole is a power of two (65,536).
    """
    if not isinstance(given, str) or name not in SETTINGS or SETTINGS[name].kind not in (int, float):
        return
    for head, tail in re.findall(r"(?<![^, ])([0-9]{1,3}),(?=(0[0-9]+|[0-9]{3}(?![^, ])))", given):
        low, high = sorted((int(head), int(tail)))
        is_list = low == 0 or high <= _LARGEST_STEP * low or low.bit_count() == high.bit_count() == 1
        if tail.startswith("0") or not is_list or (low and int(head + tail).bit_count() == 1):
            raise UsageError(
                f"{label} {given} is ambiguous, as a comma separates a sweep's values. Write one number without it, "
                f"as in 1536 or 0.01; for two, put a space after the comma: '{head}, {tail}'."
            )


def _items(name: str, given: Any) -> list[Any]:
    if isinstance(given, list):
        one_choice = name == "gpu_ids" and given and all(isinstance(item, int) for item in given)
        return [",".join(map(str, given))] if one_choice else given
    if not isinstance(given, str) or name in _NEVER_SPLIT:
        return [given]
    if name in _MAY_BE_PATHS and any(os.path.lexists(user_path(path)) for path in (given, given.rsplit(":", 1)[0])):
        return [given]
    return [item.strip() for item in given.split(",")]


def _checked(name: str, value: Any, where: str | None) -> Any:
    word = str(value).strip().lower()
    if name == NAME:
        return str(value)
    if name == "mode":
        if word not in MODES:
            raise UsageError(f"{where or '--mode'}: {unknown_name('mode', str(value), MODES)}")
        return word
    if name == "batch_size" and word == LARGEST:
        return LARGEST
    checked = check_setting(name, value, where)
    return {"0": "cpu", "-1": "all"}.get(word, word) if name == "gpus" else checked


def read_suite(reference: str) -> list[Table]:
    """Return the [[sweep]] tables of a shipped suite or a file, each merged with the file's top-level settings."""
    path = shipped("suites").get(reference, user_path(reference))
    if not path.suffix and len(path.parts) == 1 and not path.is_file():
        raise unknown_name("suite", reference, shipped("suites"))
    shared = read_toml(path)
    parts = shared.pop("sweep", [])
    parts = [parts] if isinstance(parts, dict) else parts
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise UsageError(f"{path}: `sweep` must be tables of settings. Start each with [[sweep]].")
    if not shared and not parts:
        raise UsageError(f"{path} has no settings. A suite lists them at its top, or under [[sweep]].")
    below = parse_table(shared, str(path))
    tables = [overlay(below, parse_table(part, f"{path}, sweep {i}")) for i, part in enumerate(parts, 1)]
    if len(tables) > 1:
        tables = [{NAME: [f"sweep {i}"], **table} for i, table in enumerate(tables, 1)]
        names = [table[NAME][0] for table in tables]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"{path}: two sweeps are named {twice!r}. Give each its own name.")
    return tables or [below]


def overlay(below: Table, above: Table) -> Table:
    """Merge two tables. `above` wins."""
    replaced = {name for group in _ALTERNATIVES if above.keys() & set(group) for name in group}
    return {**{name: values for name, values in below.items() if name not in replaced}, **above}


def unused_settings(tables: Sequence[Table]) -> list[str]:
    """Return the settings that apply to no cell's mode. Raise if one of them is an axis or a quality gate."""
    modes = [(table, mode) for table in tables for mode in table.get("mode", MODES[:1])]
    used = {name for table, mode in modes for name in table if _applies(name, mode)}
    unused = {name: values for table in tables for name, values in table.items() if name not in used}
    for name, values in unused.items():
        if len(values) > 1 or name in settings_where(Is.GATE):
            raise UsageError(f"{flag(name)} means nothing to a synthetic run. Add --mode train.")
    return list(unused)


def _applies(name: str, mode: str) -> bool:
    return name not in SETTINGS or mode in SETTINGS[name].modes


def expand(tables: Sequence[Table]) -> list[SweepCell]:
    """Return a cell for each combination of each table's values. The last axis varies fastest."""
    total = sum(math.prod(map(len, table.values())) for table in tables)
    if total > MAX_CELLS:
        raise UsageError(f"These lists make {total:,} cells; the limit is {MAX_CELLS:,}. Split the sweep.")
    return list({cell_key(cell.axes): cell for table in tables for cell in _cells(table)}.values())


def _cells(table: Table) -> Iterator[SweepCell]:
    if "cpu_replicas" in table and not table.keys() & {"gpus", "gpu_ids", CARD}:
        table = {**table, "gpus": ["cpu"]}  # otherwise the cell with one replica would run on the GPUs
    table = {name: table[name] for name in (NAME, "mode") if name in table} | table
    axes = [name for name, values in table.items() if len(values) > 1 or name in (NAME, CARD)]
    for values in itertools.product(*table.values()):
        chosen = dict(zip(table, values, strict=True))
        mode = chosen.get("mode", MODES[0])
        chosen = {name: value for name, value in chosen.items() if _applies(name, mode)}
        if "engine" in axes:  # a setting of one engine is left out of the other's cells
            chosen = {name: value for name, value in chosen.items() if applies(name, chosen["engine"])}
        if "gpus" in axes and "cpu" in table["gpus"] and chosen["gpus"] != "cpu":
            chosen.pop("cpu_replicas", None)  # it applies only to the CPU's cells
        flags = {"repeats": DEFAULT_REPEATS} | {name: chosen[name] for name in chosen if name in SETTINGS}
        if CARD in chosen:
            flags["gpu_ids"] = chosen[CARD]
        yield SweepCell(mode=mode, axes={name: chosen[name] for name in axes if name in chosen}, flags=flags)
