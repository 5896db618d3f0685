"""ChestX-ray14 from a folder as people have it to a packed, split data set."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from gpubench.datasets.catalog import chestxray
from gpubench.datasets.catalog.chestxray import SPEC
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.xray import packing
from gpubench.errors import DataError, UsageError
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.cache.packs import read_index
from tests.planted import TABLE, write_planted_xrays


@pytest.fixture
def folder(tmp_path):
    return write_planted_xrays(tmp_path / "data", patients=10, size=16)


@pytest.fixture
def load(tmp_path):
    return lambda folder, **options: SPEC.open(DataRequest(tmp_path / "cache", folder, **options))


@pytest.fixture
def decoded(monkeypatch):
    """The names of the images that get decoded."""
    names, real = [], packing.open_image
    monkeypatch.setattr(packing, "open_image", lambda *args: names.append(args[1]) or real(*args))
    return names


def sizes(dataset):
    return [split.examples for split in dataset.splits.values()]


def images(folder):
    return sorted((folder / "images").iterdir())


def archive(folder, name, paths, keep=False):
    with tarfile.open(folder / name, "w:gz") as tar:
        for path in paths:
            tar.add(path, f"images/{path.name}")
            if not keep:
                path.unlink()


def as_archives(folder):
    archive(folder, "images_01.tar.gz", images(folder)[:9])
    archive(folder, "images_002.tar.gz", images(folder)[::-1])


def as_kaggle(folder):
    for index, path in enumerate(images(folder)):
        os.renames(path, folder / f"images_00{index % 3}" / "images" / path.name)
    (folder / TABLE).rename(folder / "Data_Entry_2017.csv")


def half_unpacked(folder):
    archive(folder, "images_001.tar.gz", images(folder)[:9], keep=True)
    archive(folder, "images_002.tar.gz", images(folder)[9:])


def untidy(folder):
    for path in images(folder):
        Image.open(path).convert("RGBA").save(path)
    shutil.copytree(folder / "images", folder / "sample" / "images")
    (folder / "images" / "._00000001_000.png").write_text("a resource fork")
    (folder / "figure.png").write_text("not an X-ray")
    (folder / "images" / "loop").symlink_to(folder)
    header, *rows = (folder / TABLE).read_text().splitlines()
    (folder / TABLE).unlink()
    (folder / "my labels.csv").write_text("\n".join([header, *rows[::-1]]))


def assert_packed(dataset, originals, rows=20):
    pack = np.load(dataset.pack, mmap_mode="r")
    assert (pack.shape, pack.dtype) == ((rows, 264, 264, 1), np.uint8)
    for index in map(read_index, dataset.splits.values()):
        for name, row in zip(index["names"], index["rows"], strict=True):
            expected = Image.open(originals / "images" / name).resize((264, 264), Image.Resampling.BILINEAR)
            np.testing.assert_array_equal(pack[row, :, :, 0], expected)


def test_the_real_sample_splits_as_the_recipe_says(real_data, load):
    dataset = load(real_data)
    assert sizes(dataset) == [434, 62, 125]
    assert dataset.subset
    assert "621 of the 112,120" in dataset.notes["subset"]


def test_the_index_names_each_images_patient_and_file(folder, load):
    dataset = load(folder)
    test = read_index(dataset.splits["test"])
    assert (sizes(dataset), dataset.has_files, dataset.multi_label) == ([14, 2, 4], True, True)
    assert test["groups"].tolist() == [9, 9, 10, 10]
    assert list(map(Path, test["files"])) == images(folder)[-4:]
    last = (folder / TABLE).read_text().splitlines()[-1].split(",")[1]
    assert "|".join(np.array(dataset.classes)[test["labels"][-1] == 1]) == last


@pytest.mark.parametrize("layout", [as_archives, as_kaggle, half_unpacked, untidy])
def test_every_layout_gives_the_same_data_and_is_left_as_it_was(folder, load, tmp_path, layout):
    other = shutil.copytree(folder, tmp_path / "other")
    layout(other)
    before = {path: path.stat().st_mtime_ns for path in other.rglob("*")}
    dataset = load(other)
    assert_packed(dataset, folder, rows=40 if layout is untidy else 20)
    assert dataset.fingerprint == load(folder).fingerprint
    assert dataset.has_files == (layout in (as_kaggle, untidy))
    assert before == {path: path.stat().st_mtime_ns for path in other.rglob("*")}


def test_archives_that_are_already_unpacked_are_not_read(folder, load):
    (folder / "images_001.tar.gz").write_text("never opened")
    assert sizes(load(folder)) == [14, 2, 4]


def test_another_table_or_scheme_reuses_the_pack(folder, load, decoded):
    first = load(folder)
    (folder / TABLE).write_text((folder / TABLE).read_text().replace("Mass", "Hernia"))
    names = [path.name for path in images(folder)]
    (folder / "test_list.txt").write_text("\n".join(names[:2]))
    (folder / "train_val_list.txt").write_text("\r\n".join(names[2:]))
    relabelled, official = load(folder), load(folder, split_scheme="official")
    assert len(decoded) == 20
    assert len({first.fingerprint, relabelled.fingerprint, official.fingerprint}) == 3
    assert sizes(official) == [16, 2, 2]


@pytest.mark.parametrize(("free_bytes", "decodes"), [(10**9, 1), (1_450_000, 20)])
def test_a_changed_image_is_packed_again_and_the_old_pack_goes(
    folder, load, tmp_path, decoded, monkeypatch, free_bytes, decodes
):
    first = load(folder)
    usage = shutil.disk_usage(folder)._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    Image.new("L", (5, 9), 200).save(images(folder)[0])
    second = load(folder)
    assert_packed(second, folder)
    assert second.fingerprint != first.fingerprint and len(decoded) == 20 + decodes
    assert list(tmp_path.glob("cache/packs/chestxray-*-images-*")) == [Path(second.pack).parent]


def test_a_loose_image_replaces_its_archived_copy_and_nothing_else_is_decoded(folder, load, tmp_path, decoded):
    other = shutil.copytree(folder, tmp_path / "other")
    as_archives(other)
    load(other)
    Image.new("L", (5, 9), 200).save(images(folder)[0])
    shutil.copy(images(folder)[0], other / "images")
    assert_packed(load(other), folder)
    assert len(decoded) == 21


def test_a_pack_that_was_cut_is_made_again(folder, load):
    os.truncate(load(folder).pack, 100_000)
    assert_packed(load(folder), folder)


KILLED = """
import os, sys
from pathlib import Path
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.catalog.chestxray import SPEC
from gpubench.datasets.xray import packing

