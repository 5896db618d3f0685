"""Weights load from the files that PyTorch, training scripts and transformers write, or the misfit is named."""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model

from gpubench.engines.torch import engine
from gpubench.engines.torch.model.state_dicts import for_module
from gpubench.errors import UsageError
from gpubench.storage.arrays import save_arrays
from gpubench.worker.weights.warm_start import check_fit, scored_weights, starting_weights
from tests.engines.torch.harness import REPLICAS, job_for, model_for
from tests.jobs import QUIET, assert_same

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes, tied):
        super().__init__()
        self.head = nn.Linear(8, classes)  # declared first, though it runs last
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
        if tied:
            self.body[4].weight = self.body[3].weight

    def forward(self, x):
        return self.head(self.body(x))

def build(classes):
    return Net(classes, False)

def tied(classes):
    return Net(classes, True)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    (file := tmp_path_factory.mktemp("net") / "net.py").write_text(NET)
    return file


def module(net, classes=10, tied=False):
    torch.manual_seed(5)
    return runpy.run_path(str(net))["Net"](classes, tied)


def arrays_of(state):
    return {name: tensor.float().numpy() for name, tensor in state.items()}


def started(net, file, function="build"):
    """Return the arrays that training would start from, and the warnings."""
    model, warnings = model_for(model=f"{net}:{function}", dataset="digits"), []
    return starting_weights(model, file, lambda *warning: warnings.append(warning)), warnings


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
LAYOUTS = {
    "plain.pt": lambda state: state,
    "ddp-compiled.pth": lambda state: under("_orig_mod.module.", state),
    "tutorial.tar": lambda state: {"model_state_dict": state, "optimizer": OPTIMIZER, "loss": torch.tensor(0.1)},
    "timm.pth.tar": lambda state: {
        "state_dict_ema": {name: tensor * 0 for name, tensor in state.items()},
        "state_dict": state,
        "args": argparse.Namespace(out=Path("runs")),
        "metric": np.float64(0.9),
    },
    "lightning.ckpt": lambda state: {
        "state_dict": under("model.", state),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
    },
    "unusual.bin": lambda state: {"weights": state, "optimizer": OPTIMIZER},
    "no-counters.pth": lambda state: {name: one for name, one in state.items() if "num_batches" not in name},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_checkpoint_loads_whole_as_scripts_write_it(name, net, tmp_path):
    state = module(net).state_dict()
    torch.save(LAYOUTS[name](state), tmp_path / name, _use_new_zipfile_serialization=name != "no-counters.pth")
    arrays, warnings = started(net, tmp_path / name)
    assert_same(arrays, arrays_of(state))
    assert warnings == []


@pytest.mark.parametrize(("name", "save"), [("half.pt", torch.save), ("half.safetensors", save_file)])
def test_bf16_is_widened_exactly(name, save, net, tmp_path):
    state = module(net).bfloat16().state_dict()
    save(state, tmp_path / name)
    assert_same(started(net, tmp_path / name)[0], arrays_of(state))


def test_a_tied_weight_is_needed_once_and_two_that_differ_are_refused(net, tmp_path):
    save_model(saved := module(net, tied=True), tmp_path / "tied.safetensors")
    assert_same(started(net, tmp_path / "tied.safetensors", "tied")[0], arrays_of(saved.state_dict()))
    torch.save(module(net).state_dict(), tmp_path / "untied.pt")
    with pytest.raises(UsageError, match=r"Tied in the model.*body\.3\.weight, body\.4\.weight"):
        started(net, tmp_path / "untied.pt", "tied")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.body.4.bias": None}, r"Missing: body\.4\.bias\.$"),
        ({"model.head.bias": None}, r"Missing: head\.bias\.$"),
        ({"criterion.weight": torch.ones(10)}, r"model\. Left over: criterion\.weight\.$"),
        ({"model.head.weight": torch.ones(10, 9)}, r"head\.weight \(the model has \(10, 8\), they \(10, 9\)\)"),
    ],
)
def test_what_does_not_fit_is_named(changes, message, net, tmp_path):
    state = under("model.", module(net).state_dict()) | changes
    torch.save({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "changed.pt")
    with pytest.raises(UsageError, match=message):
        started(net, tmp_path / "changed.pt")


def test_only_a_head_for_other_classes_is_drawn_anew_and_that_is_said(net, tmp_path):
    state = module(net, classes=3).state_dict()
    torch.save(state, tmp_path / "three.pt")
    arrays, [(code, message)] = started(net, tmp_path / "three.pt")
    assert state.keys() - arrays.keys() == {"head.weight", "head.bias"}
    assert (code, "head.weight and head.bias start from random" in message) == ("new-head", True)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_no_code_in_a_file_is_run_and_what_is_no_state_dict_is_refused(net, tmp_path):
    state, file = module(net).state_dict(), tmp_path / "saved.pt"
    refusals = [
        ({"state_dict": state, "extra": Trap(tmp_path / "ran")}, "could run code"),
        (torch.nn.Linear(1, 1), r"holds a torch\.nn.*Linear.*state_dict\(\)"),
        ({"student": state, "teacher": state}, "several state dicts: student, teacher"),
        (torch.ones(1), "no state dict"),
    ]
    for saved, message in refusals:
        torch.save(saved, file)
        with pytest.raises(UsageError, match=message):
            started(net, file)
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UsageError, match=r"saved\.pt is damaged"):
        started(net, file)


