import numpy as np
import pytest
from onnx_graphs import Fixed, assert_same, check_node, floats, integers, pick, run_node, seeds


def scales(rng, *shape):
    return Fixed(rng.uniform(0.01, 0.02, shape).astype(np.float32))


def test_products_of_bytes_do_not_saturate():
    assert run_node("MatMulInteger", [np.uint8([[255, 255]]), Fixed(np.int8([[127], [127]]))]) == 64770


@seeds(10)
def test_matmul_integer_with_zero_points(rng, dynamic):
    left, right = (pick(rng, np.uint8, np.int8) for _ in range(2))
    a, b = integers(rng, left, *pick(rng, (5, 19), (2, 5, 19))), integers(rng, right, 19, 7)
    a_zero, b_zero = integers(rng, left, *pick(rng, (), (5,))), integers(rng, right, *pick(rng, (), (7,)))
    expected = (a.astype(np.int32) - a_zero.reshape(-1, 1)) @ (b.astype(np.int32) - b_zero)
    assert_same(run_node("MatMulInteger", [a, *map(Fixed, (b, a_zero, b_zero))], dynamic=dynamic), expected)


@seeds(10)
def test_conv_integer_pads_with_the_zero_point(rng, dynamic):
    groups, depth, members = (int(n) for n in rng.integers(1, 4, 3))
    x, weight = (
        integers(rng, np.uint8, 2, groups * depth, 6, 5),
        integers(rng, np.int8, groups * members, depth, 3, 2),
    )
    x_zero, weight_zero = integers(rng, np.uint8), integers(rng, np.int8, pick(rng, 1, len(weight)))
    attrs = {"group": groups, "pads": [1, 0, 2, 1], "strides": [pick(rng, 1, 2), 1]}
    real = [x.astype(np.float32) - x_zero, weight.astype(np.float32) - weight_zero.reshape(-1, 1, 1, 1)]
    y = run_node("ConvInteger", [x, *map(Fixed, (weight, x_zero, weight_zero))], dynamic=dynamic, **attrs)
    assert_same(y, run_node("Conv", real, **attrs).astype(np.int32))


@seeds(4)
def test_quantized_products(rng, dynamic):
    x = [integers(rng, np.uint8, 1, 4, 6, 6), scales(rng), Fixed(np.uint8(120))]
    result = [Fixed(np.float32(0.1)), Fixed(np.uint8(100))]
    filters = [Fixed(integers(rng, np.int8, 5, 4, 3, 3) // 2), scales(rng, 5), Fixed(np.zeros(5, np.int8))]
    bias = Fixed(rng.integers(-999, 999, 5, np.int32))
    check_node("QLinearConv", [*x, *filters, *result, bias], pads=[1] * 4, steps=1, dynamic=dynamic)
    matrix = [Fixed(integers(rng, np.uint8, 6, 3)), scales(rng, 3), Fixed(integers(rng, np.uint8, 3))]
    check_node("QLinearMatMul", [*x, *matrix, *result], steps=1, dynamic=dynamic)


@seeds(8)
def test_quantize_and_dequantize(rng, dynamic):
    dtype = pick(rng, np.uint8, np.int8, np.int16)
    shape, attrs = pick(rng, ((), {}), ((6,), {"axis": -2}), ((2, 2, 5), {"axis": 1, "block_size": 4}))
    parameters = [scales(rng, *shape), Fixed(integers(rng, dtype, *shape))]
    check_node("QuantizeLinear", [floats(rng, 2, 6, 5), *parameters], dynamic=dynamic, **attrs)
    check_node("DequantizeLinear", [integers(rng, dtype, 2, 6, 5), *parameters], dynamic=dynamic, **attrs)


def test_halves_round_to_even_and_the_ends_saturate():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e9, -np.inf])
    y = run_node("QuantizeLinear", [x, Fixed(np.float32(1)), Fixed(np.int8(1))])
    assert y.tolist() == [1, 3, 3, 1, 127, -128]


@pytest.mark.parametrize("shift", [-9, 0, 9, None])
def test_dynamic_quantization_covers_zero(shift):
    x = np.zeros(50, np.float32) if shift is None else floats(np.random.default_rng(0), 50) + shift
    check_node("DynamicQuantizeLinear", [x], outputs=3)
