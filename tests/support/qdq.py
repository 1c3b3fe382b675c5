"""Statically quantised ONNX models, made from float ones by ONNX Runtime's own tool."""

import logging

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_graphs import graph_model
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class Samples(CalibrationDataReader):
    def __init__(self, *feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def float_model(text, rng, **weights):
    """`weights` are arrays, or the shapes of random ones."""
    model = graph_model(text, opset=19)
    for name, given in weights.items():
        array = given if isinstance(given, np.ndarray) else rng.normal(0, 0.3, given).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def quantized(model, feeds, folder, **options):
    onnx.save(model, folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        quantize_static(folder / "float.onnx", folder / "qdq.onnx", Samples(feeds), **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "qdq.onnx")
