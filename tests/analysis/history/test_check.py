from datetime import timedelta

import pytest
from msgspec import structs

from gpubench.analysis.history.check import accepting, judge, retiring
from gpubench.analysis.history.judgement import Rules
from gpubench.analysis.history.series import all_series
from gpubench.analysis.history.trend import trend
from gpubench.machine_info import Machine, Resources
from gpubench.result import Gate
from gpubench.storage.runs.history import History
from tests.nights import FAILED, NO_GPUS, START, gpus, night, steady, trained


def outcome(runs, marks=(), today=30, **rules):
    return judge(History(runs, []), marks, Rules(**rules), START + timedelta(days=today))


def verdicts(runs, marks=(), **rules):
    return sorted(one.verdict for one in outcome(runs, marks, **rules).judgements)


@pytest.mark.parametrize(("rate", "verdict"), [(960, "ok"), (940, "slower"), (1200, "faster")])
def test_a_quiet_machine_is_held_to_the_threshold(rate, verdict):
    assert verdicts([*steady(20), night(20, rate)]) == [verdict]


def test_a_noisy_machine_is_held_to_its_noise():
    noisy = [night(day, 1000 + 100 * (day % 3 - 1)) for day in range(20)]
    assert verdicts([*noisy, night(20, 850)]) == ["ok"]


def test_five_nights_are_the_least_history():
    assert verdicts([*steady(4), night(9, 500)]) == ["inconclusive"]
    assert verdicts([*steady(5), night(9, 500)]) == ["slower"]
    assert outcome(steady(4)).passed
    assert not outcome(steady(4), strict=True).passed


def test_the_trend_gives_each_night_its_band():
    points = trend(all_series([*steady(8), night(8, 500)])[0].nights)
    assert [point.verdict for point in points] == ["inconclusive"] * 5 + ["ok"] * 3 + ["slower"]
    assert points[0].throughput.low is None
    last = points[-1].throughput
    assert last.value < last.limit <= last.low < last.baseline < last.high


def test_a_lasting_slowdown_still_names_what_changed():
    upgraded = Machine(cpu="Test CPU", cores=2, versions={"tensorflow": "2.23.0"})
    (one,) = outcome([*steady(10), *(night(day, 800, machine=upgraded) for day in range(10, 40))], today=40).judgements
    assert one.verdict == "slower"
    assert [(change.name, change.a, change.b) for change in one.changes] == [("tensorflow", "2.22.0", "2.23.0")]


@pytest.mark.parametrize(
    ("tonight", "verdict"),
    [
        (trained(0.895), "ok"),
        (trained(0.88), "worse"),
        (trained(0.5, split="valid"), "ok"),
        (trained(0.5, examples=9), "ok"),
    ],
)
def test_quality_that_never_varied_is_held_to_its_threshold_on_the_same_examples(tonight, verdict):
    assert verdicts([*steady(10, **trained(0.9)), night(10, **tonight)]) == [verdict]


@pytest.mark.parametrize(
    ("rise", "verdict"),
    [("peak_rss_bytes", "ok"), ("peak_heap_bytes", "more-memory"), ("tensorflow_peak_bytes", "more-memory")],
)
def test_memory_is_judged_without_mapped_files(rise, verdict):
    usual = dict.fromkeys(("peak_rss_bytes", "peak_heap_bytes", "tensorflow_peak_bytes"), 1000)
    tonight = night(10, resources=Resources(**{**usual, rise: 1200}))
    assert verdicts([*steady(10, resources=Resources(**usual)), tonight]) == [verdict]


def test_scores_are_judged_by_quality_alone():
    score = {"mode": "score", "throughput": None, "devices": None, "resources": Resources(), "workload": {}}
    history = steady(6, **trained(0.9) | score)
    assert verdicts(history) == ["ok"]
    assert verdicts([*history, night(6, **trained(0.7) | score)]) == ["worse"]


@pytest.mark.parametrize(
    "trouble",
    [
        FAILED,
        {"status": "interrupted"},
        {"gates": [Gate(metric="accuracy", minimum=0.9, value=0.1, passed=False)]},
    ],
)
def test_one_bad_repeat_fails_the_night_even_without_history(trouble):
    assert verdicts([night(0), night(0, minute=1, **trouble)]) == ["failed"]


def test_a_run_that_a_resumed_sweep_did_again_is_forgiven():
    cell = {"cell": {"gpus": 1}, "config": {"seed": 0}}
    runs = [*steady(6), night(6, status="interrupted", **cell), night(6, minute=90, **cell)]
    assert verdicts(runs) == ["ok"]


@pytest.mark.parametrize("trouble", [trained(fingerprint=None) | FAILED, trained(fingerprint=None) | NO_GPUS, NO_GPUS])
def test_a_night_without_data_or_gpus_fails_its_series_and_leaves_no_ghost(trouble):
    usual = {**trained(), "devices": gpus(2)}
    runs = [*steady(6, **usual), night(6, **usual | trouble)]
    assert verdicts(runs) == ["failed"]
    assert verdicts([*runs, night(7, **usual)]) == ["ok"]
    assert verdicts([night(-1, **usual | trouble), *steady(6, **usual)]) == ["ok"]


def test_asking_for_gpus_on_a_machine_without_any_leaves_no_ghost():
    assert verdicts([night(-1, **NO_GPUS)]) == ["failed"]
    assert verdicts([night(-1, **NO_GPUS), *steady(6)]) == ["ok", "superseded"]


