import gzip
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.datasets.formats.tfrecords import parse_example, read_records
from gpubench.errors import DataError
from gpubench.storage.cache.packs import read_index
from tests.datasets.made_up_images import example, framed, noise, open_set, write_shards

SECOND = "train-00001-of-00004"


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "data")


@given(st.binary(max_size=300), st.integers(-(2**63), 2**63 - 1), st.booleans())
def test_an_example_gives_back_its_image_and_label(image, label, packed):
    assert parse_example(example(image, label, packed), "0") == (image, label)


@given(st.integers(0, 90), st.binary(max_size=4))
def test_a_mangled_example_is_parsed_or_refused(at, junk):
    whole = example(b"image", 3)
    with suppress(DataError):
        image, label = parse_example(whole[:at] + junk + whole[at + 1 :], "0")
        assert isinstance(image, bytes) and isinstance(label, int)


def test_real_shards_open_as_a_subset_of_imagenet(real_data, tmp_path):
    dataset = open_set("imagenet", real_data / "imagenet-tfrecords", tmp_path)
    train, test = dataset.splits["train"], dataset.splits["test"]
    assert (train.examples, test.examples, len(dataset.classes)) == (512, 128, 1000)
    assert dataset.subset and not dataset.has_files and "count from 0" in dataset.notes["label-base"]
    stored = [parse_example(record, "a shard")[1] for shard in test.shards for record in read_records(Path(shard.path))]
    assert read_index(test)["labels"].tolist() == stored


@pytest.mark.parametrize(
    ("name", "labels", "flag", "base", "classes"),
    [
        ("imagenet", (1, 1000), None, 1, 1000),
        ("imagenet", (0, 999), None, 0, 1000),
        ("imagenet", (1, 5), 0, 0, 1000),
        ("imagenette", (1, 10), None, 1, 10),
        ("folder", (0, 4), None, 0, 5),
        ("folder", (1, 4), 1, 1, 4),
    ],
)
def test_the_first_label_is_settled_by_evidence_or_the_flag(tmp_path, name, labels, flag, base, classes):
    dataset = open_set(name, write_shards(tmp_path / "data", labels), tmp_path, label_base=flag)
    assert (dataset.label_base, len(dataset.classes)) == (base, classes)
    assert read_index(dataset.splits["test"])["labels"].tolist() == [label - base for label in labels]
    assert f"count from {base}" in dataset.notes["label-base"]


