"""Data that is there, but in a form that is not read, is named as such."""

import pytest

from gpubench.errors import DataError
from tests.datasets.made_up_images import open_set, write_classes
from tests.planted import TABLE, write_planted_xrays


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"some bytes of another format")
    return root


@pytest.mark.parametrize("name", ["imagenet", "folder"])
@pytest.mark.parametrize(
    ("files", "says"),
    [
        (["train-00000-of-00001.parquet", "validation-00000-of-00001.parquet"], "Parquet"),
        (["data/train-00000-of-00001.parquet", "a.csv", "b.csv"], "Parquet"),
        (["train/data-00000-of-00001.arrow", "validation/data-00000-of-00001.arrow"], "Arrow"),
        (["train/shard-000000.tar", "val/shard-000000.tar"], "WebDataset"),
        (["ILSVRC2012_img_train.tar"], "tar archives"),
        (["archive.ZIP"], "zip"),
        (["train_lmdb/data.mdb", "val_lmdb/data.mdb"], "LMDB"),
        (["train.rec", "train.idx"], "RecordIO"),
        (["images.h5"], "HDF5"),
        (["train-00000-of-00001.tfrecord.gz"], "compressed TFRecord"),
        (["imagenet2012/5.1.0/imagenet2012-train.tfrecord-00000-of-01024"], "TensorFlow Datasets"),
    ],
)
def test_an_image_set_names_the_format_and_what_to_make_of_it(tmp_path, name, files, says):
    with pytest.raises(DataError, match=rf"(?=.*{says}.*which are not read).*([Cc]lass folder|CLASS/|each class)"):
        open_set(name, touch(tmp_path / "data", *files), tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "says"),
    [
        ("mnist", "train.csv", "CSV"),
        ("cifar10", "plain_text/train-00000-of-00001.parquet", "Parquet"),
        ("chestxray", "archive.zip", "zip"),
        ("chestxray", "Data_Entry_2017.xlsx", "Excel"),
    ],
)
def test_the_other_sets_name_the_format_too(tmp_path, name, file, says):
    with pytest.raises(DataError, match=rf"{says}.*{file}, which are not read"):
        open_set(name, touch(tmp_path / "data", file), tmp_path)


@pytest.mark.parametrize(("file", "reader"), [("labels.csv", "table"), ("images.npz", "arrays")])
def test_a_format_that_another_set_reads_is_pointed_there(tmp_path, file, reader):
    with pytest.raises(DataError, match=f"use --dataset {reader}"):
        open_set("folder", touch(tmp_path / "data", file), tmp_path)


def test_a_format_that_the_set_does_read_is_not_blamed(tmp_path):
    data = touch(tmp_path / "data", "images_001.tar.gz")
    with pytest.raises(DataError) as caught:
        open_set("chestxray", data, tmp_path)
    assert "not read" not in str(caught.value)


def test_x_rays_as_dicom_are_named(tmp_path):
    data = write_planted_xrays(tmp_path / "data", patients=2, size=8)
    for path in list(data.glob("images/*")):
        path.rename(path.with_suffix(".dcm"))
    with pytest.raises(DataError, match=rf"{TABLE}.*as PNG.*DICOM.*convert them"):
        open_set("chestxray", data, tmp_path)


def test_a_part_that_is_still_packed_is_noted_until_it_is_unpacked(tmp_path):
    write_classes(tmp_path / "data/train")
    data = touch(tmp_path / "data", "train.zip", "val.zip", "test.csv")
    assert (
        open_set("folder", data, tmp_path)
        .notes["unread-files"]
        .startswith("Left out val.zip (zip, 7z or RAR archives) in")
    )
    write_classes(data / "val")
    assert "unread-files" not in open_set("folder", data, tmp_path).notes
