"""What starting weights imply, and which precisions a device only emulates."""

import json
from pathlib import Path

import pytest

from gpubench.config import RunConfig
from gpubench.errors import UsageError
from gpubench.machine_info import Gpu
from gpubench.models import pretrained
from gpubench.planning import precision, resolve

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "run"


def settings(**flags):
    return resolve("train", {"gpus": "cpu", **flags}).config


@pytest.mark.parametrize(
    ("flags", "weights", "normalize"),
    [
        ({"model": "densenet121"}, "imagenet", "imagenet"),
        ({"model": "densenet121", "weights": "none"}, "none", "standardize"),
        ({"model": "densenet121", "normalize": "unit"}, "imagenet", "unit"),
        ({"model": "resnet50", "weights": "timm/resnet50.a1_in1k"}, "timm/resnet50.a1_in1k", "imagenet"),
        ({"model": "densenet121", "dataset": "mnist", "image_size": 32}, "none", "unit"),
    ],
)
def test_published_weights_imply_their_scaling(flags, weights, normalize):
    config = settings(**{"dataset": "cifar10", **flags})
    assert (config.weights, config.normalize) == (weights, normalize)


def test_a_presets_own_scaling_outranks_the_weights(tmp_path):
    (tmp_path / "mine.toml").write_text('model = "densenet121"\nweights = "imagenet"\nnormalize = "unit"')
    assert settings(config=str(tmp_path / "mine.toml")).normalize == "unit"


@pytest.mark.parametrize("name", ["model.safetensors", "mine.safetensors", "model.pth"])
def test_a_files_type_implies_no_scaling(name, tmp_path, own):
    (tmp_path / name).touch()
    flags = {"engine": "torch", "weights": str(tmp_path / name)}
    assert settings(model=own("build"), dataset="digits", **flags).normalize == "unit"
    resnet = settings(model="resnet18", dataset="cifar10", **flags)
    assert (resnet.normalize, resnet.resnet_version) == ("standardize", 1)


def model_folder(folder, file, description):
    (folder / "model.safetensors").touch()
    (folder / file).write_text(json.dumps(description))
    return str(folder)


@pytest.mark.parametrize(
    ("file", "description", "normalize"),
    [
        ("config.json", {"pretrained_cfg": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}, "imagenet"),
        ("config.json", {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}, "symmetric"),
        ("preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}, "symmetric"),
        ("preprocessor_config.json", {"image_mean": [0.5], "image_std": [0.5], "do_normalize": False}, "unit"),
        ("config.json", {}, "standardize"),
    ],
)
def test_a_models_folder_implies_the_scaling_that_it_declares(file, description, normalize, tmp_path, own):
    folder = model_folder(tmp_path, file, description)
    assert settings(model=own("build"), dataset="cifar10", weights=folder).normalize == normalize


def test_a_scaling_that_gpubench_lacks_is_refused_unless_the_user_chooses(tmp_path, own):
    clip = {"image_mean": [0.481, 0.458, 0.408], "image_std": [0.269, 0.261, 0.276]}
    flags = {"model": own("build"), "weights": model_folder(tmp_path, "preprocessor_config.json", clip)}
    with pytest.raises(UsageError, match=r"0\.269.*no --normalize"):
        settings(**flags)
    assert settings(**flags, normalize="none").normalize == "none"


def test_a_models_folder_implies_its_tokenizer(tmp_path, short_text):
    folder = model_folder(tmp_path, "tokenizer.json", {})
    assert settings(model="gpt-mini", dataset="text", data_dir=short_text, weights=folder).tokenizer == folder


def test_a_runs_weights_imply_that_runs_scaling():
    assert settings(model="mlp", dataset="cifar10", weights=str(STORED_RUN)).normalize == "unit"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "mnist", "image_size": 32, "weights": "imagenet"}, "grey"),
        ({"dataset": "cifar10", "weights": "timm/densenet121.tv_in1k"}, "--weights imagenet"),
    ],
)
def test_weights_that_cannot_fit_are_refused_before_any_download(flags, message):
    with pytest.raises(UsageError, match=message):
        settings(model="densenet121", **flags)


@pytest.mark.parametrize(
    ("asked", "flags", "onednn", "emulated"),
    [
        ("fp32", set(), False, False),
        ("bf16", {"avx2"}, True, True),
        ("bf16", {"avx512_bf16"}, False, True),
        ("bf16", {"avx512_bf16"}, True, False),
        ("fp16", {"avx512_bf16"}, True, True),
    ],
)
def test_a_cpu_emulates_what_it_has_no_instructions_for(asked, flags, onednn, emulated, monkeypatch):
    monkeypatch.setattr(precision, "cpu_flags", lambda: flags)
    assert bool(precision.emulation_notices(RunConfig(precision=asked, onednn=onednn), [])) == emulated


def test_bf16_under_a_limit_that_would_crash_onednn_is_refused(monkeypatch):
    monkeypatch.setattr(precision, "cpu_flags", lambda: {"avx512f", "avx512_bf16"})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    with pytest.raises(UsageError, match="no bf16 under ONEDNN_MAX_CPU_ISA"):
        settings(precision="bf16")


@pytest.mark.parametrize(("capability", "emulated"), [("7.5", True), ("8.0", False), ("12.0", False), (None, False)])
def test_gpus_before_ampere_emulate_bf16(capability, emulated):
    gpu = Gpu(uuid="GPU-0", name="Card", compute_capability=capability)
    assert bool(precision.emulation_notices(RunConfig(precision="bf16"), [gpu])) == emulated


def test_the_gpu_switches_are_recorded_and_the_users_own_win(monkeypatch):
    def switches(**changes):
        chosen = resolve("synthetic", {"gpus": 1, **changes}).tuning  # planned for the GPU, even where it is missing
        return chosen.gpu_thread_mode, chosen.persistent_batch_norm

    assert switches(precision="fp16") == ("gpu_private", True)
    assert switches(precision="fp32") == ("gpu_private", False)
    monkeypatch.setenv("TF_GPU_THREAD_MODE", "global")
    monkeypatch.setenv("TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT", "0")
    assert switches(precision="fp16") == ("global", False)


@pytest.mark.parametrize(
    ("source", "model", "message"),
    [
        ("imagenet", "resnet50", "use timm/resnet50.a1_in1k"),
        ("timm/resnet50.a1_in1k", "resnet18", "does not fit the model resnet18"),
        ("timm/densenet121.ra_in1k", "densenet121", "does not fit the model densenet121.*--model timm:densenet121"),
        ("openai-community/gpt2", "distilgpt2", "Its own is distilbert/distilgpt2"),
    ],
)
def test_weights_of_another_model_are_refused_before_they_are_downloaded(source, model, message):
    with pytest.raises(UsageError, match=message):
        pretrained.check_name(source, model)
