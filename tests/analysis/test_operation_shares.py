import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench.analysis.bottleneck import diagnose
from gpubench.analysis.operation_shares import kind_of, shares
from gpubench.config import RunConfig
from tests.analysis.test_bottleneck import in_rounds, job_facts

NAMES = {
    "convolution": [
        "while/body/_1/while/cnn/conv2/Relu/_MklNativeFusedConv2D",
        "gradient_tape/while/cnn/conv2/convolution/Conv2DBackpropFilter/Conv2DBackpropFilter",
        "aten::conv2d",
        "ConvolutionBackward0",
        "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc",
    ],
    "matrix product": [
        "cnn/dense/Relu/_MklNativeFusedMatMul",
        "dot.3",
        "AddmmBackward0",
        "aten::linear",
        "gpubench::product",
        "nvjet_tst",
    ],
    "attention": [
        "gpt-mini/attention_1/MatMul/BatchMatMulV2",
        "aten::scaled_dot_product_attention",
        "flash_fwd_kernel",
    ],
    "normalisation": ["net/norm1/FusedBatchNormV3/FusedBatchNormV3", "mlp/norm/mul/Mul", "NativeBatchNormBackward0"],
    "dropout": ["cnn/dropout/stateless_dropout/Mul/Mul", "aten::dropout"],
    "optimizer": ["while/ResourceApplyAdam_4/ResourceApplyAdam", "Optimizer.step#AdamW.step"],
    "all-reduce": ["ncclDevKernel_AllReduce_Sum_f32_RING_LL", "gloo:all_reduce"],
    "pooling": ["cnn/max_pooling2d/MaxPool2d/MaxPool", "MaxPool2DWithIndicesBackward0"],
    "fused by the compiler": ["divide_subtract_fusion.5", "triton_poi_fused_relu_3", "triton_poi_fused_convolution_1"],
    "element-wise and other": ["gradient_tape/cnn/conv1/ReluGrad/ReluGrad", "aten::relu_", "never seen"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in NAMES.items() for name in names])
def test_each_engines_names_are_known(kind, name):
    assert kind_of(name) == kind


@given(st.dictionaries(st.sampled_from([name for names in NAMES.values() for name in names]), st.floats(1e-9, 9)))
def test_the_shares_are_sorted_and_keep_all_the_time(seconds):
    found = shares(seconds)
    assert sum(one.seconds for one in found) == pytest.approx(sum(seconds.values()))
    assert sum(one.share for one in found) == pytest.approx(1 if seconds else 0)
    assert [one.share for one in found] == sorted((one.share for one in found), reverse=True)


def diagnosed(seconds, together=0.1, **config):
    rounds = {"input_alone": [0.01] * 5, "compute_alone": [0.1] * 5, "together": [together] * 5}
    return diagnose(
        in_rounds(**rounds, operation_seconds=seconds, job=job_facts(config=RunConfig(**{"onednn": True} | config)))
    )


@pytest.mark.parametrize(
    ("seconds", "config", "flags"),
    [
        ({"aten::conv2d": 9, "aten::relu_": 1}, {"engine": "torch", "onednn": False}, ["--onednn"]),
        ({"aten::conv2d": 5, "aten::relu_": 5}, {"engine": "torch"}, ["--compile"]),
        ({"aten::conv2d": 5, "aten::relu_": 5}, {"engine": "torch", "compile": True}, []),
        ({"aten::conv2d": 1, "Optimizer.step": 9}, {"engine": "torch", "onednn": False}, ["--batch-size 512"]),
    ],
)
def test_the_advice_addresses_what_takes_the_time(seconds, config, flags):
    assert [one.flags for one in diagnosed(seconds, **config).suggestions] == flags


def test_shares_are_given_only_for_a_compute_bound_step():
    seconds = {"a/Conv2D": 0.02, "b/Conv2D": 0.02, "b/Conv2DBackpropInput": 0.03, "Relu": 0.03}
    first = diagnosed(seconds).operations[0]
    assert (first.kind, first.share, first.largest) == ("convolution", pytest.approx(0.7), "Conv2D")
    assert diagnosed(seconds, together=0.5).operations is diagnosed({}).operations is None
