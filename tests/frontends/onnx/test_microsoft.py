import functools

import numpy as np
import onnx_graphs
import pytest
from onnx_graphs import Fixed, integers

RNG = np.random.default_rng(0)
check = functools.partial(onnx_graphs.check_node, domain="com.microsoft")
floats = functools.partial(onnx_graphs.floats, RNG)

FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
MASKS = {
    "none": None,
    "ends": np.int32([5, 2]),
    "ends and starts": np.int32([5, 4, 1, 0]),
    "keys": FLAGS[[0, 0]],
    "pairs": np.tril(np.ones((2, 5, 5), np.int32)),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask, unidirectional):
    if unidirectional and mask == "ends and starts":
        mask = "ends"
    inputs = [floats(2, 5, 8), Fixed(floats(8, 24)), Fixed(floats(24)), MASKS[mask], None, floats(1, 2, 5, 5)]
    check("Attention", inputs, num_heads=2, unidirectional=unidirectional)


def test_attention_with_a_fully_masked_sequence():
    check("Attention", [floats(2, 5, 8), floats(8, 24) / 4, floats(24), FLAGS], num_heads=2, tolerance=2e-3)


def test_attention_with_a_past_and_with_narrow_values():
    inputs = [floats(2, 3, 8), floats(8, 24), floats(24), None, floats(2, 2, 2, 6, 4)]
    check("Attention", inputs, num_heads=2, unidirectional=1, outputs=2)
    check(
        "Attention",
        [inputs[0], floats(8, 20), floats(20)],
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 4],
        scale=0.3,
    )


def test_multi_head_attention():
    query, key, value = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 12)
    check(
        "MultiHeadAttention", [query, key, value, floats(28), MASKS["keys"], floats(2, 1, 3, 5)], num_heads=2
    )
    check("MultiHeadAttention", [query, floats(2, 2, 5, 4), floats(2, 2, 5, 4)], num_heads=2)
    past = [floats(2, 2, 4, 4), floats(2, 2, 4, 4)]
    check("MultiHeadAttention", [query] * 3 + [None] * 3 + past, num_heads=2, unidirectional=1, outputs=3)


@pytest.mark.parametrize("attrs", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 3.0}])
@pytest.mark.parametrize(("new", "past", "lengths"), [(4, 0, [4, 4]), (1, 5, [6, 4]), (3, 2, [5])])
def test_group_query_attention(new, past, lengths, attrs):
    batch = len(lengths)
    inputs = [floats(batch, new, heads * 16) for heads in (4, 2, 2)]
    inputs += [
        floats(batch, 2, past, 16),
        floats(batch, 2, past, 16),
        np.int32(lengths) - 1,
        np.int32(new + past),
    ]
    inputs += [floats(9, 8), floats(9, 8)] if "do_rotary" in attrs else []
    check("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3, **attrs)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables = [floats(20, 4), floats(20, 4)]
    check(
        "RotaryEmbedding", [floats(2, 5, 16), RNG.integers(0, 20, (2, 5)), *tables], interleaved=interleaved
    )
    check("RotaryEmbedding", [floats(2, 3, 5, 8), [7], *tables], interleaved=interleaved)


def test_fused_norms():
    x, skip, vectors, outputs = (
        floats(2, 5, 8),
        floats(1, 5, 8),
        [floats(8) for _ in range(3)],
        ["y", "", "", "sum"],
    )
    check("SkipLayerNormalization", [x, skip, *vectors], outputs=outputs, epsilon=1e-5)
    check("SkipSimplifiedLayerNormalization", [x, x, *vectors[:2]], outputs=outputs, epsilon=1e-5)
    onnx_graphs.check_node("SimplifiedLayerNormalization", [x, vectors[0]], opset=14)
    onnx_graphs.check_node("LayerNormalization", [x, *vectors[:2]], opset=11)
    ids = [RNG.integers(0, limit, (2, 5), np.int32) for limit in (9, 2)]
    tables = [floats(rows, 8) for rows in (9, 7, 2)]
    check("EmbedLayerNormalization", [*ids, *tables, *vectors[:2], FLAGS], outputs=3)


def test_fused_activations_and_products():
    x, bias = floats(3, 8), floats(8)
    for op, inputs in [("Gelu", [x]), ("QuickGelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x, bias])]:
        check(op, inputs)
    check("FusedMatMul", [floats(4, 2, 3), floats(2, 5, 4)], transA=1, transB=1, transBatchA=1, alpha=0.5)
    check("FusedGemm", [x, floats(8, 8), bias], activation="LeakyRelu", activation_alpha=0.2)
    inputs = [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3), floats(1, 3, 3, 3)]
    check("FusedConv", inputs, activation="Clip", activation_params=[0.0, 2.0])


def quantized(*shape):
    return [integers(RNG, np.uint8, *shape), Fixed(np.float32(0.02)), Fixed(np.uint8(110))]


def test_quantized_products():
    (a, a_scale, a_zero), bias = quantized(2, 5, 8), Fixed(floats(24))
    b, b_scale, b_zero = (
        Fixed(integers(RNG, np.uint8, 8, 24)),
        Fixed(np.abs(floats(24)) / 300),
        Fixed(np.uint8(128)),
    )
    check("DynamicQuantizeMatMul", [floats(5, 8), b, b_scale, b_zero, bias])
    check("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, bias])
    check("QAttention", [a, b, bias, a_scale, b_scale, MASKS["ends"], a_zero, b_zero], num_heads=2)
    operands = [*quantized(5, 8), *quantized(3, 8), Fixed(np.int32([500, 0, -900]))]
    check("QGemm", operands, transB=1, alpha=0.5)
    check("QGemm", [*operands, Fixed(np.float32(0.2)), a_zero], transB=1, steps=1)


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("QLinearAdd", 2, {}),
        ("QLinearMul", 2, {}),
        ("QLinearSigmoid", 1, {}),
        ("QLinearLeakyRelu", 1, {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", 1, {"channels_last": 1}),
        ("QLinearAveragePool", 1, {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}),
    ],
)
def test_quantized_operators(op, operands, attrs):
    inputs = [part for _ in range(operands) for part in quantized(1, 3, 4, 5)]
    check(op, [*inputs, Fixed(np.float32(0.03)), Fixed(np.uint8(90))], steps=1, **attrs)


def test_quantized_concat():
    result = [Fixed(np.float32(0.03)), Fixed(np.uint8(90))]
    check("QLinearConcat", [*result, *quantized(2, 3), *quantized(2, 4)], axis=1, steps=1)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_four_bit_weights(has_zero_points):
    zero = Fixed(integers(RNG, np.uint8, 5, 2)) if has_zero_points else None
    inputs = [floats(2, 40), Fixed(integers(RNG, np.uint8, 5, 3, 8)), Fixed(floats(5, 3)), zero]
    check("MatMulNBits", inputs, K=40, N=5, bits=4, block_size=16)


def test_quantized_embeddings():
    ids = [RNG.integers(0, limit, (2, 5), np.int32) for limit in (9, 2)]
    tables = [Fixed(integers(RNG, np.uint8, *shape)) for shape in [(9, 8), (7, 8), (2, 8), (8,), (8,)]]
    scales, zeros = ([Fixed(step * n) for n in range(1, 6)] for step in (np.float32(0.01), np.uint8(40)))
    check("QEmbedLayerNormalization", [*ids, *tables, FLAGS, *scales, *zeros], outputs=2)