@pytest.mark.parametrize("fallback", [{"devices": gpus(2)}, {}])
@pytest.mark.parametrize("nights", [1, 25])
def test_moving_to_fewer_gpus_fails_for_as_long_as_it_lasts(fallback, nights):
    runs = [*steady(6, devices=gpus(4)), *(night(6 + day, **fallback) for day in range(nights))]
    assert verdicts(runs) == ["fewer-gpus"] * 2
    back = [*runs, night(40, devices=gpus(4))]
    assert verdicts(back, today=40, max_age=timedelta(hours=1), strict=True) == ["ok", "superseded"]


def test_accepting_fewer_gpus_retires_the_series_that_had_more():
    runs = [*steady(6, devices=gpus(4)), night(6)]
    on_cpu = next(one for one in outcome(runs).judgements if not one.series.key.gpus)
    assert verdicts(runs, accepting(on_cpu)) == ["inconclusive", "retired"]


def sweep(day, counts, name="Test GPU"):
    return [night(day, minute=i, **({"devices": gpus(n, name)} if n else {})) for i, n in enumerate(counts)]


def test_a_sweep_over_gpu_counts_is_fine_until_it_loses_its_largest():
    runs = [run for day in range(6) for run in sweep(day, (4, 2, 1, 0))]
    assert verdicts(runs) == ["ok"] * 4
    assert verdicts(runs + sweep(6, (2, 1, 0))) == ["fewer-gpus", "ok", "ok", "ok"]
    assert outcome(runs + sweep(6, (4, 2, 1, 0), "New GPU")).passed


def test_two_commands_that_take_turns_are_fine_until_the_larger_stops():
    runs = [*steady(6, devices=gpus(4)), *steady(6, devices=gpus(1), invocation=1)]
    assert verdicts(runs) == ["ok", "ok"]
    assert verdicts([*runs, night(6, devices=gpus(1), invocation=1)]) == ["fewer-gpus", "ok"]


def test_a_sweep_in_progress_is_not_judged_by_its_first_cells():
    runs = [run for day in range(6) for run in sweep(day, (1, 2, 4))]
    runs += [*sweep(6, (1,)), night(6, minute=1, devices=gpus(2), status="running")]
    assert verdicts(runs) == ["ok"] * 3


def test_an_old_series_is_stale_until_it_is_retired_and_starts_over_if_it_returns():
    runs, limit = steady(6), {"max_age": timedelta(days=2)}
    assert verdicts(runs, today=6, **limit) == ["ok"]
    assert verdicts(runs, today=8, **limit) == ["stale"]
    marks = [retiring(all_series(runs)[0])]
    assert verdicts(runs, marks, today=8, **limit) == ["retired"]
    assert verdicts([*runs, night(8, 500)], marks, today=8, **limit) == ["inconclusive"]


def test_accepting_makes_the_new_level_the_baseline():
    runs = [*steady(20), night(20, 700)]
    marks = accepting(outcome(runs).judgements[0])
    runs += [night(day, 700) for day in range(21, 26)]
    assert verdicts(runs) == ["slower"]
    assert verdicts(runs, marks) == ["ok"]
    assert verdicts([*runs, night(26, 600)], marks) == ["slower"]


def test_runs_and_marks_dated_in_the_future_are_left_out():
    runs = [*steady(10), night(10, 500), night(99)]
    mark = retiring(all_series(runs)[0])
    found = outcome(runs, [mark])
    assert [one.verdict for one in found.judgements] == ["slower"]
    assert (found.future_marks, len(found.unreadable)) == ([mark], 1)


def under_the_new_default(day, rate=1000.0, heap=700e6, accuracy=0.88, requested=()):
    run = night(day, rate, resources=Resources(peak_heap_bytes=int(heap)), **trained(accuracy))
    asked = {"model": "cnn", **dict(requested)}
    return structs.replace(run, config=run.config | {"xla": True}, requested=asked, tuning={"step": "compiled"})


@pytest.mark.parametrize(("rate", "verdict"), [(1400, "faster"), (1000, "ok"), (800, "slower")])
def test_a_series_continues_when_xla_becomes_its_default(rate, verdict):
    (one,) = outcome([*steady(10, **trained(0.9)), under_the_new_default(10, rate, 500e6, 0.9)]).judgements
    assert one.verdict == verdict
    assert ("xla", "false", "true") in [(change.name, change.a, change.b) for change in one.changes]


@pytest.mark.parametrize(
    ("tonight", "verdict"), [({}, "ok"), ({"heap": 9e8}, "more-memory"), ({"accuracy": 0.8}, "worse")]
)
def test_memory_and_quality_are_guarded_again_once_the_new_default_is_accepted(tonight, verdict):
    runs = [*steady(10, **trained(0.9)), under_the_new_default(10)]
    (first,) = outcome(runs).judgements
    assert first.verdict == "worse"
    runs += [*map(under_the_new_default, range(11, 16)), under_the_new_default(16, **tonight)]
    (one,) = outcome(runs, accepting(first)).judgements
    assert (one.verdict, one.caveats) == (verdict, [])


def test_xla_that_was_asked_for_keeps_a_series_of_its_own():
    assert len(all_series([under_the_new_default(1), under_the_new_default(2, requested={"xla": True})])) == 2
