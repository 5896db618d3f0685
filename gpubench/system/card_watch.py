"""Read from the driver what explains a card's figures: its link under load, its limits, heat and memory errors."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from msgspec import structs

from gpubench.hardware_report import CardState
from gpubench.machine_info import Gpu, GpuSample
from gpubench.makers import AMD, maker_of
from gpubench.system import pci
from gpubench.system.monitor.readings import GpuReader, Poller

_POLL_SECONDS = 0.2
# A throttle reason counts if it is in this share of the readings, and in two: a change of clocks can set one briefly.
_LASTING = 0.25


class WatchedCard:
    """Gathers one card's readings. Make it before the worker starts."""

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

    def path_to(self, other: "WatchedCard") -> str | None:
        return self.card.path_to(other.card) if type(self.card) is type(other.card) else None


class CardWatch(Poller):
    """A context manager that keeps reading the card under test."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        super().__init__(gpus)
        self.cards = [WatchedCard(reader, self._sessions) for reader in self._readers]
        self.testing: tuple[int, bool] | None = None  # the card's position, and whether it is computing

    def _poll(self) -> None:
        while self.cards and not self._stop.wait(_POLL_SECONDS):
            if testing := self.testing:
                self.cards[testing[0]].read(computing=testing[1])
