"""The attention operators of ONNX Runtime's `com.microsoft` domain."""

from __future__ import annotations

import itertools

from tracetune.base.dtypes import DType
from tracetune.base.errors import ModelError
from tracetune.frontends import attention, quantized
from tracetune.frontends.control import item_at
from tracetune.frontends.onnx.converters.shapes import as_shape
from tracetune.frontends.onnx.node import MICROSOFT, Node, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir import symbolic
from tracetune.ir.ops import contraction, manipulation, scatter
from tracetune.ir.ops.scalars import wide_type
from tracetune.ir.ops.sizes import equals, quotient
from tracetune.ir.symbolic import Dim


@converts("Attention", domain=MICROSOFT)
def _attention(node: Node) -> list[Tensor]:
    # Cutting the weights is done once, where cutting the product would be done in every call.
    products = [node[0].apply(contraction.matmul, node[1].slice(1, *part)) for part in _parts(node)]
    return _self_attention(node, products, node.optional(3), node.optional(4), node.optional(5))


@converts("QAttention", domain=MICROSOFT)
def _quantized_attention(node: Node) -> list[Tensor]:
    def cut(x: Tensor, part: tuple[Dim, Dim]) -> Tensor:
        return x.reshape() if x.size == 1 else x.slice(-1, *part)

    products = []
    for part in _parts(node):
        zero = cut(node[7], part) if node.optional(7) else None
        total = quantized.matmul(node[0], node[1].slice(1, *part), node.optional(6), zero)
        products.append(total.astype(node[3].dtype) * (node[3].reshape() * cut(node[4], part)))
    return _self_attention(node, products, node.optional(5), node.optional(8), None)


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: Node) -> list[Tensor]:
    node.refuse_inputs(past_sequence_length=8, cache_indirection=9)
    operands = [node[0], node[1], node[2]]
    if bias := node.optional(3):
        width = node[0].dimensions(3)[2]
        parts = itertools.pairwise([0, width, 2 * width, bias.size])
        operands = [
            x + bias.slice(0, *part) if x.rank == 3 else x for x, part in zip(operands, parts, strict=True)
        ]
    query, key, value = (
        x if x.rank == 4 else attention.split_heads(x, node.attr("num_heads")) for x in operands
    )
    key, value = attention.appended(node.optional(6), key), attention.appended(node.optional(7), value)
    offset = node[6].shape[2] if node.optional(6) else 0
    return [
        _masked_attention(node, (query, key, value), node.optional(4), node.optional(5), offset),
        key,
        value,
    ]


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: Node) -> list[Tensor]:
    node.refuse_inputs(
        head_sink=11, k_scale=12, v_scale=13, q_norm_weight=14, k_norm_weight=15, query_seqlens=16
    )
    for name, plain in [("causal", [1]), ("smooth_softmax", [-1, 0]), ("sliding_window_cache", [0])]:
        node.choice(name, plain, plain[0])
    writer, heads, shared = node.writer, node.attr("num_heads"), node.attr("kv_num_heads")
    if node.optional(1):
        query, key, value = map(attention.split_heads, (node[0], node[1], node[2]), (heads, shared, shared))
    else:
        packed = attention.split_heads(node[0], heads + 2 * shared)
        parts = itertools.pairwise([0, heads, heads + shared, heads + 2 * shared])
        query, key, value = (packed.slice(1, *part) for part in parts)
    (batch, _, queries, _), (total,) = query.shape, as_shape(node, [node.size(6)])
    ends = node[5].astype(DType.INT64).reshape(batch) + 1
    # A first prompt is padded on the right, and starts at 0 whatever its length.
    starts = (ends - queries) * (1 - equals(total, queries))
    if node.attrs.get("do_rotary"):
        places = node.optional(9) or starts.reshape(batch, 1) + attention.positions(writer, queries)
        cos, sin = (item_at(node[n], places) for n in (7, 8))
        query, key = (
            attention.rotate(x, cos, sin, node.attrs.get("rotary_interleaved", 0)) for x in (query, key)
        )
    key, value = (
        _cached(node.optional(3), key, starts, total),
        _cached(node.optional(4), value, starts, total),
    )
    dtype, keys = wide_type(query.dtype), key.shape[2]
    distance = attention.distances(writer, queries, keys, starts.reshape(batch, 1, 1, 1))
    allowed = distance >= 0
    if (window := node.attrs.get("local_window_size", -1)) >= 0:
        allowed &= distance < window
    bias = attention.as_bias(allowed, dtype)
    if extra := node.optional(10):
        bias += _resized(extra.astype(dtype), 3, keys)
    y = attention.attend(
        query, key, value, bias, node.attrs.get("scale") or None, node.attrs.get("softcap", 0)
    ).output
    return [attention.join_heads(y.astype(query.dtype)), key, value]


