"""The arrays of an .npz file are checked, and packed unchanged."""

import numpy as np
import pytest

from gpubench.dataset_info import ArraySpec, ImageSpec
from gpubench.datasets.catalog import arrays as opening
from gpubench.datasets.formats import npz
from gpubench.errors import DataError
from gpubench.storage.cache.packs import read_index
from tests.datasets.made_up_images import open_set

X = np.arange(36).reshape(12, 3) / 4
Y = np.arange(12) * -1.5


def saved(path, x=X, y=Y, save=np.savez, **changes):
    arrays = {"x_train": x[:8], "y_train": y[:8], "x_test": x[8:], "y_test": y[8:]} | changes
    save(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 50)
    files = (tmp_path / f"{number}.npz" for number in range(100))
    return lambda choices=None, **arrays: open_set("arrays", saved(next(files), **arrays), tmp_path, **choices or {})


def test_inputs_and_float_targets_arrive_unchanged(load):
    dataset = load()
    test = read_index(dataset.splits["test"])
    assert np.array_equal(np.load(dataset.pack)[test["rows"]], X[8:])
    assert test["labels"].tolist() == [[-12], [-13.5], [-15], [-16.5]]
    assert (dataset.task.kind, dataset.task.inputs) == ("regression", ArraySpec((3,), "float32"))


def test_the_fingerprint_follows_the_contents_and_not_how_they_were_saved(load):
    clean = load().fingerprint
    assert load(save=np.savez_compressed, x=X.astype(">f4")).fingerprint == clean
    assert load(x_train=None, X_Train=np.asfortranarray(X[:8]), notes=np.array([{}])).fingerprint == clean
    assert len({clean, load(x=X + 1).fingerprint, load(y=Y + 1).fingerprint}) == 3


@pytest.mark.parametrize(
    ("shape", "dtype", "expected", "image"),
    [
        ((5, 6), "uint8", ArraySpec((5, 6, 1), "uint8"), ImageSpec()),
        ((5, 6, 3), "uint8", ArraySpec((5, 6, 3), "uint8"), ImageSpec()),
        ((8, 8, 13), "uint8", ArraySpec((8, 8, 13), "uint8"), ImageSpec()),
        ((5,), "uint8", ArraySpec((5,), "int64"), None),
        ((5, 6), "int16", ArraySpec((5, 6), "int64"), None),
        ((), "float64", ArraySpec((1,), "float32"), None),
    ],
)
def test_the_inputs_type_decides_what_the_model_gets(load, shape, dtype, expected, image):
    dataset = load(x=np.multiply.outer(np.arange(12), np.ones(shape)).astype(dtype))
    pack = np.load(dataset.pack)
    assert (dataset.task.inputs, dataset.task.image) == (expected, image)
    assert (pack.shape, pack.dtype) == ((12, *expected.shape), expected.dtype)


def test_holdout_draws_from_train_unless_there_is_a_valid_part(load):
    rows = {name: read_index(split)["rows"].tolist() for name, split in load({"holdout": 0.25}).splits.items()}
    assert (len(rows["valid"]), sorted(rows["train"] + rows["valid"])) == (2, list(range(8)))
    dataset = load({"holdout": 0.25}, x_val=X[:3] + 100, y_val=Y[:3])
    assert (dataset.splits["valid"].examples, list(dataset.notes)) == (3, ["holdout-unused"])


