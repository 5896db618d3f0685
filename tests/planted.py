"""Made-up ChestX-ray14 data that a small network can learn: each finding plants its own mark."""

import numpy as np
from PIL import Image

from gpubench.datasets.readers.xray_labels import FINDINGS

TABLE = "Data_Entry_2017_v2020.csv"
_SHARE = 0.3  # of the images that have each finding


def _marks(size):
    """[14, size, size]: seven textures, each in the upper or in the lower half.

    A random crop moves everything by up to a seventh of the side, so a mark is a texture that fills a band
    from edge to edge, not a spot. Mirrored, each is the same texture. Their periods are an eighth of the side
    or more, which survives reducing to 32 pixels.
    """
    y, x = (np.mgrid[:size, :size] + 0.5) / size - 0.5

    def wave(along, cycles):
        return np.cos(2 * np.pi * cycles * along)

    textures = [
        np.ones_like(x),
        *(wave(along, cycles) for along in (x, y) for cycles in (4.5, 9)),
        *(1.5 * wave(x, cycles) * wave(y, cycles) for cycles in (4.5, 9)),
    ]
    return np.array([texture * band for band in (y < -0.03, y > 0.03) for texture in textures])


def write_planted_xrays(folder, *, patients, size=64, shuffled=False, seed=0):
    """Write a label table and `images/`, two images a patient, and return `folder`.

    With `shuffled` the images are the same but the table's findings are permuted, so nothing can be learned.
    """
    random = np.random.default_rng(seed)
    findings = random.random((2 * patients, len(FINDINGS))) < _SHARE
    marks = _marks(size)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    names = [f"{index // 2 + 1:08}_{index % 2:03}.png" for index in range(len(findings))]
    for name, present in zip(names, findings, strict=True):
        pixels = 110 + 36 * marks[present].sum(axis=0) + random.normal(0, 4, (size, size))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "images" / name, compress_level=1)
    lines = ["Image Index,Finding Labels,Patient ID"]
    for name, present in zip(names, random.permutation(findings) if shuffled else findings, strict=True):
        lines.append(f"{name},{'|'.join(np.array(FINDINGS)[present]) or 'No Finding'},{int(name[:8])}")
    (folder / TABLE).write_text("\n".join(lines) + "\n")
    return folder
