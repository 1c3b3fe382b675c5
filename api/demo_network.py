"""The network that `tracetune demo` tunes: a transformer encoder layer with seeded weights."""

from __future__ import annotations

import numpy as np
import onnx
import onnx.parser

TOKENS, WIDTH, HEADS, HIDDEN = 16, 256, 4, 1024

_GRAPH = f"""
<ir_version: 9, opset_import: ["" : 20]>
encoder (float[tokens, {WIDTH}] x) => (float[tokens, {WIDTH}] y) {{
    by_head = Constant <value_ints = [0, {HEADS}, -1]> ()
    by_token = Constant <value_ints = [0, -1]> ()
    scale = Constant <value_float = {(WIDTH // HEADS) ** -0.5}> ()
    q = Gemm (x, query_weight, query_bias)
    k = Gemm (x, key_weight, key_bias)
    v = Gemm (x, value_weight, value_bias)
    q_split = Reshape (q, by_head)
    k_split = Reshape (k, by_head)
    v_split = Reshape (v, by_head)
    queries = Transpose <perm = [1, 0, 2]> (q_split)
    keys = Transpose <perm = [1, 2, 0]> (k_split)
    values = Transpose <perm = [1, 0, 2]> (v_split)
    scores = MatMul (queries, keys)
    scaled = Mul (scores, scale)
    attention = Softmax (scaled)
    heads = MatMul (attention, values)
    heads_last = Transpose <perm = [1, 0, 2]> (heads)
    context = Reshape (heads_last, by_token)
    projected = Gemm (context, output_weight, output_bias)
    attended = Add (projected, x)
    normed = LayerNormalization (attended, first_norm)
    expanded = Gemm (normed, up_weight, up_bias)
    activated = Gelu (expanded)
    reduced = Gemm (activated, down_weight, down_bias)
    summed = Add (reduced, normed)
    y = LayerNormalization (summed, second_norm)
}}
"""


def encoder_layer() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    layers = dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH))
    weights = {name: rng.uniform(0.5, 1.5, WIDTH) for name in ("first_norm", "second_norm")}
    for name, (rows, columns) in (layers | {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}).items():
        weights[f"{name}_weight"] = rng.normal(0, rows**-0.5, (rows, columns))
        weights[f"{name}_bias"] = rng.normal(0, 0.1, columns)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


def example_input(tokens: int = TOKENS) -> np.ndarray:
    return np.random.default_rng(tokens).standard_normal((tokens, WIDTH), np.float32)
