import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from gpubench.cli.main import main
from gpubench.dataset_info import Dataset
from gpubench.datasets.catalog import cifar10, mnist, shakespeare
from gpubench.datasets.samples import samples
from gpubench.models import pretrained
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.cache.packs import write_split
from tests.small_sets import cifar_binary, idx_files, mnist_arrays, write_files, write_tar


def download(*arguments):
    return CliRunner().invoke(main, ["download", *map(str, arguments)], catch_exceptions=False)


def published(path):
    return RemoteFile(path.name, (path.as_uri(),), (hashlib.sha256(path.read_bytes()).hexdigest(),))


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder that takes the place of the real addresses."""
    folder = write_files(tmp_path / "site", idx_files(mnist_arrays()))
    monkeypatch.setattr(mnist, "FILES", [published(path) for path in folder.iterdir()])
    archive = write_tar(folder / "cifar-10-binary.tar.gz", cifar_binary())
    monkeypatch.setattr(cifar10, "BINARY_ARCHIVE", published(archive))
    monkeypatch.setattr(cifar10, "PYTHON_ARCHIVE", replace(cifar10.PYTHON_ARCHIVE, urls=(), size=None))
    return folder


def test_download_says_what_is_ready_and_whom_to_credit(tmp_path):
    result = download("--dataset", "mnist", "--cache-dir", tmp_path / "cache")
    assert result.exit_code == 0
    for text in ("mnist (subset) is ready", "44 train, 4 valid, 10 test", str(tmp_path / "cache"), "LeCun"):
        assert text in result.stdout
    assert "Downloading train-images" in result.stderr


def test_json_is_alone_on_stdout_and_quiet_keeps_only_warnings():
    result = download("--dataset", "mnist", "--json", "--quiet")
    assert json.loads(result.stdout)["data"]["examples"] == {"train": 44, "valid": 4, "test": 10}
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == ["Warning"]
    assert download("--dataset", "mnist", "--quiet").stdout == ""


def test_either_cifar_archive_is_enough(site):
    assert "18 train, 2 valid, 4 test" in download("--dataset", "cifar10", "--mirror", site.as_uri()).stdout


def test_a_failed_download_exits_1_and_says_what_to_put_where(tmp_path):
    result = download("--dataset", "mnist", "--mirror", (tmp_path / "none").as_uri(), "--cache-dir", tmp_path)
    assert result.exit_code == 1
    assert f"Try another source with --mirror URL, or put these files in {tmp_path / 'mnist'}" in result.stderr


def test_a_custom_copy_is_prepared_untouched_and_nothing_is_fetched(site, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in [site, *site.iterdir()]}
    assert download("--dataset", "mnist", "--data-dir", site, "--cache-dir", tmp_path / "c").exit_code == 0
    assert {path: path.stat().st_mtime_ns for path in [site, *site.iterdir()]} == before
    assert [path.name for path in (tmp_path / "c").iterdir()] == ["packs"]


def test_digits_never_name_a_data_dir_as_their_source(tmp_path):
    result = download("--dataset", "digits", "--data-dir", tmp_path, "--json")
    assert json.loads(result.stdout)["data"]["source"] is None


@pytest.mark.parametrize(
    ("weights", "name"),
    [("imagenet", "densenet.h5"), ("timm/resnet18.a1_in1k", "timm--resnet18.a1_in1k.safetensors")],
)
def test_weights_come_from_a_mirror_with_no_need_for_model(site, tmp_path, monkeypatch, weights, name):
    write_files(site / "weights", {name: b"weights"})
    monkeypatch.setattr(pretrained, "IMAGENET", published(site / "weights" / name))
    result = download("--weights", weights, "--mirror", site.as_uri(), "--cache-dir", tmp_path / "c", "--json")
    assert json.loads(result.stdout)["weights"] == str(tmp_path / "c" / "weights" / name)
    assert (tmp_path / "c" / "weights" / name).read_bytes() == b"weights"


def test_a_wrong_name_of_weights_is_refused_before_any_data_is_fetched(site, tmp_path):
    result = download("--dataset", "mnist", "--weights", "imagnet", "--mirror", site, "--cache-dir", tmp_path / "c")
    assert result.exit_code == 2
    assert not (tmp_path / "c" / "mnist").exists()


def test_a_mirror_outranks_the_environment(site, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBENCH_DATA_DIR", str(tmp_path / "elsewhere"))
    assert download("--dataset", "mnist").exit_code == 2
    result = download("--dataset", "mnist", "--mirror", site)
    assert result.exit_code == 0
    assert "until GPUBENCH_DATA_DIR is unset" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Say what to download"),
        ("--dataset minst", "Did you mean 'mnist'"),
        ("--dataset mnist --parts 1", "only chestxray"),
        ("--dataset chestxray --mirror file:///none --parts 3-1", "--parts must be"),
        ("--dataset mnist --samples x.jpg", ".png"),
        ("--dataset mnist --label-base 2", "--label-base"),
        ("--dataset mnist --data-dir . --mirror file:///none", "one or the other"),
    ],
)
def test_bad_usage_exits_2(arguments, message):
    result = download(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_real_files_match_the_published_hashes(real_data, tmp_path, monkeypatch):
    monkeypatch.undo()
    result = download("--dataset", "mnist", "--mirror", real_data.as_uri(), "--cache-dir", tmp_path)
    assert "55,000 train, 5,000 valid, 10,000 test" in result.stdout


def test_the_sheet_starts_with_the_first_training_image_of_the_first_class(tmp_path):
    assert download("--dataset", "mnist", "--samples", tmp_path / "new" / "sheet.png").exit_code == 0
    expected = Image.fromarray(mnist_arrays()[0][10]).resize((128, 128), Image.Resampling.NEAREST)
    with Image.open(tmp_path / "new" / "sheet.png") as sheet:
        assert np.array_equal(sheet.convert("L").crop((8, 31, 136, 159)), expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_samples_show_a_rare_class(tmp_path, multi_label):
    Image.new("L", (5, 9)).save(file := tmp_path / "a.png")
    labels = np.repeat([0, 1, 2], [500, 1, 500])
    labels = np.eye(3, dtype=np.uint8)[labels] if multi_label else labels
    split = write_split(tmp_path, "train", labels=labels, names=range(1001), files=[file] * 1001)
    dataset = Dataset(name="x", fingerprint="", classes=["p", "rare", "q"], splits={"train": split})
    assert ["rare"] in [names for _, names in samples(dataset, 255)]


def test_samples_of_files_carry_every_label(tmp_path):
    files = [tmp_path / f"{shade}.png" for shade in range(3)]
    for shade, file in enumerate(files):
        Image.new("L", (5, 9), shade).save(file)
    split = write_split(tmp_path, "train", labels=np.uint8([[0, 0], [1, 1], [0, 1]]), names=list("abc"), files=files)
    dataset = Dataset(name="x", fingerprint="", classes=["p", "q"], splits={"train": split})
    shown = {image.getpixel((0, 0)): names for image, names in samples(dataset, 255)}
    assert shown == {0: [], 1: ["p", "q"], 2: ["q"]}


@pytest.mark.parametrize(
    "arguments",
    ["chestxray chestxray", "imagenette imagenette", "imagenet imagenet-tfrecords --label-base 0"],
)
def test_every_kind_of_real_data_gives_a_sheet(real_data, tmp_path, arguments):
    name, folder, *rest = arguments.split()
    result = download("--dataset", name, "--data-dir", real_data / folder, "--samples", tmp_path / "s.png", *rest)
    assert result.exit_code == 0
    with Image.open(tmp_path / "s.png") as sheet:
        assert sheet.height > 4 * 128


def test_shakespeare_is_fetched_verified_and_counted_in_tokens(site, monkeypatch):
    (site / "input.txt").write_text(text := "To be, or not.\n" * 10)
    assert "wrong checksum" in download("--dataset", "shakespeare", "--mirror", site).stderr
    monkeypatch.setattr(shakespeare, "_SHA256", hashlib.sha256(text.encode()).hexdigest())
    assert "135 train, 15 test" in download("--dataset", "shakespeare", "--mirror", site).stdout
    data = json.loads(download("--dataset", "shakespeare", "--json").stdout)["data"]
    assert (data["tokens"], data["outputs"]) == ({"train": 135, "test": 15}, len(set(text)))


def test_arrays_show_their_task_and_only_images_make_a_sheet(tmp_path):
    for name, x in (("images", np.zeros((3, 4, 4), np.uint8)), ("numbers", np.zeros((3, 4)))):
        np.savez(tmp_path / name, x_train=x, y_train=[900, 75, 3], x_test=x + 1, y_test=[1, 2, 3])
    flags = ("--dataset", "arrays", "--loss", "mse", "--samples", tmp_path / "sheet.png", "--data-dir")
    assert "this data has none" in download(*flags, tmp_path / "numbers.npz").stderr
    assert "1 (regression)" in download(*flags, tmp_path / "images.npz").stdout
    assert (tmp_path / "sheet.png").exists()


def test_flags_for_another_kind_of_data_are_refused(tmp_path):
    assert "--tokenizer is for a text" in download("--dataset", "mnist", "--tokenizer", "chars").stderr
    (text := tmp_path / "a.txt").write_text("To be, or not.\n" * 10)
    assert "has none" in download("--dataset", "text", "--data-dir", text, "--samples", tmp_path / "a.png").stderr


def test_custom_data_credits_nobody(tmp_path):
    (text := tmp_path / "a.txt").write_text("To be, or not.\n" * 10)
    shown = download("--dataset", "text", "--data-dir", text).stdout
    assert "Fingerprint" in shown and "Credit" not in shown
    assert json.loads(download("--dataset", "text", "--data-dir", text, "--json").stdout)["data"]["credit"] == "custom"
