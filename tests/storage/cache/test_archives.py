import gzip
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.errors import DataError
from gpubench.storage.cache import archives
from gpubench.storage.cache.archives import members, unpack
from tests.small_sets import write_tar

CONTENTS = {"set/a.txt": b"first" * 200, "set/deep/b.bin": bytes(range(256)), "set/" + "c" * 200: b"third"}


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_come_in_order_whatever_the_archive_is_called(tmp_path, mode):
    archive = write_tar(tmp_path / "x.tar.gz", {f"./{name}": data for name, data in CONTENTS.items()}, mode)
    assert list(members(archive, bool)) == list(CONTENTS.items())
    assert dict(members(archive, lambda name: name.endswith(".bin"))) == {"set/deep/b.bin": bytes(range(256))}


def test_unpack_writes_every_file_and_reports_the_end(tmp_path):
    archive, reports = write_tar(tmp_path / "x.tgz", CONTENTS), []
    unpack(archive, tmp_path / "out", lambda *report: reports.append(report))
    assert {name: (tmp_path / "out" / name).read_bytes() for name in CONTENTS} == CONTENTS
    assert reports[-1][1] == reports[-1][2] == archive.stat().st_size


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "link/escaped"])
def test_no_member_lands_outside_the_folder(tmp_path, name):
    archive = write_tar(tmp_path / "x.tgz", {name: b"x"})
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    with pytest.raises(DataError, match="outside"):
        unpack(archive, tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_an_absolute_name_lands_below_the_folder(tmp_path):
    unpack(write_tar(tmp_path / "x.tgz", {f"{tmp_path}/escaped": b"x"}), tmp_path / "out")
    assert list(tmp_path.rglob("escaped")) == [tmp_path / "out" / tmp_path.relative_to("/") / "escaped"]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_are_never_made(tmp_path, kind):
    member = tarfile.TarInfo("link")
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "x.tar", "w") as tar:
        tar.addfile(member)
    unpack(tmp_path / "x.tar", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(("kind", "message"), [(tarfile.REGTYPE, "limit"), (tarfile.GNUTYPE_LONGNAME, "claims")])
def test_a_huge_member_is_refused_on_its_header_alone(tmp_path, kind, message):
    member = tarfile.TarInfo("big")
    member.type, member.size = kind, 4 * 10**9
    (tmp_path / "x.tgz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(DataError, match=message):
        list(members(tmp_path / "x.tgz", bool))


def test_the_total_is_limited_even_for_members_that_are_skipped(tmp_path, monkeypatch):
    archive = write_tar(tmp_path / "x.tgz", {name: bytes(10**6) for name in "abc"})
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(DataError, match="limit"):
        list(members(archive, lambda name: False))


@pytest.mark.parametrize("length", [0, 512, 1000, 1536, 1600])
def test_a_plain_archive_cut_anywhere_is_named(tmp_path, length):
    archive = write_tar(tmp_path / "x.tar", CONTENTS, "w")
    archive.write_bytes(archive.read_bytes()[:length])
    with pytest.raises(DataError, match=r"x\.tar is damaged or cut short"):
        list(members(archive, bool))


@given(position=st.integers(0, 10**6), cut=st.booleans())
def test_a_damaged_archive_never_gives_other_contents(tmp_path_factory, position, cut):
    archive = write_tar(tmp_path_factory.mktemp("tar") / "x.tgz", CONTENTS)
    data = bytearray(archive.read_bytes())
    position %= len(data)
    data[position] ^= 0x10
    archive.write_bytes(data[:position] if cut else data)
    try:
        assert dict(members(archive, bool)) == CONTENTS
        assert not cut
    except DataError as error:
        assert "x.tgz" in str(error)
