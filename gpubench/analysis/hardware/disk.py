"""Judge storage by what training on a host's cards needs, because healthy disks differ over tenfold."""

from collections.abc import Sequence

from msgspec import structs

from gpubench.analysis.hardware.cards import find_card
from gpubench.hardware_report import Cause, DeviceReport, Disk, Verdict

# MLPerf Storage's ResNet-50 on one H100 SXM. Other cards count by their memory bandwidth, which limits that model.
H100_MEMORY_GBPS, H100_READ_GB_PER_SECOND, H100_IMAGES_PER_SECOND = 3350, 0.20, 1750
# The checkpoint of an 8B model fills a sixth of eight such cards. Written hourly, it may take a tenth of the time.
CHECKPOINT_SHARE, CHECKPOINT_SECONDS = 1 / 6, 360

# In the order of `Disk.figures`, the cause for one that falls short, and its fix.
_SHORT = {
    "slow-reads": "Keep the data on a local NVMe drive, or check the volume's throughput limit.",
    "slow-writes": "Write checkpoints to faster storage, or less often.",
    "slow-small-files": "Pack the examples into large shards, or copy them to a local NVMe drive.",
}


def judge_disk(disk: Disk, devices: Sequence[DeviceReport]) -> Disk:
    """Return the disk with what its host's `devices` need of it, its verdict and its causes."""
    read = write = files = None
    if all(bandwidths := [_memory_gbps(device) for device in devices]) and devices:
        h100s = sum(bandwidths) / H100_MEMORY_GBPS
        read, files = h100s * H100_READ_GB_PER_SECOND, h100s * H100_IMAGES_PER_SECOND
        write = sum(device.memory_bytes or 0 for device in devices) / 1e9 * CHECKPOINT_SHARE / CHECKPOINT_SECONDS
    disk = structs.replace(
        disk, needed_read_gb_per_second=read, needed_write_gb_per_second=write, needed_files_per_second=files
    )
    short = [
        Cause(code, f"Its {name} test reaches {rate:,.2f} {unit}, and training on these cards needs {need:,.2f}.", fix)
        for (code, fix), (name, unit, rate, need) in zip(_SHORT.items(), disk.figures, strict=True)
        if rate is not None and need is not None and rate < need
    ]
    causes = [cause for cause in disk.causes if cause.code not in _SHORT] + short
    verdict: Verdict = "slow" if short else "unknown" if any(None in figure for figure in disk.figures) else "ok"
    is_faulty = any(cause.code == "disk-errors" for cause in causes)
    return structs.replace(disk, verdict="faulty" if is_faulty else verdict, causes=causes)


def _memory_gbps(device: DeviceReport) -> float:
    """Return a card's rated bandwidth, or else its measured one. A CPU, which sets no need, has 0."""
    if not device.uuid:
        return 0.0
    card = find_card(device.name, device.memory_bytes)
    return card.memory_gbps if card else next((one.value for one in device.tests if one.test == "memory"), 0.0)
