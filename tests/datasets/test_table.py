"""A table of images gives the same data set however a spreadsheet saved it."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.datasets.table.labels import read_labels
from gpubench.datasets.table.listing import read_listing
from gpubench.errors import DataError
from gpubench.storage.cache.packs import read_index
from tests.datasets.made_up_images import noise, open_set

CLEAN = """file,label,split,group
p/0.jpg,wren,train,a
p/1.jpg,robin,train,a
p/2.jpg,wren,train,b
p/3.jpg,robin,test,c
p/4.jpg,wren,test,c
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "p").mkdir()
    for number in range(20):
        (tmp_path / f"p/{number}.jpg").write_bytes(noise(number))
    tables = (tmp_path / f"{number}.csv" for number in range(100))

    def load(text, encoding="utf-8", **choices):
        (table := next(tables)).write_bytes(text.encode(encoding))
        return open_set("table", table, tmp_path, **choices)

    return load


def table(header, cells, separator=","):
    return "\n".join([f"file{separator}{header}", *(f"p/{n}.jpg{separator}{cell}" for n, cell in enumerate(cells))])


def column(dataset, name):
    """Return a column of all the splits' indexes, in the order of the images' numbers."""
    indexes = [read_index(split) for split in dataset.splits.values()]
    rows = {int(file[2:-4]): cell for i in indexes for file, cell in zip(i["names"], i[name].tolist(), strict=True)}
    return [rows[number] for number in sorted(rows)]


def test_rows_keep_their_files_classes_splits_and_groups(load, tmp_path):
    dataset = load(CLEAN)
    assert dataset.classes == dataset.task.class_names == ["robin", "wren"]
    assert (column(dataset, "labels"), column(dataset, "groups")) == ([1, 0, 1, 0, 1], [0, 0, 1, 2, 2])
    assert read_index(dataset.splits["test"])["files"].tolist() == [str(tmp_path / f"p/{n}.jpg") for n in (3, 4)]
    assert dataset.has_files


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "Birds,,,\nExported,2024-05-01,by,me\n,,,\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("file,label,split,group", "Photo, LABEL ,Split,Patient ID").replace("test,c", "Val,C", 1)
        .replace("test", "validation"),
        CLEAN.replace("wren", "Wren"),
        CLEAN.replace("p/", "p\\").replace(",", "\t"),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("file,label", ",species").replace("2.jpg,wren", "2.jpg,WREN"),
    ],
)  # fmt: skip
def test_a_spreadsheets_table_gives_the_clean_ones_result(load, text):
    assert load(text).fingerprint == load(CLEAN).fingerprint


def test_paths_may_be_absolute_and_labels_and_groups_change_the_fingerprint(load, tmp_path):
    assert load(CLEAN.replace("p/", f"{tmp_path}/p/"), "utf-16").fingerprint == load(CLEAN).fingerprint
    assert load(CLEAN.replace("train,b", "train,a")).fingerprint != load(CLEAN).fingerprint
    assert load(table("age", [1.5, 2.5])).fingerprint != load(table("age", [1.5, 3.5])).fingerprint


def test_columns_of_0_and_1_are_labels_unless_they_are_one_hot(load):
    labels = load(table("wet,dark", ["1,TRUE", "0,false", "0,1"]))
    assert (labels.multi_label, labels.classes, labels.task.loss) == (True, ["wet", "dark"], "sigmoid")
    assert column(labels, "labels") == [[1, 1], [0, 0], [0, 1]]
    assert column(load(table("wet,dry", ["1,0", "0,1", "0,1"])), "labels") == [0, 1, 1]


def test_remarks_beside_labels_are_left_out(load):
    dataset = load(table("WET,DARK,Remarks", ["1,1,seen 2 times", "0,0,", "0,1,"]))
    assert dataset.fingerprint == load(table("wet,dark", ["1,1", "0,0", "0,1"])).fingerprint
    assert dataset.classes == ["WET", "DARK"] and "Remarks" in dataset.notes["unread-columns"]


def test_numbers_are_regressed_with_either_decimal_mark(load):
    dataset = load(table("weight", ["1,5", "2", "-1,250"], ";"))
    assert (dataset.task.kind, column(dataset, "labels")) == ("regression", [[1.5], [2], [-1.25]])
    assert column(load(table("weight", [2, 1.125])), "labels") == [[2], [1.125]]
    assert column(load(table("weight", ["2.000", "1.250"])), "labels") == [[2], [1.25]]
    assert column(load(table("price", [900, 75]), loss="mse"), "labels") == [[900], [75]]
    assert load(table("code", [900, 75, 75]), loss="cross-entropy").classes == ["75", "900"]


