"""Read and write the variables that hide cards, by the rules that CUDA and HIP follow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from gpubench.machine_info import Gpu
from gpubench.makers import AMD, AMD_UUID, VISIBILITY_VARIABLES, maker_of
from gpubench.result import Notice
from gpubench.system.driver import Inventory

VARIABLE, HIP_VARIABLE, ROCR_VARIABLE = VISIBILITY_VARIABLES
_HIDE_ALL = ("", "-1", "none", "void", "nodevfiles")  # what people and schedulers write on purpose
_UUID = ("GPU-", "MIG-")


def hides_all(value: str) -> bool:
    """Return whether `value` is one of the usual ways to ask for no GPU."""
    return value.strip().lower() in _HIDE_ALL


def visible_only(env: Mapping[str, str], uuids: Sequence[str]) -> dict[str, str]:
    """Return a copy of `env` in which a framework sees exactly `uuids`, in order. With none, it sees no GPU."""
    if uuids and maker_of(uuids[0]) is AMD:
        names = [((match := AMD_UUID.fullmatch(uuid)) and match["number"]) or uuid for uuid in uuids]
        left = ",".join(map(str, range(len(uuids))))
        return {**env, ROCR_VARIABLE: ",".join(names), HIP_VARIABLE: left, VARIABLE: left}
    # Under ROCm, either of AMD's variables would override CUDA's.
    hidden = {HIP_VARIABLE: "-1"} if not uuids and env.keys() & {HIP_VARIABLE, ROCR_VARIABLE} else {}
    return {**env, **hidden, VARIABLE: ",".join(uuids) or "-1"}


def seen_by_hip(listed: Inventory, env: Mapping[str, str]) -> Inventory:
    """Return the inventory with those of AMD's cards that `env` leaves visible.

    ROCR_VISIBLE_DEVICES chooses first. HIP_VISIBLE_DEVICES, or without it CUDA's variable, chooses among what is left.
    """
    found = replace(listed, variable=HIP_VARIABLE)
    for variable in (ROCR_VARIABLE, HIP_VARIABLE if HIP_VARIABLE in env else VARIABLE):
        if variable in env and found.visible:
            visible, notices = parse_visible(env[variable], found.visible, variable)
            if found.mask is None or len(visible) < len(found.visible):
                found = replace(found, variable=variable, mask=env[variable])
            found = replace(found, visible=visible, notices=found.notices + notices)
    return found


def parse_visible(value: str | None, gpus: Sequence[Gpu], variable: str = VARIABLE) -> tuple[list[Gpu], list[Notice]]:
    """Return those of `gpus` that `value` selects, in its order, and any warning."""
    cards = [next(devices) for _, devices in groupby(gpus, lambda gpu: gpu.index)]  # in MIG mode, the first instance
    if value is None:
        return _one_instance(cards), []
    if hides_all(value):
        return [], []
    entries = [entry.strip() for entry in value.rstrip(", ").split(",")]
    found: list[Gpu] = []
    for entry in entries:
        if (entry if maker_of(gpus[0].uuid) is AMD else entries[0]).startswith(_UUID):  # CUDA takes no mixture
            matches = [gpu for gpu in gpus if entry.startswith(_UUID) and gpu.uuid.startswith(entry)]
        else:
            number = re.match(r"\+?[0-9]{1,9}", entry)  # CUDA ignores what follows the digits
            matches = cards[int(number[0]) :][:1] if number else []
        seen = f"In {variable}={value}, {entry!r} names"
        if len(matches) != 1:
            return _one_instance(found), [Notice("visible-devices", f"{seen} no single GPU, so the list ends there.")]
        if matches[0] in found:
            return [], [Notice("visible-devices", f"{seen} a GPU a second time, so none is visible.")]
        found += matches
    return _one_instance(found), []


def _one_instance(gpus: list[Gpu]) -> list[Gpu]:
    """Return only the first MIG instance, if there is one: a process that is given one sees nothing else."""
    return [gpu for gpu in gpus if gpu.uuid.startswith("MIG-")][:1] or gpus
