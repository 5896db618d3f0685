import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpubench.dataset_info import Dataset
from gpubench.errors import DataError, UsageError
from gpubench.storage.cache import packs
from gpubench.storage.cache.packs import (
    DATASET_FILE,
    MANIFEST,
    cached_dataset,
    cached_folder,
    read_index,
    stamp,
    write_split,
)


class Builder:
    def __init__(self):
        self.found = []  # what each build found in its folder

    def __call__(self, folder):
        self.found.append(sorted(path.name for path in folder.iterdir()))
        time.sleep(0.02)  # leaves room for a race
        np.save(folder / "images.npy", np.ones((2, 4, 4, 1), np.uint8))
        splits = {"train": write_split(folder, "train", labels=[1, 0], names=["a", "b"], rows=[0, 1])}
        pack = str(folder / "images.npy")
        return Dataset(name="set", fingerprint="f", classes=["cat", "dog"], splits=splits, pack=pack)


def test_a_pack_is_built_once_even_by_several_at_once(tmp_path):
    build = Builder()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: cached_dataset(tmp_path, "set", "1", build), range(3)))
    assert results == [cached_dataset(tmp_path, "set", "1", build)] * 3
    assert build.found == [[]]


def rot(path):
    """Change a byte and keep the time, as a bad disk would."""
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["images.npy", "train.npz", DATASET_FILE, MANIFEST])
@pytest.mark.parametrize("harm", [rot, lambda path: os.truncate(path, 9), Path.unlink])
def test_a_damaged_pack_is_rebuilt(tmp_path, name, harm):
    build = Builder()
    first = cached_dataset(tmp_path, "set", "1", build)
    harm(Path(first.pack).with_name(name))
    assert cached_dataset(tmp_path, "set", "1", build) == first
    assert len(build.found) == 2
    assert build.found[1] == [] or (name, harm) == (MANIFEST, Path.unlink)
    assert np.load(first.pack).all()


def test_a_description_that_was_altered_but_still_parses_is_not_believed(tmp_path):
    file = Path(cached_dataset(tmp_path, "set", "1", Builder()).pack).with_name(DATASET_FILE)
    file.write_text(file.read_text().replace("cat", "bat"))
    assert cached_dataset(tmp_path, "set", "1", Builder()).classes == ["cat", "dog"]


def test_a_moved_cache_points_at_its_new_place(tmp_path):
    cached_dataset(tmp_path / "old", "set", "1", Builder())
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert Path(cached_dataset(moved, "set", "1", Builder()).pack).is_relative_to(moved)


def test_a_build_finds_what_a_killed_one_left(tmp_path):
    def killed(folder):
        (folder / "so-far").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder(tmp_path, "set", "1", killed)
    build = Builder()
    cached_folder(tmp_path, "set", "2", build)
    cached_folder(tmp_path, "set", "1", build)
    assert build.found == [[], ["so-far"]]


def test_a_failed_data_set_leaves_no_files(tmp_path):
    def failing(folder):
        (folder / "large").touch()
        raise DataError("bad")

    with pytest.raises(DataError):
        cached_dataset(tmp_path, "set", "1", failing)
    assert not list(tmp_path.glob("packs/set-*"))


def test_an_unwritable_cache_is_a_usage_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write"):
        cached_dataset(tmp_path / "file", "set", "1", Builder())


def test_the_stamp_follows_files_extras_and_format_but_not_order(tmp_path, monkeypatch):
    a, b = tmp_path / "a", tmp_path / "b"
    a.touch()
    b.touch()
    assert stamp([a, b]) == stamp([b, a])
    stamps = [stamp([a]), stamp([b]), stamp([a], 1), stamp([a], "1")]
    os.utime(a, ns=(1, 1))
    stamps.append(stamp([a]))
    a.write_text("longer")
    os.utime(a, ns=(1, 1))
    stamps.append(stamp([a]))
    monkeypatch.setattr(packs, "FORMAT", packs.FORMAT + 1)
    assert len({*stamps, stamp([a])}) == 7


def test_an_index_has_the_documented_types(tmp_path):
    split = write_split(
        tmp_path,
        "test",
        labels=np.uint8([[1, 0]]),
        names=["é"],
        groups=[7],
        rows=[3],
        files=[tmp_path / "é.png"],
    )
    index = read_index(split)
    assert [index[key].dtype for key in ("labels", "groups", "rows")] == [np.uint8, np.int64, np.int64]
    assert (split.examples, index["names"][0], index["files"][0]) == (1, "é", str(tmp_path / "é.png"))
    assert read_index(write_split(tmp_path, "valid", labels=[300], names=["a"]))["labels"].dtype == np.int32


def test_a_cut_index_is_named(tmp_path):
    split = write_split(tmp_path, "test", labels=[0], names=["a"])
    os.truncate(split.index, 40)
    with pytest.raises(DataError, match=r"test\.npz is missing, damaged"):
        read_index(split)
