import numpy as np
import pytest
from onnx_graphs import Fixed, assert_same, check_node, floats, graph_model, pick, run, run_node, seeds

import tracetune as tt

REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_reductions(kind, dynamic):
    rng = np.random.default_rng([REDUCTIONS.index(kind), dynamic])
    x, axes = np.abs(floats(rng, 3, 1, 5, 2)), rng.permutation(4)[: rng.integers(1, 4)] - pick(rng, 0, 4)
    check_node(f"Reduce{kind}", [x, Fixed(axes)], keepdims=pick(rng, 0, 1), dynamic=dynamic)


@seeds(8)
def test_arg_reductions_break_ties(rng, dynamic):
    x = rng.integers(0, 3, (4, 37, 3)).astype(pick(rng, np.float32, np.int32))
    attrs = {"axis": pick(rng, 0, 1, -1), "keepdims": pick(rng, 0, 1), "select_last_index": pick(rng, 0, 1)}
    check_node(pick(rng, "ArgMax", "ArgMin"), [x], dynamic=dynamic, **attrs)


@seeds(6)
def test_cumulative_sum(rng, dynamic):
    attrs = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    check_node("CumSum", [floats(rng, 3, 4, 5), Fixed(pick(rng, 0, 1, -1))], dynamic=dynamic, **attrs)


@pytest.mark.parametrize("position", [0, 17, 99])
def test_nan_wins_a_maximum(position):
    x = np.arange(100, dtype=np.float32)
    x[position] = np.nan
    assert np.isnan(run_node("ReduceMax", [x]))
    assert run_node("ArgMax", [x]) == position


def test_an_empty_dimension_has_no_argmax():
    with pytest.raises(tt.InputError, match="empty dimension"):
        run_node("ArgMax", [np.ones((2, 0), np.float32)], axis=1, dynamic=True)


def test_softmax_before_opset_13_flattens():
    y = run_node("Softmax", [np.zeros((2, 3, 4), np.float32)], opset=11)
    assert_same(y, np.full((2, 3, 4), 1 / 12, np.float32), 1e-7)


@seeds(6)
def test_softmax(rng, dynamic):
    op, opset = pick(rng, "Softmax", "LogSoftmax", "Hardmax"), pick(rng, 11, 13)
    check_node(op, [floats(rng, 2, 19, 5) * 50], axis=pick(rng, 0, 1, -1), opset=opset, dynamic=dynamic)


def test_the_logarithm_of_a_sum_of_exponentials_does_not_overflow():
    model = graph_model("(float[2] x) => (y) { e = Exp(x) s = ReduceSum(e) y = Log(s) }")
    assert_same(run(model, [np.float32([1000, 1000])])[0], np.float32([1000 + np.log(2)]), 1e-6)


@seeds(2)
def test_norms(rng, dynamic):
    x = floats(rng, 2, 6, 5, 7)
    scale, bias, mean, variance = (Fixed(np.abs(floats(rng, 6))) for _ in range(4))
    check_node("BatchNormalization", [x, scale, bias, mean, variance], dynamic=dynamic)
    check_node("InstanceNormalization", [x, scale, bias], dynamic=dynamic)
    check_node("GroupNormalization", [x, scale, bias], num_groups=3, dynamic=dynamic)
    check_node("LayerNormalization", [x, Fixed(floats(rng, 5, 7))], axis=2, outputs=3, dynamic=dynamic)
    check_node("RMSNormalization", [x, Fixed(floats(rng, 7))], opset=23, dynamic=dynamic)
    check_node("LRN", [x], size=3, alpha=0.5, dynamic=dynamic)


def test_layer_norm_survives_a_large_mean():
    x = floats(np.random.default_rng(0), 4, 256) + 1000
    expected = (x - x.mean(1, float, keepdims=True)) / np.sqrt(x.var(1, float, keepdims=True) + 1e-5)
    y = run_node("LayerNormalization", [x, Fixed(np.ones(256, np.float32))])
    assert_same(y, expected.astype(np.float32), 1e-3)
