"""With a known delay in the input, `diagnose` must change its verdict and predict the gain of removing it.

python -m benchmarks.planted_delay
"""

import sys
import tempfile

from benchmarks.command import gpubench

FLAGS = ["--config", "digits-cnn", "--gpus", "cpu"]
DELAY = ["--input-delay", 0.06]


def main():
    plain, delayed = (gpubench("diagnose", *FLAGS, *delay) for delay in ([], DELAY))
    with tempfile.TemporaryDirectory() as runs:
        flags = [*FLAGS, "--seconds", 8, "--no-eval", "--runs-dir", runs]
        fast, slow = (gpubench("train", *flags, *delay)["throughput"]["examples_per_second"] for delay in ([], DELAY))
    predicted, measured = delayed["max_gain"], fast / slow
    print(f"{plain['verdict']}, and with the delay {delayed['verdict']}")
    print(f"gain predicted {predicted:.2f}x, measured {measured:.2f}x: {predicted / measured - 1:+.0%}")
    flipped = (plain["verdict"], delayed["verdict"]) == ("compute-bound", "input-bound")
    sys.exit(not (flipped and abs(predicted / measured - 1) <= 0.2))


if __name__ == "__main__":
    main()