def test_without_a_split_column_whole_groups_are_drawn(load):
    dataset = load(table("label,group,note", [f"{n % 2},g{n // 2},x" for n in range(20)]))
    groups = {name: set(read_index(split)["groups"].tolist()) for name, split in dataset.splits.items()}
    assert {name: len(members) for name, members in groups.items()} == {"train": 7, "valid": 1, "test": 2}
    assert len(set.union(*groups.values())) == 10
    assert "note" in dataset.notes["unread-columns"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("p/2", "q/2"), r"row 4: The image \S*q/2.jpg is missing.*relative to the table"),
        (CLEAN.replace("train,b", "train,c"), "row 5: group 'c' is in two splits: test here, and train in row 4"),
        (CLEAN.replace("p/2", "./p/0"), "row 4: .* is in row 2 too"),
        (CLEAN.replace("robin,test", ",test"), "row 5: '' under 'label' is empty"),
        (CLEAN.replace("p/0.jpg", ""), "row 2: '' under 'file' is empty"),
        (CLEAN.replace("robin,test", "#N/A,test"), "row 5: '#N/A' under 'label' is empty or stands for no value"),
        (CLEAN.replace("train,b", "train,#REF!"), "row 4: '#REF!' under 'group' is empty or stands for no value"),
        (CLEAN.replace("train,b", "train,\uff23"), "row 5: group 'c' is in two splits"),
        (CLEAN.replace("robin,test", "robin\x1b,test"), "row 5: .* has a control character"),
        (table("price", [900, "1.250"], ";"), "row 3: '1.250' under 'price' has a mark .* thousands or decimals"),
        (table("wet,dark,cold", ["1,0,1", "1,1,maybe"]), "row 3: 'maybe' under 'cold'"),
        (table("wet,dark,cold", ["1,0,", "1,1,"]), "row 2: '' under 'cold' is empty"),
        (table("width,height,bird", ["64,48,wren", "32,48,robin"]), "row 2: 'wren' under 'bird'"),
        (CLEAN.replace("test", "later"), "row 5: 'later' under .* is not train, valid or test"),
        (
            table("label,Usage", ["a,Training", "b,PublicTest"]),
            "row 3: 'PublicTest' under .* is not train, valid or test",
        ),
        (table("label,partition", ["a,0", "b,2"]), "row 2: '0' under .* is not train, valid or test"),
        (table("score,fold", ["0.5,0", "0.7,1"]), "has folds, under 'fold'"),
        (table("bus,train", ["1,0", "1,1"]), "'train' .* could mark the split, or be a label"),
        (table("label,is_valid,is_test", ["a,0,0", "b,1,1"]), "row 3: it is marked as valid and test"),
        (table("label,old,new", ["a,train,test", "b,test,train"]), "'old', 'new' .* could be the split"),
        (table("label,set,subject_id", ["a,train,7", "b,test,7"]), "group '7' is in two splits"),
        (table("price", ["1.234", 980]), "row 2: '1.234' under 'price' has a mark"),
        (table("price", ["1.234", "2.567"], ";"), "row 2: '1.234' under 'price' has a mark"),
        (table("price", ["1 234", "980"]), "row 2: '1 234' under 'price' is not a plain number"),
        (table("label", ["a", "b", "NA"]), "row 4: 'NA' under 'label' stands for no label"),
        (table("label", ["a", "null", "b"]), "row 3: 'null' under 'label' stands for no label"),
        (table("label", ["a", "A", "b"]), "'a' and 'A', which could be one class"),
        (table("edema,mass", ["1.0,-1.0", "0.0,1.0"]), "-1 among columns of 0 and 1"),
        (table("tags", ["clear forest", "clear forest road", "haze forest"]), "could list several labels"),
        (table("labels", ["wet dark", "dark", "cold, rare"], ";"), "such as 'cold, rare', which could list several"),
        (table("label", ["bird|wren", "bird|robin"] * 2), "could list several labels"),
        (table("label", ["1", "5", "1,5"], ";"), "could list several labels.*--loss mse"),
        ('{"file": "p/0.jpg", "label": "a"}\n{"file": \n', "line 2: JSON Lines need one object"),
        (CLEAN.replace("robin", "wren"), "only the class 'wren'"),
        (CLEAN.partition("\n")[2], "no header row"),
        ("file,label\n", "no header row followed by rows"),
        (table("split", ["train", "test"]), "has 0 label columns"),
        (table("age", [1.5, "NaN", 2]), "row 3: 'NaN' under 'age' is empty or stands for no value"),
        (table("price", ["$5", "$7"]), r"row 2: '\$5' under 'price'"),
        (table("price", ["1,250", "3"], ";"), "row 2: '1,250' under 'price' has a mark .* thousands or decimals"),
        (table("price", [900, 75]), "--loss mse"),
        (table("mask", ["a.png", "b.png", "c.png"]), "differs in every row"),
        (table("label,group", ["a,1", "b,1"]), "needs two groups"),
    ],
)
def test_a_bad_table_is_refused_by_name(load, text, message):
    with pytest.raises(DataError, match=message):
        load(text)


