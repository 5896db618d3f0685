import os
import socket
import subprocess
import sys

import psutil
import pytest

from gpubench.cluster import private_network

SERVE = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); input()"
CALL = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1])))"


@pytest.fixture
def prefix():
    with private_network.private_network() as prefix:
        if prefix is None:
            pytest.skip("this system allows no network namespace")
        yield prefix


def reaches(prefix, port):
    command = [*prefix, sys.executable, "-S", "-c", CALL, str(port)]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_commands_reach_each_other_but_not_the_hosts_ports(prefix):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        assert reaches([], outside.getsockname()[1])
        assert not reaches(prefix, outside.getsockname()[1])
    command = [*prefix, sys.executable, "-S", "-c", SERVE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert reaches(prefix, int(server.stdout.readline()))
        server.communicate(b"\n")


def test_a_command_keeps_its_pid_descriptors_and_environment(prefix):
    read, write = os.pipe()
    command = [*prefix, sys.executable, "-S", "-c", f"import os; os.write({write}, b'%d' % os.getpid())"]
    with subprocess.Popen(command, pass_fds=[write]) as child:
        os.close(write)
        with os.fdopen(read) as pipe:
            assert int(pipe.read()) == child.pid
    assert subprocess.check_output([*prefix, "/usr/bin/env"], env={"ONLY": "a=b"}) == b"ONLY=a=b\n"


def test_no_process_outlasts_the_network():
    before = psutil.Process().children()
    with private_network.private_network():
        pass
    assert psutil.Process().children() == before


def test_a_command_never_runs_in_the_hosts_own_network():
    refused = subprocess.run([*private_network._SCRIPT, "enter", str(os.getpid()), "echo", "ran"], capture_output=True)
    assert (refused.returncode, refused.stdout) == (1, b"")


def test_a_system_that_refuses_gives_none(monkeypatch):
    monkeypatch.setattr(private_network, "_SCRIPT", [sys.executable, "-S", "-c", "raise SystemExit(1)"])
    with private_network.private_network() as prefix:
        assert prefix is None
