import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from gpubench.cluster.membership import host_and_port, local_cluster
from gpubench.cluster.messages import MAX_LINE_BYTES, Hello, Link
from gpubench.cluster.peers import Peers
from gpubench.cluster.rendezvous import rendezvous
from gpubench.errors import RunError, UsageError
from gpubench.result import Failure

AGREE = {"batch_size": 32, "lr_drops": (1.0, 2.0)}


@pytest.fixture
def start():
    """Joins on a thread, and leaves at the end of the test."""
    futures = []

    def start(task, agree=AGREE, timeout=20):
        futures.append(pool.submit(Peers, task, agree=agree, share={"host": task.index}, timeout=timeout))
        return futures[-1]

    with ThreadPoolExecutor(8) as pool:
        yield start
    for future in futures:
        if not future.exception():
            future.result().leave(None)


def eventually(check):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if found := check():
                return found
        time.sleep(0.01)
    pytest.fail("It never happened.")


def test_all_learn_what_each_shared_and_the_port_is_free_again(start):
    tasks = local_cluster(3)
    peers = [future.result() for future in [start(task) for task in reversed(tasks)]]
    assert [each.shared for each in peers] == [[{"host": 0}, {"host": 1}, {"host": 2}]] * 3
    with socket.create_server(host_and_port(tasks[0].addresses[0])):
        assert [each.failure() for each in peers] == [None] * 3


def test_the_chief_gathers_and_broadcasts_values(start):
    chief, *others = [future.result() for future in [start(task) for task in local_cluster(3)]]
    gathered = {}
    for each in (*others, chief):
        each.gather("x" * 100_000 * each.cluster.index, gathered.__setitem__)
    assert {index: len(value) for index, value in gathered.items()} == {1: 100_000, 2: 200_000}
    assert [each.broadcast(each.cluster.index) for each in (chief, *others)] == [0, 0, 0]


def test_a_worker_that_left_the_meeting_may_come_back(start):
    tasks = local_cluster(3)
    chief = start(tasks[0])
    with eventually(lambda: socket.create_connection(host_and_port(tasks[0].addresses[0]))) as early:
        Link(early).send(Hello(tasks[1].key, 1, 20, AGREE, {}))
    assert [future.result().shared for future in [start(task) for task in tasks[1:]]] == [chief.result().shared] * 2


def test_one_cluster_can_meet_again(start):
    tasks = local_cluster(2)
    for _ in range(2):
        for future in [start(task) for task in tasks]:
            assert len(future.result().shared) == 2
            future.result().leave(None)


def test_a_different_setting_is_refused_everywhere(start):
    tasks = local_cluster(3)
    for future in [start(tasks[0]), start(tasks[1], AGREE | {"batch_size": 64}), start(tasks[2])]:
        assert isinstance(future.exception(), UsageError)
        assert f"{tasks[0].name(1)} has batch_size 64 where the chief has 32." in str(future.exception())


@pytest.mark.parametrize("timeouts", [(1, 600), (600, 1)])
def test_a_peer_that_never_comes_is_named_when_the_first_has_waited_enough(start, timeouts):
    tasks = local_cluster(3)
    for future in [start(task, timeout=timeout) for task, timeout in zip(tasks, timeouts, strict=False)]:
        assert future.exception().kind == "peer-missing"
        assert f"for {tasks[0].name(2)}, which never came" in str(future.exception())


def test_a_chief_that_never_comes_is_named(start):
    task = local_cluster(2)[1]
    error = start(task, timeout=0.3).exception()
    assert error.kind == "peer-missing"
    assert task.name(0) in str(error)


def test_two_hosts_with_one_index_are_told(start):
    tasks = local_cluster(3)
    for future in [start(tasks[0]), start(tasks[1]), start(tasks[1])]:
        assert "Two processes say they are worker 1" in str(future.exception())


def test_a_taken_port_is_an_error(start):
    chief = local_cluster(2)[0]
    with socket.create_server(host_and_port(chief.addresses[0])):
        assert isinstance(start(chief).exception(), RunError)


def test_strays_junk_and_other_clusters_do_not_disturb_the_meeting(start):
    tasks = local_cluster(2)
    chief, address = start(tasks[0]), host_and_port(tasks[0].addresses[0])
    with ExitStack() as held:
        for junk in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff\n", b"[1]\n", b"x" * 2 * MAX_LINE_BYTES):
            stray = held.enter_context(eventually(lambda: socket.create_connection(address)))
            with suppress(ConnectionError):
                stray.sendall(junk)
        other = start(replace(tasks[1], addresses=(*tasks[1].addresses, "127.0.0.1:1")))
        assert "cluster with other addresses" in str(other.exception())
        assert start(tasks[1]).result().shared == chief.result().shared


def test_silent_strays_do_not_use_up_the_timeout(start):
    tasks = local_cluster(2)
    chief, address = start(tasks[0], timeout=8), host_and_port(tasks[0].addresses[0])
    with ExitStack() as held:
        for _ in range(20):
            held.enter_context(eventually(lambda: socket.create_connection(address)))
        assert start(tasks[1], timeout=8).result().shared == chief.result().shared


def test_a_failure_reaches_everyone(start):
    tasks = local_cluster(3)
    peers = [future.result() for future in [start(task) for task in tasks]]
    peers[2].leave(Failure("out-of-memory", "No room.\x1b[2J"))
    expected = f"Worker 2 ({tasks[0].addresses[2]}) failed (out-of-memory): No room.?[2J"
    assert [eventually(each.failure) for each in peers[:2]] == [Failure("peer-failed", expected)] * 2


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("kind", ["peer-died", "peer-silent"])
def test_a_dead_or_silent_peer_is_named_to_everyone(start, lost, kind):
    tasks = local_cluster(3)
    futures = [start(task, timeout=1.5) for task in tasks if task.index != lost]
    links, _ = rendezvous(tasks[lost], AGREE, {}, 20)  # meets, but never sends a heartbeat
    with ExitStack() as held:
        for link in links.values():
            link.close() if kind == "peer-died" else held.callback(link.close)
        for future in futures:
            trouble = eventually(future.result().failure)
            assert trouble.kind == kind
            assert trouble.message.startswith(f"Worker {lost} ({tasks[0].addresses[lost]})")


def test_heartbeats_and_early_goodbyes_are_no_trouble(start):
    peers = [future.result() for future in [start(task, timeout=1.5) for task in local_cluster(3)]]
    peers[1].leave(None)
    time.sleep(2)
    peers[0].leave(None)
    assert [each.failure() for each in peers] == [None] * 3
