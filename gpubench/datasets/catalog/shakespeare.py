"""Tiny Shakespeare: a million characters of the plays, the usual first text for a language model."""

import hashlib
from pathlib import Path

from gpubench.dataset_info import Dataset
from gpubench.datasets.catalog.text import open_text
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.locate import candidate_folders, missing
from gpubench.datasets.text.files import pieces
from gpubench.errors import DataError
from gpubench.storage.cache.download import RemoteFile

_FILE = "input.txt"
_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/"
    f"data/tinyshakespeare/{_FILE}"
)
_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
_BYTES = 1_115_394


def _open(request: DataRequest) -> Dataset:
    file = _locate(request)
    # The text is checked, not its bytes, because git on Windows changes line ends.
    if file.stat().st_size > 2 * _BYTES or hashlib.sha256("".join(pieces([file])).encode()).hexdigest() != _SHA256:
        raise DataError(
            f"{file} is not Tiny Shakespeare: its checksum differs. Get a fresh copy or, for a custom text, "
            "use --dataset text."
        )
    return open_text("shakespeare", file, request)


def _locate(request: DataRequest) -> Path:
    if request.data_dir is not None and request.data_dir.is_file():
        return request.data_dir
    for folder in candidate_folders(request, "shakespeare", "tiny-shakespeare", "tinyshakespeare"):
        if (folder / _FILE).is_file():
            return folder / _FILE
    raise missing(request, "shakespeare", _FILE)


SPEC = DatasetSpec(
    title="Tiny Shakespeare",
    credit="Shakespeare's plays, in the public domain, as selected by Andrej Karpathy for char-rnn.",
    kind="text",
    classes=65,
    train_examples=15_685,  # windows of 64 characters
    preset="shakespeare-gpt-mini",
    open=_open,
    fetch=lambda request: request.download("shakespeare", [RemoteFile(_FILE, (_URL,), (_SHA256,), size=_BYTES)]),
)
