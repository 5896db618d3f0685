"""What --shard, --recompute and --lora are refused for, and which models are refused for their size."""

import pytest

from gpubench.analysis.history.series import key_of, label_of
from gpubench.errors import UsageError
from gpubench.execution.hardware.suite import largest_llama
from gpubench.execution.recorder import initial_result
from gpubench.machine_info import Gpu, Machine
from gpubench.planning import resolve
from gpubench.planning.memory import ModelSize, check_fits
from gpubench.result import Devices


def plan_of(**flags):
    return resolve("synthetic", {"gpus": "cpu", **flags})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "resnet50", "shard": True}, "--shard is for the Llama, GPT and ViT families"),
        ({"model": "mlp", "lora": 8}, "--lora is for the Llama"),
        ({"model": "gpt2", "recompute": True, "engine": "tensorflow"}, "--recompute is for PyTorch"),
        ({"model": "gpt2", "shard": True, "precision": "fp16"}, "no loss scaling"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        plan_of(**flags)


def test_each_flag_makes_another_workload_and_chooses_pytorch():
    choices = {}, {"shard": True}, {"recompute": True}, {"lora": 8}, {"lora": 16}
    keys = [key_of(initial_result(plan_of(model="llama-mini", **flags), "", None, Machine())) for flags in choices]
    assert len(set(keys)) == len(choices)
    assert (", shard," in label_of(keys[1]), ", lora 8," in label_of(keys[3])) == (True, True)
    assert plan_of(model="gpt2", recompute=True).config.engine == "torch"


@pytest.mark.parametrize("name", ["shard", "recompute", "lora"])
def test_a_presets_flag_chooses_pytorch_and_is_never_dropped(name, tmp_path):
    (preset := tmp_path / "mine.toml").write_text(f'model = "gpt-mini"\n{name} = {8 if name == "lora" else "true"}')
    assert getattr(plan_of(config=str(preset)).config, name)
    with pytest.raises(UsageError, match=f"--{name} is for PyTorch"):
        plan_of(config=str(preset), engine="tensorflow")
    assert plan_of(config=str(preset), **{name: 0 if name == "lora" else False}).config.engine == "tensorflow"


def check_8b(cards, **flags):
    plan = plan_of(model="llama3-8b", **{"precision": "bf16"} | flags)
    devices = Devices(kind="gpu", name="", replicas=cards)
    check_fits(ModelSize.of_family(plan.model), plan.config, devices, 85 * 10**9, adaptable=True)


@pytest.mark.parametrize(
    ("cards", "fixes"), [(8, "--lora 8, or with --gpus 8 --shard"), (1, "--lora 8, or with --gpus 4 --shard")]
)
def test_8b_is_refused_whole_with_the_flags_that_make_it_fit(cards, fixes):
    with pytest.raises(UsageError, match=f"needs 128.5 GB of memory on each GPU.*fit with {fixes}"):
        check_8b(cards, recompute=True)
    check_8b(max(cards, 4), recompute=True, shard=True)
    check_8b(cards, recompute=True, lora=8)


def test_a_refusal_does_not_suggest_sharding_in_fp16_which_is_refused_too():
    with pytest.raises(UsageError, match="--shard --precision fp32"):
        check_8b(8, precision="fp16")


@pytest.mark.parametrize(
    ("count", "gib", "expected"),
    [(8, 79, ("text-llama3-8b", True)), (1, 79, ("text-llama3-1b", False)), (1, 15, ("text-smollm2-135m", False))],
)
def test_the_hardware_suite_takes_the_largest_llama_that_fits(count, gib, expected):
    flags = largest_llama([Gpu(uuid="GPU-a", name="Card", compute_capability="9.0")] * count, gib * 2**30, count)
    assert ((flags["config"], flags["recompute"]), flags["shard"]) == (expected, True)
