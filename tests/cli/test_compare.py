import json
import re

import pytest

from gpubench.cli.flags import FORMATS
from gpubench.machine_info import Machine
from tests.made_up import WORKLOAD
from tests.nights import FAILED, custom_model, gpubench, gpus, night, on_host, steady, store, trained

MLP = {"workload": {**WORKLOAD, "model": "mlp"}}


def repeats(day, rates, **changes):
    return [night(day, rate, minute=minute, **changes) for minute, rate in enumerate(rates)]


@pytest.fixture
def compare(tmp_path_factory):
    def run(a, b, *flags):
        folders = [tmp_path_factory.mktemp("side") for _ in range(2)]
        store(folders[0], a)
        store(folders[1], b)
        return gpubench("compare", *folders, *flags)

    return run


def first(outcome):
    return json.loads(outcome.stdout)["comparisons"][0]


@pytest.mark.parametrize(
    ("rates", "verdict", "code"),
    [
        ([800, 805, 795], "slower", 3),
        ([1200, 1205, 1195], "faster", 0),
        ([980, 985, 975], "same", 0),
        ([800, 900, 1000], "inconclusive", 0),
    ],
)
def test_verdicts_and_exit_codes(compare, rates, verdict, code):
    found = compare(repeats(0, [1000, 1005, 995]), repeats(1, rates), "--json")
    assert (first(found)["verdict"], found.exit_code) == (verdict, code)


def test_a_narrow_interval_has_the_digits_that_tell_its_ends_apart(compare):
    found = compare(repeats(0, [1000, 1000.1, 999.9]), repeats(1, [1000, 1000.1, 999.9]))
    assert "1.0000 (95%: 0.9998 to 1.0002)" in found.stdout


def test_the_suggested_repeats_do_settle_it(compare):
    a, b = [950, 1000, 1050], [870, 915, 960]
    needed = first(compare(repeats(0, a), repeats(1, b), "--json"))["repeats_needed"]
    assert 3 < needed <= 6
    assert first(compare(repeats(0, a * 2), repeats(1, b * 2), "--json"))["verdict"] == "slower"


def test_one_process_a_side_cannot_tell(compare):
    found = first(compare([night(0)], [night(1, 500)], "--json"))
    assert (found["verdict"], found["ratio"]["value"], found["ratio"]["low"]) == ("inconclusive", 0.5, None)


def test_tight_repeats_do_not_hide_the_noise_between_days(compare):
    days = [run for day, rate in enumerate([900, 1000, 1100]) for run in repeats(day, [rate] * 5)]
    found = first(compare(days, repeats(5, [900, 901, 899]), "--json"))
    assert (found["unit"], found["verdict"], found["ratio"]["count"]) == ("group", "inconclusive", 4)
    assert "day-to-day" in compare(repeats(0, [10, 11]), repeats(1, [10, 11])).stdout


def test_two_machines_pair_cell_by_cell_and_list_what_differs(compare):
    def machine(name, rate):
        cells = [night(0, rate * n, minute=n, devices=gpus(n, name), machine=Machine(driver=name)) for n in (1, 2)]
        return [*cells, night(0, rate, devices=gpus(1, name), **MLP)]

    found = json.loads(compare([*machine("old", 100), night(0)], machine("new", 300), "--json").stdout)
    assert [one["ratio"]["value"] for one in found["comparisons"]] == pytest.approx([3, 3, 3])
    assert len(found["only_a"]) == 1
    assert {"kind": "version", "name": "driver", "a": "old", "b": "new"} in found["comparisons"][0]["differences"]


def test_cells_that_differ_only_in_a_setting_are_not_blended(compare):
    def sweep(day, unfused):
        return [night(day, cell={"fused": True}), night(day, unfused, minute=1, cell={"fused": False})]

    found = json.loads(compare(sweep(0, 500), sweep(1, 250), "--json").stdout)
    assert [one["ratio"]["value"] for one in found["comparisons"]] == [1, 0.5]


def test_two_single_workloads_always_compare_but_unrelated_sets_do_not(compare):
    assert compare([night(0)], [night(1, **MLP)]).exit_code == 0
    assert compare([night(0), night(0, **trained())], [night(1, **MLP)]).exit_code == 2


