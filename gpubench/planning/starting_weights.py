"""What a choice of `--weights` implies for a run, and whether it can fit, known before they are fetched."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from gpubench import datasets, models
from gpubench.config import Is, RunConfig, settings_where
from gpubench.errors import DataError, UsageError
from gpubench.models import hub, pixels, pretrained
from gpubench.models.family import Family
from gpubench.models.pretrained import PREPROCESSOR
from gpubench.result import RESULT_FILE, WEIGHTS_FILE
from gpubench.storage import folders
from gpubench.storage.runs.results import load_result
from gpubench.storage.runs.store import RunStore


def default(family: Family | None, dataset: str) -> dict[str, Any]:
    """Return the family's published weights, with their pixel scaling, if they fit the data set's images."""
    if family is None or family.weights == "none" or datasets.spec(dataset).channels != 3:
        return {}
    return {"weights": family.weights, "normalize": "imagenet"}


def implied_settings(model: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the chosen weights were trained with: under others, their features mean nothing.

    A run, a hub name and a model's folder tell them. A bare file does not.
    """
    weights = chosen.get("weights", "none")
    if weights in ("none", "imagenet"):
        return {"normalize": "imagenet"} if weights == "imagenet" else {}
    if path := RunStore(folders.runs_dir(chosen.get("runs_dir"))).path(weights):
        run = path.parent if path.name in (RESULT_FILE, WEIGHTS_FILE) else path
        if (run / RESULT_FILE).is_file():
            stored = load_result(run).config
            return {name: stored[name] for name in settings_where(Is.OF_WEIGHTS) if stored.get(name)}
    folder, on_hub = pretrained.model_folder(weights), pretrained.is_hub_name(weights)
    source, implied = models.parse(model), dict[str, Any]()
    family = source.family
    if on_hub:
        pretrained.check_name(weights, model)
    if family and family.name == "resnetN" and (folder or on_hub or pretrained.is_state_dict(weights)):
        implied["resnet_version"] = 1  # the only one that timm and torchvision have
    has_tokenizer = folder and (folder / "tokenizer.json").is_file()
    if has_tokenizer or (on_hub and (source.kind == "file" or (family and family.decoder))):
        implied["tokenizer"] = str(folder or weights)
    if "normalize" in chosen or source.is_language:
        return implied
    if on_hub and family and (weights.startswith("timm/") or weights in pretrained.PUBLISHED.values()):
        return implied | {"normalize": "imagenet" if weights.startswith("timm/") else "symmetric"}
    folder = hub.snapshot(weights, PREPROCESSOR) if on_hub else folder
    return implied | (_declared_scaling(folder, weights) if folder else {})


def _declared_scaling(folder: Path, weights: str) -> dict[str, str]:
    """Return the --normalize that a model's folder declares, as timm or as transformers does."""
    timm, processor = _read_json(folder / "config.json").get("pretrained_cfg", {}), _read_json(folder / PREPROCESSOR)
    mean, deviation = timm.get("mean", processor.get("image_mean")), timm.get("std", processor.get("image_std"))
    if mean is None or deviation is None:
        return {}
    if not processor.get("do_normalize", True):
        mean, deviation = pixels.SCALINGS["unit"]
    for name, (own_mean, own_deviation) in pixels.SCALINGS.items() if processor.get("do_rescale", True) else ():
        if np.allclose(mean, own_mean, atol=1e-3) and np.allclose(deviation, own_deviation, atol=1e-3):
            return {"normalize": name}
    raise UsageError(
        f"--weights {weights} expect pixels scaled by the mean {mean} and the deviation {deviation}, which no "
        "--normalize does. Give the nearest one, or scale them in a custom model with --normalize none."
    )


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise DataError(f"{file} is damaged ({error}).") from error


def check(config: RunConfig) -> None:
    """Refuse published weights that cannot fit the model or the data."""
    if config.weights != "imagenet" and not pretrained.is_hub_name(config.weights):
        return
    pretrained.check_name(config.weights, config.model)
    if models.parse(config.model).family and datasets.spec(config.dataset).channels == 1:
        raise UsageError(
            f"--weights {config.weights} are for colour images, and those of {config.dataset} are grey. "
            "Use --weights none."
        )