packing.CHECKPOINT_SECONDS = 0

def die_once_saved(*_):
    folder = next(Path(sys.argv[1]).glob("packs/chestxray*"))
    if sum(entry.row is not None for entry in packing.read_journal(folder)) == 12:
        os.kill(os.getpid(), 9)

SPEC.open(DataRequest(Path(sys.argv[1]), Path(sys.argv[2]), progress=die_once_saved))
"""


@pytest.mark.parametrize("archived", [False, True])
def test_packing_goes_on_after_a_kill(folder, load, tmp_path, decoded, archived):
    other = shutil.copytree(folder, tmp_path / "other")
    if archived:
        as_archives(other)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "cache", other], timeout=50).returncode == -9
    for path in (tmp_path / "cache").glob("packs/*/images.*"):
        with path.open("ab") as file:
            file.write(b'["half a wri')
    assert_packed(load(other), folder)
    assert len(decoded) == 8


@pytest.mark.parametrize("archived", [False, True])
def test_a_damaged_image_is_named_or_else_skipped_and_counted(folder, load, archived):
    os.truncate(images(folder)[3], 60)
    if archived:
        as_archives(folder)
    for _ in range(2):  # while packing, and then from the finished pack
        with pytest.raises(DataError, match=r"00000002_001\.png.* is damaged"):
            load(folder)
        dataset = load(folder, skip_damaged=True)
        assert (sizes(dataset), dataset.skipped_damaged) == ([13, 2, 4], 1)


def test_skipped_images_are_counted_and_not_their_copies(folder, load):
    os.truncate(images(folder)[3], 60)
    shutil.copytree(folder / "images", folder / "again")
    os.truncate(images(folder)[4], 60)
    dataset = load(folder, skip_damaged=True)
    assert (sum(sizes(dataset)), dataset.skipped_damaged) == (19, 1)


def test_a_cut_archive_is_named(folder, load):
    as_archives(folder)
    os.truncate(folder / "images_002.tar.gz", 900)
    with pytest.raises(DataError, match=r"images_002\.tar\.gz is damaged or cut short"):
        load(folder)


def test_the_patients_that_are_present_are_split_and_unlisted_images_counted(folder, load):
    for path in images(folder)[1:10]:
        path.unlink()
    images(folder)[0].rename(folder / "images" / "00000099_000.png")
    dataset = load(folder)
    assert {name: split.examples for name, split in dataset.splits.items()} == {"train": 6, "test": 4}
    assert "10 of the 112,120" in dataset.notes["subset"]
    assert dataset.notes["unlabelled-images"].endswith(": 1.")


def test_two_images_under_one_name_are_refused(folder, load):
    Image.new("L", (4, 4)).save(folder / "00000001_000.png")
    with pytest.raises(DataError, match="different images under one name"):
        load(folder)


def test_what_is_missing_or_does_not_apply_is_named(folder, load):
    with pytest.raises(UsageError, match="--holdout"):
        load(folder, holdout=0.1)
    with pytest.raises(DataError, match=r"train_val_list\.txt and test_list\.txt"):
        load(folder, split_scheme="official")
    with pytest.raises(DataError, match="gpubench download --dataset chestxray"):
        load(None)
    shutil.rmtree(folder / "images")
    with pytest.raises(DataError, match="looked for the images"):
        load(folder)


def test_only_the_parts_asked_for_are_fetched(folder, load, tmp_path, monkeypatch):
    def remote(name):
        return RemoteFile(name, (), (hashlib.sha256((folder / name).read_bytes()).hexdigest(),))

    as_archives(folder)
    monkeypatch.setattr(chestxray, "LABEL_FILES", (remote(TABLE),))
    monkeypatch.setattr(chestxray, "ARCHIVES", (remote("images_01.tar.gz"), remote("images_002.tar.gz")))
    with pytest.raises(UsageError, match="--parts has 3"):
        SPEC.fetch(DataRequest(tmp_path / "cache", mirrors=(folder.as_uri(),), parts=(3,)))
    SPEC.fetch(DataRequest(tmp_path / "cache", mirrors=(folder.as_uri(),), parts=(2,)))
    assert sum(sizes(load(None))) == 11


def test_the_listed_checksums_are_those_of_the_real_label_files(real_data):
    for file in chestxray.LABEL_FILES:
        assert hashlib.sha256((real_data / "chestxray" / file.name).read_bytes()).hexdigest() in file.checksums
    assert sum(file.size for file in chestxray.ARCHIVES) == 45_079_862_784


@pytest.mark.parametrize(("shuffled", "expected"), [(False, 0.97), (True, 0.5)])
def test_planted_marks_survive_cropping_and_flipping(tmp_path, load, shuffled, expected):
    dataset = load(write_planted_xrays(tmp_path / "data", patients=200, size=32, shuffled=shuffled))
    pack, random = np.load(dataset.pack)[..., 0], np.random.default_rng(0)
    train, test = read_index(dataset.splits["train"]), read_index(dataset.splits["test"])

    def small(pixels):
        return np.asarray(Image.fromarray(pixels).resize((8, 8), Image.Resampling.BILINEAR), float).ravel()

    def augmented(pixels):
        top, left = random.integers(41, size=2)
        return small(pixels[top : top + 224, left : left + 224][:, :: random.choice([1, -1])])

    model = Ridge(1e4).fit([augmented(pack[row]) for row in train["rows"]], train["labels"])
    scores = model.predict([small(pack[row]) for row in test["rows"]])
    assert roc_auc_score(test["labels"], scores) == pytest.approx(expected, abs=0.05)


def test_an_archive_that_was_packed_before_an_interruption_is_not_read_again(folder, load, monkeypatch):
    def interrupt(task, done, total, unit):
        if done == 12:
            raise KeyboardInterrupt

    originals = shutil.copytree(folder, folder.with_name("originals"))
    as_archives(folder)
    monkeypatch.setattr(packing, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        load(folder, progress=interrupt)
    opened, real = [], packing.members
    monkeypatch.setattr(packing, "members", lambda *args: opened.append(args[0].name) or real(*args))
    assert_packed(load(folder), originals)
    assert opened == ["images_01.tar.gz"]  # the second by name, whose first image was the last one packed