@pytest.mark.parametrize(
    ("b", "verdicts"),
    [
        (trained(0.8), ["worse"]),
        (trained(0.9), ["same"]),
        (trained(examples=5), []),
        (trained(fingerprint="x"), []),
    ],
)
def test_quality_is_compared_on_the_same_examples_only(compare, b, verdicts):
    found = first(compare(repeats(0, [10, 10], **trained(0.9)), repeats(1, [10, 10], **b), "--json"))
    assert [one["verdict"] for one in found["quality"]] == verdicts
    assert any("Quality is not compared" in note for note in found["notes"]) == (not verdicts)


def seeds(day, accuracies):
    return [
        night(day, 1000 + i, minute=i, config={"seed": i}, **trained(accuracy)) for i, accuracy in enumerate(accuracies)
    ]


GOOD = seeds(0, [0.947, 0.948, 0.946])


@pytest.mark.parametrize(
    ("a", "b", "outcome"),
    [
        (GOOD, seeds(1, [0.092, 0.1, 0.11]), "failed"),
        (GOOD, seeds(1, [0.944, 0.943, 0.945]), "passed"),
        (GOOD, seeds(1, [0.95, 0.7, 0.9]), "undecided"),
        (GOOD, [*seeds(1, [0.947, 0.948]), night(1, minute=5, config={"seed": 2}, **trained() | FAILED)], "undecided"),
        (GOOD, repeats(1, [1000, 1001], **trained() | {"quality": None}), "undecided"),
        ([*GOOD, night(0, **MLP)], seeds(1, [0.947, 0.948, 0.946]), "undecided"),
        ([night(0)], [night(1, 100)], "undecided"),
        (steady(3), [night(5, 1000 + i, minute=i, config={"lr": 1 + i}) for i in range(3)], "undecided"),
    ],
)
def test_worse_quality_fails_and_what_is_undecided_has_not_passed(compare, a, b, outcome):
    shown = {kind: compare(a, b, "--format", kind) for kind in FORMATS}
    assert {one.exit_code for one in shown.values()} == {3 if outcome == "failed" else 0}
    assert json.loads(shown["json"].stdout)["outcome"] == outcome
    for kind in ("table", "markdown", "html"):
        assert set(re.findall(r"(Passed|Undecided|Failed): ", shown[kind].stdout)) == {outcome.capitalize()}
    assert (",undecided," in shown["csv"].stdout) == (outcome == "undecided")


@pytest.mark.parametrize(
    ("a", "b", "examples", "flags", "verdict"),
    [
        (0.95, 0.09, 1000, (), "worse"),
        (0.95, 0.86, 1000, (), "worse"),  # the intervals end at 0.935 and 0.880
        (0.95, 0.87, 1000, (), "inconclusive"),  # and here at 0.935 and 0.889
        (0.95, 0.91, 1_000_000, (), "inconclusive"),
        (1.0, 0.4, 5, (), "inconclusive"),
        (0.95, 0.8, 1000, ("--quality-threshold", "20%"), "inconclusive"),
        (0.09, 0.95, 1000, (), "better"),
    ],
)
def test_one_seed_a_side_is_judged_by_the_examples_and_an_allowance_for_seeds(compare, a, b, examples, flags, verdict):
    sides = ([night(day, **trained(accuracy, examples=examples))] for day, accuracy in enumerate((a, b)))
    found = compare(*sides, "--json", *flags)
    assert (first(found)["quality"][0]["verdict"], found.exit_code) == (verdict, 3 if verdict == "worse" else 0)


def test_a_drop_that_is_not_proven_is_named_even_when_quiet(compare):
    assert "Undecided: Throughput fell 90.0%" in compare([night(0)], [night(1, 100)], "--quiet").stderr


def test_check_has_not_passed_before_it_has_a_baseline(tmp_path):
    store(tmp_path, steady(2))
    found = gpubench("check", "--runs-dir", tmp_path, "--format", "markdown")
    assert (found.exit_code, found.stdout.splitlines()[0]) == (0, "## Undecided: 1 inconclusive")


def test_check_has_not_passed_if_the_score_is_gone(tmp_path):
    store(tmp_path, [*steady(8, **trained()), night(8, **trained() | {"quality": None})])
    assert json.loads(gpubench("check", "--runs-dir", tmp_path, "--json").stdout)["outcome"] == "undecided"


