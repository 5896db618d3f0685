"""Finding, choosing and reading AMD's cards."""

import os
import sys
from contextlib import ExitStack

import pytest
from msgspec import structs

from gpubench.analysis.script.messages import Facts
from gpubench.errors import DeviceError
from gpubench.execution.script.run import _gpus_of
from gpubench.system import gpus
from gpubench.system.gpus import choose, discover, fullest_share
from gpubench.system.monitor.readings import GpuReader
from gpubench.system.monitor.sampler import Sampler
from gpubench.system.visibility import visible_only
from gpubench.watcher.watch import gpu_masks

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def indices(found):
    return [gpu.index for gpu in found]


def reading(index=0):
    with ExitStack() as sessions:
        reader = GpuReader(discover({}).cards[index], sessions)
        return reader.read(), reader


def test_a_card_is_described_in_gpubenchs_units(driver):
    found = discover({})
    assert (found.driver, found.problem, found.notices, found.maker.name) == ("6.14.14", None, [], "AMD")
    assert structs.asdict(found.cards[0]) == {
        "uuid": "GPU-0a0a0a0a0a0a0a0a",
        "name": "AMD Instinct MI300X",
        "index": 0,
        "bus_id": "0000:10:00.0",
        "memory_bytes": 196592 * 2**20,
        "compute_capability": None,
        "architecture": "gfx942",
        "power_limit_watts": 750,
        "pcie_generation": 5,
        "pcie_width": 16,
    }


@pytest.mark.parametrize(("env", "visible", "warned"), [
    ({}, [3, 2, 1, 0], False),
    ({CUDA: "1,0"}, [2, 3], False),
    ({HIP: "3"}, [0], False),
    ({HIP: "3", CUDA: "1,0"}, [0], False),
    ({ROCR: "2,3"}, [1, 0], False),
    ({ROCR: "2,3", HIP: "1"}, [0], False),
    ({ROCR: "2,3", CUDA: "0"}, [1], False),
    ({ROCR: "2,3", CUDA: "2,3"}, [], True),
    ({ROCR: "0,GPU-0a0a0a0a0a0a0a0a"}, [3, 0], False),
    ({HIP: "0,9,1"}, [3], True),
    ({HIP: "-1", CUDA: "0"}, [], False),
    ({CUDA: ""}, [], False),
    ({ROCR: "", HIP: "0"}, [], False),
])  # fmt: skip
def test_the_variables_choose_cards_in_hips_order(driver, env, visible, warned):
    found = discover(env)
    assert (indices(found.visible), bool(found.notices)) == (visible, warned)


def test_a_refusal_names_the_variable_that_hides_the_cards(driver):
    with pytest.raises(DeviceError, match="ROCR_VISIBLE_DEVICES=2 shows 1 of the driver's 4"):
        choose(discover({ROCR: "2", HIP: "0"}), "2", None)


@pytest.mark.parametrize("knobs", [{}, {"NO_SERIAL": 1}, {"SPLIT": 1}])
@pytest.mark.parametrize("env", [{}, {HIP: "3,1,0"}, {ROCR: "3,2,0", CUDA: "2,1,0"}])
def test_a_worker_sees_exactly_its_cards(driver, knobs, env):
    driver(**knobs)
    found = discover(env)
    assert len({gpu.uuid for gpu in found.cards}) == 4
    chosen, _ = choose(found, "auto", "2,0")
    assert discover(visible_only(env, [gpu.uuid for gpu in chosen])).visible == chosen
    assert discover(visible_only(env, [])).visible == []


def test_a_scripts_ranks_are_each_read_under_their_own_variables(driver, monkeypatch):
    def rank(**env):
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            return type("Rank", (), {"facts": Facts(gpus=[0], gpu_masks=gpu_masks())})

    ranks = [rank(**{HIP: "1"}), rank(**{ROCR: "2,3", CUDA: "1"})]
    monkeypatch.setenv(HIP, "0")  # the command's own, which the script changed or dropped
    assert indices(_gpus_of(ranks)) == [2, 0]


def test_a_reading_is_in_gpubenchs_units(driver):
    sample, reader = reading()
    assert (sample.utilization_percent, sample.memory_bytes, sample.power_watts) == (90, 283 * 2**20, 640)
    assert (sample.temperature_celsius, sample.sm_clock_mhz, sample.memory_clock_mhz) == (71, 2100, 1300)
    assert (sample.throttle_reasons, reader.reasons) == (["power-cap"], {})  # neither old heat nor a moment's counts


def test_what_a_card_does_not_report_is_null_with_a_reason(driver):
    driver(SILENT=1)
    sample, reader = reading()
    assert (sample.utilization_percent, sample.power_watts, sample.throttle_reasons) == (None, None, None)
    assert reader.reasons.keys() == {"utilization_percent", "power_watts", "throttle_reasons"}


@pytest.mark.parametrize(("knobs", "name"), [({"SPLIT": 1}, "MI300X QPX"), ({"NAME": "AMD Instinct MI250X"}, "MI250X")])
def test_a_part_of_a_card_is_not_given_the_whole_cards_power(driver, knobs, name):
    driver(**knobs)
    sample, reader = reading(2)
    assert (reader.gpu.name, sample.power_watts) == (f"AMD Instinct {name}", None)


def test_only_the_card_that_another_process_uses_is_warned_of(driver, tmp_path):
    driver(BUSY_1=1)
    cards = discover({}).cards
    with Sampler(tmp_path / "monitor.jsonl", cards, interval=0.01) as sampler:
        assert fullest_share([gpu.uuid for gpu in cards]) == pytest.approx(6144 / 196592)
    [used] = [notice.message for notice in sampler.summary([], None)[1] if notice.code == "gpu-in-use"]
    assert cards[1].uuid[:12] in used and "process 4242, 6.0 GiB taken" in used


@pytest.mark.parametrize(("error", "codes"), [(12, ["gpu-unreadable"]), (10, [])])
def test_a_lost_card_is_reported_and_another_jobs_is_not(driver, error, codes):
    driver(LOST_1=error)
    found = discover({})
    assert (indices(found.cards), [notice.code for notice in found.notices]) == ([0, 2, 3], codes)


@pytest.mark.parametrize(("error", "fix"), [(34, "modprobe amdgpu"), (10, "groups render"), (18, "amd-smi")])
def test_a_broken_driver_is_refused_with_its_fix(driver, monkeypatch, tmp_path, error, fix):
    driver(INIT=error)
    with pytest.raises(DeviceError, match=fix):
        choose(discover({}), "auto", None)
    monkeypatch.setattr(gpus, "AMD_DEVICE", tmp_path / "kfd")  # ROCm alone, with no card, is no fault
    assert choose(discover({}), "auto", None) == ([], [])


@pytest.mark.parametrize(("missing", "fix"), [("package", "pip install amdsmi"), ("library", "amd-smi-lib")])
def test_a_card_without_amdsmi_is_named_and_nothing_is_printed(driver, monkeypatch, capfd, missing, fix):
    if missing == "package":
        monkeypatch.setitem(sys.modules, "amdsmi", None)
    monkeypatch.setenv("ROCM_HOME", os.devnull)
    monkeypatch.setenv("ROCM_PATH", os.devnull)
    chosen, [notice] = choose(discover({}), "auto", None)
    assert (chosen, notice.code) == ([], "cpu-fallback") and "an AMD GPU" in notice.message and fix in notice.message
    assert capfd.readouterr() == ("", "")
