"""Read TFRecord files of ImageNet-style examples, with their checksums and without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from gpubench.dataset_info import Shard
from gpubench.datasets.formats.images import DamageError
from gpubench.storage.cache.archives import reading

IMAGE_KEY = "image/encoded"
LABEL_KEY = "image/class/label"
MAX_RECORD_BYTES = 500 * 10**6  # a record is held in memory

_HEADER = struct.Struct("<QI")  # the payload's length, and that length's checksum
_FOOTER = struct.Struct("<I")  # the payload's checksum
# The part of tf.train.Example that is read: each message's fields, as (name, number, label, type).
_SCHEMA = {
    "Example": [("features", 1, "OPTIONAL", "Features")],
    "Features": [("entries", 1, "REPEATED", "Entry")],
    "Entry": [("key", 1, "OPTIONAL", "BYTES"), ("feature", 2, "OPTIONAL", "Feature")],
    "Feature": [("bytes_list", 1, "OPTIONAL", "BytesList"), ("int64_list", 3, "OPTIONAL", "Int64List")],
    "BytesList": [("value", 1, "REPEATED", "BYTES")],
    "Int64List": [("value", 1, "REPEATED", "INT64")],
}


def masked_crc(data: bytes) -> int:
    """Return the masked CRC-32C that TFRecord files store."""
    import google_crc32c  # imported on use, so that class folders work without it

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_records(path: Path) -> Iterator[bytes | str]:
    """Yield each record's payload or, from the first damaged record on, that record's problem as a string.

    TensorFlow reads no further than that record. Those after it are counted for as long as their lengths are intact.
    """
    with reading(path), path.open("rb") as file:
        size, position, problem = os.fstat(file.fileno()).st_size, 0, ""
        while header := file.read(_HEADER.size):
            if fatal := _header_problem(header, position, size - file.tell()):
                yield problem or fatal
                return
            payload = file.read(_HEADER.unpack(header)[0])
            if file.read(_FOOTER.size) != _FOOTER.pack(masked_crc(payload)):
                problem = problem or f"record {position} fails its checksum"
            yield problem or payload
            position += 1
    if not size:
        yield "it is empty"


def _header_problem(header: bytes, position: int, bytes_left: int) -> str:
    """Return why the record behind this header cannot be read, or ""."""
    if len(header) < _HEADER.size:
        return f"it is cut short in record {position}"
    length, crc = _HEADER.unpack(header)
    if crc != masked_crc(header[:8]):
        not_plain = "it does not begin like a TFRecord file (compressed ones are not read)"
        return f"record {position} has a wrong length" if position else not_plain
    if length + _FOOTER.size > bytes_left:
        return f"it is cut short in record {position}"
    if length > MAX_RECORD_BYTES:
        return f"record {position} has {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
    return ""


def parse_example(record: bytes, name: str) -> tuple[bytes, int]:
    """Return the image and the label in a serialised tf.train.Example. `name` is for messages."""
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(record).features.entries
    except DecodeError:
        raise DamageError(f"Record {name} is not a tf.train.Example.") from None
    features = {entry.key: entry.feature for entry in entries}
    images = image.bytes_list.value if (image := features.get(IMAGE_KEY.encode())) else []
    labels = label.int64_list.value if (label := features.get(LABEL_KEY.encode())) else []
    if len(images) != 1 or len(labels) != 1:
        raise DamageError(f"Record {name} does not have one {IMAGE_KEY} and one whole-number {LABEL_KEY}.")
    return images[0], labels[0]


def record_offsets(shard: Shard) -> list[int]:
    """Return where each usable record of a scanned shard begins. Only the headers are read."""
    offsets = [0]
    with reading(Path(shard.path)), Path(shard.path).open("rb", buffering=0) as file:
        for _ in range(shard.records - 1):
            length, _ = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, offsets[-1]))
            offsets.append(offsets[-1] + _HEADER.size + length + _FOOTER.size)
    skipped = set(shard.skip)
    return [offset for position, offset in enumerate(offsets[: shard.records]) if position not in skipped]


def image_at(path: str, offset: int) -> bytes:
    """Return the encoded image in the record that begins at `offset`."""
    with Path(path).open("rb") as file:
        file.seek(offset)
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        return parse_example(file.read(length), f"at byte {offset} of {path}")[0]


@cache
def _example_class() -> Any:
    """Build protobuf's message class for `_SCHEMA`. TensorFlow's own class would import all of TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory

    schema: Any = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for message, fields in _SCHEMA.items():
        add_field = schema.message_type.add(name=message).field.add
        for name, number, label, kind in fields:
            typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"} if kind in _SCHEMA else {"type": f"TYPE_{kind}"}
            add_field(name=name, number=number, label=f"LABEL_{label}", **typed)
    return message_factory.GetMessages([schema])["Example"]
