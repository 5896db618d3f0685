"""`check` and `compare` on losses, on language runs, on both engines, and on histories that cross an upgrade."""

import csv
import json
from pathlib import Path

import pytest
from msgspec import structs

from gpubench.analysis.history.differences import differences
from gpubench.analysis.history.series import all_series
from gpubench.analysis.history.strands import traits
from gpubench.config import RunConfig, used_settings
from gpubench.machine_info import Machine, Resources
from gpubench.result import Gate, Quality
from gpubench.storage.runs.results import load_result
from tests.made_up import WORKLOAD
from tests.nights import gpubench, night, steady, store

INSTALLED = Machine(versions={"tensorflow": "2.22", "keras": "3.9", "torch": "2.13", "numpy": "2.3"})


def language(loss=2.0, length=64, **workload):
    return {
        "mode": "train",
        "workload": {**WORKLOAD, "mode": "train", "fingerprint": "f1", "sequence_length": length, **workload},
        "quality": Quality(split="test", examples=1000, loss=loss),
    }


def on_engine(engine, model="cnn", pipeline=None, **settings):
    config = used_settings(RunConfig(engine=engine, model=model, onednn=engine == "tensorflow", **settings))
    workload = {**WORKLOAD, "model": model, "pipeline": pipeline, "engine": "torch" if engine == "torch" else None}
    tuning = {"step": f"{engine}'s", f"{engine}_version": "2"}
    return {"config": config, "workload": workload, "tuning": tuning, "machine": INSTALLED}


def seeds(day, losses, rate=1000, **changes):
    return [
        night(day, rate + seed, minute=seed, config={"seed": seed}, **language(loss, **changes))
        for seed, loss in enumerate(losses)
    ]


@pytest.fixture
def check(tmp_path):
    def check(runs, *flags):
        store(tmp_path, runs)
        return gpubench("check", "--runs-dir", tmp_path, *flags)

    return check


@pytest.fixture
def compare(tmp_path):
    def compare(a, b, *flags):
        store(tmp_path / "a", a)
        store(tmp_path / "b", b)
        return gpubench("compare", tmp_path / "a", tmp_path / "b", *flags)

    return compare


@pytest.mark.parametrize(
    ("usual", "newest", "state"),
    [
        (2.0, 2.1, "worse"),
        (2.0, 1.9, "better"),
        (2.0, 2.015, "ok"),  # more than 0.01, but under 1%
        (0.002, 0.0021, "worse"),  # far less than 0.01, but 5%
        (-2.0, -1.9, "worse"),  # a user's own loss may be negative
        (-2.0, -1.99, "ok"),
        (0.0, 0.0, "ok"),
    ],
)
def test_a_worse_loss_fails_check_and_a_better_one_passes(check, usual, newest, state):
    found = check([*steady(10, **language(usual)), night(10, **language(newest))], "--json")
    (series,) = json.loads(found.stdout)["series"]
    figure = series["figures"][1]
    assert (series["verdict"], found.exit_code) == (("worse", 3) if state == "worse" else ("ok", 0))
    assert (figure["state"], figure["limit"]) == (state, pytest.approx(usual + abs(usual) / 100))
    assert any("loss on 1,000 test examples rose" in reason for reason in series["reasons"]) == (state == "worse")


def test_a_missed_loss_limit_fails_the_night(check):
    gate = Gate(metric="loss", minimum=None, maximum=1.5, value=2.0, passed=False)
    found = check([night(0, gates=[gate], **language())], "--json")
    assert found.exit_code == 3
    assert "limit of 1.5 for loss" in found.stdout


@pytest.mark.parametrize(("shift", "verdict", "code"), [(0.2, "worse", 3), (-0.2, "better", 0), (0.012, "same", 0)])
def test_compare_judges_a_loss_by_its_share(compare, shift, verdict, code):
    losses = [1.999, 2.0, 2.001]
    found = compare(seeds(0, losses), seeds(1, [loss + shift for loss in losses]), "--json", "--strict")
    (quality,) = json.loads(found.stdout)["comparisons"][0]["quality"]
    assert (quality["verdict"], quality["change"]["value"], found.exit_code) == (verdict, pytest.approx(shift), code)


@pytest.mark.parametrize("other", [{"tokenizer": "gpt2"}, {"length": 128}])
def test_losses_that_measure_different_things_are_not_compared(compare, other):
    found = json.loads(compare(seeds(0, [2, 2]), seeds(1, [5, 5], **other), "--json").stdout)["comparisons"][0]
    assert found["quality"] == []
    assert "not compared" in found["notes"][0]


