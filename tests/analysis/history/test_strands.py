"""Alternating hosts and settings get baselines of their own; a single change is judged against earlier nights."""

import random
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.analysis.alignment import match, variants
from gpubench.analysis.history.check import accepting, judge, retiring
from gpubench.analysis.history.judgement import Rules
from gpubench.analysis.history.series import all_series, nights_of
from gpubench.analysis.history.strands import strands
from gpubench.machine_info import Machine
from gpubench.result import Failure
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.history import History
from gpubench.storage.runs.times import time_of
from tests.made_up import WORKLOAD
from tests.nights import FAILED, NO_GPUS, custom_model, night, on_host, steady, trained

REFUSED = {**FAILED, "error": Failure("data", "No mnist here.")}


def judged(runs, marks=(), **rules):
    now = time_of(max(run.started_at for run in runs)) + timedelta(hours=1)
    return judge(History(runs, []), marks, Rules(**rules), now).judgements


def verdicts(runs, marks=(), **rules):
    (one,) = judged(runs, marks, **rules)
    return {strand.strand: strand.verdict for strand in one.strands} or one.verdict


def codes(runs):
    return [caveat.code for one in judged(runs) for caveat in one.caveats]


def cells(day, rates=(1000, 2000)):
    settings = [{"prefetch": prefetch} for prefetch in (0, 2)]
    return [night(day, rate, minute=i, cell=settings[i], config=settings[i]) for i, rate in enumerate(rates)]


SWEEPS = [run for day in range(10) for run in cells(day)]
TWO_HOSTS = [*steady(10, **on_host("alpha")), *steady(10, invocation=1, **on_host("beta"))]


def test_one_cells_gain_does_not_hide_anothers_loss():
    assert verdicts([*SWEEPS, *cells(10, (700, 2860))]) == {"prefetch=0": "slower", "prefetch=2": "faster"}


def test_a_new_cell_is_named_and_leaves_the_old_one_its_history():
    runs = [*steady(10, config={"prefetch": 0}), *cells(10)]
    assert verdicts(runs) == {"prefetch=0": "ok", "prefetch=2": "inconclusive"}
    assert codes(runs) == ["new-strand"]


def test_a_sweep_that_ran_once_leaves_nothing_behind():
    runs = [*cells(-1), *steady(11, config={"prefetch": 0})]
    assert (verdicts(runs, max_age=timedelta(days=2)), codes(runs)) == ("ok", [])


@pytest.mark.parametrize(("tonight", "verdict"), [({"rate": 500}, "slower"), (FAILED, "failed"), ({}, "ok")])
def test_a_later_host_does_not_hide_an_earlier_one(tonight, verdict):
    runs = [*TWO_HOSTS, night(10, **on_host("alpha"), **tonight), night(10, invocation=1, **on_host("beta"))]
    assert (verdicts(runs), codes(runs)) == ({"host=alpha": verdict, "host=beta": "ok"}, [])


@pytest.mark.parametrize(
    ("slow", "later", "verdict"),
    [
        ({}, on_host("beta"), "slower"),
        ({}, {"config": {"lr": 0.1}}, "slower"),
        ({}, {}, "ok"),
        ({"config": {"lr": 0.1}}, {}, "ok"),
    ],
)
def test_only_a_like_run_clears_the_nights_regression(slow, later, verdict):
    assert verdicts([*steady(10), night(10, 500, **slow), night(10, invocation=1, **later)]) == verdict


def test_the_first_of_a_nights_fresh_hosts_is_judged():
    runs = [
        night(day, 500 if (day, turn) == (10, 0) else 1000, invocation=turn, **on_host(f"pod-{day}-{turn}"))
        for day in range(11)
        for turn in range(5)
    ]
    assert (verdicts(runs), verdicts([*runs, night(11, **on_host("pod"))])) == ("slower", "ok")


@pytest.mark.parametrize("rare", [on_host("spare"), {"config": {"lr": 0.1}}])
@pytest.mark.parametrize(("rate", "verdict"), [(500, "slower"), (1000, "inconclusive")])
def test_a_young_strand_is_held_to_the_series_baseline(rare, rate, verdict):
    runs = [night(day, **(rare if day % 6 == 5 else {})) for day in range(23)] + [night(23, rate, **rare)]
    assert judged(runs)[0].verdict == verdict
    assert ("new-strand" in codes(runs)) == (verdict == "inconclusive")


def test_a_rotating_data_folder_makes_no_strands():
    assert verdicts([night(day, config={"data_dir": f"/job{day % 7}"}) for day in range(21)]) == "ok"


