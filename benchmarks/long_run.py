"""Memory and the size of result.json in a run of the usual length and in one ten times as long.

python -m benchmarks.long_run [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.command import gpubench


def main(usual_seconds):
    with tempfile.TemporaryDirectory() as runs:
        for seconds in (usual_seconds, 10 * usual_seconds):
            run = gpubench("train", "--gpus", "cpu", "--seconds", seconds, "--runs-dir", runs)
            size = Path(run["run_dir"], "result.json").stat().st_size
            print(
                f"{seconds:g} s: {run['steps']:,} steps, {len(run['blocks'])} blocks, {len(run['validation'])} cycles, "
                f"result.json {size / 1e3:.0f} kB, peak heap {run['resources']['peak_heap_bytes'] / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 20.0)
