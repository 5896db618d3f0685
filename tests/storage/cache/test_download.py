import gzip
import hashlib
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpubench.errors import DownloadError, RunError, UsageError
from gpubench.storage.cache import download
from gpubench.storage.cache.download import RemoteFile, fetch
from tests.loopback import serving

BODY = gzip.compress(random.Random(0).randbytes(400_000), mtime=0)
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=taken.append))
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return taken


@pytest.fixture
def server():
    with serving({"a.gz": BODY, "b.gz": BODY}) as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def remote(server, *manners, name="a.gz"):
    urls = tuple(f"{server.url}/{manner}/{name}" for manner in manners)
    return RemoteFile(name, urls, ("0" * 64, SHA256), size=len(BODY))


def manners(server):
    return [manner for manner, _, _ in server.seen]


def ranges(server):
    return [headers["Range"] for _, _, headers in server.seen]


@pytest.mark.parametrize("manner", ["good", "moved", "encoded", "flaky"])
def test_a_file_arrives_as_published(server, folder, manner):
    assert fetch([remote(server, manner)], folder) == [folder / "a.gz"]
    assert (folder / "a.gz").read_bytes() == BODY
    assert not (folder / "a.gz.part").exists()


FAILURES = {
    "403": "HTTP 403",
    "503": "HTTP 503",
    "html": "web page",
    "half": "broke before the end",
    "wrong": "wrong checksum",
    "empty": "empty reply",
    "huge": "far more than",
    "hangup": "no answer",
    "silent": "timed out",
}


@pytest.mark.parametrize(("manner", "reason"), FAILURES.items())
def test_a_bad_source_is_explained_and_the_next_one_serves(server, folder, monkeypatch, manner, reason):
    with monkeypatch.context() as patch:
        if manner == "silent":
            patch.setattr(download, "SILENCE_SECONDS", 0.05)
        with pytest.raises(DownloadError, match=reason) as caught:
            fetch([remote(server, manner)], folder)
    assert f"put these files in {folder}" in str(caught.value)
    assert SHA256 in str(caught.value)
    assert not (folder / "a.gz").exists()
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5 if manner == "silent" else 20)
    assert fetch([remote(server, manner, "good")], folder)[0].read_bytes() == BODY


def test_a_refusal_is_not_retried_but_an_outage_is(server, folder, pauses):
    fetch([remote(server, "403", "503", "good")], folder)
    assert manners(server) == ["403", "503", "503", "503", "good"]
    assert pauses == [4]


def test_retry_after_is_obeyed(server, folder, pauses):
    fetch([remote(server, "busy")], folder)
    assert pauses == [7]


def test_a_source_that_was_down_goes_last_for_later_files(server, folder):
    fetch([remote(server, "503", "good"), remote(server, "503", "good", name="b.gz")], folder)
    assert [manner for manner, name, _ in server.seen if name == "b.gz"] == ["good"]


def test_an_empty_reply_leaves_a_partial_file_alone(server, folder):
    (folder / "a.gz.part").write_bytes(BODY[:1000])
    with pytest.raises(DownloadError):
        fetch([remote(server, "empty")], folder)
    assert (folder / "a.gz.part").read_bytes() == BODY[:1000]


def test_a_partial_file_survives_a_web_page_and_is_resumed(server, folder):
    (folder / "a.gz.part").write_bytes(BODY[:1000])
    assert fetch([remote(server, "html", "good")], folder)[0].read_bytes() == BODY
    assert ranges(server) == ["bytes=1000-", "bytes=1000-"]


@pytest.mark.parametrize("leftover", [BODY[:1000], b"junk", BODY, BODY + b"more"], ids=len)
@pytest.mark.parametrize("manner", ["good", "rangeless"])
def test_no_leftover_spoils_a_download(server, folder, leftover, manner):
    (folder / "a.gz.part").write_bytes(leftover)
    assert fetch([remote(server, manner)], folder)[0].read_bytes() == BODY


