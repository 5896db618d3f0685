"""Connect a cluster's hosts through the chief's port, before any of them starts a worker."""

import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import msgspec

from gpubench.cluster import ports
from gpubench.cluster.interfaces import host_and_port, is_loopback
from gpubench.cluster.membership import Cluster
from gpubench.cluster.messages import MAX_LINE_BYTES, Abort, Hello, Link, Start, encode, printable
from gpubench.errors import GpubenchError, RunError, UsageError, error_of, first_few
from gpubench.result import Failure

_RETRY_SECONDS = 0.2
_CONNECT_SECONDS = 5.0
# The chief gives up at the earliest worker's deadline. Workers wait this much longer for its answer.
_ANSWER_SECONDS = 2.0
_HELLO_SECONDS = 1.0  # for the rest of a first message; a worker that was too slow calls again
_MOST_CALLERS = 64

# The links by worker index, and what each worker shared.
Connections = tuple[dict[int, Link], list[dict[str, Any]]]


def rendezvous(cluster: Cluster, agree: dict[str, Any], share: dict[str, Any], timeout: float) -> Connections:
    """Wait for every host process to connect, and return the links and shares. The chief's port is then free again.

    Raises UsageError on every host if an `agree` value differs from the chief's, and RunError after `timeout` seconds.
    """
    line = encode(Hello(cluster.key, cluster.index, timeout, agree, share))
    hello = msgspec.json.decode(line, type=Hello)  # compare as the others will, with tuples turned to lists
    return (_as_chief if cluster.index == 0 else _as_worker)(cluster, hello, timeout)


def _listen(cluster: Cluster) -> socket.socket:
    try:
        return ports.listen(cluster.endpoint.host, host_and_port(cluster.addresses[0])[1], cluster.endpoint.only_on)
    except OSError as error:
        setting = "TF_CONFIG" if cluster.source == "TF_CONFIG" else "GPUBENCH_PORT"
        raise RunError(
            f"The chief cannot listen on {cluster.addresses[0]}: {error.strerror}. Check that only one "
            f"process has index 0, or choose another port in {setting}.",
            kind="port-unavailable",
        ) from error


def _as_chief(cluster: Cluster, chief: Hello, timeout: float) -> Connections:
    joined: dict[Link, Hello] = {}
    try:
        with _listen(cluster) as listener:
            _admit_workers(cluster, listener, joined, timeout)
        hellos = sorted(joined.values(), key=lambda hello: hello.index)
        _check_workers(cluster, chief, hellos, timeout)
    except BaseException as error:
        stopped = f"The chief, {cluster.name(0)}, was stopped while it waited for the other workers."
        failure = Failure.of(error) if isinstance(error, GpubenchError) else Failure("peer-missing", stopped)
        for link in joined:
            link.send(Abort(failure))
            link.close()
        raise
    shared = [hello.share for hello in (chief, *hellos)]
    for link in joined:
        link.send(Start(shared))
    return {hello.index: link for link, hello in joined.items()}, shared


def _admit_workers(cluster: Cluster, listener: socket.socket, joined: dict[Link, Hello], timeout: float) -> None:
    """Add workers to `joined` until all have come, or the chief's or a worker's timeout has passed."""
    deadlines: dict[Any, float] = {listener: time.monotonic() + timeout}
    callers: list[Any] = []  # the links that have sent nothing yet
    listener.setblocking(False)
    try:
        while len(joined) < len(cluster.addresses) - 1 and (left := min(deadlines.values()) - time.monotonic()) > 0:
            ready = wait([*deadlines, *callers], min(left, 60))
            for link in joined.keys() & ready:  # a waiting worker sends nothing, so this one has left. It may come back
                del joined[link], deadlines[link]
                link.close()
            for link in [link for link in callers if link in ready]:
                callers.remove(link)
                if hello := _hello_of(link, cluster):
                    joined[link], deadlines[link] = hello, time.monotonic() + hello.patience_seconds
                else:
                    link.close()
            with suppress(OSError):  # nobody has called, or the caller has hung up
                callers.append(Link(listener.accept()[0]))
            if len(callers) > _MOST_CALLERS:
                callers.pop(0).close()  # if that was a worker, it calls again
    finally:
        for link in callers:
            link.close()


