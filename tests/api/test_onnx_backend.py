"""ONNX's own node tests, from the installed package: each passes or is refused by name."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx_graphs import runtime_results

import tracetune as tt
from tracetune.base.dtypes import DType
from tracetune.frontends.onnx.files import code_of
from tracetune.frontends.onnx.node import all_converters
from tracetune.frontends.onnx.support import operator_table
from tracetune.frontends.onnx.topology import nested_nodes

with warnings.catch_warnings(action="ignore"):
    CASES = load_model_tests(kind="node")

# These store NumPy's random numbers. The distribution is tested with the other random operators.
RANDOM = r"test_bernoulli.*"
# This divides by taps that overhang the padding, unlike ONNX Runtime, PyTorch and ONNX's other tests.
DISPUTED = r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# The stored results carry more rounding error than the tests allow: that of a float32 transform, and
# that of a softmax whose every step is rounded to float16.
NOISY = {r"test_dft_inverse(_opset19)?": 1e-6, r"test_attention_4d_causal_fp16_expanded": 5e-4}


def has_our_types(case):
    codes = set(map(code_of, DType))
    return all(
        v.type.tensor_type.elem_type in codes for v in (*case.model.graph.input, *case.model.graph.output)
    )


def as_arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_node(case):
    try:
        prepared = tt.onnx_backend.prepare(case.model)
    except tt.ModelError as refusal:
        names = {node.op_type for node in nested_nodes(case.model.graph.node)}
        causes = names if has_our_types(case) else {*names, "unsupported"}
        assert any(cause in str(refusal) for cause in causes)
        return
    atol = next((bound for name, bound in NOISY.items() if re.fullmatch(name, case.name)), case.atol)
    for given, stored in case.data_sets:
        inputs, expected = as_arrays(given), as_arrays(stored)
        actual = list(prepared.run(inputs))
        if re.fullmatch(RANDOM, case.name):
            assert (actual[0].shape, actual[0].dtype) == (expected[0].shape, expected[0].dtype)
            assert np.isin(actual[0], [0, 1]).all()
            continue
        if re.fullmatch(DISPUTED, case.name):
            expected = runtime_results(case.model, {"x": inputs[0]})
        Runner.assert_similar_outputs(expected, actual, case.rtol, atol)


def test_nine_in_ten_are_held_to_their_stored_results():
    cases, excepted = list(filter(has_our_types, CASES)), "|".join([RANDOM, DISPUTED, *NOISY])
    held = [c for c in cases if not re.fullmatch(excepted, c.name) and tt.onnx_backend.is_compatible(c.model)]
    print(f"{len(held)} of {len(cases)} node tests with supported types, and {len(CASES)} in all")
    assert len(held) >= 0.9 * len(cases) > 1000


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    assert {name for _, name in all_converters()} <= set(re.findall(r"\w+", page))
    # Function bodies come from the installed package, so the rest of the table is that of one release.
    if f"onnx {onnx.__version__}" in page:
        assert operator_table() in page


def test_run_node_and_results_by_name():
    results = tt.onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["out/0"]), [[5, 7], [1, 2]])
    assert results["out/0"].tolist() == results[0].tolist() == [4, 5]


def test_only_the_cpu_is_a_device():
    assert tt.onnx_backend.supports_device("CPU") and not tt.onnx_backend.supports_device("CUDA")
    with pytest.raises(tt.UsageError, match="CPU"):
        tt.onnx_backend.prepare(CASES[0].model, "CUDA")