def test_an_interrupted_download_has_no_final_name_and_goes_on_later(server, folder):
    def interrupt(task, done, total, unit):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch([remote(server, "good")], folder, progress=interrupt)
    assert not (folder / "a.gz").exists()
    kept = (folder / "a.gz.part").stat().st_size
    assert fetch([remote(server, "good")], folder)[0].read_bytes() == BODY
    assert ranges(server) == [None, f"bytes={kept}-"]


def test_md5_decides_where_there_is_no_sha256_and_size_is_only_a_hint(server, folder):
    file = replace(remote(server, "wrong", "good"), checksums=(hashlib.md5(BODY).hexdigest(),), size=5)
    assert fetch([file], folder)[0].read_bytes() == BODY


def test_mirrors_replace_the_usual_addresses(server, folder):
    with pytest.raises(DownloadError):
        fetch([remote(server, "good")], folder, mirrors=[f"{server.url}/403/", f"{server.url}/404"])
    asked = [(manner, name) for manner, name, _ in server.seen]
    assert asked == [("403", "set/a.gz"), ("403", "a.gz"), ("404", "set/a.gz"), ("404", "a.gz")]


@pytest.mark.parametrize("place", ["a.gz", "set/a.gz"])
@pytest.mark.parametrize("as_url", [True, False])
def test_a_folder_serves_as_a_mirror(server, folder, tmp_path, place, as_url):
    mirror = tmp_path / "usb stick"
    (mirror / "set").mkdir(parents=True)
    (mirror / place).write_bytes(BODY)
    (path,) = fetch([remote(server)], folder, mirrors=[mirror.as_uri() if as_url else str(mirror)])
    assert path.read_bytes() == BODY


@pytest.mark.parametrize("mirror", ["", "ftp://127.0.0.1", "http://", "http://me:hunter2/x@127.0.0.1", "file://x"])
def test_a_malformed_mirror_is_refused_without_being_repeated(server, folder, mirror):
    with pytest.raises(UsageError, match="--mirror must be") as caught:
        fetch([remote(server)], folder, mirrors=[mirror])
    assert "hunter2" not in str(caught.value)


def test_credentials_are_sent_and_never_shown(server, folder):
    mirror, shown = server.url.replace("//", "//me:hunter2@") + "/503?token=hunter2", []
    with pytest.raises(DownloadError) as caught:
        fetch([remote(server)], folder, mirrors=[mirror], progress=lambda *report: shown.append(report))
    assert server.seen[0][2]["Authorization"].startswith("Basic ")
    assert shown
    assert "hunter2" not in f"{caught.value} {shown}"


def test_the_proxy_is_used(server, folder, monkeypatch):
    with serving({"a.gz": BODY}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        fetch([remote(server, "good")], folder)
    assert (manners(proxy), manners(server)) == (["good"], [])


def test_a_file_put_there_by_hand_is_hashed_once_and_again_when_it_changes(server, folder):
    (folder / "a.gz").write_bytes(BODY)
    tasks = []
    for _ in range(2):
        fetch([remote(server, "good")], folder, progress=lambda task, *rest: tasks.append(task))
    assert (tasks, server.seen) == (["Verifying a.gz"], [])
    (folder / "a.gz").write_bytes(b"mine")
    assert fetch([remote(server, "good")], folder)[0].read_bytes() == BODY
    assert (folder / "a.gz.rejected-1").read_bytes() == b"mine"


def test_only_the_files_still_missing_are_asked_for(server, folder):
    with pytest.raises(DownloadError) as caught:
        fetch([remote(server, "403"), remote(server, "good", name="b.gz")], folder)
    assert "b.gz" not in str(caught.value)
    assert (folder / "b.gz").read_bytes() == BODY


def test_two_at_once_download_once(server, folder):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: fetch([remote(server, "good")], folder)[0].read_bytes(), range(3)))
    assert results == [BODY] * 3
    assert len(server.seen) == 1


def test_too_little_space_is_found_before_any_request(server, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(RunError, match=r"needs 400.\d kB, but .* has 1.0 kB free"):
        fetch([remote(server, "good")], folder)
    assert server.seen == []


def test_an_unwritable_folder_is_a_usage_error(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write"):
        fetch([remote(server, "good")], tmp_path / "file" / "set")
