"""Show on real runs that `check` passes ten unchanged nights, and fails an eleventh on a busy machine.

python -m benchmarks.false_alarms [--runs-dir EMPTY_FOLDER]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNCHANGED_NIGHTS = 10
TAG = "false-alarms"
GPUBENCH = [sys.executable, "-m", "gpubench"]
# It ends by itself after ten minutes, or as soon as this script is gone.
BUSY_LOOP = """
import os, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
parent, end = os.getppid(), time.monotonic() + 600
while time.monotonic() < end and os.getppid() == parent:
    sum(range(100_000))
"""


@contextmanager
def busy_cores() -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", BUSY_LOOP, str(core)]) for core in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def benchmark(where: list[str]) -> None:
    command = ["synthetic", "--config", "mnist-mlp", "--seconds", "4", "--quiet"]
    subprocess.run([*GPUBENCH, *command, *where], check=True)


def judge(name: str, where: list[str]) -> tuple[int, str]:
    """Print the night, and return the exit code of `check` and its verdict."""
    done = subprocess.run([*GPUBENCH, "check", "--json", *where], stdout=subprocess.PIPE, check=False)
    (series,) = json.loads(done.stdout)["series"]
    rate = series["figures"][0]
    limit = f"alarm below {rate['limit']:,.0f}" if rate["limit"] else "no baseline yet"
    print(f"{name:>8} {rate['value']:10,.0f} examples/s  {series['verdict']:12} {limit}", flush=True)
    return done.returncode, series["verdict"]


def experiment(folder: Path) -> bool:
    where = ["--tag", TAG, "--runs-dir", str(folder)]
    false_alarms = 0
    for night in range(1, UNCHANGED_NIGHTS + 1):
        benchmark(where)
        false_alarms += judge(f"night {night}", where)[0] != 0
    with busy_cores():
        benchmark(where)
    caught = judge("busy", where) == (3, "slower")
    print(f"False alarms: {false_alarms} of {UNCHANGED_NIGHTS}. Busy night: {'caught' if caught else 'missed'}.")
    return caught and not false_alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs-dir", type=Path, help="keep the runs here; default: a temporary folder")
    kept = parser.parse_args().runs_dir
    if kept and kept.exists() and any(kept.iterdir()):
        parser.error(f"{kept} is not empty, and older runs would join the baseline.")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if experiment(kept or Path(scratch)) else 1)


if __name__ == "__main__":
    main()
