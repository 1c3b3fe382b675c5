"""Deciding from its loops that a kernel only copies elements, and keeps their row-major order."""

from __future__ import annotations

from tracetune.ir import symbolic
from tracetune.ir.loop import stmt
from tracetune.ir.loop.expr import Apply, Buffer, Expr, Index, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.passes.kernels.access import copied_load, proper_axes
from tracetune.ir.symbolic import Atom, Axis, Compound, Dim, Symbol


def flat_source(kernel: Kernel) -> int | None:
    """The position of the input whose n-th element is, for every n, the output's n-th element.

    The input may have more elements than the output, as with a prefix.
    """
    if len(kernel.outputs) != 1:
        return None
    buffer: Buffer | None = kernel.outputs[0]
    writers = {output: stage for stage in kernel.stages for output in stage.outputs}
    chain: list[Stage] = []
    while buffer in writers:
        stage = writers[buffer]
        if isinstance(stage, LoopStage):
            buffer = None if chain else _source_of_loops(stage)
        elif load := copied_load(stage):
            # Stages that disturb the order, such as two transposes, may restore it together.
            composed = stage.inline_into(chain.pop()) if chain else stage
            chain = [] if _keeps_order(composed) else [composed]
            buffer = load.buffer
        else:
            return None
    return None if chain or buffer is None else kernel.inputs.index(buffer)


def _keeps_order(stage: Stage) -> bool:
    load = copied_load(stage)
    assert load is not None
    units: dict[Symbol, Dim] = {axis: 0 for axis in stage.axes if axis.extent == 1}
    return _position(load, units) == _position(Load(stage.outputs[0], stage.axes), units)


def _source_of_loops(stage: LoopStage) -> Buffer | None:
    """Follows a nest of loops, perhaps with a guard for its tail, down to one copying statement."""
    axes: list[Axis] = []
    values: dict[Symbol, Dim] = {}
    bounds: list[tuple[Dim, Dim]] = []
    body = stage.body
    while True:
        match body:
            case [stmt.For(axis, body)]:
                axes.append(axis)
                values |= {axis: 0} if axis.extent == 1 else {}
            case [stmt.Let(symbol, Index(value), body)]:
                values[symbol] = symbolic.substitute(value, values)
            case [stmt.If(Apply("lt", (Index(index), limit)), body, ())] if (end := _dim(limit)) is not None:
                bounds.append((_plain(symbolic.substitute(index, values)), end))
            case [stmt.Store(target, Load() as load)] if not (target.children or load.children):
                break
            case _:
                return None
    position, size = _position(target, values), target.buffer.size
    covered = _span(position, proper_axes(axes))
    complete = covered is not None and symbolic.at_most(size, covered)
    if complete and all(bound == (position, size) for bound in bounds) and load.buffer not in stage.outputs:
        return load.buffer if _position(load, values) == position else None
    return None


def _span(position: Dim, axes: list[Axis]) -> Dim | None:
    """`n`, if `position` takes every value below `n` as the loops run, in whatever order."""
    stride: Dim = 1
    while axes:
        axis = next(
            (a for a in axes if symbolic.linear(position, a) == (stride, position - a * stride)), None
        )
        if axis is None:
            return None
        position, stride = position - axis * stride, stride * axis.extent
        axes = [other for other in axes if other is not axis]
    return stride if position == 0 else None


def _dim(value: Expr) -> Dim | None:
    return getattr(value, "value", None) if value.dtype.is_integer and not value.children else None


def _position(load: Load, values: dict[Symbol, Dim]) -> Dim:
    indices = (symbolic.substitute(index, values) for index in load.indices if not isinstance(index, Expr))
    return _plain(symbolic.flat_index(indices, load.buffer.shape))


def _plain(x: Dim) -> Dim:
    """`x` with remainders written as quotients and quotients of quotients as one, so that they cancel."""
    terms = symbolic.terms_of(x).items()
    return symbolic.total(symbolic.product(map(_plain_atom, atoms)) * scale for atoms, scale in terms)


def _plain_atom(atom: Atom) -> Dim:
    if not isinstance(atom, Compound) or atom.op not in ("//", "%"):
        return atom
    dividend, divisor = map(_plain, atom.operands)
    quotient = _quotient(dividend, divisor)
    return quotient if atom.op == "//" else dividend - quotient * divisor


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Uses `(a + x // b) // c == (a * b + x) // (b * c)`."""
    inner = [
        atoms[0]
        for atoms, scale in symbolic.terms_of(dividend).items()
        if scale == 1 and len(atoms) == 1 and isinstance(atoms[0], Compound) and atoms[0].op == "//"
    ]
    for atom in inner:
        assert isinstance(atom, Compound)
        x, b = atom.operands
        if any(isinstance(symbol, Axis) for symbol in atom.symbols):
            return _cancelled((dividend - atom) * b + x, b * divisor)
    return _cancelled(dividend, divisor)


def _cancelled(dividend: Dim, divisor: Dim) -> Dim:
    """Uses `(a * g + b) // (c * g) == a // c` where `0 <= b < g`, for each factor `g` of a product."""
    match list(symbolic.terms_of(divisor).items()):
        case [(atoms, scale)] if atoms and scale > 0:
            factors: list[Dim] = [*atoms, scale] if scale > 1 else [*atoms]
            for factor in factors:
                if symbolic.at_most(0, factor) and not isinstance(dividend % factor, Compound):
                    return _cancelled(dividend // factor, divisor // factor)
    return dividend // divisor
