"""A user's module: what is refused, and what a synthetic run feeds it when no data set says."""

import pytest
import torch

from gpubench.errors import UsageError
from tests.engines.torch.harness import model_for


@pytest.fixture
def returning(tmp_path):
    def model(expression):
        (tmp_path / "net.py").write_text(f"from torch import nn\n\ndef build():\n    return {expression}\n")
        return f"{tmp_path}/net.py:build"

    return model


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("[nn.Linear(64, 10)]", "returned list, not a torch.nn.Module"),
        ("nn.Flatten()", "no trainable weights"),
        ("nn.Linear(8, 10).half()", "must be float32"),
        ("nn.Embedding(17, 10)", "takes token ids"),
        ("nn.Linear(7, 10)", r"cannot take inputs of shape \(1, 8, 8\)"),
        ("nn.Sequential(nn.Flatten(1, 2), nn.GRU(8, 10))", r"returns shape \(8, 10\) for an example"),
    ],
)
def test_a_module_that_cannot_train_on_the_data_is_refused(expression, message, returning):
    with pytest.raises(UsageError, match=message):
        model_for(model=returning(expression), dataset="digits")


@pytest.mark.parametrize(
    ("expression", "flags", "shape", "dtype"),
    [
        ("nn.Linear(7, 3)", {}, (7,), "float32"),
        ("nn.Sequential(nn.Embedding(50, 3), nn.Flatten(), nn.Linear(15, 3))", {"sequence_length": 5}, (5,), "int64"),
        ("nn.Sequential(nn.Conv2d(2, 3, 6), nn.Flatten())", {"image_size": 6}, (6, 6, 2), "uint8"),
    ],
)
def test_without_a_data_set_the_first_layer_decides_the_inputs(expression, flags, shape, dtype, returning):
    task = model_for(model=returning(expression), **flags).task
    assert (task.inputs.shape, task.inputs.dtype, task.outputs) == (shape, dtype, 3)


USES_A_GLOBAL = """
from torch import nn

FACTOR = {factor}

class Net(nn.Linear):
    def forward(self, x):
        return FACTOR * super(Net, self).forward(x)

def build():
    return Net(7, 3)
"""


def test_a_module_that_uses_its_files_globals_compiles_even_once_another_file_is_loaded(tmp_path):
    networks = []
    for factor in (2, 3):
        (file := tmp_path / f"net{factor}.py").write_text(USES_A_GLOBAL.format(factor=factor))
        networks.append(model_for(model=str(file)).network)
    batch = torch.ones(2, 7), torch.zeros(2, dtype=torch.int64)
    for network in networks:
        assert torch.compile(network, backend="eager")(*batch) == network(*batch)
