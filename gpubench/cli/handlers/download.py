"""Fetch, verify and prepare a data set, or pretrained weights."""

import json
import re
from pathlib import Path
from typing import Any

import click

from gpubench import datasets
from gpubench.cli.flags import given
from gpubench.config import check_setting
from gpubench.datasets.catalog.text import token_counts
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.samples import samples as choose_samples
from gpubench.errors import UsageError
from gpubench.models.pretrained import fetch_weights
from gpubench.report.style import count, print_line
from gpubench.report.terminal.console import stdout, warn
from gpubench.report.terminal.progress import ProgressDisplay
from gpubench.storage import folders
from gpubench.storage.atomic import make_folder

FORMAT = 1


def download(
    dataset: str | None, mirrors: tuple[str, ...], parts: str | None, samples: str | None,
    data_dir: str | None, cache_dir: str | None, weights: str | None, model: str | None, as_json: bool,
    quiet: bool, **settings: Any,
) -> None:  # fmt: skip
    _check_flags(dataset, weights, parts, samples)
    checked = {name: check_setting(name, value) for name, value in given(settings).items()}
    if "tokenizer" in checked and not (dataset and datasets.spec(dataset).kind == "text"):
        raise UsageError("--tokenizer is for a text. Leave it out, or use --dataset shakespeare or text.")
    cache = folders.cache_dir(cache_dir)
    archives = _parse_parts(parts)
    summary: dict[str, Any] = {"format": FORMAT, "data": None, "samples": None, "weights": None}
    with ProgressDisplay("Download", quiet) as display:
        progress = display.on_files
        if weights:  # first, to report a wrong name before a long download
            summary["weights"] = str(fetch_weights(weights, model, cache, mirrors, progress))
        if dataset:
            wants_fetch = bool(parts or (mirrors and not weights and "tokenizer" not in checked))
            local_copy = _local_copy(data_dir, wants_fetch)
            request = DataRequest(cache, local_copy, mirrors=mirrors, parts=archives, progress=progress, **checked)
            summary |= _prepare(dataset, request, samples)
    for warning in summary["data"]["warnings"] if dataset else ():
        warn(warning["message"])
    if as_json:
        click.echo(json.dumps(summary))
    elif not quiet:
        _print(summary)


def _check_flags(dataset: str | None, weights: str | None, parts: str | None, samples: str | None) -> None:
    if not dataset and (not weights or samples or parts):
        raise UsageError(f"Say what to download: --dataset with one of {', '.join(datasets.names())}; or --weights.")
    if dataset:
        datasets.spec(dataset)  # report a misspelt name before any other error
    if parts is not None and dataset != "chestxray":
        raise UsageError(f"--parts {parts}: only chestxray comes in parts. Leave it out.")
    if samples is not None:
        sheet = folders.user_path(samples)
        if sheet.suffix.lower() != ".png" or sheet.is_dir():
            raise UsageError(f"--samples must name a .png file, not {samples!r}.")
        make_folder(sheet.parent)  # report an unwritable folder before a long download


def _parse_parts(text: str | None) -> tuple[int, ...]:
    numbers: set[int] = set()
    for item in [] if text is None else text.split(","):
        span = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", item)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, 0)
        if not 1 <= first <= last:
            raise UsageError(f"--parts must be numbers from 1, such as 1,2 or 1-4, not {text!r}.")
        numbers.update(range(first, last + 1))
    return tuple(sorted(numbers))


def _local_copy(flag: str | None, wants_fetch: bool) -> Path | None:
    """Return the user's data folder, or None to download. --mirror and --parts override GPUBENCH_DATA_DIR."""
    folder = folders.data_dir(flag)
    if folder is None or not wants_fetch:
        return folder
    if flag:
        raise UsageError("--data-dir fetches nothing, so --mirror and --parts do not apply. Use one or the other.")
    warn(f"Other commands will read {folder}, not this download, until GPUBENCH_DATA_DIR is unset.")
    return None


def _prepare(name: str, request: DataRequest, samples: str | None) -> dict[str, Any]:
    """Download the data set if needed, open it, and return its part of the summary."""
    spec = datasets.spec(name)
    source = None if name == "digits" else request.data_dir  # digits comes with scikit-learn
    if source is None and spec.fetch is not None:
        spec.fetch(request)
        source = request.cache_dir / name
    dataset = spec.open(request)
    data = {
        "name": name,
        "fingerprint": dataset.fingerprint,
        "examples": {part: split.examples for part, split in dataset.splits.items()},
        "classes": dataset.classes,
        "subset": dataset.subset,
        "skipped_damaged": dataset.skipped_damaged,
        "source": source and str(source),
        "prepared": str(Path(dataset.pack or next(iter(dataset.splits.values())).index).parent),
        "credit": spec.credit or "custom",
        "warnings": [{"code": code, "message": message} for code, message in dataset.notes.items()],
    }
    if task := dataset.task:  # the files decide it, so say how they were understood
        data |= {"task": task.kind, "multi_label": task.multi_label, "outputs": task.outputs}
        if task.kind == "language":
            data |= {"tokens": token_counts(dataset), "sequence_length": task.targets.shape[0]}
    if samples:
        from gpubench.report.files.sample_sheet import write_sheet

        samples = str(sheet := folders.user_path(samples).absolute())
        write_sheet(sheet, spec.title, choose_samples(dataset, spec.pixel_max))
    return {"data": data, "samples": samples}


def _print(summary: dict[str, Any]) -> None:
    """Print the summary as plain lines, because a table would wrap the paths."""
    console, rows = stdout(), {}
    if data := summary["data"]:
        print_line(console, f"{data['name']}{' (subset)' if data['subset'] else ''} is ready", "bold")
        unit = "tokens" if "tokens" in data else "examples"
        rows[unit] = ", ".join(f"{count(number)} {part}" for part, number in data[unit].items())
        if unit == "tokens":
            rows["vocabulary"] = count(data["outputs"])
        elif data["classes"]:
            rows["labels" if data.get("multi_label") else "classes"] = count(len(data["classes"]))
        else:
            rows["outputs"] = f"{count(data['outputs'])} ({data['task']})"
        rows |= {key: data[key] for key in ("fingerprint", "source", "prepared")}
        rows["credit"] = datasets.spec(data["name"]).credit or ""
    for label, value in (rows | {key: summary[key] for key in ("samples", "weights")}).items():
        if value:
            print_line(console, f"  {label.capitalize():<13}{value}")
