"""Texts are split by characters, and packed into the tokens that each whole part would give."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gpubench import datasets
from gpubench.dataset_info import ArraySpec
from gpubench.datasets import copies
from gpubench.datasets.text import files, tokenizing
from gpubench.errors import DataError, DownloadError, UsageError
from tests.datasets.made_up_images import open_set
from tests.fake_hub import serving_hub

VERSE = "Blow, wind,\n  and crack your cheeks! Ça va 😀\n\n" * 20


def byte_pairs(prefix_space):
    """Return a tokenizer.json whose merges cross spaces and line ends, with a truncation that must be ignored."""
    merges = ["a b", "ab ab", "Ġ a", "Ġ Ġ", "Ċ Ċ", "b .", "ĠĠ Ġa"]
    entries = [*"ab.ĠĊ", *(merge.replace(" ", "") for merge in merges)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": {entry: n for n, entry in enumerate(entries)}, "merges": merges},
    }


def write(path, text=VERSE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def texts(dataset):
    return {part: "".join(dataset.classes[n] for n in np.load(split.index)) for part, split in dataset.splits.items()}


@pytest.fixture
def load(tmp_path):
    return lambda source, **choices: open_set("text", source, tmp_path, **{"sequence_length": 4} | choices)


def test_the_last_tenth_is_the_test_part_and_holdout_takes_the_end_of_the_rest(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_CHARACTERS", 7)
    file = write(tmp_path / "verse.txt", text := VERSE[:200])
    dataset = load(file)
    assert texts(dataset) == {"train": text[:180], "test": text[180:]}
    assert [split.examples for split in dataset.splits.values()] == [44, 4]
    assert dataset.classes == sorted(set(text))
    assert (dataset.task.inputs, dataset.task.outputs) == (ArraySpec((4,), "int64"), len(set(text)))
    assert texts(load(file, holdout=0.25)) == {"train": text[:135], "valid": text[135:180], "test": text[180:]}


def test_another_sequence_length_packs_nothing_and_keeps_the_fingerprint(load, tmp_path):
    file, reports = write(tmp_path / "verse.txt"), []
    first, second = load(file), load(file, sequence_length=9, progress=lambda *report: reports.append(report))
    assert (first.fingerprint, first.splits["test"].index) == (second.fingerprint, second.splits["test"].index)
    assert (second.task.targets.shape, reports) == ((9,), [])
    assert load(write(file, VERSE[::-1])).fingerprint != first.fingerprint


def test_a_text_saved_on_windows_or_cut_into_files_is_the_same_text(load, tmp_path):
    clean = load(write(tmp_path / "verse.txt")).fingerprint
    assert load(write(tmp_path / "windows.txt", "\ufeff" + VERSE.replace("\n", "\r\n"))).fingerprint == clean
    for name, text in (("a.txt", VERSE[:33]), ("test_plan.txt", VERSE[33:]), (".DS_Store", "\0")):
        write(tmp_path / "cut" / name, text)
    assert load(tmp_path / "cut").fingerprint == clean


def test_named_parts_are_kept_and_a_lone_valid_part_is_the_test(load, tmp_path):
    for name, text in (("Train/1.txt", "one, "), ("Train/2.txt", "two"), ("wiki.val.raw", "three"), ("README", "?")):
        write(tmp_path / "data" / name, text)
    dataset = load(tmp_path / "data")
    assert texts(dataset) == {"train": "one, two", "test": "three"}
    assert "README" in dataset.notes["unread-files"]
    write(tmp_path / "data/test.txt", "four!")
    dataset = load(tmp_path / "data", holdout=0.5)
    assert texts(dataset) == {"train": "one, two", "valid": "three", "test": "four!"}
    assert "holdout-unused" in dataset.notes


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"x" * 40, r"test part .* shorter than one window: it has 4 token.*--sequence-length 3"),
        ("thé\n".encode() * 50_000 + "café".encode("cp1252"), "not UTF-8 text: line 50,001 has the byte 0xe9"),
        (VERSE.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "line 1 has the byte 0x00"),
    ],
    ids=["empty", "short", "windows-1252", "utf-16", "utf-16 unmarked"],
)
def test_a_bad_text_is_refused_by_name(load, tmp_path, contents, message):
    with pytest.raises(DataError, match=message):
        load(write(tmp_path / "bad.txt", contents))


def test_limits_are_stated(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(DataError, match="the limit for a text is 100 bytes"):
        load(write(tmp_path / "verse.txt"))
    monkeypatch.setattr(tokenizing, "MAX_UNBROKEN_CHARACTERS", 100)
    with pytest.raises(DataError, match="100 characters without a break"):
        list(tokenizing.tokens_in_pieces(lambda text: [0], ["a" * 60] * 2))


@pytest.mark.parametrize("prefix_space", [False, True])
def test_tokens_in_pieces_are_those_of_the_whole_text(tmp_path, monkeypatch, prefix_space):
    monkeypatch.setattr(tokenizing, "_CONTEXT_CHARACTERS", 16)
    ours = tokenizing.from_file(write(tmp_path / "tokenizer.json", json.dumps(byte_pairs(prefix_space))))
    whole = tokenizers.Tokenizer.from_str(json.dumps(byte_pairs(prefix_space) | {"truncation": None}))
    whole = whole.compile() if hasattr(whole, "compile") else whole
    words = st.tuples(st.text("ab.", min_size=1, max_size=5), st.text(" \n", min_size=1, max_size=4)).map("".join)

    @given(st.lists(words, min_size=20, max_size=60).map("".join), st.integers(1, 50))
    def check(text, size):
        packed = list(ours.tokens(text[at : at + size] for at in range(0, len(text), size)))
        assert len(packed) > 1
        assert np.concatenate(packed).tolist() == whole.encode(text).ids

    check()


def test_a_hub_tokenizer_is_fetched_once_from_the_chosen_hub(load, tmp_path, monkeypatch):
    file = write(tmp_path / "ab.txt", "abab." * 30)
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("some/pairs", {"tokenizer.json": json.dumps(byte_pairs(False))})
        dataset = load(file, tokenizer="some/pairs")
    assert np.load(dataset.splits["test"].index).tolist() == [6, 2] * 3
    assert (dataset.classes, dataset.task.outputs) == ([], 12)
    assert load(file, tokenizer="some/pairs") == dataset
    with pytest.raises(DownloadError, match="some/other"):
        load(file, tokenizer="some/other")


def test_a_bad_tokenizer_is_refused(load, tmp_path):
    file = write(tmp_path / "verse.txt")
    with pytest.raises(UsageError, match="no such file"):
        load(file, tokenizer="absent.json")
    with pytest.raises(DataError, match=r"is not a tokenizer\.json"):
        load(file, tokenizer=str(write(tmp_path / "vocab.json", '{"a": 0}')))


def test_memory_does_not_grow_with_the_text(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_CHARACTERS", 4096)
    load(write(tmp_path / "first.txt"))  # imports
    file = write(tmp_path / "long.txt", VERSE * 1000)
    tracemalloc.start()
    try:
        load(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 3


def test_shakespeare_has_the_published_split(real_data, tmp_path):
    dataset, spec = open_set("shakespeare", Path(real_data), tmp_path, sequence_length=64), datasets.spec("shakespeare")
    assert [len(np.load(split.index)) for split in dataset.splits.values()] == [1_003_854, 111_540]
    assert (len(dataset.classes), dataset.splits["train"].examples) == (spec.classes, spec.train_examples)


def test_another_text_does_not_pass_for_shakespeare(tmp_path):
    with pytest.raises(DataError, match="gpubench download --dataset shakespeare"):
        open_set("shakespeare", None, tmp_path)
    with pytest.raises(DataError, match=r"not Tiny Shakespeare.*--dataset text"):
        open_set("shakespeare", write(tmp_path / "input.txt"), tmp_path)


def test_a_missing_empty_or_broken_source_is_refused(load, tmp_path):
    folder = tmp_path / "texts"
    with pytest.raises(DataError, match="does not exist"):
        load(folder)
    folder.mkdir()
    with pytest.raises(DataError, match="holds no files"):
        load(folder)
    (folder / "gone.txt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(DataError, match="broken link"):
        load(folder)


def test_a_link_back_to_the_folder_reads_no_file_twice(tmp_path):
    file = write(tmp_path / "texts" / "a.txt")
    (file.parent / "again").symlink_to(file.parent)
    assert files.find_parts(file.parent) == ({"train": [file]}, {})


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["corpus.txt"], "test": ["test.txt"]},
        {"train": ["data/a.txt", "data/b.txt"], "test": ["data/dev.txt"]},
        {"train": ["corpus.txt"], "test": ["corpus_test.txt"]},
        {"train": ["wiki.txt"], "test": ["test_wiki.txt"]},
        {"train": ["Dracula.txt", "The Acid Test.txt", "The Night Train.txt", "the_last_train.txt"]},
        {"train": ["train_01.txt"], "valid": ["dev.txt"], "test": ["ptb.test.txt"]},
        {"train": ["TinyStories-train.txt"], "test": ["TinyStories-valid.txt"]},
        {"train": ["de/train.txt", "en/train.txt"], "test": ["de/test.txt", "en/test.txt"]},
        {"train": ["main.py", "src/train.py", "src/test/a.py"]},
    ],
)
def test_files_are_of_the_part_that_their_names_plainly_give(tmp_path, expected):
    paths = {part: [write(tmp_path / name) for name in names] for part, names in expected.items()}
    assert files.find_parts(tmp_path) == (paths, {})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"Train.txt": "a", "Emma.txt": "b"}, "also Emma.txt, which could be of any part"),
        ({"train.txt": "a", "train.test.txt": "b"}, "also train.test.txt, which could be of any part"),
        ({"books.txt": "a", "my_test.txt": "b"}, "my_test.txt could be the test part"),
        ({"a.txt": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"}, "Git LFS pointer"),
        ({"a.csv": "id,text\n1,hello\n"}, "is a table"),
        ({"a.jsonl": '{"text": "a"}\n\n{"body": "b"}'}, "line 3: .* its fields are body"),
        ({"a.json": '[\n{"text": "a"}]'}, "line 1: JSON Lines need one object"),
        ({"a.jsonl": '{"text": "\\ud800"}'}, "line 1: JSON Lines need one object"),
        ({"a.jsonl": '{"text": "a", "split": "train"}\n{"text": "b", "split": "test"}'}, "mixes the splits"),
    ],
)
def test_files_that_would_be_misread_are_refused(load, tmp_path, contents, message):
    for name, text in contents.items():
        write(tmp_path / "texts" / name, text)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "texts")


def test_the_text_of_json_lines_is_their_documents(tmp_path, monkeypatch):
    @given(st.lists(st.text(st.characters(codec="utf-8")), max_size=5), st.integers(1, 60), st.booleans())
    def check(documents, size, escaped):
        monkeypatch.setattr(files, "PIECE_CHARACTERS", size)
        lines = (json.dumps({"id": 7, "text": each}, ensure_ascii=escaped) for each in documents)
        text = "".join(files.pieces([write(tmp_path / "corpus.jsonl", "\r\n".join(lines))]))
        assert text == "".join(each.removesuffix("\n") + "\n" for each in documents)

    check()


def prose(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefg "), length))


def test_a_test_part_that_was_trained_on_is_refused_unless_it_is_very_little(load, tmp_path):
    train = prose(0, 20_000)
    write(tmp_path / "parts/train.txt", train)
    write(tmp_path / "parts/test.txt", prose(1, 5000))
    assert load(tmp_path / "parts").notes == {}
    write(tmp_path / "parts/test.txt", prose(1, 4900) + train[777:1132])  # 100 of its 5,000 passages
    assert load(tmp_path / "parts").notes["duplicate-test-text"].startswith("2.0% of the test part")
    write(tmp_path / "parts/test.txt", train[333:2000])
    for source in (tmp_path / "parts", write(tmp_path / "twice.txt", train * 2)):
        with pytest.raises(DataError, match=r"100\.0% of the test part .* is in the training part too"):
            load(source)


def test_passages_are_counted_as_a_plain_search_counts_them(monkeypatch):
    monkeypatch.setattr(copies, "_TOKENS_AT_ONCE", 7)

    @given(st.lists(st.integers(0, 2), max_size=80), st.sampled_from([1, 2, 4, 16]))
    def check(tokens, length):
        runs = Counter(tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1))
        sample, counts = copies.sample_passages(np.array(tokens), length)
        assert sorted(counts.tolist()) == sorted(runs.values())
        with monkeypatch.context() as smaller:
            smaller.setattr(copies, "_SAMPLED_PASSAGES", 3)
            assert copies.sample_passages(np.array(tokens), length)[0].tolist() == sample[:3].tolist()

    check()
