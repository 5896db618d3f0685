"""Group a PyTorch loop's passes and updates into steps, and count each step's examples and tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

from .watch import Stretch

BY_HAND = 0  # in place of an optimizer's id, where the script updates its weights itself


class Pass(NamedTuple):
    """The first call of a model on the way to a backward pass."""

    model: int  # these three are identities
    site: int
    inputs: int
    shape: tuple[int, ...]  # of its first tensor
    rows: int | None  # the first dimension, if all its tensors share it
    is_text: bool


class Work:
    """What the loop did between two updates of the weights."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.batch_sizes: list[int | None] = []  # from DataLoaders: one of each for each backward pass
        self.surplus_sizes: list[int | None] = []  # of any further batches that were fetched
        self.fetched = self.compiled = False
        self.model_repeated = False  # the model was called several times for one backward pass
        self.model_looped = False  # and by one line
        self.flops = 0
        self.flops_unknown: str | None = None  # the reason

    def trained_sizes(self, ranks: int) -> list[int | None]:
        """Return the sizes of its batches, less what the loop skipped or handed to the other ranks."""
        given = sum(each.rows or 0 for each in self.passes)
        if given and not self.model_repeated and sum(filter(None, self.batch_sizes)) in (given, given * ranks):
            return [given]
        return self.batch_sizes + self.surplus_sizes

    def doubt(self) -> str | None:
        if not self.passes:
            return "no call of a model with a tensor was seen"
        if self.model_looped:
            return "one line calls the model several times for one backward pass"
        first = self.passes[0]
        elsewhere = [each for each in self.passes if each.model == first.model and each.site != first.site]
        if any(each.inputs != first.inputs for each in elsewhere):
            return "several lines call the model, which may or may not be for the same examples"
        return None


class Step:
    """One round of the training loop: the updates until the loop comes back to one of them."""

    def __init__(self, previous: Step | None = None) -> None:
        # How many updates each optimizer made in the step before.
        self._usual = {optimizer: len(sites) for optimizer, sites in previous._sites.items()} if previous else {}
        self.stretches: list[Stretch] = []
        self.works: list[Work] = []
        self._sites: dict[int, set[int]] = {}  # of each optimizer's updates

    def is_over(self, optimizer: int, site: int, work: Work) -> bool:
        """Return whether this update belongs to the next step.

        `site` is the place in the script that it comes from, and `work` is what led up to it.
        """
        sites = self._sites.get(optimizer)
        if not sites:  # a second optimizer joins the step, but a new one takes over, as for the next fold or phase
            is_new = bool(self._usual) and optimizer not in self._usual
            takes_a_place = bool(work.passes) and any(site in others for others in self._sites.values())
            return is_new and (work.fetched or takes_a_place)
        if site in sites or work.fetched:
            return True
        # With no DataLoader to show new batches, a step has as many updates as the one before.
        return not self.works[0].fetched and len(sites) == self._usual.get(optimizer)

    def add(self, optimizer: int, site: int, work: Work, stretch: Stretch) -> None:
        if optimizer == BY_HAND and self.works:  # then each backward pass ends a stretch, accumulated or not
            self.works[0].passes += work.passes
        self._sites.setdefault(optimizer, set()).add(site)
        self.works.append(work)
        self.stretches.append(stretch)

    def counts(self, time_major: bool | None, ranks: int) -> dict[str, Any]:
        """Return its examples and tokens, or why they are unknown. `time_major` is None if that is unknown itself."""
        first = self.works[0]
        passes = [each for each in first.passes if each.site == first.passes[0].site]
        doubt = first.doubt()
        is_text = passes and not doubt and all(each.is_text for each in passes)
        found: dict[str, Any] = {"tokens": sum(each.shape[0] * each.shape[1] for each in passes) if is_text else None}
        if passes:
            found["shape"] = [size for axis, size in enumerate(passes[0].shape) if axis != bool(time_major)]
        sizes = [size for work in self.works for size in work.trained_sizes(ranks if time_major is False else 1)]
        if not (sizes and all(sizes)):
            sizes = [each.shape[1] if time_major else each.rows for each in passes]
            if time_major is None:
                doubt = "the compiled model may take time as its first dimension"
            elif not (doubt or all(sizes)):
                doubt = "the model's inputs share no first dimension"
            if doubt:
                return {**found, "uncounted": doubt}
        return {**found, "examples": sum(filter(None, sizes))}

    def flops(self) -> dict[str, Any]:
        reason = next(filter(None, (work.flops_unknown for work in self.works)), None)
        return {"flops_unknown": reason} if reason else {"flops": sum(work.flops for work in self.works)}
