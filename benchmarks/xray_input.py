"""Packed X-ray input alone, against per-image tf.data decoding of the same 264-pixel PNGs.

python -m benchmarks.xray_input CHESTXRAY_FOLDER
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.command import gpubench

MOST_IMAGES = 1000


def main(source):
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "chestxray")
        (data / "images").mkdir(parents=True)
        for table in source.glob("Data_Entry*.csv"):
            (data / table.name).symlink_to(table.absolute())
        for file in sorted(source.rglob("*.png"))[:MOST_IMAGES]:
            Image.open(file).convert("L").resize((264, 264), Image.Resampling.BILINEAR).save(
                data / "images" / file.name
            )
        flags = ["--dataset", "chestxray", "--model", "mlp", "--batch-size", 64, "--gpus", "cpu", "--seconds", 4]
        flags += ["--data-dir", data, "--cache-dir", Path(scratch, "cache")]
        packed, decoded = (
            gpubench("diagnose", *flags, "--pipeline", pipeline)["rates"]["input_alone"]["examples_per_second"]
            for pipeline in ("packed", "tfdata")
        )
    print(f"packed {packed:,.0f} images/s, tfdata {decoded:,.0f} images/s: {packed / decoded:.1f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
