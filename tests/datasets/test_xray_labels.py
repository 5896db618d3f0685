"""The label table in the forms that people save, and its two splits."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.datasets.formats import tables
from gpubench.datasets.xray.labels import FINDINGS, Labels, read_labels
from gpubench.datasets.xray.splits import list_files, split
from gpubench.errors import DataError

CLEAN = """Image Index,Finding Labels,Follow-up #,Patient ID
00000001_000.png,Mass|Pleural_Thickening,0,1
00000001_001.png,No Finding,1,1
00001230_000.png,Atelectasis,0,1230
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "labels.csv"

    def read(contents):
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_labels(path)

    return read


@pytest.fixture(scope="module")
def full(real_data):
    return read_labels(real_data / "chestxray" / "Data_Entry_2017_v2020.csv")


def test_findings_are_columns_in_alphabetical_order(read):
    labels = read(CLEAN)
    assert list(FINDINGS) == sorted(FINDINGS)
    assert [np.flatnonzero(row).tolist() for row in labels.findings] == [[9, 11], [], [0]]
    assert labels.patients.tolist() == [1, 1, 1230]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-8-sig"),
        gzip.compress(CLEAN.encode()),
        ("Röntgen;;\n\n" + CLEAN.replace(",", ";") + ";;;\n").encode("cp1252"),
        "sep=,\r" + CLEAN.replace("\n", "\r"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("Mass|Pleural_Thickening", '"pleural thickening, mass"'),
        CLEAN.replace(",1230", ",1.230").replace(",1\n", ",1.0\n"),
        CLEAN + CLEAN,
        "\n".join(line.rpartition(",")[0] for line in CLEAN.splitlines()),
    ],
)
def test_a_resaved_table_reads_as_the_clean_one(read, saved):
    assert read(saved).digest() == read(CLEAN).digest()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Atelectasis", "Atelectases"), "row 4: Unknown finding 'Atelectases'. Did you mean"),
        (
            CLEAN + "00000001_001.png,Mass,1,1",
            "row 5: 00000001_001.png is also in row 3, with other findings",
        ),
        (CLEAN + "00000001_001.png,No Finding,1,2", "row 5: .* another patient"),
        (CLEAN.replace("No Finding", "No Finding|Mass"), "row 3: .* beside 'No Finding'"),
        (CLEAN.replace("No Finding", ""), "row 3: its Finding Labels cell is empty"),
        (CLEAN.replace("|", ","), "row 2: it has 5 cells under 4 titles"),
        (CLEAN.replace(",0,1\n", ',0,1,"\n'), "row 2: a quotation mark is never closed"),
        (CLEAN[:-8], "row 4: its Patient ID is ''"),
        (CLEAN.replace("Follow-up #", "finding_labels"), "2 columns called"),
        (CLEAN.splitlines()[0], "no rows"),
        ("<html>", "no header row .* starts with '<html>'"),
        (gzip.compress(CLEAN.encode())[4:], "Save the table as UTF-8 CSV"),
        ("\n" * (tables.MAX_ROWS + 200), "over 1,000,000 rows"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_table_is_refused_with_its_row(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@given(st.integers(0, len(CLEAN)), st.binary(max_size=4) | st.text('",\n|\0', max_size=3).map(str.encode))
def test_any_damage_gives_all_the_images_or_a_message(read, at, extra):
    try:
        assert len(read(CLEAN[:at].encode() + extra + CLEAN[at:].encode()).keys) == 3
    except DataError as error:
        assert "labels.csv" in str(error)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=200))
def test_patients_are_split_whole_and_in_order(patients):
    keys = [str(place) for place in range(len(patients))]
    parts, _ = split(Labels(keys, keys, np.sort(patients), np.zeros((len(keys), 14), np.uint8)), [])
    assert [key for part in parts.values() for key in part.keys] == keys
    assert sum(len(set(part.patients)) for part in parts.values()) == len(set(patients))


def test_lists_that_share_a_patient_are_refused(read, tmp_path):
    (tmp_path / "train_val_list.txt").write_text("00000001_000.png\n")
    (tmp_path / "test_list.txt").write_text("00000001_001.png\n")
    with pytest.raises(DataError, match="Patient 1 has images in both"):
        split(read(CLEAN), list_files(tmp_path, "official"))


def test_the_full_table_splits_as_published(full):
    parts = split(full, [])[0].values()
    assert [len(part.keys) for part in parts] == [87_306, 7_616, 17_198]
    assert [len(set(part.patients)) for part in parts] == [21_563, 3_080, 6_162]


def test_the_official_lists_keep_their_sizes_and_patients_apart(full, real_data):
    parts, notes = split(full, list_files(real_data / "chestxray", "official"))
    train, valid, test = (len(part.keys) for part in parts.values())
    assert (train + valid, test, notes) == (86_524, 25_596, {})
    assert sum(len(set(part.patients)) for part in parts.values()) == 30_805


def test_the_2017_table_and_kaggles_sample_are_read_too(full, real_data):
    assert read_labels(real_data / "chestxray-other-tables" / "Data_Entry_2017.csv").digest() == full.digest()
    sample = read_labels(real_data / "chestxray-other-tables" / "sample_labels.csv")
    assert len(sample.keys) == 5_606
    current = full.take(np.flatnonzero(np.isin(full.keys, sample.keys)))
    assert sample.patients.tolist() == current.patients.tolist()
    assert (sample.findings != current.findings).any(axis=1).sum() == 10  # the files themselves differ there


@pytest.mark.parametrize("line", ["{} 0 1 0", "{},Mass|Edema", '7,"my images/{}",0', "{}\t1", "{};0;1"])
def test_a_list_may_have_other_columns_and_a_header(read, tmp_path, line):
    labels = read(CLEAN)
    (tmp_path / "train_val_list.txt").write_text("00000001_000 0 1\n")
    (tmp_path / "test_list.txt").write_text("\n".join([line.format("Image"), line.format(labels.names[-1])]))
    parts, _ = split(labels, list_files(tmp_path, "official"))
    assert (parts["train"].keys, parts["test"].names) == (["00000001_000"], labels.names[-1:])


@pytest.mark.parametrize("text", ["", "<html>Not found</html>", "1\n2\n"])
def test_a_list_that_names_no_image_is_refused(read, tmp_path, text):
    (tmp_path / "train_val_list.txt").write_text("00000001_000.png\n")
    (tmp_path / "test_list.txt").write_text(text)
    with pytest.raises(DataError, match=r"No line of .*test_list\.txt names an image"):
        split(read(CLEAN), list_files(tmp_path, "official"))
