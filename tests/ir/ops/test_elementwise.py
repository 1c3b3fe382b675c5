import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import Fixed, assert_same, check_node, graph_model, integers, run, run_node

import tracetune as tt
from tracetune.base.dtypes import DType
from tracetune.frontends.onnx.files import code_of
from tracetune.ir.ops.broadcast import broadcast_shapes
from tracetune.ir.symbolic import Symbol, minimum

SPECIAL = np.float32([-np.inf, -90, -3, -1e-20, 0, 1e-20, 0.5, 3, 90, np.inf, np.nan])


def test_symbolic_sizes_broadcast_whichever_is_one():
    model = tt.build(graph_model("(float[a] x, float[b] y) => (z) { s = Add(x, y) z = Mul(s, x) }"))
    for a, b in itertools.product([0, 1, 3, 40], repeat=2):
        x, y = np.arange(a, dtype=np.float32) + 2, np.arange(b, dtype=np.float32)
        if a == b or 1 in (a, b):
            assert_same(model(x, y), (x + y) * x)
        else:
            with pytest.raises(tt.InputError, match="broadcast"):
                model(x, y)


def test_broadcast_sizes_do_not_grow_along_a_chain():
    a, b = Symbol("a"), Symbol("b")
    joint = broadcast_shapes([a], [b])
    assert broadcast_shapes(joint, [a], [b], joint) == joint
    assert broadcast_shapes([minimum(a, 512)], [a]) == (a,)
    assert broadcast_shapes([a, 1], [7, b]) == (7, b)


def test_mod_takes_the_sign_of_the_divisor_and_fmod_that_of_the_dividend():
    assert run_node("Mod", [[-5], [3]]).tolist() == [1]
    assert run_node("Mod", [[-5.5], [3.0]], fmod=1).tolist() == [-2.5]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_cannot_trap(dtype):
    lowest = np.iinfo(dtype).min
    a, b = np.array([7, lowest, -7], dtype), np.array([0, -1, 2], dtype)
    assert run_node("Div", [a, b]).tolist() == [0, lowest, -3]
    assert run_node("Mod", [a, b]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", [dtype.numpy for dtype in DType if dtype.is_integer], ids=str)
def test_integers_of_every_width_wrap_around(dtype):
    a, b = (integers(np.random.default_rng(seed), dtype, 37) for seed in range(2))
    assert_same(run_node("Mul", [a, b]), a * b)
    assert_same(run_node("Max", [a, b]), np.maximum(a, b))


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Relu", lambda x: np.maximum(x, 0)),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Sign", np.sign),
        ("Tanh", np.tanh),
    ],
)
def test_activations_at_the_extremes(op, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_node(op, [SPECIAL]), expected(SPECIAL.astype(float)), 1e-5, 1e-37)


def test_denormals_are_kept():
    x = np.float32([1e-45, 1e-40, -3e-39] * 11)
    np.testing.assert_array_equal(run_node("Add", [x, x]), x + x)
    np.testing.assert_array_equal(run_node("Mul", [x, Fixed(np.float32(2**30))]), x * np.float32(2**30))
    np.testing.assert_array_equal(run_node("MatMul", [x, Fixed(np.eye(33, dtype=np.float32))]), x)


@pytest.mark.parametrize("exponent", [-2, 0, 1, 2, 3, 7, 0.5, 20])
def test_constant_powers(exponent):
    check_node("Pow", [np.float32([-1.5, 0.25, 1, 2]), Fixed(np.float32(exponent))])


def test_integer_powers_are_exact():
    bases, exponents = [3, -1, -1, 1, 2, 0, -2], [39, 1001, -3, -5, -1, 0, 63]
    assert run_node("Pow", [bases, exponents]).tolist() == [3**39, -1, -1, 1, 0, 1, -(2**63)]


def test_casts_between_all_types():
    x = np.float32([0, 1, 2.75, 100, 0.25])
    for source in DType:
        codes = {target: code_of(target) for target in DType}
        outputs, nodes = (
            ", ".join(f"y{c}" for c in codes.values()),
            [f"y{c} = Cast<to={c}>(x)" for c in codes.values()],
        )
        model = graph_model(f"(float[5] x) => ({outputs}) {{ {' '.join(nodes)} }}")
        model.graph.input[0].type.tensor_type.elem_type = codes[source]
        given = x.astype(source.numpy)
        for target, y in zip(DType, run(model, [given]), strict=True):
            assert_same(y, given.astype(target.numpy), tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = np.ones(4096, dtype)
    assert run_node("MatMul", [ones, ones]) == 4096
    assert run_node("ReduceSum", [ones], keepdims=0) == 4096
    assert run_node("CumSum", [ones, Fixed(0)])[-1] == 4096
