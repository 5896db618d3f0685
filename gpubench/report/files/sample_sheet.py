"""Draw captioned images on one sheet, so that a wrong label or a garbled image is seen at a glance."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from gpubench.report.style import printable
from gpubench.storage.atomic import replacing

_COLUMNS = 10
_SIDE = 128
_GAP = 8
_LINE = 15
_LINE_CHARACTERS = 18
_MOST_LINES = 6


def write_sheet(path: Path, title: str, samples: Sequence[tuple[Image.Image, Sequence[str]]]) -> None:
    """Write a PNG of `samples`, which are images with the names of their classes."""
    from matplotlib import get_data_path  # for its font: Pillow's own has little beyond ASCII

    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 12)
    captions = [_caption(names) for _, names in samples]
    width, height = _SIDE + _GAP, _SIDE + _LINE * max(map(len, captions)) + 2 * _GAP
    top = _LINE + 2 * _GAP
    size = (_GAP + _COLUMNS * width, top + math.ceil(len(samples) / _COLUMNS) * height)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((_GAP, _GAP), printable(title), "black", font)
    for number, ((image, _), caption) in enumerate(zip(samples, captions, strict=True)):
        left, upper = _GAP + number % _COLUMNS * width, top + number // _COLUMNS * height
        sheet.paste(_tile(image), (left, upper))
        pen.multiline_text((left, upper + _SIDE + 2), "\n".join(caption), "black", font, spacing=3)
    with replacing(path) as scratch:
        sheet.save(scratch, "PNG")


def _caption(names: Sequence[str]) -> list[str]:
    lines = [line for name in names or ["(none)"] for line in textwrap.wrap(printable(name), _LINE_CHARACTERS)]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "..."]


def _tile(image: Image.Image) -> Image.Image:
    # Enlarge without smoothing, which would show detail that the model never gets.
    method = Image.Resampling.NEAREST if max(image.size) < _SIDE else Image.Resampling.LANCZOS
    scale = _SIDE / max(image.size)
    fitted = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), method)
    return ImageOps.pad(fitted.convert("RGB"), (_SIDE, _SIDE), method, "lightgrey")
