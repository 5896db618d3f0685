"""The healthy ranges, against a card that they were not fitted to, and the published figures that they were."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.analysis.hardware.cards import all_cards, find_card, rated_flops
from gpubench.analysis.hardware.healthy import Siblings, judge_figure, share_of_siblings
from gpubench.analysis.hardware.verdicts import judge
from gpubench.hardware_report import CardState, DeviceReport, Figure, HardwareReport, PcieLink
from gpubench.machine_info import Machine

ROWS = list(csv.DictReader(Path(__file__).with_name("published.csv").read_text().splitlines()))
# A source that names only a family is judged as each of its variants.
FAMILIES = {
    "A100 SXM": ["A100-SXM4-40GB", "A100-SXM4-80GB"],
    "A100 PCIe": ["A100-PCIE-40GB", "A100 80GB PCIe"],
    "A100 40GB": ["A100-PCIE-40GB", "A100-SXM4-40GB"],
    "A100 80GB": ["A100 80GB PCIe", "A100-SXM4-80GB"],
    "GH200": ["GH200 480GB", "GH200 144G HBM3e"],
    "V100": ["Tesla V100-PCIE-16GB", "Tesla V100-SXM2-32GB"],
    "V100 PCIe": ["Tesla V100-PCIE-16GB"],
}
TESTS = {"matmul": "matmul", "memory": "memory", "h2d": "host_to_device", "d2h": "device_to_host"}
# A healthy H100 80GB HBM3 on PCIe 5 x16, measured after the limits were set.
H100 = {
    ("matmul", "fp32"): 51.6,
    ("matmul", "tf32"): 377,
    ("matmul", "fp16"): 688,
    ("matmul", "bf16"): 716,
    ("memory", None): 3037,
    ("host_to_device", None): 46.3,
    ("device_to_host", None): 50.4,
}
COPY_TESTS = {"host_to_device", "device_to_host"}


def judged_h100(scales, **state):
    """Return the H100's report, judged alone, with the figures of some tests scaled as a fault would scale them."""
    figures = [
        Figure(test=test, precision=precision, value=value * scales.get(test, 1), unit="GB/s")
        for (test, precision), value in H100.items()
    ]
    link = CardState(**{"pcie_generation": 5, "pcie_width": 16, "max_pcie_generation": 5, **state})
    card = DeviceReport(
        name="NVIDIA H100 80GB HBM3", uuid="GPU-a", memory_bytes=81559 * 2**20, tests=figures, state=link
    )
    return judge(HardwareReport(id="h", started_at="", engine="torch", machine=Machine(), devices=[card])).devices[0]


@pytest.mark.parametrize("scale", [1, 0.9])  # healthy cards of one model differ by up to a tenth
def test_a_real_healthy_card_passes_with_room_to_spare(scale):
    capped = {"throttle_reasons": ["power-cap"], "power_limit_watts": 700, "default_power_limit_watts": 700}
    card = judged_h100({test: scale for test, _ in H100}, **capped)
    assert (card.verdict, card.causes, {figure.verdict for figure in card.tests}) == ("ok", [], {"ok"})


@pytest.mark.parametrize(("slowed", "scale", "state", "cause"), [
    ({"matmul"}, 0.7, {"power_limit_watts": 350, "default_power_limit_watts": 700}, "power-limit"),
    ({"matmul"}, 0.5, {"throttle_reasons": ["hardware-thermal"]}, "heat"),
    ({"memory"}, 0.5, {}, "unexplained"),
    (COPY_TESTS, 0.5, {"pcie_width": 8}, "narrow-link"),
    (COPY_TESTS, 0.5, {"pcie_generation": 4}, "old-link"),
])  # fmt: skip
def test_the_same_card_with_a_fault_is_slow_in_just_the_tests_that_it_affects(slowed, scale, state, cause):
    card = judged_h100(dict.fromkeys(slowed, scale), **state)
    assert [figure.verdict for figure in card.tests] == ["slow" if test in slowed else "ok" for test, _ in H100]
    assert (card.verdict, [found.code for found in card.causes]) == ("slow", [cause])


def test_a_link_that_is_narrow_and_old_has_both_causes():
    card = judged_h100(dict.fromkeys(COPY_TESTS, 0.25), pcie_width=8, pcie_generation=4)
    assert [found.code for found in card.causes] == ["narrow-link", "old-link"]


@pytest.mark.parametrize(("state", "words"), [({"new_memory_errors": 7}, ": 7."), ({"remapping_failed": True}, "row")])
def test_a_memory_fault_says_what_to_tell_the_vendor(state, words):
    (cause,) = judged_h100({}, **state).causes
    assert cause.code == "memory-errors" and words in cause.seen


def test_the_same_card_in_an_older_host_is_not_blamed():
    card = judged_h100(dict.fromkeys(COPY_TESTS, 0.5), pcie_generation=4, max_pcie_generation=4)
    assert (card.verdict, [cause.code for cause in card.causes]) == ("ok", ["older-host"])


@pytest.mark.parametrize(("rate", "route", "verdict", "cause"), [
    (14.2, [(5, 16), (4, 8)], "ok", "narrow-uplink"),  # AWS's p5
    (14.2, [], "unknown", "hidden-uplink"),
    (14.2, [(5, 16), (5, 16)], "slow", "slow-copies"),
    (7.1, [(5, 16), (4, 8)], "slow", "slow-copies"),
    (3, [], "slow", "slow-copies"),
])  # fmt: skip
def test_copies_are_held_to_the_narrowest_link_on_their_way(rate, route, verdict, cause):
    card = judged_h100(dict.fromkeys(COPY_TESTS, rate / 46.3), pcie_route=[PcieLink(*link) for link in route])
    assert {figure.verdict for figure in card.tests if figure.test in COPY_TESTS} == {verdict}
    assert (card.verdict, card.causes[0].code) == ("slow" if verdict == "slow" else "ok", cause)


