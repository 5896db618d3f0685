"""Decode an image with Pillow to the 8-bit grey or RGB pixels that TensorFlow's decoders would give."""

import io
import re
import struct
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from gpubench.errors import DataError
from gpubench.storage.cache.archives import first_bytes

MAX_PIXELS = 80_000_000  # 240 MB as RGB, on each decoding thread
# Pillow reads many more formats, some by running external programs. No data set needs them.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_OTHER_MAGIC = re.compile(rb"GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
# Formats that are not read count as images too, so that they are reported instead of ignored.
_UNREAD_SUFFIXES = (".avif", ".dcm", ".heic", ".heif", ".jp2", ".jxl", ".pbm", ".pgm", ".ppm")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", *_UNREAD_SUFFIXES)

# Images that trigger this warning exceed MAX_PIXELS, and are refused below.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class DamageError(DataError):
    """An image, record or shard that --skip-damaged can leave out. `problem` is the message without its advice."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Replace it, or leave it out with --skip-damaged.")
        self.problem = problem


def is_image(file: str) -> bool:
    """Tell an image by its suffix, so that a damaged one is reported instead of ignored, or else by its first bytes."""
    if file.lower().endswith(IMAGE_SUFFIXES):
        return True
    start = first_bytes(Path(file))
    return start.startswith((JPEG_MAGIC, PNG_MAGIC)) or bool(_OTHER_MAGIC.match(start))


def open_image(source: Path | bytes, name: str) -> Image.Image:
    """Decode an image to mode L or RGB. The format is detected from the contents; `name` is for messages."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return _eight_bit(image)
    except Image.DecompressionBombError:
        cause = f"it has too many pixels; the limit is {MAX_PIXELS:,}"
    except UnidentifiedImageError:
        cause = "it is empty, or is not JPEG, PNG, BMP, GIF, TIFF or WebP"
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:  # Pillow raises all of these
        cause = getattr(error, "strerror", None) or str(error)
    raise DamageError(f"The image {name} is damaged or unreadable: {cause}.")


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip to white
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    image.info.pop("transparency", None)  # alpha is dropped, and a palette's would make Pillow warn
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")
