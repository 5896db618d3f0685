import numpy as np
import pytest
from msgspec import structs

from gpubench.analysis.alignment import match, variants
from gpubench.analysis.compare.sides import concerns_of
from gpubench.analysis.compare.verdicts import Comparison
from gpubench.analysis.history.trend import DEFAULT_THRESHOLDS
from gpubench.result import ClassQuality, Quality
from tests.made_up import WORKLOAD
from tests.nights import custom_model, night, trained


@pytest.mark.parametrize(
    ("a", "b", "fails"),
    [
        ([night(0), night(1, 1250)], [night(2, 250)], True),
        ([night(0), night(1, 1250)], [night(2, 1100)], False),
        ([night(0)], [night(1, workload={**WORKLOAD, "model": "mlp"})], True),
        ([night(0)], [night(1, workload={**WORKLOAD, "precision": "bf16"})], False),
        ([night(0, **custom_model("a"))], [night(1, **custom_model("b"))], False),
        ([night(0, **trained())], [night(1, **trained() | {"quality": None})], True),
    ],
)
def test_strict_fails_for_an_unproven_drop_another_model_or_a_lost_score(a, b, fails):
    compared = Comparison(*variants(a), *variants(b), DEFAULT_THRESHOLDS)
    assert any(level != "doubt" for level, _ in concerns_of(compared, DEFAULT_THRESHOLDS)) == fails


def seeds(aucs):
    """A side with a run for each row of classes' AUCs, all of one accuracy."""
    runs = []
    for seed, row in enumerate(aucs):
        classes = [ClassQuality(name=f"c{at}", positives=50, auc=auc) for at, auc in enumerate(row)]
        quality = Quality(split="test", examples=1000, accuracy=0.9, classes=classes)
        runs.append(night(0, minute=seed, config={"seed": seed}, **trained() | {"quality": quality}))
    return variants(runs)[0]


def worse(a, b):
    concerns = concerns_of(Comparison(seeds(a), seeds(b), DEFAULT_THRESHOLDS), DEFAULT_THRESHOLDS)
    return [sentence for level, sentence in concerns if level == "worse"]


def test_one_class_that_collapses_fails_though_the_accuracy_holds():
    a, b = np.random.default_rng(0).normal(0.9, 0.003, (2, 3, 14))
    b[:, 7] -= 0.1
    assert [line.partition(" fell")[0] for line in worse(a, b)] == ["The AUC of c7"]
    assert len(worse(a[:2], b[:2])) == 1
    assert worse(b, a) == worse(a[:1], b[:1]) == []


@pytest.mark.parametrize("counts", [(3, 3), (1, 4)])
def test_many_noisy_classes_seldom_raise_a_false_alarm(counts):
    random = np.random.default_rng(0)
    alarms = [bool(worse(*(random.normal(0.8, 0.03, (count, 30)) for count in counts))) for _ in range(200)]
    assert np.mean(alarms) <= 0.05


def with_xla(run, xla, *, asked):
    return structs.replace(run, config=run.config | {"xla": xla}, requested={"xla": xla} if asked else {"seed": 0})


def test_xla_by_default_pairs_with_xla_that_was_asked_for():
    both = [with_xla(night(1, cell={"xla": xla}), xla, asked=True) for xla in (False, True)]
    ((_, partner),) = match(variants([with_xla(night(0), True, asked=False)]), variants(both))[0]
    assert partner.runs == both[1:]


def test_series_pair_across_a_change_of_the_default():
    old, new = ([with_xla(night(xla, tag=tag), xla, asked=False) for tag in "ab"] for xla in (False, True))
    pairs = match(variants(old), variants(new))[0]
    assert [(a.key.tag, b.key.tag) for a, b in pairs] == [("a", "a"), ("b", "b")]