def _hello_of(link: Link, cluster: Cluster) -> Hello | None:
    """Return a caller's first message, if the caller is a worker of this cluster."""
    with suppress(OSError):
        if isinstance(hello := link.receive(_HELLO_SECONDS), Hello):
            if hello.cluster == cluster.key and 0 < hello.index < len(cluster.addresses):
                return hello
            message = (
                f"The chief at {cluster.addresses[0]} belongs to a cluster with other addresses. Give every "
                "host the same cluster, and runs that share a host different ports."
            )
            link.send(Abort(Failure(UsageError.kind, message)))
    return None


def _check_workers(cluster: Cluster, chief: Hello, hellos: list[Hello], timeout: float) -> None:
    """Raise if the run cannot start, for a repeated index, differing settings or a missing worker."""
    came = [hello.index for hello in hellos]
    if twice := sorted({index for index in came if came.count(index) > 1}):
        raise UsageError(f"Two processes say they are {cluster.name(twice[0])}. Give each its own index.")
    if differing := [
        printable(f"{cluster.name(hello.index)} has {key} {theirs!r} where the chief has {ours!r}", 500)
        for hello in hellos
        for key in chief.agree | hello.agree
        if (theirs := hello.agree.get(key)) != (ours := chief.agree.get(key))
    ]:
        raise UsageError(
            f"The workers' settings or data differ: {first_few(differing, '; ')}. "
            "Run the same command, on the same data, on every host."
        )
    if absent := [cluster.name(index) for index in range(1, len(cluster.addresses)) if index not in came]:
        message = (
            f"Waited up to {timeout:g} s for {first_few(absent)}, which never came. Start the same command "
            f"there and check that it can reach {cluster.addresses[0]}, or raise --peer-timeout."
        )
        named = host_and_port(cluster.addresses[0])[0]
        if is_loopback(cluster.endpoint.host) and cluster.local_count < len(cluster.addresses):
            message += f" Other hosts cannot: on the chief, {named} is loopback. Give {cluster.source} its IP address."
        raise RunError(message, kind="peer-missing")


def _connect(cluster: Cluster, deadline: float) -> socket.socket:
    host, port = host_and_port(cluster.addresses[0])
    if host == host_and_port(cluster.addresses[cluster.index])[0]:
        host = cluster.endpoint.host  # the chief listens where this process does, whatever the name resolves to here
    seconds = min(_CONNECT_SECONDS, max(deadline - time.monotonic(), _RETRY_SECONDS))
    connection = socket.create_connection((host, port), seconds)
    # The port that the system picked for this end may be one that TensorFlow is about to bind.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return connection


def _call_chief(cluster: Cluster, hello: Hello, deadline: float) -> Connections:
    """Send Hello to the chief and wait for its answer, once. Raises OSError if a retry may help."""
    link = Link(_connect(cluster, deadline), MAX_LINE_BYTES * len(cluster.addresses))
    try:
        link.send(msgspec.structs.replace(hello, patience_seconds=deadline - time.monotonic()))
        answer = link.receive(deadline + _ANSWER_SECONDS - time.monotonic())
        if isinstance(answer, Abort):
            raise error_of(answer.failure.kind, answer.failure.message)
        if not isinstance(answer, Start) or len(answer.shared) != len(cluster.addresses):
            raise OSError("the port is open, but no chief answered")
    except BaseException:
        link.close()
        raise
    return {0: link}, answer.shared


def _as_worker(cluster: Cluster, hello: Hello, timeout: float) -> Connections:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _call_chief(cluster, hello, deadline)
        except (OSError, UnicodeError) as error:
            # Retry even after a wrong answer: the previous run's TensorFlow may still hold the port.
            if time.monotonic() + _RETRY_SECONDS >= deadline:
                raise RunError(
                    f"Waited {timeout:g} s for the chief, {cluster.name(0)}, which never came "
                    f"({getattr(error, 'strerror', None) or error}). Start the same command there and check "
                    "that its port can be reached, or raise --peer-timeout.",
                    kind="peer-missing",
                ) from error
        time.sleep(_RETRY_SECONDS)
