import itertools

import torch

from benchmarks.jpeg_input import write_images
from gpubench.engines.torch.feed import Feed
from tests.worker.test_decoding import reader_of, source_of, taken


def test_batches_reach_the_device_before_their_slot_is_used_again(device, tmp_path):
    write_images(tmp_path / "images", 16)
    source = source_of(tmp_path / "images", parallel_calls=2, prefetch=1)
    feed = Feed(source, source.training_order(), device)
    found = [inputs.clone() for inputs, _ in itertools.islice(feed.batches(0), 30)]
    expected = taken(reader_of(source_of(tmp_path / "images", parallel_calls=0)), 0, 30)[0]
    assert torch.equal(torch.stack(found).cpu(), torch.from_numpy(expected))
    assert device.type == "cpu" or torch.from_numpy(feed.reader.ring).is_pinned()
