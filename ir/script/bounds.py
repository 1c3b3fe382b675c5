"""Run-time checks for the accesses of a written kernel that cannot be proved to be in range."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from tracetune.ir import symbolic
from tracetune.ir.loop import expr, stmt
from tracetune.ir.loop.expr import Apply, Check, Const, Expr, Index, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.symbolic import Atom, Axis, Compound, Dim, SymInt

# Sizes that are known not to be negative at some place.
Facts: TypeAlias = tuple[Dim, ...]

# Pairs of facts are tried too, which is quadratic, so the latest ones alone take part.
_PAIRED_FACTS = 6


def with_bounds_checks(kernel: Kernel) -> Kernel:
    """A kernel that fails where `kernel` would leave a buffer; `kernel` itself if it never can."""
    facts = tuple(need.right - need.left for need in kernel.requirements)
    facts += tuple(need.left - need.right for need in kernel.requirements if need.relation == "==")
    checker = _Checker(kernel.name)
    stages = tuple(checker.stage(stage, facts) for stage in kernel.stages)
    return replace(kernel, stages=stages) if checker.changed else kernel


def size_of(node: Expr) -> Dim | None:
    """The symbolic integer that `node` is, if it is one."""
    if isinstance(node, Index):
        return node.value
    return int(node.value) if isinstance(node, Const) and node.dtype == "int64" else None


def facts_from(condition: Expr, holds: bool = True) -> Facts:
    """What follows about sizes and indices if `condition` holds, or if it does not."""
    facts: list[Dim] = []
    pending, seen = [(condition, holds)], set()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        match entry:
            case Apply("not", (operand,)), holds:
                pending.append((operand, not holds))
            case (Apply("and", operands), True) | (Apply("or", operands), False):
                pending += [(operand, entry[1]) for operand in operands]
            case (Apply("guard", (first, second, Const(0))), True) | (Check(first, second), True):
                pending += [(first, True), (second, True)]
            case Apply("guard", (first, Const(1), second)), False:
                pending += [(first, False), (second, False)]
            case Apply(op, (first, second)), holds if op in expr.COMPARISONS:
                left, right = size_of(first), size_of(second)
                if left is not None and right is not None:
                    facts += _compared(op, right - left, holds)
    return tuple(facts)


def proves(facts: Facts, margin: Dim) -> bool:
    """Whether `margin` is never negative."""
    pairs = (a + b for a, b in itertools.combinations(facts[-_PAIRED_FACTS:], 2))
    return any(symbolic.at_most(fact, margin) for fact in itertools.chain([0], facts, pairs))


def conditions_for(access: Load, facts: Facts) -> list[Expr]:
    """What is left to check for `access` to be in range."""
    conditions = []
    for index, extent in zip(access.indices, access.buffer.shape, strict=True):
        if isinstance(index, Expr):
            conditions += [expr.apply("le", 0, index), expr.apply("lt", index, extent)]
            continue
        if not proves(facts, index):
            conditions.append(expr.apply("le", 0, index))
        # `i % n < n` is taken for granted by the prover, and is false for an empty buffer.
        if not _is_below(facts, index, extent) or (_wraps(index) and not proves(facts, extent - 1)):
            conditions.append(expr.apply("lt", index, extent))
    return conditions


def _is_below(facts: Facts, index: Dim, extent: Dim) -> bool:
    if proves(facts, extent - 1 - index):
        return True
    # The prover gives up on a symbolic divisor, as in the `f // m` of a loop over `n * m`.
    if not (isinstance(index, Compound) and index.op == "//"):
        return False
    dividend, divisor = index.operands
    # Zero divides like one, so it must be ruled out.
    positive = all(proves(facts, factor - 1) for factor in _factors(divisor))
    return positive and _is_below(facts, dividend, extent * divisor)


def _compared(op: str, difference: Dim, holds: bool) -> list[Dim]:
    if op in ("lt", "le"):
        margin = difference - (op == "lt")
        return [margin if holds else -margin - 1]
    if holds == (op == "eq"):
        return [difference, -difference]
    return [side - 1 for side in (difference, -difference) if symbolic.at_most(0, side)]


def atoms_in(*dims: Dim) -> Iterator[Atom]:
    """Every symbol, quotient, remainder, minimum and maximum as often as it occurs, inner ones first."""
    for atom in (atom for dim in dims for monomial in symbolic.terms_of(dim) for atom in monomial):
        yield from atoms_in(*atom.operands) if isinstance(atom, Compound) else ()
        yield atom


def _wraps(index: Dim) -> bool:
    compounds = (atom for atom in atoms_in(index) if isinstance(atom, Compound))
    return any(atom.op == "%" and isinstance(atom.operands[1], SymInt) for atom in compounds)


def _inside(axes: Iterable[Axis]) -> Iterator[Dim]:
    """A loop whose body runs has an extent of at least one, and so has each factor of it."""
    for axis in axes:
        yield from (factor - 1 for factor in _factors(axis.extent) if symbolic.interval(factor)[0] == 0)


def _factors(size: Dim) -> tuple[Dim, ...]:
    """The factors of a product but for a positive constant, or else the size itself."""
    match list(symbolic.terms_of(size).items()):
        case [(atoms, scale)] if scale > 0:
            return atoms
    return (size,)


class _Checker:
    def __init__(self, kernel_name: str) -> None:
        self.kernel_name = kernel_name
        self.changed = False

    def stage(self, stage: Stage | LoopStage, facts: Facts) -> Stage | LoopStage:
        if isinstance(stage, LoopStage):
            return replace(stage, body=self.body(stage.body, facts))
        facts = (*_inside(stage.axes + stage.reduce_axes), *facts)
        return replace(stage, values=self.values(stage.values, facts))

    def body(self, body: stmt.Body, facts: Facts) -> stmt.Body:
        return tuple(self.statement(statement, facts) for statement in body)

    def statement(self, statement: stmt.Stmt, facts: Facts) -> stmt.Stmt:
        match statement:
            case stmt.Store(target, value):
                value, *moving = self.values((value, *target.children), facts)
                indices = (moving.pop(0) if isinstance(index, Expr) else index for index in target.indices)
                store = stmt.Store(Load(target.buffer, tuple(indices)), value)
                if (in_range := self.in_range(store.target, facts)) is None:
                    return store
                return stmt.If(Check(in_range, expr.as_expr(True), self.message(target)), (store,))
            case stmt.For(axis, inner, kind):
                return stmt.For(axis, self.body(inner, (*_inside([axis]), *facts)), kind)
            case stmt.While(condition, inner):
                return stmt.While(self.values((condition,), facts)[0], self.body(inner, facts))
            case stmt.If(condition, inner, otherwise):
                return stmt.If(
                    self.values((condition,), facts)[0],
                    self.body(inner, facts + facts_from(condition)),
                    self.body(otherwise, facts + facts_from(condition, holds=False)),
                )
            case stmt.Let(symbol, value, inner):
                value = self.values((value,), facts)[0]
                if symbol.low >= 0:
                    self.changed = True
                    value = Check(value >= 0, value, f"{self.kernel_name}: {symbol.name} is negative")
                return stmt.Let(symbol, value, self.body(inner, facts))
            case stmt.Allocate(buffer, inner):
                return stmt.Allocate(buffer, self.body(inner, facts))
        raise TypeError(statement)

    def values(self, roots: tuple[Expr, ...], facts: Facts) -> tuple[Expr, ...]:
        nodes = list(expr.walk(*roots))
        # A shared node can count on what holds on every path to it.
        known: dict[Expr, Facts] = dict.fromkeys(roots, facts)
        for node in reversed(nodes):
            for position, child in enumerate(node.children):
                here = known[node]
                if position and isinstance(node, Apply) and node.op == "guard":
                    here = here + facts_from(node.operands[0], holds=position == 1)
                known[child] = (
                    tuple(fact for fact in known[child] if fact in here) if child in known else here
                )
        originals = iter(nodes)

        def checked(node: Expr) -> Expr:
            here = known[next(originals)]
            if not isinstance(node, Load) or (in_range := self.in_range(node, here)) is None:
                return node
            return Check(in_range, expr.apply("guard", in_range, node, 0), self.message(node))

        return expr.rewrite(roots, checked)

    def in_range(self, access: Load, facts: Facts) -> Expr | None:
        conditions = conditions_for(access, facts)
        self.changed |= bool(conditions)
        return functools.reduce(operator.and_, conditions) if conditions else None

    def message(self, access: Load) -> str:
        return f"{self.kernel_name}: an index of {access.buffer.name} is out of range"
