"""Predictions files: what is written reads back, and other frameworks' files are joined by name."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.errors import DataError
from gpubench.scoring.classification import predictions
from gpubench.scoring.classification.predictions import read_predictions, write_predictions

CLASSES = ["Mass", "Pleural_Thickening"]
CLEAN = "image,Mass,Pleural_Thickening\na,0.25,0.5\nb,0.75,1\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("predictions") / "predictions.csv"


def read(path, text):
    path.write_text(text)
    return read_predictions(path, ["a", "b", "c"], CLASSES)


def test_a_stored_file_still_opens():
    stored = Path(__file__).parents[1] / "fixtures" / "format-1" / "predictions.csv"
    got = read_predictions(stored, ["=a.png", "b.png"], ["dog", "cat"])
    assert got.scores.tolist() == [[0.001, 0.999], [0.75, 0.25]]


@given(st.text("=+-@#',;\"é1a", min_size=1, max_size=6), st.floats(0, 1), st.floats(0, 1))
def test_names_and_every_digit_come_back_and_no_cell_is_a_formula(path, name, first, second):
    classes = ["=cat()", "dog, wild"]
    write_predictions(path, np.array([name]), classes, np.array([[first, second]]))
    assert read_predictions(path, [name], classes).scores.tolist() == [[first, second]]
    assert not any(cell[0] in "=+-@" for row in csv.reader(path.read_text().splitlines()) for cell in row)


def test_a_large_table_is_rounded_without_tying_what_is_near_0_or_1(path, monkeypatch):
    monkeypatch.setattr(predictions, "EXACT_CELLS", 1)
    values = np.array([[1 / 3, 1 - 1e-13], [1e-40 / 3, 0.0]])
    write_predictions(path, ["a", "b"], CLASSES, values)
    assert "a,0.333333333,0.9999999999999\n" in path.read_text()
    np.testing.assert_allclose(read_predictions(path, ["a", "b"], CLASSES).scores, values, rtol=1e-8)


@pytest.mark.parametrize(
    "text",
    [
        ",PROB_pleural thickening,Image Index,prob_mass\n0,1,b,0.75\n1,0.5,a,0.25\n",
        CLEAN.replace("image", ""),
        "image;Mass;Pleural_Thickening\na;0,25;5,0E-01\nb;75%;1\n",
        "file_name,Mass,Pleural_Thickening,Mass_pred,Pleural_Thickening_pred\na,0,1,.25,.5\nb,1,1,.75,1\n",
    ],
)
def test_rows_and_columns_are_joined_by_name(path, text):
    got = read(path, text)
    assert (got.places.tolist(), got.scores.tolist(), got.logits) == ([0, 1], [[0.25, 0.5], [0.75, 1]], False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "a,0,0", "row 4: a is also in row 2"),
        (CLEAN + "z,0,0", "row 4: the label table has no image 'z'"),
        (CLEAN + "c,nan,0", "row 4: Mass of c is 'nan'"),
        (CLEAN + "c,0", "row 4: Pleural_Thickening of c is ''"),
        (CLEAN + "c,1.234.567,0", "row 4: Mass of c is '1.234.567'"),
        (CLEAN.replace("Mass", "Nodule"), "no column for Mass"),
        (CLEAN.replace("Mass", "Mass,mass"), "2 columns for Mass"),
        (CLEAN.replace("Mass", "prob_Mass"), "in two ways"),
        (CLEAN.replace("image", "scan"), "no header row with an image column"),
    ],
)
def test_what_cannot_be_joined_is_refused(path, text, message):
    with pytest.raises(DataError, match=message):
        read(path, text)


@pytest.mark.parametrize("title", ["{}_p", "p_{}", "{}_prob", "{}_score"])
def test_marked_score_columns_are_read_beside_label_columns(tmp_path, title):
    file = tmp_path / "scores.csv"
    file.write_text(f"image,Mass,Edema,{title.format('Mass')},{title.format('Edema')}\na.png,1,0,0.75,0.25\n")
    assert predictions.read_predictions(file, ["a.png"], ["Mass", "Edema"]).scores.tolist() == [[0.75, 0.25]]