def test_damaged_and_missing_images_can_be_left_out_as_copies_are(load, tmp_path):
    (tmp_path / "p/0.jpg").write_bytes(b"no image")
    with pytest.raises(DataError, match=r"The image \S*0.jpg is damaged"):
        load(CLEAN)
    (tmp_path / "p/2.jpg").unlink()
    (tmp_path / "p/3.jpg").write_bytes(noise(5))
    dataset = load(CLEAN + "p/5.jpg,wren,train,b", skip_damaged=True)
    assert (dataset.skipped_damaged, column(dataset, "labels")) == (2, [0, 0, 1])
    assert "copies-left-out" in dataset.notes


def test_any_class_names_survive_any_separator_and_quoting(tmp_path):
    name = st.text("xyé中,;|\"'=", min_size=1, max_size=6).map("z{}".format)

    @given(st.lists(name, min_size=2, max_size=5, unique=True), st.sampled_from(",;\t|"), st.booleans())
    def check(names, separator, quote_all):
        text, quoting = io.StringIO(), csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
        rows = [(f"{number}.jpg", each) for number, each in enumerate(names * 2)]
        csv.writer(text, delimiter=separator, quoting=quoting).writerows([("photo", "kind"), *rows])
        (tmp_path / "table.csv").write_bytes(text.getvalue().encode("utf-8-sig"))
        task, labels, _ = read_labels(read_listing(tmp_path / "table.csv"), "cross-entropy")
        assert [task.class_names[label] for label in labels] == names * 2

    check()


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("is_valid", "False", "True"),
        ("is_training_img", 1, 0),
        ("Test set", "no", "yes"),
        ("set", "train", "test"),
        ("whatever", "Training", "dev"),
        ("fold", "train", "val"),
    ],
)
def test_a_split_is_kept_under_any_title_and_is_no_label(load, title, train, test):
    rows = [f"{n % 2},{n % 3 == 0:d}," for n in range(6)]
    found = load(table(f"cat,dog,{title}", [f"{row}{train if n < 4 else test}" for n, row in enumerate(rows)]))
    plain = load(table("cat,dog,split", [f"{row}{'train' if n < 4 else 'test'}" for n, row in enumerate(rows)]))
    assert (found.classes, found.splits["test"].examples) == (["cat", "dog"], 2)
    assert found.fingerprint == plain.fingerprint


def test_folds_ids_and_groups_are_no_targets_unless_nothing_else_is(load):
    rows = [f"{n}.5,{n},{n % 2},s{n},v{n},{'train' if n else 'test'}" for n in range(3)]
    dataset = load(table("score,id,fold,subject_id,study_id,split", rows))
    assert (column(dataset, "labels"), column(dataset, "groups")) == ([[0.5], [1.5], [2.5]], [0, 1, 2])
    assert load(table("subject", ["ann", "bob"] * 2)).classes == ["ann", "bob"]
    assert load(table("person,car", ["1,1", "0,1", "1,0", "0,0"])).classes == ["person", "car"]