def test_past_experiments_by_hand_are_not_mentioned():
    runs = [*steady(30), *(night(day, 500, invocation=5, config={"lr": 0.1}) for day in (10, 17, 24))]
    assert (judged(runs)[0].verdict, codes(runs)) == ("ok", [])


@pytest.mark.parametrize(("days", "named"), [(3, ["strand-absent"]), (20, [])])
def test_a_strand_that_ended_on_a_bad_night_is_only_named_and_not_for_ever(days, named):
    runs = [*SWEEPS, *cells(10, (1000, 900)), *(run for day in range(days) for run in cells(11 + day, (1000,)))]
    assert (verdicts(runs), codes(runs)) == ({"prefetch=0": "ok"}, named)


@pytest.mark.parametrize(("level", "tonight", "verdict"), [(2500, 1000, "slower"), (500, 500, "ok")])
def test_a_model_version_with_enough_nights_is_judged_against_its_own(level, tonight, verdict):
    runs = [*steady(20, **custom_model("a")), *(night(day, level, **custom_model("b")) for day in range(20, 40))]
    assert [one.verdict for one in judged([*runs, night(40, tonight, **custom_model("b"))])] == ["superseded", verdict]


def test_an_edit_is_judged_against_the_last_version_that_had_a_baseline():
    runs = [*steady(20, **custom_model("a")), *(night(day, 2500, **custom_model("b")) for day in range(20, 30))]
    assert judged([*runs, night(30, 1500, **custom_model("c"))])[-1].verdict == "slower"


def test_a_host_that_stops_goes_stale_until_that_is_accepted():
    runs = [*TWO_HOSTS, *(night(day, **on_host("beta")) for day in (10, 11))]
    limit = {"max_age": timedelta(hours=36)}
    assert verdicts(runs, **limit) == {"host=alpha": "stale", "host=beta": "ok"}
    assert verdicts(runs, accepting(judged(runs)[0]), **limit) == {"host=beta": "inconclusive"}


def test_a_new_setting_on_one_of_two_hosts_is_judged_against_that_hosts_nights():
    runs = [*TWO_HOSTS, night(10, 500, config={"fused": False}, **on_host("alpha"))]
    assert verdicts(runs)["host=alpha"] == "slower"


def test_two_commands_that_differ_in_a_setting_are_judged_apart():
    plain, fused = {"config": {"fused": False}}, {"config": {"fused": True}, "invocation": 1}
    runs = [*steady(10, **plain), *steady(11, **fused), night(10, 500, **plain)]
    assert verdicts(runs) == {"fused=false": "slower", "fused=true": "ok"}


@pytest.mark.parametrize("name", [lambda day: f"ci-{day}", lambda day: "old" if day < 10 else "new"])
def test_a_host_that_changes_its_name_keeps_its_history(name):
    runs = [night(day, **on_host(name(day))) for day in range(10)]
    assert verdicts([*runs, night(10, 500, **on_host(name(10)))]) == "slower"
    assert codes([*runs, night(10, **on_host(name(10)))]) == []


def test_a_pool_of_hosts_shares_a_baseline_and_says_so():
    draw = random.Random(0)
    runs = [night(day, 500 if day == 29 else 1000, **on_host(f"ci-{draw.randrange(15)}")) for day in range(30)]
    assert (judged(runs)[0].verdict, codes(runs)) == ("slower", ["hosts-pooled"])


def test_a_mark_on_a_whole_night_holds_for_each_of_its_cells():
    runs = [*SWEEPS, *cells(10, (700, 1400))]
    (series,) = all_series(runs)
    assert verdicts(runs, [retiring(series)]) == "retired"
    accepted = [Mark(action="accept", series=series.id, night=runs[-2].started_at)]
    runs += [run for day in range(11, 16) for run in cells(day, (700, 1400))]
    assert verdicts(runs, accepted) == {"prefetch=0": "ok", "prefetch=2": "ok"}


@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("abcde"), st.booleans()), min_size=1, max_size=30))
def test_every_run_is_in_exactly_one_strand(drawn):
    runs = [night(day, config={"fused": fused}, **on_host(host)) for day, host, fused in drawn]
    found = [run.id for strand in strands(nights_of(runs)).values() for part in strand for run in part.runs]
    assert sorted(found) == sorted(run.id for run in runs)
    assert len(judged(runs)) == 1


