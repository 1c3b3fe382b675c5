"""A dynamically quantised MiniLM, against ONNX Runtime.

A value on the edge of a step may round either way, and later layers amplify that to some percent. So
the model is cut before each quantiser, and each piece is given ONNX Runtime's own input.
"""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper
from onnx_graphs import run, runtime_results

from tracetune.peer import relative_error


def test_each_piece_equals_onnx_runtime_on_the_same_input():
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 40))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    quantizers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(helper.make_empty_tensor_value_info(node.input[0]) for node in quantizers)
    expected = runtime_results(model, feeds)
    for node, given in zip(quantizers, expected[1:], strict=True):
        node.input[0] = name = f"{node.input[0]}/given"
        shape = ["batch_size", "sequence_length", given.shape[-1]]
        model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        feeds[name] = given
    assert len(quantizers) == 24
    assert relative_error(run(model, feeds), expected) < 1e-5