def test_one_file_gives_each_loss_its_own_task(tmp_path):
    file = saved(tmp_path / "floats.npz", y=np.arange(12.0) % 2)
    assert open_set("arrays", file, tmp_path).classes == ["0", "1"]
    assert open_set("arrays", file, tmp_path, loss="mse").task.kind == "regression"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test. It holds x_train, y_train, x_test"),
        ({"x_valid": X}, "lacks y_valid"),
        ({"X_test": X}, "both x_test and X_test"),
        ({"y_train": Y[:7]}, "x_train in .* has 8 rows, and y_train has 7"),
        ({"x_train": np.where(X == 4, np.nan, X)[:8]}, "x_train in .* has NaN in row 5"),
        ({"y_test": np.array([0, 1, np.inf, 2])}, "y_test in .* has infinity .* in row 2"),
        ({"y": np.where(Y == -15, np.nan, Y).astype(str)}, "has 'nan', which stands for no label"),
        ({"y": np.array([b"a", b""] * 6)}, "has '', which stands for no label"),
        ({"x": X.astype(object)}, "x_train in .* pickled"),
        ({"x": X.astype(str)}, "not real numbers"),
        ({"x_test": X[8:, :2]}, r"x_test are float64 \(2,\)"),
        ({"y_test": X[8:]}, r"y_test are float64 \(3,\)"),
        ({"x_test": X[:0], "y_test": Y[:0]}, r"x_test in .* shape \(0, 3\)"),
        ({"x": np.zeros((12, 3, 8, 8), np.uint8)}, "channels first"),
        ({"x": np.zeros((12, 2, 8, 6), np.uint8)}, "channels first"),
        ({"x": np.zeros((12, 13, 8, 8), np.uint8)}, "channels first"),
        ({"y": np.array(["a", "None"] * 6)}, "has 'None', which stands for no label"),
        ({"y_train": np.arange(8) % 3, "y_test": np.arange(4) % 3 + 1}, "Count them alike"),
        ({"x_test": X[:8], "y_test": Y[:8]}, "All 8 training examples are in the test"),
        ({"x": np.full((12, 2), 2**63, np.uint64)}, "too large for int64"),
    ],
)
def test_bad_arrays_are_refused_by_name_and_leave_no_pack(load, tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        load(**changes)
    assert not list(tmp_path.glob("cache/packs/arrays-*"))


def test_a_file_that_is_cut_changed_or_a_folder_is_refused(tmp_path):
    whole = saved(tmp_path / "data.npz").read_bytes()
    changed = whole.replace(X[5].tobytes(), X[6].tobytes())
    for name, contents in (("cut.npz", whole[:-30]), ("flipped.npz", changed)):
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(DataError, match=r"Cannot read .* as an \.npz file"):
            open_set("arrays", tmp_path / name, tmp_path)
    with pytest.raises(DataError, match=r"is not a file\. Give an \.npz file"):
        open_set("arrays", tmp_path, tmp_path)


@pytest.mark.parametrize("limit", ["MAX_EXAMPLES", "MAX_INPUT_BYTES", "MAX_EXAMPLE_BYTES"])
def test_limits_are_checked_before_any_contents_are_read(load, monkeypatch, limit):
    monkeypatch.setattr(opening, limit, 11)
    with pytest.raises(DataError, match=r"the limits are .*\b11 "):
        load(y=Y * np.nan)


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("{}_x", "{}_y"), ("inputs_{}", "targets_{}")])
def test_other_usual_names_give_the_same_data(load, tmp_path, names):
    parts = {"train": (X[:8], Y[:8]), "test": (X[8:], Y[8:])}
    arrays = {name.format(part): array for part in parts for name, array in zip(names, parts[part], strict=True)}
    np.savez(tmp_path / "named.npz", **arrays)
    assert open_set("arrays", tmp_path / "named.npz", tmp_path).fingerprint == load().fingerprint
    assert load(train_labels=Y[:8] + 1).fingerprint == load().fingerprint


def test_training_rows_that_are_also_scored_are_left_out(load):
    dataset = load(x_test=X[[1, 2, 9, 10]])
    assert read_index(dataset.splits["train"])["rows"].tolist() == [0, 3, 4, 5, 6, 7]
    assert (dataset.splits["test"].examples, list(dataset.notes)) == (4, ["copies-left-out"])


@pytest.mark.parametrize("columns", [2, 8, 11])
def test_inputs_with_few_possible_values_may_repeat(load, columns):
    x, y = np.random.default_rng(columns).integers(0, 2, (700, columns)), np.arange(700) % 2
    dataset = load(x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    assert (dataset.splits["train"].examples, dataset.notes) == (500, {})


def test_whole_number_targets_reach_a_custom_loss_unchanged(load):
    targets = np.arange(24).reshape(12, 2) * 100 - 100
    dataset = load({"loss": "losses.py:mine"}, y=targets)
    assert read_index(dataset.splits["train"])["labels"].tolist() == targets[:8].tolist()
