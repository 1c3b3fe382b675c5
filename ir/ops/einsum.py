"""Einstein summation, as a chain of contractions of two operands each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tracetune.base.errors import IRError
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, reduce
from tracetune.ir.loop.expr import Buffer, Expr
from tracetune.ir.ops.broadcast import broadcast_load, broadcast_shapes
from tracetune.ir.ops.contraction import common_type
from tracetune.ir.ops.scalars import converted, widen
from tracetune.ir.symbolic import Axis, Dim

Labels = tuple[str, ...]


@dataclass(frozen=True)
class _Term:
    buffer: Buffer
    labels: Labels


@operator
def einsum(*operands: Buffer, equation: str) -> Buffer:
    """As in NumPy, with an ellipsis, repeated labels and an implicit output."""
    dtype = common_type(operands)
    terms, output = _parse(equation.replace(" ", ""), operands)
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.buffer.shape, strict=True):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])

    def needed(group: Sequence[_Term], others: Iterable[_Term]) -> Labels:
        later = {*output, *(label for term in others for label in term.labels)}
        return tuple(label for label in _labels(group) if label in later)

    # What only one operand sums over is summed first, and not once for each element of the others.
    for n, term in enumerate(terms if len(terms) > 1 else ()):
        if (kept := needed([term], terms[:n] + terms[n + 1 :])) != _labels([term]):
            terms[n] = _contract([term], kept, sizes)
    while len(terms) > 2:
        terms[:2] = [_contract(terms[:2], needed(terms[:2], terms[2:]), sizes)]
    return converted(_contract(terms, output, sizes).buffer, dtype)


def _labels(terms: Iterable[_Term]) -> Labels:
    return tuple(dict.fromkeys(label for term in terms for label in term.labels))


def _contract(terms: Sequence[_Term], kept: Labels, sizes: Mapping[str, Dim]) -> _Term:
    summed = tuple(label for label in _labels(terms) if label not in kept)

    def value(*indices: Axis) -> Expr:
        axes = dict(zip(kept + summed, indices, strict=True))
        first, *others = (widen(broadcast_load(t.buffer, [axes[label] for label in t.labels])) for t in terms)
        return first * others[0] if others else first

    shape, over = [sizes[label] for label in kept], [sizes[label] for label in summed]
    return _Term(
        reduce("sum", shape, over, value, "einsum") if over else compute(shape, value, "einsum"), kept
    )


def _parse(equation: str, operands: Sequence[Buffer]) -> tuple[list[_Term], Labels]:
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise IRError(f"{equation!r} does not describe {len(operands)} operands")
    terms, widest = [], 0
    for text, operand in zip(texts, operands, strict=True):
        hidden = operand.rank - len(text.replace("...", ""))
        terms.append(_Term(operand, _expand(text, hidden)))
        if len(terms[-1].labels) != operand.rank:
            raise IRError(f"{text!r} does not describe a tensor of shape {operand.shape}")
        widest = max(widest, hidden)
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    output = _expand(right, widest)
    if len(set(output)) != len(output) or not set(output) <= set(_labels(terms)):
        raise IRError(f"the output of {equation!r} repeats a label, or has one that no operand has")
    return terms, output


def _expand(text: str, hidden: int) -> Labels:
    """The ellipsis becomes `hidden` labels, numbered from the right so that they broadcast."""
    if not (match := re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)):
        raise IRError(f"{text!r} is not made of letters and at most one ellipsis")
    return (*match[1], *(map(str, range(hidden, 0, -1)) if match[2] else ()), *match[3])