def test_language_runs_are_compared_in_tokens(compare):
    found = compare(seeds(0, [2] * 3, 1000), seeds(1, [2] * 3, 500, length=128), "--format", "csv")
    row = next(csv.DictReader(found.stdout.splitlines()))
    assert (row["figure"], row["verdict"]) == ("tokens_per_second", "same")
    assert [float(row[name]) for name in ("a", "b", "ratio")] == pytest.approx([64064, 64128, 1.001], rel=1e-5)
    assert "64,064 tokens/s" in compare([], []).stdout


def test_check_shows_tokens(check):
    found = check([*steady(10, **language()), night(10, 500, **language())])
    assert "to 32,000 tokens/s" in found.stdout  # in the reason
    assert [found.stdout.rpartition("Verdict")[2].count(text) for text in ("tokens/s", "32,000")] == [1, 1]  # the table


@pytest.mark.parametrize("before", ["tensorflow_peak_bytes", "framework_peak_bytes"])
def test_gpu_memory_is_judged_under_either_name(check, before):
    newest = night(10, resources=Resources(**{before: 2000, "framework_peak_bytes": 2000}))
    (series,) = json.loads(check([*steady(10, resources=Resources(**{before: 1000})), newest], "--json").stdout)[
        "series"
    ]
    assert (series["verdict"], [one["metric"] for one in series["figures"]]) == ("more-memory", ["rate", before])


def test_engines_pair_workload_by_workload_and_are_named_as_the_difference(compare):
    def suite(engine, rate, for_files):
        workloads = [("cnn", "packed"), ("resnet50", for_files), ("resnet50", "python")]
        return [night(0, rate * n, **on_engine(engine, *one)) for n, one in enumerate(workloads, 1)]

    found = json.loads(compare(suite("tensorflow", 100, "tfdata"), suite("torch", 200, "pillow"), "--json").stdout)
    assert [one["ratio"]["value"] for one in found["comparisons"]] == pytest.approx([2, 2, 2])
    for one in found["comparisons"]:
        assert one["differences"][0] == {"kind": "setting", "name": "engine", "a": "tensorflow", "b": "torch"}
        assert [item["name"] for item in one["differences"][1:]] == ["tensorflow", "torch"]
        assert one["likely_cause"] is None


def test_an_engine_pairs_with_itself_first(compare):
    both = [night(0, **on_engine("tensorflow")), night(0, **on_engine("torch"))]
    found = json.loads(compare(both, [night(1, **on_engine("torch"))], "--json").stdout)
    assert (found["comparisons"][0]["differences"], len(found["only_a"])) == ([], 1)


def test_compiling_that_is_only_the_cpus_default_starts_no_new_series():
    runs = [night(0, **on_engine("torch", compile=on)) for on in (False, True)]
    assert len(all_series([structs.replace(run, requested={"engine": "torch"}) for run in runs])) == 1


def test_compiled_and_eager_runs_are_series_of_their_own_and_say_so():
    runs = [night(0, **on_engine("torch", compile=on)) for on in (False, True)]
    runs.append(night(0, **language(accumulate=4)))
    labels = [series.label for series in all_series(runs)]
    assert [label.partition("fp32, ")[2] for label in labels] == [
        "torch, Test CPU",
        "torch, Test CPU, compiled",
        "Test CPU",
    ]
    assert "64 tokens, accumulate 4" in labels[2]


def test_a_released_run_is_upgraded_on_load():
    old = load_result(Path(__file__).parents[1] / "fixtures" / "format-1" / "run")
    assert (old.config["engine"], old.requested["engine"], old.config["accumulate"]) == ("tensorflow", "tensorflow", 1)
    assert old.workload.engine is None


def test_a_released_run_and_its_repeat_after_an_upgrade_differ_in_nothing():
    old = load_result(Path(__file__).parents[1] / "fixtures" / "format-1" / "run")
    added = json.loads(json.dumps(used_settings(RunConfig()))).items()
    stored = json.loads((Path(old.run_dir) / "result.json").read_text())["config"]
    assert "engine" not in stored
    new = structs.replace(
        old,
        config={**dict(added), **stored},
        machine=structs.replace(old.machine, versions={**old.machine.versions, "torch": "2.13"}),
    )
    assert (differences([old], [new]), traits([old, new, old, new])) == ([], [])
    assert [series.id for series in all_series([old, new])] == ["mlp-eb9410be"]
    changed = structs.replace(new, config=new.config | {"lr_warmup_steps": 5})
    assert [(one.name, one.a, one.b) for one in differences([old], [changed])] == [("lr_warmup_steps", "0", "5")]
