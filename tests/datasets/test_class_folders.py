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

from gpubench.datasets.catalog import imagenette
from gpubench.datasets.declaration import DataRequest
from gpubench.errors import DataError
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.cache.packs import read_index
from tests.datasets.made_up_images import encoded, noise, open_set, write_classes

SYNSETS = ("n01440764", "n03888257")


def sizes(dataset):
    return {name: split.examples for name, split in dataset.splits.items()}


def names(dataset, split):
    return set(read_index(dataset.splits[split])["names"].tolist())


@pytest.fixture
def data(tmp_path):
    for part in ("train", "val"):
        write_classes(tmp_path / "data" / part)
    return tmp_path / "data"


def test_real_imagenette_opens_in_synset_order(real_data, tmp_path):
    dataset = open_set("imagenette", real_data, tmp_path)
    assert sizes(dataset) == {"train": 600, "test": 200}
    assert dataset.subset and dataset.has_files and set(dataset.notes) == {"subset", "no-validation"}
    index = read_index(dataset.splits["test"])
    for name, label, file in zip(index["names"], index["labels"], index["files"], strict=True):
        assert dataset.classes[label] == imagenette.CLASSES[name.split("/")[1]]
        assert Path(file) == real_data / "imagenette" / name
    assert list(imagenette.CLASSES) == sorted(imagenette.CLASSES)


def test_unsplit_classes_are_split_70_10_20_by_the_seed(tmp_path):
    write_classes(tmp_path / "data", ("bus", "train"), 20)
    first, second = (open_set("folder", tmp_path / "data", tmp_path, split_seed=seed) for seed in (0, 1))
    counts = {name: np.bincount(read_index(split)["labels"]).tolist() for name, split in first.splits.items()}
    assert counts == {"train": [14, 14], "valid": [2, 2], "test": [4, 4]}
    assert len(names(first, "train") | names(first, "valid") | names(first, "test")) == 40
    assert first.classes == ["bus", "train"] and not first.notes
    assert names(first, "test") != names(second, "test") and first.fingerprint != second.fingerprint


def test_copies_of_an_image_stay_in_one_split(tmp_path):
    write_classes(tmp_path / "data", count=10)
    for path in list((tmp_path / "data").rglob("*.jpg")):
        shutil.copy(path, path.with_suffix(".copy.jpg"))
    dataset = open_set("folder", tmp_path / "data", tmp_path)
    assert sizes(dataset) == {"train": 28, "valid": 4, "test": 8} and not dataset.notes


def test_a_training_image_that_is_also_scored_is_left_out(data, tmp_path):
    before = sizes(open_set("folder", data, tmp_path))
    shutil.copy(data / "train/cat/0.jpg", data / "val/cat/again.jpg")
    dataset = open_set("folder", data, tmp_path)
    assert sizes(dataset) == {"train": before["train"] - 1, "test": before["test"] + 1}
    assert dataset.notes["copies-left-out"].startswith("Left out 1 training example")


def test_the_fingerprint_follows_contents_and_not_paths(data, tmp_path):
    before = open_set("folder", data, tmp_path).fingerprint
    moved = data.rename(tmp_path / "moved")
    assert open_set("folder", moved, tmp_path).fingerprint == before
    (moved / "train/cat/0.jpg").write_bytes(noise("other"))
    assert open_set("folder", moved, tmp_path).fingerprint != before


def test_images_are_checked_once_whatever_the_split(data, tmp_path):
    first, later = [], []
    whole = open_set("folder", data, tmp_path, progress=lambda *event: first.append(event))
    held = open_set("folder", data, tmp_path, holdout=0.3, progress=lambda *event: later.append(event))
    assert (len(first), later) == (12, [])
    assert sizes(held) == {"train": 4, "valid": 2, "test": 6} and "no-validation" not in held.notes
    assert names(held, "train") | names(held, "valid") == names(whole, "train")


def test_a_third_part_is_the_test_split_unless_it_has_no_labels(data, tmp_path):
    (data / "Test").mkdir()
    (data / "Test/1.jpg").write_bytes(noise(1))
    assert "unlabelled-test" in open_set("folder", data, tmp_path).notes
    write_classes(data / "Test", count=1)
    dataset = open_set("folder", data, tmp_path, holdout=0.2)
    assert sizes(dataset) == {"train": 6, "valid": 6, "test": 2}
    assert set(dataset.notes) == {"holdout-unused", "loose-images-test"}