@converts("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(node: Node) -> Tensor:
    node.choice("is_packed_batching", [0], 0)
    x, places, pairs = node[0], node[1], node[2].dimensions(2)[1]
    if x.rank == 3:
        x = attention.split_heads(x, node.attrs.get("num_heads") or quotient(x.shape[2], 2 * pairs))
    if places.size == 1 or places.rank < 2:
        places = places.reshape(1, 1) + attention.positions(node.writer, x.dimensions(4)[2])
    pairs = node.attrs.get("rotary_embedding_dim", 0) // 2 or pairs
    cos, sin = (item_at(node[n].slice(1, 0, pairs), places) for n in (2, 3))
    y = attention.rotate(x, cos, sin, node.attrs.get("interleaved", 0))
    return attention.join_heads(y) if node[0].rank == 3 else y


def _parts(node: Node) -> list[tuple[Dim, Dim]]:
    """The columns of the merged weights that make the query, the key and the value."""
    widths = node.attrs.get("qkv_hidden_sizes", [node[1].dimensions(2)[1] // 3] * 3)
    if len(widths) != 3:
        raise ModelError("qkv_hidden_sizes must have three values")
    return list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _self_attention(
    node: Node, products: list[Tensor], mask: Tensor | None, past: Tensor | None, extra: Tensor | None
) -> list[Tensor]:
    for name in ("do_rotary", "past_present_share_buffer"):
        node.choice(name, [0], 0)
    if bias := node.optional(2):
        products = [x + bias.slice(0, *part) for x, part in zip(products, _parts(node), strict=True)]
    query, key, value = (attention.split_heads(x, node.attr("num_heads")) for x in products)
    if past:
        key, value = (
            attention.appended(item_at(past, node.writer.constant(n)), x) for n, x in enumerate([key, value])
        )
    y = _masked_attention(node, (query, key, value), mask, extra, past.shape[3] if past else 0)
    if not node.wants(1):
        return [y]
    return [y, key.reshape(1, *key.shape).apply(manipulation.concat, value.reshape(1, *value.shape), axis=0)]


def _masked_attention(
    node: Node,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    extra: Tensor | None,
    offset: Dim,
) -> Tensor:
    query, key, _ = operands
    (batch, _, queries, _), keys, dtype = query.shape, key.shape[2], wide_type(query.dtype)
    parts = [extra.astype(dtype)] if extra else []
    if mask:
        allowed = _allowed(mask, batch, keys)
        parts.append(attention.as_bias(allowed, dtype, node.attrs.get("mask_filter_value", -10000.0)))
    if node.attrs.get("unidirectional"):
        parts.append(attention.as_bias(attention.distances(node.writer, queries, keys, offset) >= 0, dtype))
    y = attention.attend(*operands, attention.total_bias(parts), node.attrs.get("scale") or None).output
    return attention.join_heads(y.astype(query.dtype))


def _allowed(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """A mask is a flag for each key or pair, or each sequence's end, or the ends and then the starts."""
    if mask.rank in (2, 3):
        return (mask > 0).reshape(mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:])
    if mask.rank != 1:
        raise ModelError(f"a mask of {mask.rank} dimensions is not supported")
    places = attention.positions(mask.writer, keys).astype(mask.dtype)
    if mask.size != 2 * batch:
        return places < mask.reshape(batch, 1, 1, 1)
    ends, starts = (mask.slice(0, n * batch, (n + 1) * batch).reshape(batch, 1, 1, 1) for n in range(2))
    return (places < ends) & (places >= starts)


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, total: Dim) -> Tensor:
    """The cache with `new` written at `starts`, and zeros after it."""
    if past is None:
        return new
    length = symbolic.maximum(total, past.dimensions(4)[2])
    is_past = attention.positions(new.writer, length).reshape(length, 1) < starts.reshape(
        starts.size, 1, 1, 1
    )
    return is_past.where(_resized(past, 2, length), 0).apply(scatter.overwrite, new, starts, axis=2)


def _resized(x: Tensor, axis: int, length: Dim) -> Tensor:
    pads = [length - size if n == axis else 0 for n, size in enumerate(x.dimensions(4))]
    return x.apply(manipulation.pad, pads=(0, 0, 0, 0, *pads), mode="constant")
