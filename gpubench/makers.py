"""What differs between the makers of cards: names, variables, tools and precisions. Their drivers are in `system`."""

import re
from dataclasses import dataclass

from gpubench.machine_info import Gpu

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# HIP's UUID is a card's 64-bit serial number. For a card without one, system/amd.py makes one up and adds HIP's index.
AMD_UUID = re.compile(r"GPU-[0-9a-f]{16}(?:-(?P<number>[0-9]+))?")
_AMD_MATRIX_CORES = re.compile(r"gfx(908|90a|9[45].|1[12]..)")  # CDNA, and RDNA from its third generation on
_AMD_TF32 = re.compile(r"gfx9[45].")  # MI350 builds it from bf16 products
_LEAST_CAPABILITY = {"fp16": 7, "bf16": 8, "tf32": 8}


@dataclass(frozen=True, kw_only=True)
class Maker:
    """A maker's words, for messages, and its commands, for advice."""

    name: str
    platform: str  # what a framework is built for
    link: str  # between cards
    # Commands that show each card's state, its UUID, its processes, and its wiring.
    status: str
    cards: str
    processes: str
    links: str
    bug_report: str  # collects what a vendor asks for
    set_power: str  # takes `card` and `watts`
    reset: str
    fabric: str  # what to check when no pair of cards uses the links


NVIDIA = Maker(
    name="NVIDIA",
    platform="CUDA",
    link="NVLink",
    status="`nvidia-smi`",
    cards="`nvidia-smi -L`",
    processes="`nvidia-smi`",
    links="`nvidia-smi topo -m` and `nvidia-smi nvlink --status`",
    bug_report="`sudo nvidia-bug-report.sh`",
    set_power="`sudo nvidia-smi -i {card} -pl {watts:g}`",
    reset="`sudo nvidia-smi -r`",
    fabric="nvidia-fabricmanager",
)
AMD = Maker(
    name="AMD",
    platform="ROCm",
    link="xGMI",
    status="`amd-smi monitor`",
    cards="`amd-smi list -e`",
    processes="`amd-smi process`",
    links="`amd-smi topology` and `amd-smi xgmi`",
    bug_report="`amd-smi static`, `amd-smi metric` and `sudo dmesg`",
    set_power="`sudo amd-smi set --gpu {card} --power-cap {watts:g}`",
    reset="`sudo amd-smi reset --gpureset --gpu all`",
    fabric="that the kernel was started with iommu=pt",
)


def maker_of(uuid: str | None) -> Maker:
    """Return the maker of the card with this UUID, which jobs and stored reports all carry."""
    return AMD if AMD_UUID.fullmatch(uuid or "") else NVIDIA


def accelerates(gpu: Gpu, precision: str) -> bool | None:
    """Tell whether the card has tensor or matrix cores for fp16, bf16 or tf32. None if its generation is unknown."""
    generation = gpu.architecture or gpu.compute_capability
    return generation_accelerates(generation, precision) if generation else None


def generation_accelerates(generation: str, precision: str) -> bool:
    """`generation` is NVIDIA's compute capability, such as "9.0", or AMD's architecture, such as "gfx942"."""
    if generation.startswith("gfx"):
        return bool((_AMD_TF32 if precision == "tf32" else _AMD_MATRIX_CORES).fullmatch(generation))
    return float(generation) >= _LEAST_CAPABILITY[precision]
