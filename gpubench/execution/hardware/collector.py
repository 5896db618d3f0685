"""Gather a worker's findings as they arrive, with the driver's readings, so that a report can be made at any time."""

from msgspec import structs

from gpubench import protocol
from gpubench.analysis.hardware import burn_in
from gpubench.analysis.hardware.links import with_bandwidth
from gpubench.hardware_report import AllReduce, Figure, HardwareReport, Moment
from gpubench.machine_info import GpuSample
from gpubench.protocol import AnyEvent, Phase, Warned
from gpubench.system.card_watch import CardWatch

ALL_REDUCE_STAGE = "the all-reduce"


class Collector:
    """Fills in `blank`, a report that has its devices and no figures yet."""

    def __init__(self, blank: HardwareReport, watch: CardWatch, burn_in_seconds: float) -> None:
        self._blank, self._watch, self._asked_seconds = blank, watch, burn_in_seconds
        self._figures: list[list[Figure]] = [[] for _ in blank.devices]
        self._trends: list[list[Moment]] = [[] for _ in blank.devices]
        self._all_reduce: list[AllReduce] = []
        self._warnings = list(blank.warnings)
        self.stage: str | None = None  # what the worker was last seen doing, for the message if it dies
        self._burnt: protocol.BurnInMeasured | None = None  # the newest, which has the counts so far

    def add(self, event: AnyEvent) -> Phase | None:
        """Take an event in, and return the progress that it shows, if any."""
        cards = self._watch.cards
        match event:
            case Warned(notice):
                self._warnings.append(notice)
            case Phase(code="all_reduce"):
                self.stage = ALL_REDUCE_STAGE
            case protocol.KernelStarted(device, test):
                self.stage, self._watch.testing = f"the {test} test of device {device}", (device, test == "matmul")
                return Phase(name="Testing devices", done=device, total=len(self._figures))
            case protocol.KernelMeasured(device, figure):
                self.stage = self._watch.testing = None
                self._figures[device].append(figure)
                if cards:  # a test can end between two of the thread's readings
                    cards[device].read(computing=figure.test == "matmul")
            case protocol.AllReduceMeasured(members):
                self.stage = None
                path = cards[members[0]].path_to(cards[members[1]]) if cards and len(members) == 2 else None
                self._all_reduce.append(structs.replace(with_bandwidth(event), path=path))
            case protocol.BurnInMeasured():
                return self._add_moment(event)
        return None

    def report(self) -> HardwareReport:
        """Return all that has arrived, not yet judged."""
        states = [card.state() for card in self._watch.cards] or [device.state for device in self._blank.devices]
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

    def _add_moment(self, event: protocol.BurnInMeasured) -> Phase:
        self.stage, self._burnt = f"the burn-in, after {event.seconds:.0f} s", event
        samples = [card.read(computing=True) for card in self._watch.cards] or [GpuSample(uuid="")] * len(self._trends)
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
