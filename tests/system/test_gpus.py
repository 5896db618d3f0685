import os

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.errors import DeviceError, UsageError
from gpubench.system import nvml
from gpubench.system.gpus import choose, discover
from gpubench.system.visibility import parse_visible
from tests.system.cards import CARDS, inventory


def codes(notices):
    return [notice.code for notice in notices]


def visible_names(mask=None):
    env = {**os.environ} if mask is None else {**os.environ, "CUDA_VISIBLE_DEVICES": mask}
    return [gpu.name for gpu in discover(env).visible]


@pytest.mark.parametrize(
    ("value", "expected", "warns"),
    [
        (None, [0, 1, 2, 3], False),
        ("", [], False),
        ("-1", [], False),
        ("NoDevFiles", [], False),
        ("all", [], True),
        ("2,1", [2, 1], False),
        ("0,2,-1,1", [0, 2], True),
        ("0,1,3,4", [0, 1, 3], True),
        ("0,0", [], True),
        ("0, 1", [0, 1], False),
        ("1x,2y", [1, 2], False),
        ("GPU-c0,GPU-8932f", [3, 0], False),
        ("GPU-c0,GPU-8932,GPU-12", [3], True),
        ("GPU-c0,GPU-c0ffee", [], True),
        ("0,GPU-c0", [0], True),
        ("GPU-c0,0", [3], True),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(value, expected, warns):
    visible, notices = parse_visible(value, CARDS)
    assert ([gpu.index for gpu in visible], bool(notices)) == (expected, warns)


@given(st.text("0123-, GPUc", max_size=12), st.text("0123-, GPUcal", max_size=6), st.booleans())
def test_no_choice_widens_the_variable_or_repeats_a_card(mask, text, as_ids):
    visible, _ = parse_visible(mask, CARDS)
    try:
        chosen, _ = choose(inventory(visible, mask=mask), *(("auto", text) if as_ids else (text, None)))
    except UsageError:
        chosen = []
    assert len(set(visible)) == len(visible)
    assert set(chosen) <= set(visible) and len(set(chosen)) == len(chosen)


def test_unlike_cards_are_described_and_come_in_cudas_order(driver):
    found = discover(os.environ)
    old, fast = found.cards
    assert (found.visible, found.driver, found.problem, found.notices) == ([fast, old], "570.86.10", None, [])
    assert (fast.memory_bytes, fast.compute_capability, fast.power_limit_watts) == (80 * 2**30, "9.0", 300)
    assert (old.bus_id, old.power_limit_watts, old.pcie_width) == ("00000000:AA:00.0", None, None)
    assert visible_names("0") == ["Fast Card"]
    assert codes(choose(found, "all", None)[1]) == ["mixed-gpus"]


def test_when_cuda_crashes_the_order_is_guessed_and_said_to_be(driver):
    driver(CUDA=-1)
    assert visible_names("1,0") == ["Fast Card", "Old Card"]
    assert codes(discover(os.environ).notices) == ["gpu-order"]
    assert not discover({**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).notices


def test_a_mig_instance_is_a_device_and_a_process_sees_one(driver):
    driver(MIG=1, CUDA=-1)
    cards = discover(os.environ).cards
    assert [(gpu.index, gpu.memory_bytes >> 30) for gpu in cards] == [(0, 16), (1, 80), (2, 5), (2, 20)]
    parent = cards[2].uuid.replace("MIG", "GPU").replace("d", "c")
    for mask in ("MIG-ee", "MIG-ee,MIG-dd", f"MIG-{parent}/4/0"):
        assert visible_names(mask) == ["Split Card MIG 3g"]
    assert visible_names("0,2") == ["Split Card MIG 1g"]


def test_a_split_cards_own_uuid_is_left_to_cuda(driver, monkeypatch):
    driver(MIG=1, CUDA=-1)
    instance, env = discover(os.environ).cards[2], {**os.environ, "CUDA_VISIBLE_DEVICES": "GPU-cccccccc"}
    unconfirmed = discover(env)
    assert (unconfirmed.visible, codes(unconfirmed.notices)) == ([], ["visible-devices"])
    monkeypatch.setattr("gpubench.system.cuda_child.ask", lambda *_: {"uuids": [instance.uuid[4:]]})
    assert (discover(env).visible, discover(env).notices) == ([instance], [])


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({"INIT": 9}, "modprobe nvidia"),
        ({"INIT": 17}, "permissions"),
        ({"INIT": 18}, "Reboot"),
        ({"INIT": 999}, "dmesg"),
        ({"CUDA": 802}, "fabricmanager"),
    ],
)
def test_a_broken_driver_never_turns_auto_into_the_cpu(driver, knobs, words):
    driver(**knobs)
    found = discover(os.environ)
    assert found.has("driver-broken") and words in found.problem.fix
    with pytest.raises(DeviceError) as error:
        choose(found, "auto", None)
    assert found.problem.fix in str(error.value)
    assert choose(found, "cpu", None) == ([], [])


def test_a_missing_library_means_no_driver_unless_the_device_is_there(driver, monkeypatch, tmp_path):
    driver(INIT=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(nvml, "CONTROL_DEVICE", tmp_path / "nvidiactl")
    for mask, expected in (("", []), ("-1", []), ("0", ["cpu-fallback"])):  # only "0" expects a GPU
        chosen, notices = choose(discover({"CUDA_VISIBLE_DEVICES": mask}), "auto", None)
        assert (chosen, codes(notices)) == ([], expected)
    assert choose(discover({}), "auto", None) == ([], [])
    nvml.CONTROL_DEVICE.touch()
    assert discover(os.environ).has("driver-broken")


@pytest.mark.parametrize(("system", "maker"), [(("Linux", "x86_64"), "AMD"), (("Darwin", "arm64"), "Apple")])
def test_another_makers_gpu_is_not_passed_over_in_silence(driver, monkeypatch, tmp_path, system, maker):
    monkeypatch.setattr(nvml, "CONTROL_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.setattr("gpubench.system.gpus.AMD_DEVICE", tmp_path if maker == "AMD" else tmp_path / "kfd")
    monkeypatch.setattr("platform.system", lambda: system[0])
    monkeypatch.setattr("platform.machine", lambda: system[1])
    assert discover(os.environ).problem is None  # beside NVIDIA's cards
    driver(INIT=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    found = discover({})
    chosen, [notice] = choose(found, "auto", None)
    assert (chosen, notice.code) == ([], "cpu-fallback") and f"an {maker} GPU" in notice.message
    assert choose(found, "cpu", None) == ([], [])
    with pytest.raises(DeviceError, match=f"an {maker} GPU"):
        choose(found, "all", None)


@pytest.mark.parametrize(("error", "expected"), [(4, []), (15, ["gpu-unreadable"])])
def test_a_lost_card_is_reported_and_another_jobs_is_not(driver, error, expected):
    driver(FIRST=error, CUDA=-1)
    found = discover(os.environ)
    assert ([gpu.name for gpu in found.visible], codes(found.notices)) == (["Fast Card"], expected)


def test_a_name_that_is_not_text_does_not_lose_the_card(driver):
    driver(GARBLED=1)
    assert visible_names() == ["NVIDIA GPU"] * 2


@pytest.mark.parametrize(
    ("gpus", "ids", "expected"),
    [
        ("auto", None, [3, 1, 0]),
        ("-1", None, [3, 1, 0]),
        (" ALL", None, [3, 1, 0]),
        ("2", None, [3, 1]),
        ("cpu", None, []),
        ("auto", "2, 0", [0, 3]),
        ("2", "gpu-8932A,c0ffee", [1, 3]),
    ],
)
def test_choices_are_made_among_the_visible_cards(gpus, ids, expected):
    chosen, notices = choose(inventory([CARDS[3], CARDS[1], CARDS[0]]), gpus, ids)
    assert ([gpu.index for gpu in chosen], notices) == (expected, [])


@pytest.mark.parametrize(
    ("gpus", "ids", "kind", "words"),
    [
        ("3", None, "device", "Asked for 3 GPUs. CUDA_VISIBLE_DEVICES=0,1 shows 2"),
        ("auto", "2", "device", "no visible GPU"),
        ("auto", "GPU-c0", "device", "no visible GPU. CUDA_VISIBLE_DEVICES=0,1 shows 2"),
        ("auto", "GPU-8932", "usage", "fits 2 GPUs"),
        ("auto", "0,GPU-8932f", "usage", "twice"),
        ("auto", "", "usage", "must list"),
        ("auto", "-1", "usage", "must list"),
        ("cpu", "0", "usage", "contradicts"),
        ("1", "0,1", "usage", "contradicts"),
        ("0,1", None, "usage", "use --gpu-ids"),
        ("-2", None, "usage", "auto, all, cpu or a count"),
    ],
)
def test_an_impossible_choice_says_why(gpus, ids, kind, words):
    with pytest.raises(UsageError, match=words) as error:
        choose(inventory(CARDS[:2], mask="0,1"), gpus, ids)
    assert error.value.kind == kind


def test_the_cpu_is_never_chosen_silently_beside_gpus():
    assert codes(choose(inventory(), "0", None)[1]) == ["gpus-unused"]
    [notice] = choose(inventory([], mask=""), "auto", None)[1]
    assert "CUDA_VISIBLE_DEVICES='' shows 0" in notice.message
    with pytest.raises(DeviceError):
        choose(inventory([], mask=""), "all", None)


@pytest.mark.gpu
def test_a_real_driver_and_cuda_agree_on_the_cards():
    found = discover(os.environ)
    if not found.visible:
        pytest.skip("no GPU")
    last = found.visible[-1]
    assert discover({**os.environ, "CUDA_VISIBLE_DEVICES": last.uuid}).visible == [last]
    assert "gpu-order" not in codes(found.notices)
