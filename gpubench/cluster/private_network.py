"""Run local workers in a private network namespace, because TensorFlow always listens on every interface.

Making or entering a namespace changes a process for good, and fails if it has threads. So this file does both as a
script, which needs only the standard library:

    private_network.py make               prints "ready", and keeps the namespace until stdin closes
    private_network.py enter PID COMMAND  runs the command in the namespace that this process keeps
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
_PYTHON = [sys.executable, "-I", "-S"]
_SCRIPT = [*_PYTHON, __file__]


@contextmanager
def private_network() -> Iterator[list[str] | None]:
    """Yield a prefix that execs a command in a network with only loopback, or None if none can be made.

    All commands run with one prefix share that network.
    """
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen([*_SCRIPT, "make"], stdin=pipe, stdout=pipe, stderr=nowhere, process_group=0) as keeper:
        try:
            prefix = [*_SCRIPT, "enter", str(keeper.pid)]
            made = keeper.stdout and keeper.stdout.readline() == b"ready\n"
            # A sandbox can allow making a namespace and still forbid entering it.
            yield prefix if made and subprocess.call([*prefix, *_PYTHON, "-c", ""], stderr=nowhere) == 0 else None
        finally:
            keeper.kill()


def _call(function: str, *arguments: int) -> None:
    # os.unshare and os.setns need Python 3.12.
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def make() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", CLONE_NEWNET)
    except PermissionError:
        if user == 0:
            raise  # a user namespace would cost root its access to other users' files
        _call("unshare", CLONE_NEWUSER | CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    print("ready", flush=True)
    sys.stdin.read()


def enter(pid: str, *command: str) -> None:
    # Python's start-up may set LC_CTYPE, and ignores two signals; the command must inherit neither.
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    environment = {name: value for name, _, value in entries if name}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    outside, user = Path("/proc/self/ns/net").stat(), Path(f"/proc/{pid}/ns/user")
    net = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if not user.samefile("/proc/self/ns/user"):
        _call("setns", os.open(user, os.O_RDONLY), CLONE_NEWUSER)
    _call("setns", net, CLONE_NEWNET)
    if os.path.samestat(outside, Path("/proc/self/ns/net").stat()):
        raise OSError("this system only pretends to have namespaces")
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    try:
        make() if sys.argv[1] == "make" else enter(*sys.argv[2:])
    except OSError as error:
        sys.exit(f"Cannot {sys.argv[1]} the private network: {error}")
