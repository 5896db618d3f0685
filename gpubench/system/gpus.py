"""Find the GPUs that this process may use, and choose among them."""

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from gpubench.errors import DeviceError, UsageError
from gpubench.machine_info import Gpu
from gpubench.makers import AMD, maker_of
from gpubench.result import Notice
from gpubench.system import amd, cuda_child, nvml
from gpubench.system.driver import Card, DriverFault, Inventory
from gpubench.system.visibility import VARIABLE, hides_all, parse_visible, seen_by_hip

AMD_DEVICE = Path("/dev/kfd")  # through which ROCm reaches AMD's GPUs
ASK_DOCTOR = "Run `gpubench doctor` for more."
_NUMBER = re.compile(r"[0-9]{1,6}")
_CUDA_FIX = (
    "Take any toolkit's `stubs` or `compat` folder off LD_LIBRARY_PATH, run `sudo modprobe nvidia_uvm`, and on a "
    "board with NVSwitch start nvidia-fabricmanager. Reboot if the driver was just upgraded."
)


def open_card(uuid: str, sessions: ExitStack) -> Card:
    """Return the card, which can be read until `sessions` closes. Raise if its driver does not answer."""
    session, card = (amd.session, amd.AmdCard) if maker_of(uuid) is AMD else (nvml.session, nvml.NvidiaCard)
    sessions.enter_context(session())
    return card(uuid)


def fullest_share(uuids: Sequence[str]) -> float:
    """Return the largest share of its memory that any of these GPUs has in use."""
    with ExitStack() as sessions:
        sizes = [open_card(uuid, sessions).free_and_total_bytes() for uuid in uuids]
    return max(1 - free / total for free, total in sizes)


def discover(env: Mapping[str, str]) -> Inventory:
    """Return the driver's GPUs, and which of them a process started with `env` would see."""
    listed = replace(nvml.list_cards(), mask=env.get(VARIABLE))
    if not listed.cards:
        return _without_nvidia(listed, env)
    mask = listed.mask and ",".join(listed.older_names.get(entry.strip(), entry) for entry in listed.mask.split(","))
    visible, notices = parse_visible(mask, sorted(listed.cards, key=lambda gpu: gpu.bus_id or ""))
    parsed = replace(listed, visible=visible, notices=listed.notices + notices)
    if not (visible or notices):
        return parsed
    # CUDA has the last word: it numbers cards fastest first, and takes a split card's UUID for its first instance.
    answer = cuda_child.ask(env, "devices")
    known = {gpu.uuid[4:].lower(): gpu for gpu in listed.cards}
    if (uuids := answer.get("uuids")) and set(uuids) <= set(known):
        return replace(listed if len(uuids) > len(visible) else parsed, visible=[known[uuid] for uuid in uuids])
    return _unconfirmed(parsed, answer, env) if visible else parsed


