"""Sequences inside a graph, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_graphs import check_model, floats, graph_model, run

import tracetune as tt

RNG = np.random.default_rng(0)
CONSTANTS = "<int64 zero = {0}, int64 two = {2}, int64 last = {-1}, int64[2] sizes = {1, 3}>"


@pytest.mark.parametrize(
    "split",
    ["(x)", "<keepdims=0>(x)", "(x, two)", "<axis=-1, keepdims=0>(x)", "<axis=1>(x, sizes)"],
)
def test_the_parts_of_a_split(split):
    model = graph_model(
        f"""(float[n, 4] x) => (a, b, count) {CONSTANTS} {{
            parts = SplitToSequence{split}
            same = Identity(parts)
            a = SequenceAt(same, zero)
            b = SequenceAt(parts, last)
            count = SequenceLength(parts)
        }}"""
    )
    check_model(model, *({"x": floats(RNG, n, 4)} for n in (1, 5, 6)))


def test_a_position_may_arrive_as_data():
    model = graph_model("(float[n, 2] x, int64 i) => (y) { s = SplitToSequence(x) y = SequenceAt(s, i) }")
    check_model(model, *({"x": floats(RNG, 3, 2), "i": np.array(i)} for i in (-3, 0, 2)))
    for i in (-4, 3):
        with pytest.raises(tt.InputError, match="out of range"):
            run(model, {"x": floats(RNG, 3, 2), "i": np.array(i)})


def test_the_number_of_sizes_may_vary():
    model = graph_model(
        "(float[n] x, int64[k] sizes, int64 i) => (y) { s = SplitToSequence(x, sizes) y = SequenceAt(s, i) }"
    )
    calls = [([2, 1, 3], 1), ([2, 1, 3], -1), ([6], 0)]
    check_model(model, *({"x": floats(RNG, 6), "sizes": np.array(s), "i": np.array(i)} for s, i in calls))


@pytest.mark.parametrize("attrs", ["axis=0", "axis=-1, new_axis=1"])
def test_lists_are_edited_and_joined(attrs):
    model = graph_model(
        f"""(float[n, 2] x, float[n, 2] y) => (joined) {CONSTANTS} {{
            z = Add(x, y)
            a = SequenceConstruct(x, y, x)
            b = SequenceInsert(a, z, last)
            c = SequenceErase(b, zero)
            d = SequenceInsert(c, y)
            joined = ConcatFromSequence<{attrs}>(d)
        }}"""
    )
    check_model(model, {"x": floats(RNG, 3, 2), "y": floats(RNG, 3, 2)})


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        ("y = Identity(s)", "unsupported kind sequence"),
        ("y = Relu(s)", "input 0 is a sequence"),
        ("y = ConcatFromSequence<axis=0>(s)", "length is known only at run time"),
        ("y = SequenceLength(x)", "must be a sequence"),
    ],
)
def test_what_would_need_a_sequence_at_run_time_is_refused(use, cause):
    with pytest.raises(tt.ModelError, match=cause):
        tt.from_onnx(graph_model(f"(float[n] x) => (y) {{ s = SplitToSequence(x) {use} }}"))
