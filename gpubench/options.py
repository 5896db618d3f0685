"""What each command accepts, for the command line and the Python API alike. `--help` imports this, so it is light."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import click

from gpubench.config import SETTINGS, HelpGroup
from gpubench.errors import UsageError

DIAGNOSE_SECONDS = 5.0  # for each measurement
SCRIPT_SETTINGS = (
    "seconds",
    "steps",
    "warmup_steps",
    "repeats",
    "tag",
    "runs_dir",
)  # the flags of `diagnose -- COMMAND`
# What shapes a step, and where to find a run.
ESTIMATE_SETTINGS = (
    "config", "model", "dataset", "batch_size", "accumulate", "precision", "tf32", "compile", "data_format",
    "image_size", "sequence_length", "resnet_version", "optimizer", "loss", "shard", "recompute", "lora", "runs_dir",
)  # fmt: skip

# Without a command, `diagnose` scores and stores nothing, and chooses its own length.
_UNUSED_GROUPS = (HelpGroup.EVALUATION, HelpGroup.LONG_RUNS, HelpGroup.LOOKING_INSIDE)
_UNUSED_BY_DIAGNOSE = {
    *(name for name, setting in SETTINGS.items() if setting.group in _UNUSED_GROUPS),
    *("epochs", "steps", "seconds", "repeats", "tag", "weights", "warmup_steps", "peer_timeout"),
} - {"timeout", "hang_timeout"}


def settings_of(command: str) -> list[str]:
    """Return the names of the settings that are flags of `command`, in the order of its help."""
    if command == "diagnose":
        return [name for name in settings_of("train") if name not in _UNUSED_BY_DIAGNOSE]
    if command == "estimate":
        return list(ESTIMATE_SETTINGS)
    if command == "hardware":
        return ["gpus", "gpu_ids", "cpu_replicas", "engine", "runs_dir", "lock_timeout", "peer_timeout", "open_ports"]
    modes = {"synthetic", "train"} if command == "sweep" else {command}
    return [name for name, setting in SETTINGS.items() if modes & set(setting.modes)]


@dataclass(frozen=True)
class Thresholds:
    """The smallest changes that count, however small the noise."""

    rate: float = 0.05  # a share of the baseline
    quality: float = 0.01  # points of accuracy or mean AUC, or a share of the loss
    memory: float = 0.10  # a share of the baseline


class Percent(click.ParamType):
    """A percentage such as 5%, converted to a fraction."""

    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        if not re.fullmatch(r"(\d\d?\.?|\d{0,2}\.\d+) ?%?", text):
            self.fail(f"{value!r} is not a percentage from 0% to below 100%. Write it as 5%.", param, ctx)
        number = float(text.removesuffix("%"))
        if 0 < number < 1 and not text.endswith("%"):
            self.fail(f"{text} could mean {text}% or {number * 100:g}%. Write the one you mean.", param, ctx)
        return number / 100


class DurationType(click.ParamType):
    """A length of time such as 36h or 1h30m, converted to a timedelta."""

    name = "time"
    _SECONDS = dict(zip("smhdw", (1, 60, 3600, 86400, 7 * 86400), strict=True))
    _TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec(?:onds?)?|min(?:utes?)?|hours?|days?|weeks?|[smhdw])\s*"

    def __init__(self, shortest: str, longest: str) -> None:
        self.shortest, self.longest = shortest, longest

    def _seconds(self, text: str) -> float:
        return sum(float(number) * self._SECONDS[unit[0]] for number, unit in re.findall(self._TERM, text.lower()))

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> timedelta:
        text, label = str(value).strip(), param.opts[0] if param else "A duration"
        if not re.fullmatch(f"(?:{self._TERM})+", text.lower()):
            raise UsageError(f"{label} must be a duration with its unit, such as 90s, 1h30m or 2d, not {text!r}.")
        if re.search("M(?![A-Za-z])", text) and self._seconds(self.longest) >= self._seconds("30d"):
            raise UsageError(f"{label} {text}: M could mean minutes or months. Write min, or days such as 180d.")
        if not self._seconds(self.shortest) <= self._seconds(text) <= self._seconds(self.longest):
            raise UsageError(f"{label} must be from {self.shortest} to {self.longest}, not {text}.")
        return timedelta(seconds=self._seconds(text))


class Amount(click.ParamType):
    """A count such as 10B, 1.5M or 2e9."""

    name = "count"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        found = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d{1,2})?) ?([KMBT]?)", str(value).strip().upper().replace("_", ""))
        if not found or not 0 < float(found[1]) < 1e30:
            self.fail(f"{value!r} is not a count above 0. Write it as 250000, 1.5M or 10B.", param, ctx)
        return float(found[1]) * 1000.0 ** ("", *"KMBT").index(found[2])


AMOUNT, CARD_COUNT = Amount(), click.IntRange(1, 2**17)
AGE, BURN_IN = DurationType("0s", "36500d"), DurationType("1s", "48h")
