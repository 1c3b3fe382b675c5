import numpy as np
import pytest
from onnx_graphs import Fixed, assert_same, check_node, floats, node_model, pick, run_node, seeds

import tracetune as tt
from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Var
from tracetune.ir.graph.types import TensorType
from tracetune.ir.ops.convolution import conv


def geometry(rng, dilated=True):
    rank = int(rng.integers(1, 4))
    kernel = rng.integers(1, 4, rank)
    attrs = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if auto_pad := pick(rng, None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"):
        attrs |= {"auto_pad": auto_pad, "strides": np.minimum(attrs["strides"], kernel).tolist()}
    else:
        attrs["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
        attrs["dilations"] = rng.integers(1, 2 + dilated, rank).tolist()
    return rng.integers(5, 9, rank), attrs


@seeds(20)
def test_conv(rng, dynamic):
    sizes, attrs = geometry(rng)
    groups, depth, members = (int(n) for n in rng.integers(1, 4, 3))
    weight = floats(rng, groups * members, depth, *attrs["kernel_shape"])
    inputs = [floats(rng, 2, groups * depth, *sizes), Fixed(weight), Fixed(floats(rng, len(weight)))]
    check_node("Conv", inputs, dynamic=dynamic, group=groups, **attrs)


@seeds(20)
def test_conv_transpose(rng, dynamic):
    sizes, attrs = geometry(rng)
    groups, depth, members = (int(n) for n in rng.integers(1, 4, 3))
    if "pads" in attrs:
        attrs["output_padding"] = rng.integers(0, attrs["strides"]).tolist()
    weight = floats(rng, groups * depth, members, *attrs["kernel_shape"])
    inputs = [floats(rng, 2, groups * depth, *sizes), Fixed(weight), Fixed(floats(rng, groups * members))]
    check_node("ConvTranspose", inputs, dynamic=dynamic, group=groups, **attrs)


@seeds(14)
def test_max_pool(rng, dynamic):
    sizes, attrs = geometry(rng)
    attrs |= {"ceil_mode": pick(rng, 0, int("pads" in attrs)), "storage_order": pick(rng, 0, 1)}
    check_node("MaxPool", [floats(rng, 2, 3, *sizes)], outputs=pick(rng, 1, 2), dynamic=dynamic, **attrs)


@seeds(14)
def test_average_pool(rng, dynamic):
    sizes, attrs = geometry(rng)
    attrs |= {"ceil_mode": pick(rng, 0, int("pads" in attrs)), "count_include_pad": pick(rng, 0, 1)}
    check_node("AveragePool", [floats(rng, 2, 3, *sizes)], dynamic=dynamic, **attrs)


def test_overhang_of_the_last_window_is_not_counted():
    attrs = {"kernel_shape": [7], "strides": [3], "pads": [3, 3], "ceil_mode": 1, "count_include_pad": 1}
    y = run_node("AveragePool", [np.ones((1, 1, 9), np.float32)], **attrs)
    assert_same(y.ravel(), np.float32([4 / 7, 1, 6 / 7, 1 / 2]))


def test_same_lower_pads_in_front():
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5)
    y = run_node("MaxPool", [x], kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER")
    assert y.ravel().tolist() == [0, 2, 4]


def test_padding_never_wins_a_maximum():
    x = np.full((1, 1, 3), -128, np.int8)
    values, indices = run_node("MaxPool", [x], outputs=2, kernel_shape=[2], pads=[1, 1])
    assert (values.ravel().tolist(), indices.ravel().tolist()) == ([-128] * 4, [0, 0, 1, 2])


def test_a_window_larger_than_the_input_is_an_error():
    inputs = [np.ones((1, 1, 2), np.float32), Fixed(np.ones((1, 1, 5), np.float32))]
    with pytest.raises(tt.ModelError, match="window is larger"):
        tt.from_onnx(node_model("Conv", inputs)[0])
    with pytest.raises(tt.InputError, match="window is larger"):
        run_node("Conv", inputs, dynamic=True)


@pytest.mark.parametrize(("groups", "pads", "stages"), [(1, 0, 1), (1, 1, 2), (8, 1, 2), (2, 0, 2)])
def test_the_sum_of_a_convolution_has_affine_indices(groups, pads, stages):
    shapes = [(1, 8, 9, 9), (8, 8 // groups, 3, 3)]
    call = conv(*(Var("x", TensorType(s, DType.FLOAT32)) for s in shapes), groups=groups, pads=(pads,) * 4)
    kernel = conv.legalize(Builder(), call).kernel
    (total,) = (stage for stage in kernel.stages if stage.reducer)
    indices = [index for load in total.loads for index in load.indices]
    assert len(kernel.stages) == stages
    assert all(symbolic.linear(index, axis) for index in indices for axis in total.axes + total.reduce_axes)