def test_odd_images_and_stray_files_are_ordinary(data, tmp_path):
    deep = encoded(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "PNG")
    native = {"grey.JPG": noise(1, mode="L"), "png.JPEG": noise(2, "PNG", "P"), "bare": noise(3) + b"tail"}
    odd = {"cmyk.jpg": noise(4, mode="CMYK"), "deep.png": deep}
    odd |= {f"odd.{kind}": noise(kind, kind) for kind in ("bmp", "gif", "tiff", "webp")}
    strays = {".DS_Store": b"\0", "._0.jpg": b"\0", "Thumbs.db": b"\xd0\xcf", "notes.txt": b"BMW cars"}
    for name, contents in (native | odd | strays).items():
        (data / "train/cat" / name).write_bytes(contents)
    (data / "train/.ipynb_checkpoints").mkdir()
    (data / "train/cat/loop").symlink_to(".")
    (data / "train/cat/self").symlink_to("self")
    index = read_index(open_set("folder", data, tmp_path).splits["train"])
    files = {Path(name).name: Path(file) for name, file in zip(index["names"], index["files"], strict=True)}
    assert set(files) == {"0.jpg", "1.jpg", "2.jpg", *native, *odd} and len(index["names"]) == 15
    assert {name for name, file in files.items() if not file.is_relative_to(data)} == set(odd)
    for name in odd:
        with Image.open(files[name]) as image:
            assert image.format == "PNG" and image.mode in ("L", "RGB")
            assert name != "deep.png" or image.getpixel((0, 0)) == 128
    files["odd.bmp"].unlink()
    open_set("folder", data, tmp_path)
    assert files["odd.bmp"].exists()


def test_a_name_that_is_not_utf8_is_read_from_a_copy(data, tmp_path):
    (data / "val/cat" / os.fsdecode(b"caf\xe9.jpg")).write_bytes(noise(1))
    index = read_index(open_set("folder", data, tmp_path).splits["test"])
    assert index["names"][3] == r"val/cat/caf\xe9.jpg"
    assert Path(index["files"][3].encode().decode()).read_bytes() == noise(1)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("empty.jpg", b""),
        ("cut.jpg", noise(1)[:-60]),
        ("padded.jpg", b"\xff\xd8\xff\xe1\0\4\xff\xd9" + noise(1)[2:-60] + bytes(500)),
        ("page.jpg", b"<html>"),
        ("no-end.png", noise(1, "PNG")[:-12]),
        ("checksum.png", noise(1, "PNG")[:-16] + bytes(4) + noise(1, "PNG")[-12:]),
        ("phone.heic", b"\0\0\0\x18ftypheic"),
        ("link.jpg", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_image_is_named_or_skipped_and_counted(data, tmp_path, name, contents):
    clean = open_set("folder", data, tmp_path)
    path = data / "train/dog" / name
    path.symlink_to("nowhere") if contents is None else path.write_bytes(contents)
    with pytest.raises(DataError, match=rf"train/dog/{name}.*--skip-damaged"):
        open_set("folder", data, tmp_path)
    dataset = open_set("folder", data, tmp_path, skip_damaged=True)
    assert (dataset.skipped_damaged, dataset.fingerprint) == (1, clean.fingerprint)
    assert name in dataset.notes["skipped-damaged"]


def flatten_val(data):
    shutil.rmtree(data / "val")
    (data / "val").mkdir()
    (data / "val/ILSVRC2012_val_00000001.JPEG").write_bytes(noise(1))


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda data: (data / "val/dog").rename(data / "val/Dog"), "only one of them has Dog, dog"),
        (lambda data: [path.unlink() for path in data.glob("val/dog/*")], "No images in .*val/dog"),
        (lambda data: [shutil.rmtree(path) for path in data.glob("*/dog")], "two or more"),
        (lambda data: [path.write_bytes(b"") for path in data.glob("train/dog/*")], "training image of dog"),
        (lambda data: [path.write_bytes(b"") for path in data.glob("val/*/*")], "Every test image"),
        (lambda data: write_classes(data / "validation"), "not clear which of train, val, validation"),
        (lambda data: (data / "val").rename(data / "other"), "not clear which of other, train"),
        (flatten_val, "come unsorted"),
    ],
)
def test_a_wrong_layout_is_explained(data, tmp_path, spoil, says):
    spoil(data)
    with pytest.raises(DataError, match=says):
        open_set("folder", data, tmp_path, skip_damaged=True)


@pytest.mark.parametrize("name", ["folder", "imagenet", "imagenette"])
def test_absent_data_says_where_it_can_come_from(tmp_path, name):
    with pytest.raises(DataError, match="--data-dir"):
        open_set(name, None, tmp_path)


def test_imagenet_folders_give_their_sorted_synsets(tmp_path):
    for part in ("train", "val"):
        write_classes(tmp_path / "imagenet/ILSVRC/Data/CLS-LOC" / part, SYNSETS[::-1])
    dataset = open_set("imagenet", tmp_path, tmp_path)
    assert dataset.classes == list(SYNSETS) and dataset.subset
    assert "2 of imagenet's 1,000 classes" in dataset.notes["fewer-classes"]


