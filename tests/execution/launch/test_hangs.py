"""Which worker a hang is blamed on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpubench.cluster.membership import local_cluster
from gpubench.execution.launch.process import State, state_of
from tests.execution.launch.test_suspension import HANG_SECONDS, WITH_FAKE_WORKER

COMMAND = [
    sys.executable,
    "-c",
    WITH_FAKE_WORKER,
    "synthetic",
    "--gpus=cpu",
    f"--hang-timeout={HANG_SECONDS}",
    "--json",
]


def start(*flags, **variables):
    return subprocess.Popen([*COMMAND, *flags], env=os.environ | variables, stdout=subprocess.PIPE)


def error_of(command):
    return json.loads(command.communicate(timeout=100)[0])["error"]


def stacks(*threads):
    heads = [f"Thread 0x0{n} (most recent call first):\n" for n in range(len(threads))]
    return "\n".join(f'{head}  File "{file}", line 1 in f\n' for head, file in zip(heads, threads, strict=True))


@pytest.mark.parametrize(
    ("printed", "state"),
    [
        ("", State.FROZEN),
        ("a DataLoader's process still prints\n", State.FROZEN),
        (stacks("/threading.py", "/torch/autograd/graph.py"), State.WAITING),
        (stacks("/torch/distributed/x.py", "/my/loader.py"), State.STUCK),
        (stacks("/threading.py", "/tensorflow/python/eager/execute.py"), State.WAITING),
        (stacks("/tensorflow/python/ops/script_ops.py", "/tensorflow/python/eager/execute.py"), State.STUCK),
    ],
)
def test_stacks_tell_a_stuck_worker_from_one_that_waits(printed, state):
    assert state_of(printed) is state


def test_the_worker_that_holds_the_others_up_is_named_with_its_log(tmp_path):
    replicas, tasks = ["--engine=torch", "--cpu-replicas=3"], local_cluster(2)
    commands = {  # all at once, since each waits for its limit
        "frozen": start(*replicas, FATE="freeze", GPUBENCH_LOCK_DIR=str(tmp_path / "a")),
        "stuck": start(*replicas, FATE="stall", GPUBENCH_LOCK_DIR=str(tmp_path / "b")),
        "unknown": start(*replicas, FATE="hang", GPUBENCH_LOCK_DIR=str(tmp_path / "c")),
        "elsewhere": start(FATE="freeze", TF_CONFIG=tasks[0].tf_config()),
    }
    with start(FATE="freeze", TF_CONFIG=tasks[1].tf_config()):
        errors = {name: error_of(command) for name, command in commands.items()}
    assert errors.pop("unknown")["message"].startswith("Worker 0 or worker 1 or worker 2 made no progress")
    for name, error in errors.items():
        assert error["message"].startswith("Worker 1 ")
        assert "worker-1.log" in error["message"]
        assert ("frozen" in error["message"]) == (name != "stuck")
    assert "fake_worker.py" in Path(errors["stuck"]["log"]).read_text()
