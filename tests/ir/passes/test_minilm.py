import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from lowered import kernels, lower, run

from tracetune.frontends.onnx.importer import from_onnx
from tracetune.ir.loop.key import kernel_key
from tracetune.ir.passes.knobs import Choices

LAYERS = 6


@pytest.mark.parametrize(("siblings", "per_layer"), [("separate", 9), ("merged", 7)])
def test_minilm_comes_to_eight_distinct_kernels(siblings, per_layer):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with Choices({"dense.siblings": siblings}):
        module = lower(from_onnx(path))
    assert len(kernels(module)) == 2 + LAYERS * per_layer
    assert len(set(map(kernel_key, kernels(module)))) == 8

    ids = np.random.default_rng(0).integers(30000, size=(2, 7))
    inputs = {"input_ids": ids, "attention_mask": (ids > 5000).astype(np.int64), "token_type_ids": ids % 2}
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(run(module, *inputs.values()), expected, atol=1e-4)
