"""`gpubench estimate`, with a real worker to trace the model."""

import json
from pathlib import Path

import pytest

from gpubench.execution.fitting import Tracer
from gpubench.planning import resolve
from tests.real_command import gpubench, start

MODELS = """
import torch

class Model(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)

class Recurrent(torch.nn.Linear):
    def __init__(self):
        super().__init__(20, 4)
        self.memory = torch.nn.GRU(4, 4)

    def forward(self, inputs):
        return self.memory(super().forward(inputs)[None])[0][0]

class Printing(torch.nn.Linear):
    def forward(self, inputs):
        self.note = f"{inputs.mean():.2f}"
        return super().forward(inputs)

def printing(shape, outputs):
    return Printing(20, 4)

def branching(shape, outputs):
    return Model(20, 4)

def recurrent(shape, outputs):
    return Recurrent()
"""


def test_llama_8b_fits_only_sharded_or_with_adapters():
    flags = ["--model", "llama3-8b", "--recompute", "--batch-size", 1, "--sequence-length", 8192, "--gpus", 8]
    [row] = gpubench("estimate", *flags, "--card", "H100 80GB", "--tokens", "1B", "--price", "H100 80GB=2", "--json")[
        "cards"
    ]
    assert (row["fits"], row["would_fit_with"]) == (False, ["--lora 8", "--gpus 8 --shard"])
    assert row["memory_bytes"] > 16 * 8.03e9
    assert row["tokens_per_second"] == pytest.approx(8192 * row["examples_per_second"])
    assert row["cost"] == pytest.approx(1e9 / row["tokens_per_second"] / 3600 * 8 * 2)


@pytest.mark.parametrize(
    ("name", "why"),
    [("branching", "its tensors' values"), ("recurrent", "recurrent layers"), ("printing", "its tensors' values")],
)
def test_a_model_that_cannot_be_traced_says_why(tmp_path, name, why):
    (file := tmp_path / "model.py").write_text(MODELS)
    process = start("estimate", "--model", f"{file}:{name}")
    assert why in process.communicate()[1]
    assert process.returncode == 2


def test_a_precision_that_a_card_only_emulates_gets_a_warning():
    flags = ["--model", "gpt-mini", "--precision", "bf16", "--card", "T4", "--card", "L4"]
    [warning] = gpubench("estimate", *flags, "--json")["warnings"]
    assert warning["code"] == "emulated-precision" and "T4" in warning["message"]


def test_sharding_is_not_suggested_in_fp16_which_it_refuses():
    [row] = gpubench("estimate", "--model", "llama3-1b", "--card", "T4", "--json")["cards"]
    assert (row["precision"], row["fits"]) == ("fp16", False)
    assert "--shard --precision fp32" in row["would_fit_with"][-1]


def test_an_eager_model_of_transformers_skips_the_masked_half_of_attention(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=300, **sizes).save_pretrained(tmp_path)
    flags = {"model": f"hf:{tmp_path}", "gpus": "cpu", "engine": "torch", "sequence_length": 64, "batch_size": 1}
    plan = resolve("synthetic", flags)
    two_products_in_three_passes = 2 * 3 * 2 * 64 * 64 * 32
    assert Tracer.of_plan(plan).of(plan.config).flops["attention"] == two_products_in_three_passes / 2


def test_an_estimate_from_a_run_starts_at_its_throughput_if_its_card_is_known():
    run = gpubench("synthetic", "--engine", "torch", "--model", "mlp", "--gpus", "cpu", "--steps", 20, "--json")
    unused = gpubench("estimate", run["id"], "--card", "T4", "--json")
    assert (unused["run"], [notice["code"] for notice in unused["warnings"]]) == (None, ["run-unused"])
    run["devices"] |= {"kind": "gpu", "name": "Tesla T4"}
    Path(run["run_dir"], "result.json").write_text(json.dumps(run))
    used = gpubench("estimate", run["id"], "--card", "T4", "--json")
    assert used["run"] == run["id"]
    assert used["cards"][0]["examples_per_second"] == pytest.approx(run["throughput"]["examples_per_second"])
