"""Gather a worker's findings as they arrive, with the driver's readings, so that a report can be made at any time."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from msgspec import structs

from gpubench import protocol
from gpubench.analysis.hardware import burn_in
from gpubench.hardware_report import AllReduce, CardState, Figure, HardwareReport, Moment
from gpubench.machine_info import Gpu, GpuSample
from gpubench.makers import AMD, maker_of
from gpubench.protocol import AnyEvent, Phase, Warned
from gpubench.system import pci
from gpubench.system.driver import optional
from gpubench.system.monitor.readings import GpuReader, Poller

ALL_REDUCE_STAGE = "the all-reduce"
_POLL_SECONDS = 0.2
# A throttle reason counts if it is in this share of the readings, and in two: a change of clocks can set one briefly.
_LASTING = 0.25


class WatchedCard:
    """What explains a card's figures: its link under load, limits, heat and errors."""

    def __init__(self, reader: GpuReader, session: ExitStack) -> None:
        self._reader, self.card = reader, reader.card
        self._earlier_errors, self._earlier_links = self.card.memory_errors(), self.card.links()
        self.card.watch_events(session)
        self._route = pci.route(reader.gpu.bus_id)
        if maker_of(reader.gpu.uuid) is AMD:  # the first link is inside the card, to a switch of its own
            self._route = self._route[1:] or self._route
        self._generation = self._width = 0
        self._peak_celsius = 0.0
        self._reasons: Counter[str] = Counter()
        self._computing_readings = 0
        self._lock = threading.Lock()

    def read(self, computing: bool) -> GpuSample:
        """Take a reading under load. Throttling is counted only while `computing`: copies do not provoke it."""
        with self._lock:
            sample = self._reader.read()
            generation, width = self.card.pcie_link()
            self._generation, self._width = max(self._generation, generation or 0), max(self._width, width or 0)
            self._peak_celsius = max(self._peak_celsius, sample.temperature_celsius or 0)
            if computing:
                self._computing_readings += 1
                self._reasons.update(sample.throttle_reasons or [])
            return sample

    def state(self) -> CardState:
        errors, earlier, links = self.card.memory_errors(), self._earlier_errors, self.card.links()
        down = [link for link, is_up in links.items() if not is_up]
        least = max(2, _LASTING * self._computing_readings)
        return structs.replace(
            self.card.condition(),
            pcie_generation=self._generation or None,
            pcie_width=self._width or None,
            pcie_route=self._route,
            nvlinks_up=len(links) - len(down) if links else None,
            nvlinks_down=len(down) if links else None,
            nvlinks_lost=sum(self._earlier_links.get(link, False) for link in down) if links else None,
            peak_temperature_celsius=self._peak_celsius or None,
            throttle_reasons=sorted(reason for reason, times in dict(self._reasons).items() if times >= least),
            earlier_memory_errors=earlier,
            new_memory_errors=None if errors is None or earlier is None else max(errors - earlier, 0),
            other_use=self._reader.other_use,
        )


class Collector(Poller):
    """Fills in the `blank` report, and keeps reading the card under test. Make it before the worker."""

    def __init__(self, blank: HardwareReport, gpus: Sequence[Gpu], burn_in_seconds: float) -> None:
        super().__init__(gpus)
        self._blank, self._asked_seconds = blank, burn_in_seconds
        self._cards = [WatchedCard(reader, self._sessions) for reader in self._readers]
        self._testing: tuple[int, bool] | None = None  # the card's position, and whether it is computing
        self._figures: list[list[Figure]] = [[] for _ in blank.devices]
        self._trends: list[list[Moment]] = [[] for _ in blank.devices]
        self._all_reduce: list[AllReduce] = []
        self._warnings = list(blank.warnings)
        self.stage: str | None = None  # what the worker was last seen doing, for the message if it dies
        self._burnt: protocol.BurnInMeasured | None = None  # the newest, which has the counts so far

    def add(self, event: AnyEvent) -> Phase | None:
        """Take an event in, and return the progress that it shows, if any."""
        cards = self._cards
        match event:
            case Warned(notice):
                self._warnings.append(notice)
            case Phase(code="all_reduce"):
                self.stage = ALL_REDUCE_STAGE
            case protocol.KernelStarted(device, test):
                self.stage, self._testing = f"the {test} test of device {device}", (device, test == "matmul")
                return Phase(name="Testing devices", done=device, total=len(self._figures))
            case protocol.KernelMeasured(device, figure):
                self.stage = self._testing = None
                self._figures[device].append(figure)
                if cards:  # a test can end between two of the thread's readings
                    cards[device].read(computing=figure.test == "matmul")
            case protocol.AllReduceMeasured([summed]):
                self.stage, members = None, summed.devices
                is_pair = cards and len(members) == 2
                path = optional(lambda: cards[members[0]].card.path_to(cards[members[1]].card)) if is_pair else None
                self._all_reduce.append(structs.replace(summed, path=path))
            case protocol.BurnInMeasured():
                return self._add_moment(event)
        return None

    def report(self) -> HardwareReport:
        """Return all that has arrived, not yet judged."""
        states = [card.state() for card in self._cards] or [device.state for device in self._blank.devices]
        burnt = self._burnt
        return structs.replace(
            self._blank,
            warnings=list(dict.fromkeys(self._warnings)),
            devices=[
                structs.replace(device, tests=list(figures), state=state)
                for device, figures, state in zip(self._blank.devices, self._figures, states, strict=True)
            ],
            all_reduce=list(self._all_reduce),
            burn_in=burnt
            and burn_in.summarise(self._trends, burnt.checked, burnt.wrong, self._asked_seconds, burnt.memory_share),
        )

    def _poll(self) -> None:
        while self._cards and not self._stop.wait(_POLL_SECONDS):
            if testing := self._testing:
                self._cards[testing[0]].read(computing=testing[1])

    def _add_moment(self, event: protocol.BurnInMeasured) -> Phase:
        self.stage, self._burnt = f"the burn-in, after {event.seconds:.0f} s", event
        samples = [card.read(computing=True) for card in self._cards] or [GpuSample(uuid="")] * len(self._trends)
        for trend, tflops, sample in zip(self._trends, event.tflops, samples, strict=True):
            moment = Moment(
                seconds=event.seconds,
                tflops=tflops,
                temperature_celsius=sample.temperature_celsius,
                power_watts=sample.power_watts,
                throttle_reasons=sample.throttle_reasons or [],
            )
            trend.append(moment)
        faulty = ", ".join(str(device) for device, count in enumerate(event.wrong) if count)
        name = f"Burn-in (wrong results on device {faulty}), seconds" if faulty else "Burn-in, seconds"
        return Phase(name=name, done=round(min(event.seconds, self._asked_seconds)), total=round(self._asked_seconds))
