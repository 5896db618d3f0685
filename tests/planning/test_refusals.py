"""Settings that do not suit the engine, the task or one another are refused before any work, with what to do."""

import re
from pathlib import Path

import pytest

from gpubench import models
from gpubench.errors import UsageError
from gpubench.planning import engine_choice
from gpubench.planning.from_stored_run import resolve_eval
from gpubench.result import WEIGHTS_FILE
from gpubench.storage.runs.results import save_result
from tests.made_up import WORKLOAD, made_up_result
from tests.planning.test_plan import config

FILE = Path(__file__).parents[1] / "custom_work.py"
TORCH = {"engine": "torch"}
PIPELINE = {"model": "mlp", "dataset": f"{FILE}:tensorflow_pipeline"}


def preset(folder, text):
    (folder / "mine.toml").write_text(text)
    return str(folder / "mine.toml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TORCH | {"xla": True}, "--xla is for TensorFlow, and this run is PyTorch's. Use --compile."),
        (TORCH | {"inter_op_threads": 2}, "Use --intra-op-threads"),
        (TORCH | {"all_reduce": "nccl"}, "NCCL on GPUs and Gloo on the CPU"),
        (TORCH | {"pipeline": "tfdata"}, "Use --pipeline pillow"),
        (TORCH | {"model": "keras:MobileNet"}, "Use --engine tensorflow"),
        ({"engine": "tf", "compile": True}, "Use --xla"),
        ({"engine": "tf", "pipeline": "pillow"}, "Use --pipeline tfdata"),
        ({"engine": "tf", "model": "timm:resnet18"}, "Use --engine torch"),
        ({"model": "gpt-mini", "fused": False}, "Leave out --no-fused"),
        ({"model": "gpt-mini", "sequence_length": 65}, "Use --sequence-length 64 or less"),
        ({"model": "gpt-mini", "dataset": "mnist"}, "mnist is no text"),
        ({"model": "gpt-mini", "pipeline": "python"}, "is for image data sets"),
        ({"model": "gpt-mini", "min_accuracy": 0.5}, "Use --max-loss"),
        ({"model": "gpt-mini", "image_size": 32}, "--image-size is for images"),
        ({"model": "cnn", "dataset": "shakespeare"}, "cnn is no language model"),
        ({"sequence_length": 8}, "--sequence-length is for text"),
        ({"pipeline": "own"}, "is for --dataset FILE.py:function"),
        (PIPELINE | {"input_delay": 0.1}, "Put the delay in its code"),
        ({"loss": "mse"}, "Use cross-entropy"),
        ({"loss": "crossentropy"}, "'cross-entropy'"),
        ({"stop_at": 95}, "--stop-at must be at most 1"),
        ({"eval_every": 0, "keep_best": True}, "need validation"),
        ({"outputs": "probabilities"}, "--outputs is for a custom model"),
        ({"resnet_version": 1}, "does not apply to cnn"),
        ({"model": f"{FILE}:tensorflow_linear", "data_format": "channels_first"}, "cannot change a custom model"),
        ({"precision": "fp16", "loss_scale": "0"}, "dynamic or a positive number"),
        ({"split_scheme": "official"}, "is for chestxray"),
    ],
)
def test_a_refusal_says_what_works(flags, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        config(**flags)


def test_betas_must_be_below_one(tmp_path):
    with pytest.raises(UsageError, match="betas must be two numbers"):
        config(config=preset(tmp_path, "betas = [0.9, 1.0]"))


def test_a_presets_settings_for_the_other_engine_are_left_out(tmp_path):
    planned = config(config=preset(tmp_path, 'xla = true\npipeline = "tfdata"'), **TORCH)
    assert (planned.xla, planned.pipeline) == (False, "packed")


@pytest.mark.parametrize(
    ("missing", "flags", "message"),
    [
        ("torch", TORCH, "PyTorch is not installed. Get it with pip install 'torch>=2.11'"),
        ("tensorflow", {"engine": "tf"}, "Or use --engine torch, which is installed"),
        ("timm", TORCH | {"model": "timm:resnet18"}, "pip install timm"),
    ],
)
def test_a_missing_package_gets_its_install_command(missing, flags, message, monkeypatch):
    monkeypatch.setattr(engine_choice, "is_installed", lambda package: package != missing)
    with pytest.raises(UsageError, match=re.escape(message)):
        config(**flags)


def test_the_variable_chooses_the_engine_unless_a_flag_does(monkeypatch):
    monkeypatch.setenv("GPUBENCH_ENGINE", "pytorch")
    assert (config().engine, config(engine="tf").engine) == ("torch", "tensorflow")


def test_eval_says_that_a_models_file_has_changed_since_its_run(tmp_path):
    (file := tmp_path / "net.py").write_text("def build(): ...")
    (folder := tmp_path / "runs" / "trained").mkdir(parents=True)
    (folder / WEIGHTS_FILE).touch()
    model = f"{file}:build"
    stored = {"model": model, "dataset": "digits", "engine": "torch", "batch_size": 8}
    workload = WORKLOAD | {"model": models.parse(model).identity()}
    save_result(made_up_result(mode="train", run_dir=str(folder), config=stored, workload=workload))
    flags = {"gpus": "cpu", "model": model, "runs_dir": str(folder.parent)}
    assert resolve_eval(None, flags).source
    file.write_text("def build(): pass")
    with pytest.raises(UsageError, match="has changed since"):
        resolve_eval(None, flags)


def test_published_weights_are_scored_with_a_model_and_data_and_without_a_run():
    flags = {"gpus": "cpu", "weights": "distilbert/distilgpt2", "model": "distilgpt2"}
    with pytest.raises(UsageError, match="give --dataset too"):
        resolve_eval(None, flags)
    flags["dataset"] = "shakespeare"
    with pytest.raises(UsageError, match="not both"):
        resolve_eval("latest", flags)
    planned = resolve_eval(None, flags).config
    assert (planned.mode, planned.sequence_length, planned.tokenizer) == ("eval", 1024, "openai-community/gpt2")
