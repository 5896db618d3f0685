"""Trace some steps, and read each operation's time from the profiler's file."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

# These only hold other operations, or wait for them.
_CONTAINERS = ("while", "if", "call", "conditional", "statefulpartitionedcall", "partitionedcall", "_xlarun", "_recv")


def operation_seconds(action: Callable[[], Any]) -> dict[str, float]:
    """Return seconds by name: of the GPUs' kernels if there are any, else of the host's operations."""
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            action()
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    gpus = [plane for plane in space.planes if plane.name.startswith("/device:GPU") and plane.lines]
    seconds: dict[str, float] = defaultdict(float)
    for plane in gpus or [plane for plane in space.planes if plane.name == "/host:CPU"]:
        for name, picoseconds in _kernels(plane) if gpus else _host_operations(plane):
            seconds[name] += picoseconds / 1e12
    return seconds


def _kernels(plane: Any) -> Iterator[tuple[str, int]]:
    for line in plane.lines:
        if line.name.startswith("Stream"):  # the other lines repeat these events, grouped
            yield from ((plane.event_metadata[event.metadata_id].name, event.duration_ps) for event in line.events)


def _host_operations(plane: Any) -> Iterator[tuple[str, int]]:
    """Yield TensorFlow's operations as SCOPE/TYPE, and XLA's by their own names."""
    marks_xla = {key for key, stat in plane.stat_metadata.items() if stat.name == "hlo_op"}
    for line in plane.lines:
        for event in line.events:
            about = plane.event_metadata[event.metadata_id]
            if any(stat.metadata_id in marks_xla for stat in event.stats):
                name, kind = about.name, about.name.partition(".")[0]
            elif about.display_name and about.name.endswith(f":{about.display_name}"):
                name, kind = f"{about.name.rpartition(':')[0]}/{about.display_name}", about.display_name
            else:
                continue
            if kind.lower() not in _CONTAINERS:
                yield name, event.duration_ps
