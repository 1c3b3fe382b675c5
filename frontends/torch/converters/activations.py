"""Activation functions."""

from __future__ import annotations

from tracetune.base.errors import ModelError
from tracetune.frontends.torch.node import Node, at_least_1d, axis_of, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir.ops import activation, normalization

_PLAIN = {
    "relu": activation.relu,
    "sigmoid": activation.sigmoid,
    "silu": activation.swish,
    "hardswish": activation.hard_swish,
}


@converts(*_PLAIN)
def _plain(node: Node, x: Tensor) -> Tensor:
    return node.tensor(x).apply(_PLAIN[node.name])


@converts("gelu")
def _gelu(node: Node, x: Tensor, *, approximate: str) -> Tensor:
    return x.apply(activation.gelu, approximate=approximate)


@converts("leaky_relu")
def _leaky_relu(node: Node, x: Tensor, slope: float) -> Tensor:
    return x.apply(activation.leaky_relu, alpha=float(slope))


@converts("elu")
def _elu(node: Node, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = node.wide(x)
    scaled = x if input_scale == 1 else (x < 0).where(x * input_scale, x)
    return scaled.apply(activation.selu, alpha=float(alpha), gamma=float(scale))


@converts("_softmax", "_log_softmax")
def _softmax(node: Node, x: Tensor, dim: int) -> Tensor:
    op = normalization.softmax if node.name == "_softmax" else normalization.log_softmax
    return at_least_1d(node.tensor(x)).apply(op, axis=axis_of(x, dim)).reshape(*x.shape)


@converts("native_dropout")
def _dropout(node: Node, x: Tensor, probability: float, is_training: bool | None) -> list[Tensor]:
    require_no_dropout(0 if is_training is False else probability)
    return [x, node.full(True)]


def require_no_dropout(probability: float) -> None:
    if probability:
        raise ModelError("dropout is active; call .eval() on the model first")