def test_an_edited_model_file_is_judged_against_its_earlier_version():
    runs = [*steady(10, **custom_model("a")), night(10, 400, **custom_model("b"))]
    old, new = judged(runs)
    assert (old.verdict, new.verdict, [one.name for one in new.changes]) == ("superseded", "slower", ["model file"])
    assert "net.py" in new.series.label
    assert [one.verdict for one in judged(runs, accepting(new))] == ["superseded", "inconclusive"]
    assert [one.verdict for one in judged(runs, [retiring(old.series)])] == ["retired", "inconclusive"]
    assert [one.verdict for one in judged([*runs, night(11, **custom_model("a"))])] == ["ok", "superseded"]


def test_new_data_that_restarts_a_history_is_named():
    assert codes([*steady(10, **trained()), night(10, 400, **trained(fingerprint="f2"))]) == ["new-series"]


def test_a_figure_that_is_no_longer_measured_is_named():
    assert codes([*steady(10, **trained()), night(10, **trained() | {"quality": None})]) == ["figure-lost"]


@pytest.mark.parametrize("typo", [trained(fingerprint=None) | REFUSED, NO_GPUS | {"error": Failure("device", "None.")}])
def test_a_refused_command_fails_the_gate_only_alone_or_night_after_night(typo):
    def found(runs):
        return sorted(one.verdict for one in judged(runs))

    assert found([*steady(10), night(9, invocation=1, **typo)]) == ["ok", "refused"]
    assert found([night(9, **typo)]) == ["failed"]
    assert found([*steady(10), night(10, **typo), night(11, **typo)]) == ["failed", "ok"]


def test_a_refusal_is_named_only_until_the_next_night():
    typo = night(9, invocation=1, workload={**WORKLOAD, "model": "mlp"}, **REFUSED)
    assert (codes([*steady(10), typo]), codes([*steady(11), typo])) == (["refused"], [])


@pytest.mark.parametrize(("rate", "verdict"), [(800, "slower"), (1300, "faster")])
def test_a_new_version_of_ours_stays_the_likely_cause(rate, verdict):
    old, new = ({"machine": Machine(versions={"gpubench": version})} for version in ("0.1.0", "0.2.0"))
    runs = [*steady(10, **old), *(night(day, rate, tuning={"step": "compiled"}, **new) for day in (10, 11))]
    (one,) = judged(runs)
    assert one.verdict == verdict
    assert "gpubench 0.1.0 to 0.2.0; tuning.step unset to compiled" in one.cause
    assert judged([*steady(10), night(10, rate, tuning={"keras_version": "4"})])[0].cause is None


@pytest.mark.parametrize("error", [REFUSED, NO_GPUS | {"error": Failure("device", "None.")}])
def test_an_edit_that_does_not_run_fails_the_gate(error):
    runs = [*steady(11), *steady(10, **custom_model("a")), night(10, **custom_model("b") | error)]
    assert "failed" in [one.verdict for one in judged(runs)]


def test_a_typo_is_only_refused_once_the_edit_has_run():
    typo = night(10, invocation=1, **custom_model("b") | NO_GPUS | {"error": Failure("device", "None.")})
    runs = [*steady(10, **custom_model("a")), night(10, **custom_model("b")), typo]
    assert sorted(one.verdict for one in judged(runs)) == ["ok", "refused", "superseded"]


def model_at(folder, digit):
    return custom_model(digit) | {"config": {"model": f"{folder}/net.py:build"}}


@pytest.mark.parametrize("when", [{"day": 10}, {"day": 9, "invocation": 1}])
def test_an_edit_in_a_new_checkout_is_judged_against_the_old_checkouts(when):
    runs = [night(day, 1000 + day % 3, **model_at(f"/ci/{day}", "a")) for day in range(10)]
    runs.append(night(rate=400, **when, **model_at("/ci/10", "b")))
    assert [one.verdict for one in judged(runs)] == ["superseded", "slower"]


def test_a_second_file_of_the_same_name_does_not_hide_the_first():
    first = [*steady(10, **model_at("/x", "a")), night(10, 400, **model_at("/x", "a"))]
    assert [one.verdict for one in judged([*first, night(10, invocation=1, **model_at("/y", "b"))])] == [
        "slower",
        "inconclusive",
    ]


def test_edited_files_of_one_name_are_compared_by_path():
    a = variants([night(0, **model_at("/x", "a")), night(0, **model_at("/y", "b"))])
    b = variants([night(1, **model_at("/y", "c")), night(1, **model_at("/x", "d"))])
    paths = [[side.runs[0].config["model"] for side in pair] for pair in match(a, b)[0]]
    assert paths == [["/x/net.py:build"] * 2, ["/y/net.py:build"] * 2]
