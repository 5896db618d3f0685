"""defaults < preset < flags, and what is refused before any work."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.config import SETTINGS, check_setting
from gpubench.errors import UsageError
from gpubench.machine_info import Gpu
from gpubench.planning import devices, resolve
from gpubench.storage.toml import shipped
from gpubench.system.gpus import Inventory


def config(mode="train", **flags):
    return resolve(mode, {"gpus": "cpu", **flags}).config


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("digits-cnn", "digits", "cnn")),
        ({"dataset": "cifar10"}, ("cifar10-resnet32", "cifar10", "cifar-resnet32")),
        ({"model": "mlp"}, ("mnist-mlp", "mnist", "mlp")),
        ({"dataset": "digits", "model": "cnn"}, ("digits-cnn", "digits", "cnn")),
        ({"dataset": "mnist", "model": "dnn"}, ("cifar10-dnn", "mnist", "dnn")),
        ({"dataset": "imagenette", "model": "resnet18"}, ("imagenette-resnet50", "imagenette", "resnet18")),
    ],
)
def test_the_preset_follows_from_the_data_set_and_the_model(flags, expected):
    found = config(**flags)
    assert (found.config, found.dataset, found.model) == expected


@pytest.mark.parametrize("name", shipped())
def test_every_preset_resolves_in_both_modes(name):
    assert config(config=name).epochs or config(config=name).steps
    synthetic = config("synthetic", config=name)
    assert (synthetic.epochs, synthetic.steps, synthetic.seconds, synthetic.weights) == (None, None, 20, "none")


@pytest.mark.parametrize(
    ("flags", "lr", "batch"),
    [
        ({"config": "imagenet-resnet50"}, 0.0125, (32, 32)),
        ({"config": "cifar10-resnet32", "cpu_replicas": 4}, 0.4, (128, 512)),
        ({"config": "mnist-mlp", "cpu_replicas": 4}, 0.04, (32, 128)),
        ({"config": "mnist-mlp", "cpu_replicas": 4, "global_batch_size": 64}, 0.01, (16, 64)),
        ({"config": "mnist-mlp", "cpu_replicas": 4, "lr": "0.5"}, 0.5, (32, 128)),
        ({"cpu_replicas": 3}, 0.002, (42, 126)),
        ({"config": "cifar10-resnet32", "optimizer": "adam"}, 0.001, (128, 128)),
    ],
)
def test_rate_and_batch_rules(flags, lr, batch):
    found = config(**flags)
    assert (found.lr, (found.batch_size, found.global_batch_size)) == (pytest.approx(lr), batch)


def test_epochs_rescale_the_schedule_and_steps_never_do():
    assert config(config="cifar10-resnet32", epochs=5).lr_drops == (2, 3, 4)
    cut = config(config="cifar10-resnet32", steps=50)
    assert (cut.epochs, cut.steps, cut.lr_drops) == (None, 50, (100, 150, 200))


def test_a_users_file_builds_on_its_recipe_and_yields_to_flags(tmp_path):
    (tmp_path / "mine.toml").write_text('Dataset = "mnist"\nbatch-size = 64\nepochs = 2\n')
    found = config(config=str(tmp_path / "mine.toml"), steps="9")
    assert (found.model, found.optimizer, found.batch_size, found.epochs, found.steps) == (
        "cnn",
        "rmsprop",
        64,
        None,
        9,
    )
    (tmp_path / "mine.toml").write_text("epocs = 2\n")
    with pytest.raises(UsageError, match=r"mine\.toml.*'epocs'.*'epochs'"):
        config(config=str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("[train]\nlr = 1", "Unknown setting 'train'"),
        ("learning_rate = 1", "lr"),
        ("lr_drops = [-1]", "positive"),
    ],
)
def test_a_preset_that_cannot_be_meant_is_refused(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        config(config=str(tmp_path / "mine.toml"))


def test_a_users_base_rate_suits_the_batch_beside_it(tmp_path):
    (tmp_path / "mine.toml").write_text('dataset = "mnist"\noptimizer = "momentum"\nbase_lr = 0.05\nbatch_size = 32')
    assert [config(config=str(tmp_path / "mine.toml"), cpu_replicas=count).lr for count in (1, 2)] == [0.05, 0.1]


def test_tuning_rules_are_fixed_and_flags_override_them():
    assert (config().onednn, config(onednn=False).onednn, config(model="dnn").onednn) == (True, False, False)
    assert config(model="mlp").intra_op_threads == 1
    assert (
        config(model="mlp", batch_size=1024).intra_op_threads
        == config(model="mlp", cpu_replicas=2).intra_op_threads
        == 0
    )
    assert config(dataset="chestxray").weights == "imagenet"
    assert config(model="resnet50", weights="timm/resnet50.a1_in1k").resnet_version == 1


@pytest.fixture
def four_gpus(monkeypatch):
    cards = [Gpu(uuid=f"GPU-{index}", name="Card") for index in range(4)]
    monkeypatch.setattr(devices, "discover", lambda env: Inventory(cards=cards, visible=cards))


def test_gpus_get_xla_at_every_count_and_no_cpu_finding(four_gpus):
    for count in (1, 4):
        plan = resolve("synthetic", {"model": "mlp", "gpus": count})
        assert (plan.devices.replicas, plan.config.xla, plan.config.intra_op_threads) == (count, True, 0)
        assert plan.tuning.executor == "DEFAULT"
    assert resolve("synthetic", {"xla": False}).config.data_format == "channels_first"
    assert resolve("synthetic", {"local_workers": 2}).tuning.all_reduce == "nccl"
    with pytest.raises(UsageError, match="would use NCCL"):
        resolve("synthetic", {"all_reduce": "ring"})
    assert resolve("synthetic", {"gpus": 5}).device_error


def test_slurm_tasks_on_one_host_share_out_its_gpus(four_gpus, monkeypatch):
    step = {
        "PROCID": "1",
        "STEP_NUM_TASKS": "4",
        "STEP_NODELIST": "n[1-2]",
        "STEP_TASKS_PER_NODE": "2(x2)",
        "JOB_ID": "7",
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    found = resolve("synthetic", {}).devices
    assert (found.uuids, found.replicas, found.workers) == (["GPU-2", "GPU-3"], 8, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "mnsit"}, "Did you mean 'mnist'"),
        ({"model": "cnm"}, "Did you mean 'cnn'"),
        ({"config": "mnist-mpl"}, "Did you mean 'mnist-mlp'"),
        ({"config": "absent.toml"}, "no such file"),
        ({"model": "cifar-resnet21"}, "8, 14, 20, .*not 21"),
        ({"model": "resnet51"}, "18, 34, 50"),
        ({"model": "densenet121", "dataset": "mnist"}, "--image-size 32"),
        ({"model": "absent.keras"}, "Cannot read .*absent.keras"),
        ({"batch_size": "0"}, "at least 1"),
        ({"epochs": "nan"}, "must be a number"),
        ({"steps": "1.5"}, "whole number"),
        ({"global_batch_size": 64, "cpu_replicas": 3}, "--global-batch-size 66"),
        ({"global_batch_size": 64, "batch_size": 8}, "not both"),
        ({"steps": 5, "warmup_steps": 5}, "No step would be timed"),
        ({"cpu_replicas": 3, "all_reduce": "hierarchical"}, "even count"),
        ({"cpu_replicas": 2, "all_reduce": "nccl"}, "needs GPUs"),
        ({"cpu_replicas": 2, "local_workers": 2}, "single worker"),
        ({"loss_scale": "128"}, "for --precision fp16"),
        ({"eager": True, "xla": True}, "cannot go with"),
        ({"no_eval": True, "min_auc": 0.5}, "--min-auc needs scoring"),
        ({"no_eval": True, "min_accuracy": 0}, "--min-accuracy needs scoring"),
        ({"dataset": "chestxray", "min_accuracy": 0.5}, "Use --min-auc"),
        ({"profile": "5:5"}, "first lower"),
    ],
)
def test_bad_usage_names_its_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        config(**flags)


@given(st.sampled_from(list(SETTINGS)), st.text() | st.floats() | st.integers() | st.booleans() | st.lists(st.text()))
def test_any_value_is_refused_or_becomes_one_that_is_stable(name, value):
    try:
        checked = check_setting(name, value)
    except UsageError as error:
        assert name.replace("_", "-") in str(error)
    else:
        assert isinstance(checked, SETTINGS[name].kind)
        assert check_setting(name, checked) == checked


@pytest.mark.parametrize(
    ("flags", "xla", "loop"),
    [
        ({"model": "mlp"}, True, True),
        ({"model": "gpt-mini"}, True, True),
        ({"model": "vit-tiny"}, True, True),
        ({"model": "cnn"}, False, None),
        ({"model": "cnn", "xla": True}, True, None),
        ({"model": "dnn", "cpu_replicas": 2}, False, None),
        ({"model": "dnn", "accumulate": 2}, False, None),
        ({"model": "dnn", "fused": False}, False, None),
        ({"model": "dnn", "eager": True}, False, None),
        ({"model": "dnn", "precision": "bf16"}, False, None),
    ],
)
def test_a_cpu_gets_xla_only_where_steps_can_loop_in_it(flags, xla, loop):
    plan = resolve("synthetic", {"gpus": "cpu", **flags})
    assert (plan.config.xla, plan.tuning.xla_loop) == (xla, loop)


@pytest.mark.parametrize(("flags", "loop"), [({}, True), ({"image_size": 16}, None)])
def test_images_that_are_resized_cannot_loop_in_xla(flags, loop):
    plan = resolve("train", {"gpus": "cpu", "model": "mlp", "dataset": "digits", **flags})
    assert (plan.config.xla, plan.tuning.xla_loop) == (bool(loop), loop)
