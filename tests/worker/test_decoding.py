"""Images decoded by a pool of processes. No framework is needed."""

import gc
import io
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.jpeg_input import write_images
from gpubench.errors import DataError, RunError
from gpubench.worker.batches import fast_jpeg
from gpubench.worker.batches.crops import Framing
from gpubench.worker.batches.decoder_pool import DecoderPool
from gpubench.worker.batches.images import Decoder, read_examples
from gpubench.worker.batches.reader import Reader
from gpubench.worker.batches.selection import InOrder
from gpubench.worker.batches.source import open_source
from tests.jobs import job_for


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "images", 16)
    return tmp_path / "images"


def source_of(folder, training=True, **flags):
    job = job_for(engine="torch", dataset="folder", data_dir=str(folder), batch_size=4, image_size=64, **flags)
    return open_source(job.config, job.task, job.dataset, "train", training=training)


def reader_of(source, selection=None):
    return Reader(source, selection or source.training_order(), lambda inputs, targets: (inputs.copy(), targets))


def taken(reader, first, count):
    batches = reader.batches(first)
    inputs, targets = zip(*itertools.islice(batches, count), strict=True)
    batches.close()
    return np.stack(inputs), np.stack(targets)


def decoders(of=None):
    children = psutil.Process(of).children()
    return [one for one in children if one.status() != "zombie" and "decoder_pool" in " ".join(one.cmdline())]


@pytest.mark.parametrize(
    "flags", [{"parallel_calls": 1, "prefetch": 0}, {"parallel_calls": 3}, {"parallel_calls": 2, "input_delay": 1e-3}]
)
def test_any_number_of_processes_gives_the_same_batches_from_any_step(folder, flags):
    alone = taken(reader_of(source_of(folder, parallel_calls=0)), 0, 9)
    reader = reader_of(source_of(folder, **flags))
    for first in (0, 5):
        for found, expected in zip(taken(reader, first, 9 - first), alone, strict=True):
            np.testing.assert_array_equal(found, expected[first:])


def test_a_deep_prefetch_cannot_fill_the_pipe_of_tasks(folder):
    pool = DecoderPool(Decoder.of(source_of(folder)), np.dtype(int), 256, 1, 1024)
    assert 2 < pool.slots <= 2**16 // 12 // 16


def test_evaluation_is_exactly_pillows_and_ends_with_the_split(folder):
    source = source_of(folder, training=False, parallel_calls=2)
    images = np.concatenate([batch[0] for batch in reader_of(source, InOrder(np.arange(10), 4)).batches(0)])
    assert len(images) == 12
    np.testing.assert_array_equal(read_examples(source, *InOrder(np.arange(10), 4).take(1, 1))[0], images[4:8])
    for image, file in zip(images[:10], source.files, strict=False):
        expected = Image.open(file).crop((85, 23, 414, 352)).resize((64, 64), Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(image, expected)


def ramps(height, width, mode="RGB", kind="JPEG"):
    """Red grows to the right and green downwards, so a pixel's colour tells where it came from."""
    rows, columns = np.mgrid[0 : 255 : height * 1j, 0 : 255 : width * 1j]
    file = io.BytesIO()
    Image.fromarray(np.dstack([columns, rows, rows]).astype(np.uint8)).convert(mode).save(file, kind, quality=98)
    return file.getvalue()


@given(
    st.integers(60, 700),
    st.integers(60, 700),
    st.sampled_from(["RGB", "L"]),
    st.lists(st.floats(0, 0.96875, width=32), min_size=5, max_size=5),
)
def test_the_fast_crop_shows_what_pillows_shows_at_every_scale(height, width, mode, draws):
    encoded, framing, draws = ramps(height, width, mode), Framing("box", 32, True), np.float32(draws)
    assert fast_jpeg.random_crop(encoded, framing, draws, found := np.empty((32, 32, 3), np.uint8))
    top, left, tall, wide = framing.pixel_box(height, width, draws)
    exact = Image.open(io.BytesIO(encoded)).convert("RGB").crop((left, top, left + wide, top + tall)).resize((32, 32))
    assert np.abs(found - np.asarray(exact, int)[:, :: -1 if draws[2] < 0.5 else 1]).mean() < 3


@pytest.mark.parametrize("encoded", [ramps(64, 64, kind="PNG"), ramps(64, 64, "CMYK"), ramps(64, 64)[:700], b""])
def test_other_formats_and_damage_are_left_to_pillow(encoded):
    assert not fast_jpeg.random_crop(encoded, Framing("box", 32, True), np.zeros(5), np.empty((32, 32, 3), np.uint8))


def test_a_file_that_breaks_during_the_run_is_named(folder):
    source = source_of(folder, parallel_calls=2)
    broken = Path(source.files[source.training_order().take(1, 1)[0][0]])
    broken.write_bytes(broken.read_bytes()[:5000])
    batches = reader_of(source).batches(0)
    next(batches)
    with pytest.raises(DataError, match=f"{broken.name} is damaged"):
        next(batches)


def test_a_dead_process_is_reported_and_the_rest_end_with_the_reader(folder):
    gc.collect()
    before = set(decoders())
    reader = reader_of(source_of(folder, parallel_calls=2))
    started = set(decoders()) - before
    next(iter(started)).kill()
    with pytest.raises(RunError, match="decodes images was killed by signal 9"):
        taken(reader, 0, 1000)
    del reader
    gc.collect()
    assert len(started) == 2 and not any(one.is_running() for one in started)


def test_processes_outlast_a_request_to_stop_but_not_their_parent_and_need_no_dev_shm(folder):
    script = (
        "import sys; from tests.worker.test_decoding import *\n"
        "batches = reader_of(source_of(sys.argv[1], parallel_calls=2)).batches(0)\n"
        "while True: print(sum(1 for _ in itertools.islice(batches, 9)), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", script, folder], **pipes) as parent:
        assert parent.stdout.readline() == b"9\n"
        children = decoders(parent.pid)
        assert len(children) == 2 and "/dev/shm" not in Path(f"/proc/{children[0].pid}/maps").read_text()
        children[0].send_signal(signal.SIGINT)
        children[1].send_signal(signal.SIGTERM)
        os.write(parent.stdin.fileno(), b"\n")
        assert parent.stdout.readline() == b"9\n"
        parent.kill()
        assert parent.stdout.read() == b""  # it ends once the children, which share it, have gone
