import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.errors import UsageError
from gpubench.storage.toml import MAX_BYTES, read_toml, shipped

TEXT = '# café\nmodel = "cnn"\nBatch-Size = 32\n\n[[Sweep]]\n"Cpu Replicas" = [1, 2]\n'
TABLE = {"model": "cnn", "batch_size": 32, "sweep": [{"cpu_replicas": [1, 2]}]}


def read(folder, contents):
    file = folder / "mine.toml"
    file.write_bytes(contents)
    return read_toml(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert read(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == TABLE


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"steps = 1\nmodel = cnn\n", r"mine\.toml.*line 2.*quotes"),
        (b"steps = 1\nmodel = [1,", r"mine\.toml.*end of document"),
        (bytes(range(256)), r"mine\.toml.*needs UTF-8"),
        (b"[a]\nbatch-size = 1\nbatch_size = 2", "'batch-size' and 'batch_size' are the same key"),
        (b"#" * (MAX_BYTES + 1), "1.0 MB, which is the limit for settings"),
        (b"a = " + b"[" * 5000 + b"]" * 5000, "recursion depth"),
        ("steps =\u00a01".encode(), "line 1, column 8"),
        (b"```toml\nsteps = 1\n```", "line 1, column 1"),
    ],
    ids=["unquoted", "cut short", "binary", "clash", "huge", "deep", "no-break space", "fenced"],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, contents, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, contents)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot read .*absent\.toml"):
        read_toml(tmp_path / "absent.toml")


@given(st.binary(max_size=40) | st.text('ab=[]"\n1.{}, ', max_size=40).map(str.encode))
def test_any_bytes_give_a_table_or_a_message(tmp_path_factory, contents):
    with contextlib.suppress(UsageError):
        assert isinstance(read(tmp_path_factory.mktemp("toml"), contents), dict)


def test_shipped_suites_are_found_apart_from_presets():
    assert {"smoke", "nightly"} <= set(shipped("suites")) - set(shipped())
