"""What `gpubench hardware` measured and concluded: plain data, stored as one JSON file."""

from typing import Literal

from msgspec import Struct, field

from gpubench.machine_info import Machine
from gpubench.result import Failure, Notice

FORMAT = 1

Verdict = Literal["ok", "slow", "faulty", "unknown"]
TestName = Literal["matmul", "memory", "host_to_device", "device_to_host"]
COPIES: tuple[TestName, ...] = ("host_to_device", "device_to_host")
FAILING: tuple[Verdict, ...] = ("slow", "faulty")


class Cause(Struct, frozen=True):
    """Something that is wrong or holds a device back, and what to do. Programs act on `code`."""

    code: str
    seen: str
    fix: str


class Figure(Struct, frozen=True, kw_only=True):
    """The result of one test on one device."""

    test: TestName
    precision: str | None = None
    value: float
    unit: Literal["TFLOP/s", "GB/s"]
    rated: float | None = None
    expected_low: float | None = None  # the least that a healthy card of this kind reaches
    of_siblings: float | None = None  # relative to the machine's other cards of this model
    pinned: bool | None = None  # of a copy: whether the host's memory was page-locked
    wrong: bool = False
    verdict: Verdict = "unknown"


class PcieLink(Struct, frozen=True):
    generation: int
    width: int


class CardState(Struct, frozen=True, kw_only=True):
    """What the driver said about a card. What it would not say is None."""

    pcie_generation: int | None = None  # the best seen under load; an idle card slows its link
    pcie_width: int | None = None
    max_pcie_generation: int | None = None  # that the card and the host have in common
    max_pcie_width: int | None = None  # likewise
    pcie_route: list[PcieLink] = []  # as built, from the card's slot to the CPU; empty where Linux does not show it
    nvlinks_up: int | None = None  # after the test; on AMD's cards, these count xGMI links
    nvlinks_down: int | None = None  # a link that leads nowhere is down too
    nvlinks_lost: int | None = None  # up before the test, and down after it
    power_limit_watts: float | None = None
    default_power_limit_watts: float | None = None
    peak_temperature_celsius: float | None = None
    throttle_reasons: list[str] = []  # those that lasted while it multiplied
    earlier_memory_errors: int | None = None  # uncorrected, from the driver's start to the test's
    new_memory_errors: int | None = None  # uncorrected, during the test
    remapping_failed: bool | None = None  # it had no spare row left for a bad one
    remapping_pending: bool | None = None  # a bad row or page stays in use until the card is reset
    xids: list[int] = []  # the driver's error events during the test
    other_use: str | None = None  # evidence of another process, before the test


class DeviceReport(Struct, frozen=True, kw_only=True):
    name: str
    uuid: str | None = None  # None for a replica on the CPU
    bus_id: str | None = None
    memory_bytes: int | None = None
    verdict: Verdict = "unknown"
    tests: list[Figure] = []
    causes: list[Cause] = []
    state: CardState = CardState()
    host: int = 0  # a position in the report's `hosts`

    @property
    def is_mig(self) -> bool:
        return (self.uuid or "").startswith("MIG-")


class AllReduce(Struct, frozen=True, kw_only=True):
    devices: list[int]  # positions in the report's `devices`
    bytes: int
    seconds: float
    bus_gb_per_second: float
    hosts: list[int] = field(default_factory=lambda: [0])  # positions in its `hosts`
    path: str | None = None  # of a pair: "nvlink", "xgmi", or the widest part of the host between the two
    wrong: bool = False
    verdict: Verdict = "unknown"


class Moment(Struct, frozen=True, kw_only=True):
    """One device during one stretch of a burn-in, which ends at `seconds`."""

    seconds: float
    tflops: float
    temperature_celsius: float | None = None
    power_watts: float | None = None
    throttle_reasons: list[str] = []


class BurnInDevice(Struct, frozen=True, kw_only=True):
    checked_results: int
    wrong_results: int
    first_tflops: float | None = None  # the median of the first few seconds
    last_tflops: float | None = None  # and of the last tenth of the time
    last_throttle_reasons: list[str] = []  # those that lasted through the last tenth
    verdict: Verdict = "unknown"
    trend: list[Moment] = []


class BurnIn(Struct, frozen=True, kw_only=True):
    seconds: float
    asked_seconds: float
    checked_results: int
    wrong_results: int
    memory_share: float | None = None  # of the free memory that was written and checked: the least of any device
    devices: list[BurnInDevice]


class TrainingRun(Struct, frozen=True, kw_only=True):
    """One run of the server suite. Rates are totals over its replicas, and None if it failed."""

    model: str
    precision: str
    replicas: int
    batch_per_replica: int
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    mfu: float | None = None
    error: str | None = None


class Disk(Struct, frozen=True, kw_only=True):
    """The storage behind one folder. A rate is None if it could not be measured past the page cache."""

    path: str
    file_system: str | None = None
    read_gb_per_second: float | None = None
    write_gb_per_second: float | None = None
    small_files_per_second: float | None = None  # opened, read and closed
    needed_read_gb_per_second: float | None = None  # by training on the host's cards
    needed_write_gb_per_second: float | None = None
    needed_files_per_second: float | None = None
    verdict: Verdict = "unknown"
    causes: list[Cause] = []

    @property
    def figures(self) -> list[tuple[str, str, float | None, float | None]]:
        """Each test's name, unit, rate and needed rate."""
        return [
            ("read", "GB/s", self.read_gb_per_second, self.needed_read_gb_per_second),
            ("write", "GB/s", self.write_gb_per_second, self.needed_write_gb_per_second),
            ("small files", "files/s", self.small_files_per_second, self.needed_files_per_second),
        ]


class Host(Struct, frozen=True, kw_only=True):
    address: str  # in a cluster, its IP address and port; else its name
    machine: Machine
    verdict: Verdict = "unknown"  # of its devices, its disk and its link to the other hosts
    causes: list[Cause] = []  # those that belong to none of its devices
    line_gb_per_second: float | None = None  # of its network adapters, in a cluster
    disk: Disk | None = None


class HardwareReport(Struct, frozen=True, kw_only=True, tag_field="kind", tag="hardware"):
    format: int = FORMAT
    id: str
    started_at: str  # ISO 8601, UTC
    engine: str
    # Whether the tests ran to their end. "running" is saved during a burn-in, and stays if the machine goes down.
    status: Literal["ok", "interrupted", "failed", "running"] = "ok"
    error: Failure | None = None
    verdict: Verdict = "unknown"
    causes: list[Cause] = []  # those that belong to no single device
    warnings: list[Notice] = []
    machine: Machine
    hosts: list[Host] = []  # in rank order. `machine` and `disk` are the first's
    devices: list[DeviceReport]
    all_reduce: list[AllReduce] = []
    burn_in: BurnIn | None = None
    training: list[TrainingRun] = []
    disk: Disk | None = None

    def machine_of(self, device: DeviceReport) -> Machine:
        """Return the device's host. The reports of older releases list no `hosts`."""
        return self.hosts[device.host].machine if self.hosts else self.machine