@pytest.mark.parametrize("form", ["{} {}", "{}|{}", '"{}, {}"', "{};{}"])
@pytest.mark.parametrize(("first", "second"), [("dark", "wet"), ("2", "10")])
def test_labels_joined_in_a_cell_are_several(load, form, first, second):
    text = table("labels", [first, second, form.format(second, first)])
    dataset = load(text, loss="binary-cross-entropy" if first == "2" and "," in form else None)
    assert (dataset.classes, column(dataset, "labels")) == ([first, second], [[1, 0], [0, 1], [1, 1]])
    assert (dataset.multi_label, dataset.task.loss) == (True, "sigmoid")


def test_names_of_several_words_are_classes_and_the_loss_settles_any_doubt(load):
    names = ["golden retriever", "hot dog", "dog", "labrador retriever", "tench; Tinca tinca"]
    assert load(table("label", names * 2)).classes == sorted(names)
    assert load(table("label", names[:4] * 2)).classes == sorted(names[:4])
    text = table("tags", ["clear forest", "clear forest road"] * 2)
    assert load(text, loss="binary-cross-entropy").classes == ["clear", "forest", "road"]
    assert load(text, loss="cross-entropy").classes == ["clear forest", "clear forest road"]


def test_json_lines_are_a_table(load):
    def lines(*labels):
        return "\n".join(json.dumps({"file_name": f"p/{n}.jpg", "label": each}) for n, each in enumerate(labels))

    assert load(lines(1, 2, 1, 2)).fingerprint == load(table("label", [1, 2, 1, 2])).fingerprint
    assert column(load(lines(["a"], ["b", "a"], [])), "labels") == [[1, 0], [1, 1], [0, 0]]


def listing_of(folder, text, *images):
    for name in images:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "train.csv").write_text(text)
    return read_listing(folder / "train.csv")


@pytest.mark.parametrize("ending", ["", ".png"])
def test_ids_are_found_in_the_folders_beside_the_table(tmp_path, ending):
    images = [f"{part}_images/{n}.png" for part in ("train", "test") for n in range(3)]
    text = ",diagnosis,id_code\n" + "".join(f"{row},{row % 2},{2 - row}{ending}\n" for row in range(3))
    listing = listing_of(tmp_path, text, *images, "other/train.csv", "other/images/2.png")
    (labels,) = listing.labels
    assert (listing.names, labels.title, labels.cells) == (images[2::-1], "diagnosis", ["0", "1", "0"])
    with pytest.raises(DataError, match=r"could be any of masks/2\.png, train_images/2\.png"):
        listing_of(tmp_path, text, "masks/2.png")


def test_a_lost_image_is_not_replaced_by_a_namesake(tmp_path):
    assert listing_of(tmp_path, "file,label\na.png,x\nb.png,y", "a.png", "masks/b.png").names == ["a.png", "b.png"]


def test_folders_give_the_parts_and_patients_that_the_columns_lack(tmp_path):
    names = ["train/patient1/s1/a.jpg", "train/patient1/s2/a.jpg", "valid/patient2/s1/a.jpg"]
    listing = listing_of(tmp_path, "Path,Edema\n" + "".join(f"{tmp_path.name}/{name},1\n" for name in names), *names)
    assert (listing.names, listing.parts) == (names, ["train", "train", "test"])
    assert listing.groups == ["patient1", "patient1", "patient2"]


def test_a_long_table_without_its_images_is_refused_before_its_end_is_read(load):
    text = "file,label\n" + "".join(f"q/x{n}.jpg,{n % 2}\n" for n in range(2000)) + "too,many,cells"
    with pytest.raises(DataError, match=r"row 2: The image \S*x0.jpg is missing."):
        load(text)


def test_a_group_column_of_0_and_1_beside_a_label_column_still_keeps_its_groups_apart(load):
    with pytest.raises(DataError, match="group '1' is in two splits"):
        load(table("label,split,patient", ["a,train,0", "b,train,1", "a,test,1"]))


def test_a_final_period_or_full_width_letters_make_no_new_class(load):
    dataset = load(table("label", ["fox", "fox", "fox.", "\uff46\uff4f\uff58", "wren", "wren"]))
    assert dataset.classes == ["fox", "wren"]
    assert "fox = fox." in dataset.notes["merged-classes"]


def test_tables_in_two_folders_may_list_the_same_images(load, tmp_path):
    text = CLEAN.replace("p/", f"{tmp_path}/p/")
    first = load(text)
    (tmp_path / "p/other.csv").write_text(text)
    assert open_set("table", tmp_path / "p/other.csv", tmp_path).fingerprint == first.fingerprint
