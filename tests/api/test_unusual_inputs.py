import numpy as np
import onnx.parser
import pytest

import tracetune as tt


def doubling(dtype):
    return tt.build(tt.parse(f"def main(x: {dtype}[n]):\n    return x + x"))


def test_a_list_may_span_the_range_of_uint64():
    assert doubling("uint64")([1, 2**64 - 1]).tolist() == [2, 2**64 - 2]
    with pytest.raises(tt.InputError):
        doubling("uint64")([-1])


def test_a_bfloat16_tensor_of_pytorch():
    torch = pytest.importorskip("torch")
    result = doubling("bfloat16")(torch.tensor([1.5, -3e38, 2**-130], dtype=torch.bfloat16)[::2])
    np.testing.assert_array_equal(result.astype("f"), np.float32([3, 2**-129]))


def test_a_range_may_span_all_of_int64():
    source = """<ir_version: 8, opset_import: ["" : 17]>
        counting (int64 a, int64 b, int64 step) => (int64[n] y) { y = Range (a, b, step) }"""
    model, top = tt.build(onnx.parser.parse_model(source)), 2**63 - 1
    for ends in [(-top, top, 2**62), (top, -top, -(2**63)), (9, 0, -3), (0, 10, 3), (4, 4, 1), (5, 1, 2)]:
        assert model(*ends).tolist() == list(range(*ends))