def _without_nvidia(nvidia: Inventory, env: Mapping[str, str]) -> Inventory:
    """Return AMD's cards, or else name any GPU whose owner would take the CPU's figures for the GPU's."""
    rocm_build = any("rocm" in wheel.version for wheel in metadata.distributions(name="torch"))
    if nvidia.has("driver-broken") and not rocm_build:  # a CPU's own graphics must not hide that
        return nvidia
    listed = amd.list_cards()
    if listed.cards:
        return seen_by_hip(listed, env)
    found = listed if AMD_DEVICE.exists() else nvidia
    if found is listed and listed.problem:
        seen = f"This machine has an AMD GPU that gpubench cannot reach. {listed.problem.message} {listed.problem.fix}"
    elif rocm_build:
        seen = f"PyTorch is built for AMD GPUs (ROCm), but there is no {AMD_DEVICE}."
    elif (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        seen = "This machine has an Apple GPU, and gpubench can use only NVIDIA's and AMD's."
    else:
        return nvidia
    unsupported = DriverFault(seen, "To measure the CPU, use --gpus cpu.", "gpu-unsupported")
    return found if found.has("driver-broken") else replace(found, problem=unsupported)


def _unconfirmed(parsed: Inventory, answer: dict[str, Any], env: Mapping[str, str]) -> Inventory:
    """Return the inventory for when CUDA names no cards: broken if it refused, and else a guess at their order."""
    if "code" in answer or answer.get("uuids") == []:
        seen = f"The driver shows {names(parsed.visible)}, but CUDA does not start"
        return replace(parsed, visible=[], problem=DriverFault(f"{seen} ({answer.get('error', 'no GPU')}).", _CUDA_FIX))
    alike = len({gpu.name for gpu in parsed.cards}) == 1
    by_uuid = (parsed.mask or "").strip().startswith(("GPU-", "MIG-"))
    if alike or by_uuid or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return parsed
    why = answer.get("unanswered", "it names a card that the driver does not")
    seen = f"CUDA could not be asked for its order of these unlike cards ({why}), so they are numbered by PCI bus."
    guess = Notice("gpu-order", f"{seen} Put UUIDs in {VARIABLE} to be sure.")
    return replace(parsed, notices=[*parsed.notices, guess])


def names(gpus: Sequence[Gpu]) -> str:
    """Return a summary such as "2 x NVIDIA L4, 1 x Tesla T4"."""
    listed = [gpu.name for gpu in gpus]
    return ", ".join(f"{listed.count(name)} x {name}" for name in dict.fromkeys(listed))


def choose(inventory: Inventory, gpus: str, gpu_ids: str | None) -> tuple[list[Gpu], list[Notice]]:
    """Return the GPUs that `--gpus` and `--gpu-ids` select (none for the CPU), and warnings about them."""
    want = _parse_gpus_flag(gpus)
    if gpu_ids is not None:
        chosen = _by_ids(inventory, want, gpu_ids)
    elif want == "cpu":
        return [], []
    elif want == 0:
        unused = f"--gpus 0 is a count, so this runs on the CPU beside {names(inventory.visible)}."
        notice = Notice("gpus-unused", f"{unused} For the first GPU, use --gpu-ids 0.")
        return [], [notice] if inventory.visible else []
    elif want == "auto" and not inventory.visible and not inventory.has("driver-broken"):
        fallback = Notice("cpu-fallback", f"Running on the CPU. {describe_visible(inventory)}")
        # Do not warn on a machine with no driver, unless it has another GPU or CUDA_VISIBLE_DEVICES names a card.
        gpu_expected = not inventory.has("no-driver") or not hides_all(inventory.mask or "")
        return [], [*inventory.notices, fallback] if gpu_expected else []
    else:
        count = want if isinstance(want, int) else len(inventory.visible) or 1
        asked = f"Asked for {count} GPUs." if count > 1 else f"--gpus {want} found no GPU that can be used."
        _require(inventory, count, asked)
        chosen = inventory.visible[:count]
    notices = list(inventory.notices)
    if len({gpu.name for gpu in chosen}) > 1:
        notices.append(Notice("mixed-gpus", f"The GPUs differ ({names(chosen)}): the slowest sets the pace."))
    return chosen, notices


def _parse_gpus_flag(gpus: str) -> str | int:
    word = str(gpus).strip().lower()
    if word in ("auto", "all", "cpu", "-1"):
        return "all" if word == "-1" else word
    if _NUMBER.fullmatch(word):
        return int(word)
    raise UsageError(f"--gpus must be auto, all, cpu or a count, not {gpus!r}. To pick cards, use --gpu-ids.")


def describe_visible(inventory: Inventory) -> str:
    """Return a sentence on how many GPUs can be used, and why no more."""
    if inventory.problem:
        return inventory.problem.message
    shown, total = len(inventory.visible), len(inventory.cards)
    if inventory.mask is not None:
        return f"{inventory.variable}={inventory.mask or repr('')} shows {shown} of the driver's {total}."
    return f"This machine has {total}." if shown == total else f"CUDA shows {shown} of the driver's {total}."


def _require(inventory: Inventory, count: int, asked: str) -> None:
    """Raise DeviceError, with all that is known of why, unless so many GPUs are visible."""
    if len(inventory.visible) < count:
        seen = [asked, describe_visible(inventory), *(notice.message for notice in inventory.notices)]
        if inventory.problem and inventory.has("driver-broken"):
            seen.append(inventory.problem.fix)
        raise DeviceError(f"{' '.join(seen)} Use --gpus {len(inventory.visible) or 'cpu'}. {ASK_DOCTOR}")


def _by_ids(inventory: Inventory, want: str | int, gpu_ids: str) -> list[Gpu]:
    entries = gpu_ids.replace(",", " ").split()
    if not entries or not all(re.fullmatch(r"(?i)(gpu-|mig-)?[0-9a-f][0-9a-f-]*", id) for id in entries):
        raise UsageError(f"--gpu-ids must list positions or UUIDs, such as 0,2 or GPU-8932, not {gpu_ids!r}.")
    if want not in ("auto", "all", len(entries)):
        raise UsageError(f"--gpus {want} contradicts --gpu-ids {gpu_ids}. Give only one of them.")
    _require(inventory, 1, f"Asked for --gpu-ids {gpu_ids}.")
    chosen = [_by_id(inventory, entry) for entry in entries]
    if len(set(chosen)) < len(chosen):
        raise UsageError(f"--gpu-ids {gpu_ids} names one GPU twice. List each once.")
    return chosen


def _by_id(inventory: Inventory, entry: str) -> Gpu:
    visible, start = inventory.visible, entry.lower()
    if _NUMBER.fullmatch(entry):
        matches = visible[int(entry) : int(entry) + 1]
    else:
        matches = [gpu for gpu in visible if gpu.uuid.lower().startswith((start, f"gpu-{start}", f"mig-{start}"))]
    if len(matches) == 1:
        return matches[0]
    choices = "; ".join(f"{position}: {gpu.name} ({gpu.uuid})" for position, gpu in enumerate(visible))
    if matches:
        raise UsageError(f"--gpu-ids {entry} fits {len(matches)} GPUs. Give more of one UUID: {choices}.")
    raise DeviceError(f"--gpu-ids {entry} is no visible GPU. {describe_visible(inventory)} Choose from {choices}.")