def test_other_classes_are_not_taken_for_imagenette(data, tmp_path):
    with pytest.raises(DataError, match=r"cat, dog\. For custom classes, use --dataset folder"):
        open_set("imagenette", data, tmp_path)


def test_imagenette_comes_from_a_mirror_and_is_unpacked(tmp_path, monkeypatch):
    for part in ("train", "val"):
        write_classes(tmp_path / "source" / part, SYNSETS)
    archive = tmp_path / "imagenette2-320.tgz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "source", "imagenette2-320")
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(imagenette, "ARCHIVE", RemoteFile(imagenette.ARCHIVE.name, (), (sha256,)))
    imagenette.SPEC.fetch(DataRequest(tmp_path / "cache", mirrors=(tmp_path.as_uri(),)))
    dataset = open_set("imagenette", None, tmp_path)
    assert dataset.classes == ["tench", "parachute"]
    assert dataset.fingerprint == open_set("imagenette", tmp_path / "source", tmp_path).fingerprint


@pytest.mark.parametrize("parts", [("seg_train", "seg_test"), ("TrainingSet", "ValSet"), ("train2017", "val2017")])
def test_parts_with_other_names_are_not_learned_as_classes(parts, tmp_path):
    for part in parts:
        write_classes(tmp_path / "data" / part)
    with pytest.raises(DataError, match=r"not clear which of .* are parts of the data"):
        open_set("folder", tmp_path / "data", tmp_path)


def test_classes_may_have_a_parts_word_in_their_names(tmp_path):
    write_classes(tmp_path / "data", ("bullet_train", "test_tube"))
    assert open_set("folder", tmp_path / "data", tmp_path).classes == ["bullet_train", "test_tube"]


def test_a_data_dir_one_level_too_high_is_refused(data, tmp_path):
    write_classes(tmp_path / "above" / "other")
    data.rename(tmp_path / "above" / "pets")
    with pytest.raises(DataError, match=r"pets/train, pets/val are parts of the data.*--data-dir"):
        open_set("folder", tmp_path / "above", tmp_path)


def test_beside_an_unlabelled_test_part_the_training_part_is_split(tmp_path):
    write_classes(tmp_path / "data" / "train", count=10)
    write_classes(tmp_path / "data", ["test"])
    dataset = open_set("folder", tmp_path / "data", tmp_path)
    assert (sizes(dataset), list(dataset.notes)) == ({"train": 14, "valid": 2, "test": 4}, ["unlabelled-test"])


def test_a_test_part_whose_only_folder_is_no_class_is_unlabelled(data, tmp_path):
    write_classes(data / "test", ["images"])
    dataset = open_set("folder", data, tmp_path)
    assert sizes(dataset) == {"train": 6, "test": 6} and "unlabelled-test" in dataset.notes
    assert all(name.startswith("val/") for name in names(dataset, "test"))


@pytest.mark.parametrize("folders", [["cat"], ["Cat", "Dog"], ["test/cat", "test/dog"]])
def test_a_test_part_with_labels_of_some_kind_is_not_dropped(data, tmp_path, folders):
    write_classes(data / "test", folders)
    with pytest.raises(DataError, match=r"different classes|two or more"):
        open_set("folder", data, tmp_path)


def test_class_folders_open_without_the_libraries_for_shards_and_weights(tmp_path):
    script = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["google_crc32c", "google.protobuf", "h5py", "tensorflow", "keras"]))
from PIL import Image
from gpubench import datasets
from gpubench.datasets.declaration import DataRequest
root = Path(sys.argv[1])
for shade in range(8):
    (folder := root / "data" / ("cat", "dog")[shade % 2]).mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(folder / f"{shade}.png")
print(*datasets.spec("folder").open(DataRequest(root / "cache", root / "data")).classes)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=False)
    assert done.stdout == "cat dog\n", done.stderr


def test_only_a_changed_image_is_checked_again(data, tmp_path):
    (data / "train/cat/odd.bmp").write_bytes(noise(1, "BMP"))
    open_set("folder", data, tmp_path)
    (first_scan,) = tmp_path.glob("cache/packs/folder-scan-*")
    (data / "train/dog/1.jpg").write_bytes(noise("other"))
    checked = []
    dataset = open_set("folder", data, tmp_path, progress=lambda *event: checked.append(event))
    assert len(checked) == 1 and dataset.fingerprint == open_set("folder", data, tmp_path / "fresh").fingerprint
    shutil.rmtree(first_scan)
    assert all(Path(file).exists() for file in read_index(dataset.splits["train"])["files"])


def test_a_folder_that_cannot_be_entered_is_named(data, tmp_path, monkeypatch):
    def is_dir(path):
        if path.parent == data / "val":
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    real = Path.is_dir
    monkeypatch.setattr(Path, "is_dir", is_dir)
    with pytest.raises(DataError, match=r"Cannot read .*val/cat: Permission denied"):
        open_set("folder", data, tmp_path)
