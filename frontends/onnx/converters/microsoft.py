"""The fused float operators that ONNX Runtime's optimiser writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tracetune.base.dtypes import DType
from tracetune.frontends import attention
from tracetune.frontends.control import item_at
from tracetune.frontends.onnx.converters.linear import gemm, scaled
from tracetune.frontends.onnx.converters.windows import convolved
from tracetune.frontends.onnx.node import MICROSOFT, Node, all_converters, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir.ops import activation, contraction, normalization, reduction
from tracetune.ir.ops.sizes import require_rank

_DEFAULT_EPSILON = 1e-12

# The activations that a fused operator may name, with the attributes that its parameters stand for.
_FUSED_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: Node) -> Tensor:
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    return _plus(node[0], node.optional(1)).apply(activation.gelu, approximate=approximate)


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: Node) -> Tensor:
    return node[0].apply(activation.swish, alpha=node.attrs.get("alpha", 1.702))


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(node: Node) -> list[Tensor | None]:
    is_full = node.op_type == "SkipLayerNormalization"
    total = _plus(node[0], node.optional(4 if is_full else 3), node[1])
    attrs = {"axis": total.rank - 1, "epsilon": node.attrs.get("epsilon", _DEFAULT_EPSILON)}
    if is_full:
        return [total.apply(normalization.layer_norm, node[2], node.optional(3), **attrs), None, None, total]
    return [total.apply(normalization.rms_norm, node[2], **attrs), None, None, total]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(node: Node, look_up: Callable[[int, Tensor], Tensor] | None = None) -> list[Tensor]:
    """`look_up(position, indices)` gives rows of the table that is the input at `position`."""
    rows = look_up or (lambda position, indices: item_at(node[position], indices))
    batch, length = node[0].dimensions(2)
    places = node.optional(8) or attention.positions(node.writer, length)
    total = _plus(rows(2, node[0]), rows(3, places), rows(4, node[1]) if node.optional(1) else None)
    epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
    y = total.apply(normalization.layer_norm, node[5], node[6], axis=2, epsilon=epsilon)
    if mask := node.optional(7):
        return [
            y,
            mask.equals(1).astype(DType.INT32).apply(reduction.reduce_sum, axes=(1,), keepdims=False),
            total,
        ]
    return [y, node.writer.scalar(0, DType.INT32).broadcast_to(batch), total]


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(node: Node) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        if node.attrs.get(f"transBatch{side}"):
            require_rank(x.shape, 3)
            x = x.move_axis(0, -2)
        return x.move_axis(-1, -2) if node.attrs.get(f"trans{side}") and x.rank > 1 else x

    return scaled(
        arranged(node[0], "A").apply(contraction.matmul, arranged(node[1], "B")), node.attrs.get("alpha", 1)
    )


@converts("FusedGemm", domain=MICROSOFT)
def _fused_gemm(node: Node) -> Tensor:
    names = ("activation_alpha", "activation_beta")
    return _activated(node, gemm(node), [node.attrs[name] for name in names if name in node.attrs])


@converts("FusedConv", domain=MICROSOFT)
def _fused_conv(node: Node) -> Tensor:
    return _activated(node, _plus(convolved(node), node.optional(3)), node.attrs.get("activation_params", ()))


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    """The sum in the shape of `x`."""
    return sum((other.fitted_to(x.shape) for other in others if other), x)


def _activated(node: Node, x: Tensor, parameters: Sequence[float]) -> Tensor:
    if "activation" not in node.attrs:
        return x
    name = node.choice("activation", list(_FUSED_ACTIVATIONS))
    attrs = dict(zip(_FUSED_ACTIVATIONS[name], parameters, strict=False))
    y = all_converters()["", name](replace(node, op_type=name, inputs=(x,), attrs=attrs))
    assert isinstance(y, Tensor)
    return y