@pytest.mark.parametrize(
    ("name", "labels", "flag", "says"),
    [
        ("imagenet", (1, 999), None, "Say which with --label-base"),
        ("folder", (1, 2), None, "Say which with --label-base"),
        ("imagenet", (0, 1000), None, "does not fit 0 to 999 or 1 to 1,000"),
        ("imagenet", (-1, 5), 0, "does not fit"),
        ("folder", (0, 2**40), None, "does not fit"),
        ("imagenet", (0, 5), 1, "does not fit 1 to 1,000. Check --label-base"),
        ("folder", (0, 0), None, "two classes"),
    ],
)
def test_the_first_label_is_never_guessed(tmp_path, name, labels, flag, says):
    with pytest.raises(DataError, match=says):
        open_set(name, write_shards(tmp_path / "data", labels), tmp_path, label_base=flag)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("spoil", "says", "kept", "skipped"),
    [
        (lambda data: data[:-9], "cut short in record 2", 2, 1),
        (lambda data: data + data[:5], "cut short in record 3", 3, 1),
        (lambda data: flipped(data, len(data) // 2), "record 1 fails its checksum", 1, 2),
        (lambda data: flipped(data, 1), "does not begin like", 0, 1),
        (gzip.compress, "compressed", 0, 1),
        (lambda data: b"", "empty", 0, 1),
    ],
)
def test_a_damaged_shard_is_named_or_read_up_to_the_damage(data, tmp_path, spoil, says, kept, skipped):
    (data / SECOND).write_bytes(spoil((data / SECOND).read_bytes()))
    with pytest.raises(DataError, match=f"{SECOND}.*{says}"):
        open_set("folder", data, tmp_path)
    dataset = open_set("folder", data, tmp_path, skip_damaged=True)
    train = dataset.splits["train"]
    assert [shard.records for shard in train.shards] == [count for count in (3, kept, 3, 3) if count]
    assert (train.examples, dataset.skipped_damaged) == (9 + kept, skipped)


def test_a_bad_record_is_skipped_by_its_position(data, tmp_path):
    images = [noise(0, mode="CMYK"), noise(1)[:-60], noise(2, "PNG"), noise(3, "BMP")]
    records = [*(example(image, 1) for image in images), b"\xff"]
    (data / SECOND).write_bytes(b"".join(map(framed, records)))
    with pytest.raises(DataError, match=f"record 1 of .*{SECOND}"):
        open_set("folder", data, tmp_path)
    train = open_set("folder", data, tmp_path, skip_damaged=True).splits["train"]
    assert (train.shards[1].records, train.shards[1].skip) == (5, [1, 3, 4])
    assert read_index(train)["names"][3:5].tolist() == [f"{SECOND}:0", f"{SECOND}:2"]


def test_a_missing_shard_is_noticed(data, tmp_path):
    (data / SECOND).rename(data / f"{SECOND} copy")
    with pytest.raises(DataError, match=f"missing from .*: {SECOND}"):
        open_set("folder", data, tmp_path)
    dataset = open_set("folder", data, tmp_path, skip_damaged=True)
    assert dataset.subset and SECOND in dataset.notes["missing-shards"]


def test_two_series_in_one_folder_are_refused(data, tmp_path):
    with pytest.raises(DataError, match="several series"):
        open_set("folder", write_shards(data, train=2), tmp_path)


def test_shards_may_lie_in_part_folders_beside_stray_files(data, tmp_path):
    before = open_set("folder", data, tmp_path).fingerprint
    for path in list(data.iterdir()):
        (data / path.name.split("-")[0]).mkdir(exist_ok=True)
        path.rename(data / path.name.split("-")[0] / f"{path.name}.tfrecord")
    for stray in (f"{SECOND}.idx", "test-notes", ".DS_Store"):
        (data / stray).write_text("0 1234")
    assert open_set("folder", data, tmp_path).fingerprint == before


def test_holdout_takes_whole_shards_by_the_seed(data, tmp_path):
    held = set()
    for seed in range(4):
        splits = open_set("folder", data, tmp_path, holdout=0.25, split_seed=seed).splits
        (valid,) = splits["valid"].shards
        assert len(splits["train"].shards) == 3 and valid not in splits["train"].shards
        held.add(valid.path)
    assert len(held) > 1


def test_parts_that_count_their_labels_differently_are_refused(tmp_path):
    data, name = write_shards(tmp_path / "data"), "validation-00000-of-00001"
    assert "untrained-classes" not in open_set("folder", data, tmp_path).notes
    (write_shards(tmp_path / "other", labels=(1, 2, 3)) / name).replace(data / name)
    with pytest.raises(DataError, match="training labels start at 0 and the test labels at 1"):
        open_set("folder", data, tmp_path)
    (write_shards(tmp_path / "other", labels=(0, 1, 3)) / name).replace(data / name)
    assert "no training example: 3." in open_set("folder", data, tmp_path).notes["untrained-classes"]


def test_a_training_record_that_is_also_scored_is_skipped(tmp_path):
    data = write_shards(tmp_path / "data", train=1)
    with (data / "validation-00000-of-00001").open("ab") as file:
        file.write(framed(example(noise(("train-00000-of-00001", 1)), 1)))
    dataset = open_set("folder", data, tmp_path)
    assert (dataset.splits["train"].examples, dataset.splits["train"].shards[0].skip) == (2, [1])
    assert (dataset.splits["test"].examples, dataset.skipped_damaged) == (4, 0)


def test_only_a_changed_shard_is_checked_again(data, tmp_path):
    open_set("folder", data, tmp_path)
    (data / SECOND).write_bytes(framed(example(noise("other"), 1)))
    totals = set()
    dataset = open_set("folder", data, tmp_path, progress=lambda _, done, total, unit: totals.add(total))
    assert totals == {1} and dataset.fingerprint == open_set("folder", data, tmp_path / "fresh").fingerprint
