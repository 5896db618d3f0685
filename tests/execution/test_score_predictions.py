"""Scoring a predictions file against the label table alone."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpubench.datasets.xray.labels import FINDINGS, read_labels
from gpubench.errors import DataError
from gpubench.execution.score_predictions import score_predictions
from gpubench.result import ROC_FILE
from gpubench.scoring.classification.predictions import write_predictions
from gpubench.scoring.classification.quality import probabilities, score
from tests.planted import TABLE, write_planted_xrays


@pytest.fixture
def labels(tmp_path):
    shutil.rmtree(write_planted_xrays(tmp_path, patients=30, size=8) / "images")
    return read_labels(tmp_path / TABLE)


@pytest.fixture
def logits(labels):
    return np.random.default_rng(0).normal(2.0 * labels.findings - 1, 2).astype(np.float32)


@pytest.fixture
def scored(tmp_path):
    def scored(names, values, split=None, titles=FINDINGS):
        write_predictions(tmp_path / "predictions.csv", names, titles, values)
        return score_predictions(
            tmp_path / "predictions.csv", {"data_dir": str(tmp_path)} | ({"split": split} if split else {})
        )

    return scored


def codes(scoring):
    return [warning.code for warning in scoring.warnings]


def test_the_published_aucs_reproduce(real_data, tmp_path):
    folder = real_data / "chestxray-published-scores"
    scoring = score_predictions(folder / "preds.csv", {"data_dir": str(real_data)})
    rows = csv.DictReader((folder / "aucs.csv").read_text().splitlines())
    published = {row["label"]: float(row["auc"]) for row in rows}
    quality = scoring.quality
    assert {one.name: one.auc for one in quality.classes} == pytest.approx(published, abs=1e-9)
    assert all(one.low < one.auc < one.high for one in quality.classes)
    assert quality.mean_auc_low < quality.mean_auc == pytest.approx(0.838267, abs=1e-6)
    roc = json.loads(Path(scoring.run_dir, ROC_FILE).read_text())
    assert (quality.examples, len(roc["curves"]), scoring.warnings) == (22_433, 14, [])


def test_a_runs_own_predictions_give_its_figures_again(labels, logits, scored):
    trained = score(logits, labels.findings, FINDINGS, split="test", groups=labels.patients)
    again = scored(labels.names[::-1], probabilities(logits[::-1], multi_label=True)).quality
    assert again.classes == trained.classes
    assert again.loss == pytest.approx(trained.loss, abs=1e-12)


def test_logits_have_a_loss_only_when_titled_as_such(labels, logits, scored):
    bare = scored(labels.names, logits)
    titled = scored(labels.names, logits, titles=[f"logit_{name}" for name in FINDINGS])
    assert (bare.quality.loss, codes(bare), codes(titled)) == (None, ["no-loss"], [])
    assert bare.quality.classes == titled.quality.classes
    assert titled.quality.loss == pytest.approx(score(logits, labels.findings, FINDINGS, split="test").loss)


def test_a_split_scores_its_own_rows_and_says_what_is_missing_or_left_out(labels, logits, scored):
    scoring = scored(labels.names[:-1], probabilities(logits[:-1], multi_label=True), split="test")
    assert (scoring.quality.examples, scoring.quality.split_examples, scoring.data.examples.train) == (
        11,
        12,
        42,
    )
    assert codes(scoring)[:2] == ["outside-split", "partial-score"]
    with pytest.raises(DataError, match=r"None of the 5 rows .* the valid part"):
        scored(labels.names[:5], logits[:5], split="valid")


def test_decisions_in_place_of_scores_get_a_warning(labels, logits, scored):
    decisions = (logits > 0).astype(int)
    decisions[:, 0] = labels.findings[:, 0]  # one finding without a mistake does not make them labels
    assert codes(scored(labels.names, decisions)) == ["hard-predictions"]


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (-1, 1), (0.05, 0.95)])
def test_the_labels_are_not_scored_as_predictions(labels, scored, no, yes):
    truth = labels.findings.copy()
    truth[0, 0] ^= 1  # as from another edition of the table
    with pytest.raises(DataError, match="labels in place of predictions"):
        scored(labels.names, np.where(truth, yes, no))


def test_labels_beside_scores_are_refused_until_the_scores_are_titled_as_such(labels, logits, scored):
    chances = probabilities(logits, multi_label=True)
    both = np.hstack([labels.findings, chances])
    with pytest.raises(DataError, match="like prob_Mass"):
        scored(labels.names, both, titles=[*FINDINGS, *(f"{name}_hat" for name in FINDINGS)])
    titled = scored(labels.names, both, titles=[*FINDINGS, *(f"prob_{name}" for name in FINDINGS)])
    assert titled.quality == scored(labels.names, chances).quality


def test_one_label_column_among_scores_is_named(labels, logits, scored):
    logits[:, FINDINGS.index("Edema")] = labels.findings[:, FINDINGS.index("Edema")]
    with pytest.raises(DataError, match="columns for Edema hold"):
        scored(labels.names, logits)


def test_scores_that_rank_perfectly_are_still_scores(labels, logits, scored):
    assert scored(labels.names, logits + 100.0 * labels.findings).quality.mean_auc == 1


def test_a_scheme_without_a_split_says_that_every_row_was_scored(labels, logits, tmp_path):
    write_predictions(tmp_path / "all.csv", labels.names, FINDINGS, probabilities(logits, multi_label=True))
    scoring = score_predictions(tmp_path / "all.csv", {"data_dir": str(tmp_path), "split_scheme": "official"})
    assert (scoring.quality.examples, codes(scoring)) == (60, ["scheme-unused"])