def test_linux_shows_a_narrow_slot_where_the_driver_gives_the_cards_own_width():
    card = judged_h100(dict.fromkeys(COPY_TESTS, 0.5), pcie_width=8, max_pcie_width=16, pcie_route=[PcieLink(5, 8)])
    assert (card.verdict, [cause.code for cause in card.causes]) == ("ok", ["narrow-slot"])


NO_RATING = {
    *((card, "matmul_bf16") for card in ("Tesla T4", "Tesla V100-SXM2-16GB", "NVIDIA GeForce RTX 2080 Ti")),
    *(("Tesla P100-PCIE-16GB", f"matmul_{half}") for half in ("fp16", "bf16")),
    *(("NVIDIA RTX PRO 6000 Blackwell Server Edition", f"matmul_{half}") for half in ("fp16", "bf16")),
}


# How much of the best of several short runs a card sustains. That of the T4 and of the H100 are known.
SUSTAINED = {"low-power": 24 / 41.91, "capped": 0.75, "full": 716 / 797.51, "geforce": 716 / 797.51}


def verdicts(row, scale):
    kind, detail = row["test"].split("_", 1)
    value = float(row["value"])
    # This one is about half of what PCIe 4 gives, so its host is taken to offer PCIe 3.
    slot = PcieLink(3 if (row["card"], value) == ("NVIDIA A100-SXM4-40GB", 12.3) else 5, 16)
    state = CardState(pcie_route=[slot])
    figure = Figure(test=TESTS[kind], precision=detail if kind == "matmul" else None, value=value * scale, unit="GB/s")
    names = FAMILIES.get(row["card"], [row["card"]])
    devices = [DeviceReport(name=name, uuid="GPU-a", tests=[figure], state=state) for name in names]
    return {judge_figure(figure, device, Siblings([])).verdict for device in devices}


def test_the_limits_still_fit_the_published_figures():
    """They were chosen to fit these, so this only guards the table of cards and the limits against a slip."""
    measurable = [row for row in ROWS if row["test"] != "matmul_fp8"]
    assert len(measurable) > 120
    for row in measurable:
        expected = ({"unknown"},) * 2 if (row["card"], row["test"]) in NO_RATING else ({"ok"}, {"slow"})
        kind = find_card(FAMILIES.get(row["card"], [row["card"]])[0]).kind
        sustained = SUSTAINED[kind] if row["timing"] == "best" else 1
        half = 0.5 * (sustained if kind in ("capped", "low-power") else 1)
        assert (verdicts(row, 1) | verdicts(row, sustained), verdicts(row, half)) == expected, row


@pytest.mark.parametrize(("name", "precision", "flops"), [
    ("NVIDIA H100 80GB HBM3", "bf16", 989.5e12),
    ("NVIDIA H100 PCIe", "bf16", 756e12),
    ("A100-SXM4-40GB", "tf32", 156e12),
    ("NVIDIA Tesla T4", "fp16", 65e12),
    ("Tesla T4", "bf16", None),
    ("NVIDIA H100", "bf16", None),
    ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
    ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
])  # fmt: skip
def test_only_the_exact_variant_has_a_rating(name, precision, flops):
    assert rated_flops(name, precision) == flops


def test_fp32_is_held_to_the_tf32_rating_on_every_card_that_has_tf32():
    names = ("A100-SXM4-40GB", "Tesla T4", "NVIDIA RTX PRO 6000 Blackwell Server Edition")
    assert [rated_flops(name, "fp32", tf32=True) for name in names] == [156e12, 8.1e12, None]


def test_a_variant_that_shares_its_name_is_told_by_its_memory():
    assert find_card("NVIDIA GeForce RTX 3060", 12 * 2**30) and not find_card("NVIDIA GeForce RTX 3060", 8 * 2**30)
    assert find_card("Tesla T4", 15360 * 2**20) and find_card("NVIDIA A40", 46068 * 2**20)  # less what ECC takes


def test_every_card_names_its_source():
    assert len(all_cards()) == 44 and all("https://" in card.source for card in all_cards().values())


@given(st.lists(st.floats(1, 1e4), min_size=2, max_size=8), st.floats(0.01, 100))
def test_the_fastest_sibling_is_never_behind_whatever_the_unit(values, unit):
    shares = [share_of_siblings(value, values) for value in values]
    assert min(shares) <= 1 <= max(shares)
    assert share_of_siblings(values[0] * unit, [value * unit for value in values]) == pytest.approx(shares[0])


def test_slow_siblings_do_not_lower_their_own_bar():
    assert share_of_siblings(60, [60, 60, 100, 100]) == 0.6 and share_of_siblings(50, [50, 50, 100]) == 0.5


def test_a_figure_far_above_the_rating_is_not_believed_and_shames_no_sibling():
    figures = [Figure(test="matmul", precision="bf16", value=value, unit="TFLOP/s") for value in (79_000, 790)]
    cards = [DeviceReport(name="NVIDIA H100 80GB HBM3", uuid="GPU-a", tests=[figure]) for figure in figures]
    report = judge(HardwareReport(id="h", started_at="", engine="torch", machine=Machine(), devices=cards))
    assert [card.tests[0].verdict for card in report.devices] == ["unknown", "ok"]
