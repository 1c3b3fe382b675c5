"""The quantised operators that ONNX Runtime's tools write."""

from __future__ import annotations

from dataclasses import replace

from tracetune.base.dtypes import DType
from tracetune.base.errors import ModelError
from tracetune.frontends import quantized
from tracetune.frontends.control import item_at
from tracetune.frontends.onnx.converters.linear import scaled
from tracetune.frontends.onnx.converters.microsoft import embed_layer_norm
from tracetune.frontends.onnx.converters.normalization import softmax
from tracetune.frontends.onnx.converters.quantization import requantized
from tracetune.frontends.onnx.converters.windows import averaged
from tracetune.frontends.onnx.node import MICROSOFT, Node, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir import symbolic
from tracetune.ir.ops import activation, contraction, elementwise, manipulation, quantization, reduction
from tracetune.ir.ops.sizes import axis_in
from tracetune.ir.symbolic import Dim

_PER_TENSOR = {"axis": 0, "block_size": 0}


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_matmul(node: Node) -> Tensor:
    a, scale, zero = quantized.quantize_dynamically(node[0])
    return _to_float(quantized.matmul(a, node[1], zero, node.optional(3)), scale, node[2], node.optional(4))


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_to_float(node: Node) -> Tensor:
    total = quantized.matmul(node[0], node[1], node.optional(4), node.optional(5))
    return _to_float(total, node[2], node[3], node.optional(6))


@converts("QGemm", domain=MICROSOFT)
def _gemm(node: Node) -> Tensor:
    a, b = (
        node[n].transpose(1, 0) if node.attrs.get(flag) else node[n]
        for n, flag in [(0, "transA"), (3, "transB")]
    )
    total = quantized.matmul(a, b, node[2], node[5])
    total = total + node[6] if node.optional(6) else total
    left = scaled(node[1].reshape(), node.attrs.get("alpha", 1))
    if node.optional(7):
        return requantized(total, left, quantized.single(node[4]), node[7], node[8])
    return _to_float(total, left, node[4], None)


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_packed(node: Node) -> Tensor:
    """The weights are unpacked to floats, which happens when the model is built."""
    node.refuse_inputs(g_idx=4)
    node.choice("weight_prepacked", [0], 0)
    bits, columns, block = node.choice("bits", [2, 4, 8], 4), node.attr("N"), node.attr("block_size")
    if min(columns, block) < 1:
        raise ModelError("N and block_size must be positive")
    blocks, dtype = symbolic.ceil_div(node.attr("K"), block), node[0].dtype

    def unpacked(x: Tensor, length: Dim) -> Tensor:
        if x.dtype is DType.UINT8:
            shifts = node.writer.constant(range(0, 8, bits), DType.UINT8)
            x = x.reshape(x.size, 1).apply(elementwise.shift_right, shifts) & (2**bits - 1)
        return (
            x.reshape(columns, x.size // columns)
            .slice(1, 0, blocks * length)
            .reshape(columns, blocks, length)
            .astype(dtype)
        )

    zero = unpacked(node[3], 1) if node.optional(3) else 2 ** (bits - 1)
    weight = (unpacked(node[1], block) - zero) * node[2].reshape(columns, blocks, 1)
    weight = weight.reshape(columns, blocks * block).slice(1, 0, node.attr("K"))
    y = node[0].apply(contraction.matmul, weight.transpose(1, 0))
    return y + node[5] if node.optional(5) else y


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(node: Node) -> list[Tensor]:
    def real(position: int, indices: Tensor | None = None) -> Tensor:
        x = item_at(node[position], indices) if indices else node[position]
        scale, zero = node[position + 6].reshape(), node[position + 11].reshape()
        return x.apply(quantization.dequantize, scale, zero, **_PER_TENSOR)

    return embed_layer_norm(
        replace(node, inputs=(*node.inputs[:5], real(5), real(6), node.optional(7))), real
    )


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _binary(node: Node) -> Tensor:
    a, b = _real(node, 0), _real(node, 3)
    return _quantized(node, a + b if node.op_type == "QLinearAdd" else a * b, 6)


@converts("QLinearSigmoid", domain=MICROSOFT)
def _sigmoid(node: Node) -> Tensor:
    return _quantized(node, _real(node, 0).apply(activation.sigmoid), 3)


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def _leaky_relu(node: Node) -> Tensor:
    return _quantized(
        node, _real(node, 0).apply(activation.leaky_relu, alpha=node.attrs.get("alpha", 0.01)), 3
    )


@converts("QLinearSoftmax", domain=MICROSOFT)
def _softmax(node: Node) -> Tensor:
    attrs = {"axis": node.attrs.get("axis", -1)}
    plain = replace(node, op_type="Softmax", opset=node.attr("opset"), inputs=(_real(node, 0),), attrs=attrs)
    return _quantized(node, softmax(plain), 3)


@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def _average_pool(node: Node) -> Tensor:
    channels = -1 if node.attrs.get("channels_last") else 1
    x = _real(node, 0).move_axis(channels, 1)
    if node.op_type == "QLinearAveragePool":
        y = averaged(node, x)
    else:
        y = x.apply(reduction.reduce_mean, axes=tuple(range(2, x.rank)), keepdims=True)
    return _quantized(node, y.move_axis(1, channels), 3)


@converts("QLinearConcat", domain=MICROSOFT)
def _concat(node: Node) -> Tensor:
    parts = [_real(node, n) for n in range(2, len(node.inputs), 3)]
    joined = node.writer.call(manipulation.concat, *parts, axis=axis_in(node.attr("axis"), node[2].rank))
    return joined.apply(quantization.quantize, node[0].reshape(), node[1].reshape(), **_PER_TENSOR)


def _to_float(total: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    scale = quantized.single(left).astype(DType.FLOAT32) * quantized.single(right).astype(DType.FLOAT32)
    y = (total.astype(DType.FLOAT32) * scale).astype(right.dtype)
    return y + bias if bias else y


def _parameters(node: Node, position: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The scale at `position` and the zero point after it."""
    return node[position].reshape(), (node.optional(position + 1) or node.writer.scalar(0, dtype)).reshape()


def _real(node: Node, position: int) -> Tensor:
    x = node[position]
    return x.apply(quantization.dequantize, *_parameters(node, position + 1, x.dtype), **_PER_TENSOR)


def _quantized(node: Node, y: Tensor, position: int) -> Tensor:
    return y.apply(quantization.quantize, *_parameters(node, position, node[0].dtype), **_PER_TENSOR)
