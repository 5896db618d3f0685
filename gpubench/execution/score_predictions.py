"""Score any framework's ChestX-ray14 predictions against the label table: no images, no TensorFlow."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpubench.config import RunConfig, flag
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.xray import labels as xray_labels
from gpubench.datasets.xray import splits as xray_splits
from gpubench.datasets.xray.labels import FINDINGS, Labels
from gpubench.errors import DataError, UsageError
from gpubench.execution.prepare import data_request
from gpubench.planning.plan import chosen_folders
from gpubench.planning.presets import checked
from gpubench.result import DataInfo, Examples, Notice, Quality, Result, Times, Workload
from gpubench.scoring.by_task import gates, save_roc
from gpubench.scoring.classification.predictions import Predictions, read_predictions
from gpubench.scoring.classification.quality import chance_notice, roc_curves, score
from gpubench.scoring.classification.scored import ScoredExamples, save_scored
from gpubench.storage.progress import silent
from gpubench.storage.runs.ids import new_group, new_run_id, now
from gpubench.storage.runs.results import save_result
from gpubench.system.gpus import Inventory
from gpubench.system.machine import describe

WHOLE_FILE = "file"  # Quality.split when no part was asked for
# Yes-or-no predictions with this AUC are taken to be the labels: published models reach about 0.85. It is under 1
# because editions of the label table differ in a few images.
_LABELS_AUC = 0.95
_APPLIES = ("dataset", "data_dir", "cache_dir", "runs_dir", "split", "split_scheme", "min_auc", "tag")


def _settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"dataset": "chestxray", **checked(flags)}
    if settings["dataset"] != "chestxray":
        raise UsageError(f"--predictions is scored against chestxray's label table, not {settings['dataset']}.")
    if unused := [name for name in settings if name not in _APPLIES]:
        raise UsageError(f"{flag(unused[0])} does not apply to --predictions, which runs no model.")
    return settings | chosen_folders(settings)


def score_predictions(file: Path, flags: Mapping[str, Any]) -> Result:
    """Score all of the file's rows, or those in the part that --split names, and store the result as a run."""
    settings, started_at, began = _settings(flags), now(), time.monotonic()
    config = RunConfig(mode="score", **settings)
    run_dir = Path(config.runs_dir, new_run_id(f"score-{file.stem}"))
    data, quality, warnings = _score(file, data_request(config, silent), settings.get("split"), run_dir)
    seconds = time.monotonic() - began
    result = Result(
        id=run_dir.name,
        group=new_group(),
        tag=config.tag,
        started_at=started_at,
        run_dir=str(run_dir),
        mode="score",
        status="ok",
        warnings=warnings,
        config={"mode": "score", **settings, "predictions": str(file)},
        workload=Workload(mode="score", dataset=config.dataset, fingerprint=data.fingerprint),
        machine=describe(Inventory(), os.environ),
        data=data,
        time=Times(eval_seconds=seconds, wall_seconds=seconds),
        quality=quality,
        gates=gates(quality, config),
    )
    save_result(result)
    return result


def _score(
    file: Path, request: DataRequest, split: str | None, run_dir: Path
) -> tuple[DataInfo, Quality, list[Notice]]:
    """Return what was scored, how well, and any warnings. Write the ROC curves and the examples to `run_dir`."""
    table = xray_labels.find_table(request)
    listed = xray_labels.read_labels(table)
    predictions = read_predictions(file, listed.names, FINDINGS, key=xray_labels.image_key)
    sizes: dict[str, int] = {}
    warnings: list[Notice] = []
    if split is not None:
        parts, _ = xray_splits.split(listed, xray_splits.list_files(table.parent, request.split_scheme))
        sizes = {name: len(part.keys) for name, part in parts.items()}
        wanted = set(parts[split].keys) if split in parts else set()
        predictions, warnings = _restrict_to(predictions, listed, wanted, f"the {split} part", file)
    elif request.split_scheme != "patient":
        warnings = [Notice("scheme-unused", "Every row was scored: --split-scheme selects nothing without --split.")]
    labels, scores = listed.take(predictions.places), predictions.scores
    quality = score(
        scores,
        labels.findings,
        FINDINGS,
        split=split or WHOLE_FILE,
        split_examples=sizes.get(split or "", len(scores)),
        groups=labels.patients,
        logits=predictions.logits,
    )
    _refuse_labels(file, quality, scores)
    data = DataInfo(
        name=xray_labels.NAME,
        fingerprint=labels.digest().hex()[:16],
        examples=Examples(**sizes),
        subset=len(listed.keys) < xray_labels.FULL_IMAGES,
        multi_label=True,
        classes=list(FINDINGS),
    )
    save_roc(run_dir, roc_curves(scores, labels.findings, FINDINGS))
    save_scored(run_dir, ScoredExamples(np.array(labels.names), scores, labels.findings, labels.patients))
    return data, quality, [*warnings, *_warnings(quality, scores)]


def _restrict_to(
    predictions: Predictions, listed: Labels, wanted: set[str], part: str, file: Path
) -> tuple[Predictions, list[Notice]]:
    """Return the predictions for the `wanted` images, with warnings about extra or missing rows."""
    inside = np.array([listed.keys[place] in wanted for place in predictions.places])
    count, warnings = int(inside.sum()), []
    way_out = "Leave out --split to score every row."
    if not count:
        raise DataError(f"None of the {len(inside):,} rows of {file} is in {part} of this --split-scheme. {way_out}")
    if count < len(inside):
        warnings.append(Notice("outside-split", f"Only {count:,} of {len(inside):,} rows are in {part}. {way_out}"))
    if count < len(wanted):
        warnings.append(Notice("partial-score", f"The file has {count:,} of the {len(wanted):,} images of {part}."))
    return Predictions(predictions.places[inside], predictions.scores[inside], predictions.logits), warnings


def _refuse_labels(file: Path, quality: Quality, scores: np.ndarray) -> None:
    """Refuse a file whose scored columns, all or some, are the true labels."""
    values = np.unique(scores)
    if len(values) <= 2 and (quality.mean_auc or 0) < _LABELS_AUC:
        return  # a model's decisions, which may well be all right for a rare finding
    is_hard = np.isin(scores.T, values if len(values) <= 2 else (0, 1))  # also -1 and 1, or smoothed labels
    classes = zip(quality.classes, is_hard, strict=True)
    copied = [each.name for each, hard in classes if hard.all() and (each.auc or 0) >= _LABELS_AUC]
    if copied:
        raise DataError(
            f"{file} gives labels in place of predictions. Its columns for {', '.join(copied)} hold two values that "
            "agree with the label table. Save the model's scores before any threshold, and title them like prob_Mass."
        )


def _warnings(quality: Quality, scores: np.ndarray) -> Iterator[Notice]:
    if notice := chance_notice(quality):
        yield notice
    if quality.loss is None:
        yield Notice("no-loss", "Scores outside 0 to 1 give no loss. If they are logits, title them like logit_Mass.")
    if np.isin(scores, (0, 1)).all():
        yield Notice("hard-predictions", "Every score is 0 or 1, and an AUC needs the scores behind such decisions.")