def saved_lm(folder, kind="llama", dtype=torch.float32, **changes):
    """Save a tiny model of transformers in shards, and return it."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 32, "max_position_embeddings": 16, "initializer_range": 0.5}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes))
    model.to(dtype).save_pretrained(folder, max_shard_size=2000)
    return model.float().eval()


def hf_model(folder, weights):
    return model_for(model=f"hf:{folder}", weights=str(weights), sequence_length=8, batch_size=1)


def assert_same_logits(ours, theirs):
    ids = torch.arange(8)[None]
    torch.testing.assert_close(ours.network.model.eval()(ids), theirs(ids).logits, rtol=0, atol=0.02)
    assert ours.parameters() == theirs.num_parameters()


@pytest.mark.parametrize(
    "options", [{"tie_word_embeddings": True, "dtype": torch.bfloat16}, {"kind": "mixtral"}, {"kind": "gpt2"}], ids=str
)
def test_a_sharded_folder_of_transformers_gives_its_logits(options, tmp_path):
    theirs = saved_lm(tmp_path, **options)
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_logits(hf_model(tmp_path, tmp_path), theirs)


@pytest.mark.parametrize("options", [{"tie_word_embeddings": True}, {"kind": "mixtral"}], ids=str)
def test_a_scripts_checkpoint_of_such_a_model_loads_too(options, tmp_path):
    theirs = saved_lm(tmp_path, **options)
    torch.save({"state_dict": under("model._orig_mod.", theirs.state_dict())}, tmp_path / "last.ckpt")
    assert_same_logits(hf_model(tmp_path, tmp_path / "last.ckpt"), theirs)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"num_hidden_layers": 2}, {}, r"Missing: model\.layers\.1\."),
        ({}, {"num_hidden_layers": 2}, r"Left over: model\.layers\.1\."),
        ({}, {"vocab_size": 40}, r"lm_head\.weight \(the model has \(32, 16\), they \(40, 16\)\)"),
        ({}, {"tie_word_embeddings": True}, r"Missing: lm_head\.weight\.$"),
        ({"tie_word_embeddings": True}, {}, r"Tied in the model, but different here: lm_head\.weight"),
    ],
)
def test_weights_never_replace_an_hf_model_or_leave_part_of_it_random(ours, theirs, message, tmp_path):
    saved_lm(tmp_path / "ours", **ours)
    saved_lm(tmp_path / "theirs", **theirs)
    with pytest.raises(UsageError, match=message):
        hf_model(tmp_path / "ours", tmp_path / "theirs")


def test_a_model_of_transformers_inside_ones_own_takes_the_names_that_it_saves(tmp_path):
    own = torch.nn.ModuleDict({"net": saved_lm(tmp_path / "same", "mixtral")})
    assert_same(for_module(own, tmp_path / "same/model.safetensors.index.json"), arrays_of(own.state_dict()))
    saved_lm(tmp_path / "other", "mixtral", num_hidden_layers=2, vocab_size=40, tie_word_embeddings=True)
    arrays = for_module(own, tmp_path / "other/model.safetensors.index.json")
    with pytest.raises(UsageError, match=r"Missing: net\.lm_head.*Left over: net\.model\.layers\.1.*they \(40, 16\)"):
        check_fit(own.state_dict(), arrays, "the folder")


def test_a_runs_weights_keep_their_stored_names_for_an_hf_model(tmp_path):
    stored = arrays_of(under("model.", saved_lm(tmp_path, tie_word_embeddings=True).state_dict()))
    assert "model.model.embed_tokens.weight" in stored
    save_arrays(file := tmp_path / "run" / "weights.npz", stored)
    assert_same(starting_weights(hf_model(tmp_path, file), file, print), stored)


def test_the_built_in_gpt2_takes_a_state_dict_of_transformers(tmp_path, short_text):
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "max_position_embeddings": 64, "vocab_size": 27}
    state = {name: one for name, one in saved_lm(tmp_path, "gpt2", **sizes).state_dict().items() if "bias" not in name}
    torch.save({"model": under("_orig_mod.", state)}, file := tmp_path / "ckpt.pt")
    model = engine.build(job_for(model="gpt-mini", dataset="text", data_dir=short_text), REPLICAS, QUIET)
    arrays = scored_weights(model, file, print)
    assert arrays.keys() == model.read_weights().keys()
    np.testing.assert_array_equal(arrays["block3_up/kernel"], state["transformer.h.3.mlp.c_fc.weight"])


@pytest.mark.parametrize("kind", ["t5", "novel"])
def test_an_unsuitable_hf_model_is_refused_in_one_line(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(UsageError, match=rf"\({kind}\) is no causal language model") as refusal:
        hf_model(tmp_path, "none")
    assert "\n" not in str(refusal.value)