def test_runs_have_not_passed_against_themselves_or_with_one_unreadable(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    store(a, steady(4))
    (store(b, steady(5))[-1] / "result.json").write_text("{")
    for other, doubt in ((a, "A and B are the same runs."), (b, "B has results that cannot be read.")):
        assert json.loads(gpubench("compare", a, other, "--json").stdout)["undecided"] == [doubt]


def test_a_side_that_only_failed_exits_1(compare):
    found = compare(steady(3), [night(4, **FAILED)], "--quiet")
    assert found.exit_code == 1
    assert "The worker died." in found.stdout


def test_runs_that_share_a_seed_give_quality_no_interval(compare):
    def side(day, accuracies, seeds):
        scored = enumerate(zip(accuracies, seeds, strict=True))
        return [night(day + i, 1000 + i, config={"seed": seed}, **trained(score)) for i, (score, seed) in scored]

    (shared,) = first(compare(side(0, [0.9, 0.901], [0, 0]), side(5, [0.85, 0.85], [0, 0]), "--json"))["quality"]
    assert (shared["verdict"], shared["change"]["low"]) == ("inconclusive", None)
    (apart,) = first(compare(side(0, [0.9, 0.901], [0, 1]), side(5, [0.85, 0.85], [0, 1]), "--json"))["quality"]
    assert apart["verdict"] == "worse"
    assert apart["change"]["low"] < apart["change"]["high"]


def test_the_very_same_score_is_the_same_however_many_runs_gave_it(compare):
    alike = {"config": {"seed": 0}, **trained(307 / 359)}
    (quality,) = first(compare(steady(21, **alike), steady(40, **alike), "--json"))["quality"]
    assert (quality["verdict"], quality["change"]["value"]) == ("same", 0)


def taking_turns(first_day, level, ways):
    return [night(first_day + i, level * (2.5 if i % 2 else 1) + i, **ways[i % 2]) for i in range(6)]


@pytest.mark.parametrize(
    "ways", [({"config": {"fused": False}}, {"config": {"fused": True}}), (on_host("alpha"), on_host("beta"))]
)
def test_settings_or_hosts_that_a_side_mixes_pair_like_with_like(compare, ways):
    found = json.loads(compare(taking_turns(0, 1000, ways), taking_turns(10, 500, ways), "--json").stdout)
    assert [one["verdict"] for one in found["comparisons"]] == ["slower", "slower"]
    assert [one["ratio"]["high"] for one in found["comparisons"]] == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_mix_that_cannot_be_paired_is_named_even_when_quiet(compare):
    a = taking_turns(0, 1000, (on_host("alpha"), on_host("beta")))
    assert "host (alpha, beta)" in " ".join(compare(a, steady(3, **on_host("gamma")), "--quiet").output.split())
    assert compare(steady(3), steady(3), "--quiet").output == ""


def test_an_edited_model_file_pairs_with_its_earlier_version(compare):
    a = [*steady(3, **custom_model("a")), *steady(3, **MLP)]
    b = [*repeats(5, [400, 401], **custom_model("b")), *steady(3, **MLP)]
    found = compare(a, b, "--json")
    (edited,) = (one for one in json.loads(found.stdout)["comparisons"] if "net.py" in one["b"]["label"])
    assert (found.exit_code, [one["name"] for one in edited["differences"]]) == (3, ["model file"])


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        ([night(0)], [night(1, 250)], 3),
        ([night(0)], [night(1, 980)], 0),
        ([night(0), night(0, **MLP)], [night(1)], 3),
        ([night(0)], [night(1), night(1, **MLP)], 0),
        ([night(0, **trained(0.9))], [night(1, **trained(0.85))], 3),
    ],
)
def test_strict_also_fails_for_a_drop_with_no_interval_a_lost_workload_or_worse_quality(compare, a, b, code):
    assert compare(a, b).exit_code == 0
    strict = compare(a, b, "--strict", "--json")
    assert (strict.exit_code, bool(json.loads(strict.stdout)["strict_failures"])) == (code, bool(code))


def test_a_new_choice_of_ours_is_the_likely_cause_of_a_new_rate_only(compare):
    def cause(rate):
        return first(compare(steady(3), [night(5, rate, tuning={"step": "compiled"})], "--json"))["likely_cause"]

    assert "tuning.step unset to compiled" in cause(1300)
    assert cause(1001) is None


def test_a_side_may_be_a_file_a_run_a_group_or_a_folder(tmp_path):
    runs = [*steady(4), night(4, 500)]
    folder = store(tmp_path, runs)[-1]
    for b in (folder / "result.json", folder, runs[-1].id, runs[-1].group):
        found = first(gpubench("compare", tmp_path, b, "--runs-dir", tmp_path, "--json"))
        assert (found["verdict"], len(found["a"]["runs"])) == ("slower", 4)
    for missing in ("nothing", "", "x" * 300):
        assert gpubench("compare", tmp_path, missing, "--runs-dir", tmp_path).exit_code == 2
