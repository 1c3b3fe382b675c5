"""Writing kernels as compute definitions.

def dense(a, b):
    require(a.shape[1], "==", b.shape[0], "inner sizes differ")
    return reduce("sum", (a.shape[0], b.shape[1]), (a.shape[1],), lambda i, j, k: a[i, k] * b[k, j])

kernel = define(dense, [Buffer("a", (n, 64), DType.FLOAT32), Buffer("b", (64, 32), DType.FLOAT32)])
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.loop import expr, stmt
from tracetune.ir.loop.expr import Buffer, Expr, Operand, Placeholder
from tracetune.ir.loop.kernel import Kernel, LoopStage, Reducer, Requirement, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.symbolic import Axis, Dim, Symbol


@dataclass
class _Draft:
    stages: list[Stage | LoopStage] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    names: UniqueNames = field(default_factory=UniqueNames)


_draft: ContextVar[_Draft] = ContextVar("draft")


def define(
    definition: Callable[..., Buffer | Sequence[Buffer]], inputs: Sequence[Buffer], name: str | None = None
) -> Kernel:
    """The kernel that `definition(*inputs)` describes. Its symbols are those that it mentions."""
    draft = _Draft(names=UniqueNames(buffer.name for buffer in inputs))
    token = _draft.set(draft)
    try:
        returned = definition(*inputs)
        outputs: list[Buffer] = []
        for buffer in [returned] if isinstance(returned, Buffer) else returned:
            outputs.append(copy(buffer) if buffer in inputs or buffer in outputs else buffer)
    finally:
        _draft.reset(token)
    stages = live_stages(draft.stages, outputs)
    requirements = tuple(dict.fromkeys(draft.requirements))
    symbols = free_symbols(inputs, stages, requirements)
    return Kernel(name or definition.__name__, tuple(inputs), tuple(outputs), symbols, stages, requirements)


def compute(shape: Iterable[Dim], value: Callable[..., Operand], name: str = "compute") -> Buffer:
    """A buffer whose element at `indices` is `value(*indices)`."""
    axes = _axes("i", shape)
    return _add_stage(name, axes, (expr.as_expr(value(*axes)),), (), None)[0]


def copy(buffer: Buffer) -> Buffer:
    return compute(buffer.shape, lambda *indices: buffer[indices], "copy")


def reduce(
    kind: str, shape: Iterable[Dim], over: Iterable[Dim], value: Callable[..., Expr], name: str | None = None
) -> Buffer:
    """The sum, product, min or max of `value(*indices, *reduction_indices)` over the extents `over`."""
    axes, reduce_axes = _axes("i", shape), _axes("k", over)
    term = value(*axes, *reduce_axes)
    return _add_stage(name or kind, axes, (term,), reduce_axes, standard_reducer(kind, term.dtype))[0]


def reduce_tuple(
    reducer: Reducer, shape: Iterable[Dim], over: Iterable[Dim], values: Callable[..., Sequence[Expr]]
) -> tuple[Buffer, ...]:
    axes, reduce_axes = _axes("i", shape), _axes("k", over)
    return _add_stage(reducer.name, axes, tuple(values(*axes, *reduce_axes)), reduce_axes, reducer)


def as_written(name: str, outputs: Sequence[Buffer], body: Iterable[stmt.Stmt]) -> None:
    """A stage of explicit loops, which must write all of `outputs` and stay within every buffer."""
    _current().stages.append(LoopStage(_unique(name), tuple(outputs), tuple(body)))


def require(left: Dim, relation: Literal["==", "<="], right: Dim, message: str) -> None:
    """Raises if the sizes can never agree, and leaves a run-time check if they may not."""
    requirement = Requirement(left, relation, right, message)
    if requirement.verdict is False:
        raise IRError(f"{message}: {left} {'is not' if relation == '==' else 'exceeds'} {right}")
    if requirement.verdict is None:
        _current().requirements.append(requirement)


def make_reducer(
    name: str, identities: Sequence[expr.Const], combine: Callable[..., Sequence[Expr]]
) -> Reducer:
    """`combine(left, right)` takes two tuples of expressions, and returns one."""
    left, right = (
        tuple(Placeholder(f"{side}{n}", identity.dtype) for n, identity in enumerate(identities))
        for side in ("left", "right")
    )
    return Reducer(name, tuple(identities), left, right, tuple(combine(left, right)))


def standard_reducer(kind: str, dtype: DType) -> Reducer:
    lowest, highest = dtype.limits
    kinds = {"sum": ("add", 0), "product": ("mul", 1), "min": ("min", highest), "max": ("max", lowest)}
    if kind not in kinds:
        raise IRError(f"unknown reduction {kind!r}; choose one of {', '.join(kinds)}")
    op, identity = kinds[kind]
    return make_reducer(kind, [expr.const(identity, dtype)], lambda a, b: [expr.apply(op, a[0], b[0])])


def live_stages(
    stages: Sequence[Stage | LoopStage], outputs: Iterable[Buffer]
) -> tuple[Stage | LoopStage, ...]:
    """The stages that `outputs` depend on."""
    needed = set(outputs)
    live = []
    for stage in reversed(stages):
        if needed.intersection(stage.outputs):
            live.append(stage)
            needed.update(stage.reads)
    return tuple(reversed(live))


def free_symbols(
    inputs: Iterable[Buffer], stages: Iterable[Stage | LoopStage], requirements: Iterable[Requirement] = ()
) -> tuple[Symbol, ...]:
    """The sizes that a kernel must be given, in the order of their first use."""
    dims = [dim for buffer in inputs for dim in buffer.shape]
    bound: set[Symbol] = set()
    for stage in stages:
        dims += [dim for output in stage.outputs for dim in output.shape]
        if isinstance(stage, Stage):
            bound.update(stage.axes + stage.reduce_axes)
            dims += [*(axis.extent for axis in stage.reduce_axes), *expr.dims_in(*stage.values)]
            continue
        dims += expr.dims_in(*stmt.exprs_in(stage.body))
        for statement in stmt.walk(stage.body):
            match statement:
                case stmt.For(axis):
                    bound.add(axis)
                    dims.append(axis.extent)
                case stmt.Let(symbol):
                    bound.add(symbol)
                case stmt.Allocate(buffer):
                    dims += buffer.shape
                case stmt.Store(target):
                    dims += expr.dims_in(target)
    dims += [side for requirement in requirements for side in (requirement.left, requirement.right)]
    found = (symbol for dim in dims for symbol in symbolic.in_order(symbolic.symbols_of(dim)))
    return tuple(symbol for symbol in dict.fromkeys(found) if symbol not in bound)


def _current() -> _Draft:
    if (draft := _draft.get(None)) is None:
        raise IRError("stages can be made only inside a definition that is passed to define()")
    return draft


def _unique(name: str) -> str:
    return _current().names.fresh(name)


def _axes(prefix: str, extents: Iterable[Dim]) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{n}", extent) for n, extent in enumerate(extents))


def _add_stage(
    name: str,
    axes: tuple[Axis, ...],
    values: tuple[Expr, ...],
    reduce_axes: tuple[Axis, ...],
    reducer: Reducer | None,
) -> tuple[Buffer, ...]:
    shape = tuple(axis.extent for axis in axes)
    outputs = tuple(Buffer(_unique(name), shape, value.dtype) for value in values)
    _current().stages.append(Stage(outputs[0].name, outputs, axes, values, reduce_axes, reducer))
    return outputs
