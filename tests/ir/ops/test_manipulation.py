import itertools

import numpy as np
import pytest
from onnx_graphs import Fixed, assert_same, check_node, floats, pick, run_node, seeds

import tracetune as tt
from tracetune.base.dtypes import DType
from tracetune.ir.graph.nodes import Var
from tracetune.ir.graph.types import TensorType
from tracetune.ir.ops.manipulation import strided_slice
from tracetune.ir.symbolic import Symbol, evaluate


def some_axes(rng, rank):
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return axes - rank * rng.integers(0, 2, len(axes))


@seeds(20)
def test_slice(rng, dynamic):
    x, axes = floats(rng, *rng.integers(0, 7, 3)), some_axes(rng, 3)
    starts, ends = (rng.choice([*range(-8, 9), 2**62, -(2**63)], len(axes)) for _ in range(2))
    steps = rng.choice([1, 1, 2, 3, -1, -2], len(axes))
    check_node("Slice", [x, *map(Fixed, (starts, ends, axes, steps))], dynamic=dynamic)


@seeds(16)
def test_pad(rng, dynamic):
    x, axes = floats(rng, *rng.integers(5, 8, 3)), some_axes(rng, 3)
    pads, mode = rng.integers(-1, 4, 2 * len(axes)), pick(rng, "constant", "edge", "reflect", "wrap")
    check_node("Pad", [x, Fixed(pads), Fixed(np.float32(7)), Fixed(axes)], mode=mode, dynamic=dynamic)


@seeds(8)
def test_squeeze_undoes_unsqueeze(rng, dynamic):
    x = floats(rng, 2, 3)
    axes = rng.permutation(4)[:2] - pick(rng, 0, 4)
    wide = run_node("Unsqueeze", [x, Fixed(axes)], dynamic=dynamic)
    assert_same(wide, np.expand_dims(x, tuple(axes)))
    assert_same(run_node("Squeeze", [wide, Fixed(axes)], dynamic=dynamic), x)


@seeds(6)
def test_split_concat_tile_and_expand(rng, dynamic):
    x, axis = floats(rng, 7, 1, 7), pick(rng, 0, -1)
    check_node("Split", [x, Fixed([3, 0, 4])], outputs=3, axis=axis, dynamic=dynamic)
    check_node("Split", [x], outputs=3, num_outputs=3, axis=axis, dynamic=dynamic)
    check_node("Concat", [x, floats(rng, 7, 0, 7), floats(rng, 7, 2, 7), x], axis=1, dynamic=dynamic)
    check_node("Tile", [x, Fixed(rng.integers(0, 3, 3))], dynamic=dynamic)
    check_node("Expand", [x, Fixed([2, 1, pick(rng, 0, 1, 3), 7])], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_zero_in_a_shape_copies_the_size_unless_allowed(dynamic):
    assert run_node("Reshape", [np.ones((2, 3, 4)), Fixed([0, -1])], dynamic=dynamic).shape == (2, 12)
    assert run_node("Reshape", [np.ones((3, 0)), Fixed([0, 5])], allowzero=1, dynamic=dynamic).shape == (0, 5)


def test_a_negative_start_may_arrive_at_run_time():
    assert run_node("Slice", [np.arange(10), [-2], Fixed([10])]).tolist() == [8, 9]


def test_a_slice_may_step_backwards():
    assert run_node("Slice", [np.arange(10), *map(Fixed, ([9], [0], [0], [-3]))]).tolist() == [9, 6, 3]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("op", "parameters", "options"),
    [
        ("Reshape", [[5, -1]], {}),
        ("Reshape", [[-1, -1]], {}),
        ("Reshape", [[-2, -3]], {}),
        ("Reshape", [[2**32, 2**32]], {}),
        ("Expand", [[4, 3]], {}),
        ("Expand", [[-1, 2, 3]], {}),
        ("Tile", [[-1, 1]], {}),
        ("Slice", [[0], [2], [0], [0]], {}),
        ("Slice", [[0], [2], [2]], {}),
        ("Pad", [[-3, 0, 0, 0]], {}),
        ("Pad", [[-2, 0, 1, 0]], {"mode": "edge"}),
        ("Split", [[1, 2]], {"outputs": 2}),
        ("Squeeze", [[0]], {}),
        ("Unsqueeze", [[0, 0]], {}),
        ("ReduceSum", [[2]], {}),
        ("CumSum", [-3], {}),
        ("TopK", [[4]], {"outputs": 2}),
    ],
)
def test_impossible_sizes_are_errors(op, parameters, options, dynamic):
    with pytest.raises(tt.InputError if dynamic else tt.ModelError):
        run_node(op, [np.ones((2, 3), np.float32), *map(Fixed, parameters)], dynamic=dynamic, **options)


@pytest.mark.parametrize("shape", [[2**40, 2**40], [2**62, 4], [2**31, 2**31, 4], [2**47]])
def test_sizes_past_any_memory_are_errors(shape):
    with pytest.raises(tt.Error):
        run_node("ConstantOfShape", [shape])


def test_slices_with_symbolic_bounds_are_right_at_every_size():
    n, m = Symbol("n"), Symbol("m")
    bounds = [0, 1, -1, 3, n, n - 1, 1 - n, 2 * n - 1, m, m - 2, -m]
    for size, start, end in itertools.product([n, 2 * n - 1, n + m, n * m], bounds, bounds):
        x = Var("x", TensorType((size,), DType.INT64))
        (count,) = strided_slice(x, axes=(0,), starts=(start,), ends=(end,)).type.shape
        for values in ({n: a, m: b} for a in (0, 1, 4) for b in (0, 1, 3)):
            length, first, last = (evaluate(dim, values) for dim in (size, start, end))
            assert length < 0 or evaluate(count, values) == len(range(length)[first:last])


def test_the_sign_of_a_bound_is_decided_by_there_being_something_to_slice():
    n = Symbol("n")
    x = Var("x", TensorType((2 * n - 1,), DType.INT64))
    assert strided_slice(x, axes=(0,), starts=(n - 1,), ends=(2**63 - 1,)).type.shape == (n,)
