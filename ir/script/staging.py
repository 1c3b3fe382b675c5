"""Turning plain loops into stages, where that provably computes the same.

Every store becomes an assignment with loops of its own, a variable becomes a buffer with an element
for each iteration, and each assignment then makes a new version of a whole buffer.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.loop import expr, stmt
from tracetune.ir.loop.define import live_stages, standard_reducer
from tracetune.ir.loop.expr import Apply, Buffer, Const, Expr, Index, Load
from tracetune.ir.loop.kernel import LoopStage, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.script import bounds
from tracetune.ir.script.covering import Covering, covering, simplified
from tracetune.ir.symbolic import Axis, Dim, Symbol

_REDUCTIONS = {"add": "sum", "sub": "sum", "mul": "product", "min": "min", "max": "max"}
# In nodes of an expression. A variable that is not copied takes an element for each iteration.
_MAX_COPIED_UPDATE = 32
_MAX_COPIED_VARIABLE = 256


class _Irregular(Exception):
    """The loops must run as written."""


@dataclass(frozen=True, eq=False)
class _Assignment:
    loops: tuple[Axis, ...]
    conditions: tuple[Expr, ...]
    target: Load
    value: Expr
    cover: Covering


def stages_of(body: stmt.Body, names: UniqueNames) -> Sequence[Stage | LoopStage]:
    """Stages that write what `body` writes, or one `LoopStage` that runs it."""
    statements = list(stmt.walk(body))
    local = {statement.buffer for statement in statements if isinstance(statement, stmt.Allocate)}
    stored = (statement.target.buffer for statement in statements if isinstance(statement, stmt.Store))
    outputs = tuple(buffer for buffer in dict.fromkeys(stored) if buffer not in local)
    if not outputs:
        if any(isinstance(statement, stmt.If) for statement in statements):
            raise IRError("these statements write no buffer; put a check into the loops that it protects")
        return []
    try:
        flattener = _Flattener()
        assignments = list(flattener.body(body, (), ()))
        _check_independent(assignments)
        return _Versions(assignments, flattener.variables, outputs, names).stages()
    except _Irregular:
        return [LoopStage(outputs[0].name, outputs, body)]


class _Flattener:
    def __init__(self) -> None:
        self.widened: dict[Buffer, tuple[Buffer, tuple[Axis, ...]]] = {}
        self.variables: set[Buffer] = set()

    def body(
        self, body: stmt.Body, loops: tuple[Axis, ...], conditions: tuple[Expr, ...]
    ) -> Iterator[_Assignment]:
        for statement in body:
            match _as_store(statement) or statement:
                case stmt.Store(target, value):
                    yield self.assignment(loops, conditions, *expr.rewrite((target, value), self.widen))
                case stmt.For(axis, inner) if symbolic.symbols_of(axis.extent).isdisjoint(loops):
                    yield from self.body(inner, (*loops, axis), conditions)
                case stmt.Allocate(buffer, inner):
                    wide = Buffer(
                        buffer.name, (*(loop.extent for loop in loops), *buffer.shape), buffer.dtype
                    )
                    self.widened[buffer] = wide, loops
                    self.variables.update([wide] if buffer.rank == 0 else [])
                    yield from self.body(inner, loops, conditions)
                case stmt.If(condition, then, otherwise) if then or otherwise:
                    (condition,) = expr.rewrite([condition], self.widen)
                    inside = [
                        *self.body(then, loops, (*conditions, condition)),
                        *self.body(otherwise, loops, (*conditions, ~condition)),
                    ]
                    # Each assignment tests the condition again, so none may change it for another.
                    tested = {load.buffer for load in expr.loads_in(condition)}
                    alone = len(inside) == 1 and inside[0].loops == loops
                    if not alone and any(assignment.target.buffer in tested for assignment in inside):
                        raise _Irregular
                    yield from inside
                case _:
                    raise _Irregular

    def widen(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in self.widened:
            wide, loops = self.widened[node.buffer]
            return Load(wide, loops + node.indices)
        return node

    def assignment(self, loops: tuple[Axis, ...], conditions: tuple[Expr, ...], *sides: Expr) -> _Assignment:
        target, value = sides
        assert isinstance(target, Load)
        facts = tuple(fact for condition in conditions for fact in bounds.facts_from(condition))
        if (cover := covering(loops, _static(target), target.buffer.shape, facts)) is None:
            raise _Irregular
        return _Assignment(loops, conditions, target, value, cover)


def _static(access: Load) -> list[Dim]:
    if access.children:
        raise _Irregular
    return [index for index in access.indices if not isinstance(index, Expr)]


def _as_store(statement: stmt.Stmt) -> stmt.Store | None:
    """A store, or branches that all store to one place as one store."""
    match statement:
        case stmt.Store():
            return statement
        case stmt.If(condition, [then], [otherwise]):
            first, second = _as_store(then), _as_store(otherwise)
            if first and second and _same_place(first.target, second.target):
                return stmt.Store(first.target, expr.apply("guard", condition, first.value, second.value))
    return None


def _same_place(node: Expr, target: Load) -> bool:
    return isinstance(node, Load) and node.buffer is target.buffer and node.indices == target.indices


def _check_independent(assignments: list[_Assignment]) -> None:
    """Assignments can have a loop each if its iterations share no element that one of them writes."""
    accesses: dict[tuple[Axis, Buffer], list[tuple[_Assignment, Load]]] = defaultdict(list)
    writers: dict[tuple[Axis, Buffer], _Assignment] = {}
    for assignment in assignments:
        for access in expr.loads_in(assignment.target, assignment.value, *assignment.conditions):
            for loop in assignment.loops:
                accesses[loop, access.buffer].append((assignment, access))
                writers.setdefault((loop, assignment.target.buffer), assignment)
    for (loop, buffer), writer in writers.items():
        if loop.extent == 1 or all(assignment is writer for assignment, _ in accesses[loop, buffer]):
            continue
        for _, access in accesses[loop, buffer]:
            element: dict[Symbol, Dim] = dict(zip(writer.cover.axes, _static(access), strict=True))
            if simplified(writer.cover.position[loop], element) != loop:
                raise _Irregular


class _Versions:
    def __init__(
        self,
        assignments: list[_Assignment],
        variables: set[Buffer],
        outputs: Sequence[Buffer],
        names: UniqueNames,
    ) -> None:
        self.variables = variables
        self.outputs = outputs
        self.names = names
        self.written = {assignment.target.buffer for assignment in assignments}
        self.current: dict[Buffer, Stage] = {}
        self.made: list[Stage] = []
        self.of_variables: set[Buffer] = set()
        self.final = {a.target.buffer: a for a in assignments if a.target.buffer in outputs}
        for assignment in assignments:
            self.assign(assignment)

    def assign(self, assignment: _Assignment) -> None:
        target, cover = assignment.target, assignment.cover
        buffer, value = target.buffer, assignment.value
        final = self.final.get(buffer) is assignment
        op, term = _accumulation(assignment) if cover.reduce_axes else (None, value)
        own = [load for load in expr.loads_in(term, *assignment.conditions) if load.buffer is buffer]
        if (op and own) or not all(_same_place(load, target) for load in own):
            raise _Irregular
        reducer = standard_reducer(_REDUCTIONS[op], buffer.dtype) if op else None
        # An element that nothing has written yet may hold anything.
        unchanged = target if buffer in self.current else expr.const(0, buffer.dtype)
        for condition in reversed(assignment.conditions):
            term = expr.apply("guard", condition, term, reducer.identities[0] if reducer else unchanged)
        term = self.resolved(_moved(term, cover.position), buffer)
        if op is None or reducer is None:
            return self.add(buffer, final, cover.axes, term)
        start = self.resolved(buffer[cover.axes], buffer)
        complete = op != "sub" and isinstance(start, Const) and start.value == reducer.identities[0].value
        self.add(buffer, final and complete, cover.axes, term, reduce_axes=cover.reduce_axes, reducer=reducer)
        if not complete:
            self.add(buffer, final, cover.axes, expr.apply(op, start, self.made[-1].outputs[0][cover.axes]))
        return None

    def add(
        self, buffer: Buffer, final: bool, axes: tuple[Axis, ...], value: Expr, **reduction: object
    ) -> None:
        output = buffer if final else replace(buffer, name=self.names.fresh(buffer.name.rstrip("'")))
        self.current[buffer] = stage = replace(Stage(output.name, (output,), axes, (value,)), **reduction)  # type: ignore[arg-type]
        self.made.append(stage)
        self.of_variables.update([output] if buffer in self.variables else [])

    def resolved(self, root: Expr, target: Buffer) -> Expr:
        """`root` reading the latest versions, or their values where those are cheap or used once."""
        copies: dict[tuple[Buffer, tuple[Dim | Expr, ...]], Expr] = {}

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.buffer not in self.written:
                return node
            if (version := self.current.get(node.buffer)) is None:
                raise IRError(f"this reads {node.buffer.name} before anything writes it")
            if version.reducer or not self.is_copied(version, node.buffer, target):
                return Load(version.outputs[0], node.indices)
            if (key := (node.buffer, node.indices)) not in copies:
                copies[key] = _moved(version.values[0], dict(zip(version.axes, _static(node), strict=True)))
            return copies[key]

        return expr.rewrite([root], rule)[0]

    def is_copied(self, version: Stage, buffer: Buffer, target: Buffer) -> bool:
        """Each update copies the one before it, so a long run of them is cut to keep the work linear."""
        limit = _MAX_COPIED_VARIABLE if buffer in self.variables else _MAX_COPIED_UPDATE * (buffer is target)
        return next(itertools.islice(expr.walk(*version.values), limit, None), None) is None

    def stages(self) -> list[Stage]:
        live = [stage for stage in live_stages(self.made, self.outputs) if isinstance(stage, Stage)]
        readers = Counter(buffer for stage in live for buffer in stage.reads)
        sums = {
            s.outputs[0]: s for s in live if s.outputs[0] in self.of_variables and readers[s.outputs[0]] == 1
        }
        done: list[Stage] = []
        for stage in live:
            for buffer in stage.reads if stage.reducer is None else ():
                if buffer in sums and (pair := _aligned(sums[buffer], stage)):
                    done.append(pair[0])
                    stage = pair[1]
            done.append(stage)
        return [s.substitute({}, {}) for s in live_stages(done, self.outputs) if isinstance(s, Stage)]


def _aligned(reduction: Stage, reader: Stage) -> tuple[Stage, Stage] | None:
    """A variable's reduction over the axes of its one reader, and that reader. A mere copy goes."""
    loads = [load for load in reader.loads if load.buffer is reduction.outputs[0]]
    indices = _static(loads[0])
    spanned = symbolic.symbols_of(*indices)
    if len({load.indices for load in loads}) > 1 or any(
        a not in spanned and a.extent != 1 for a in reader.axes
    ):
        return None
    value = _moved(reduction.values[0], dict(zip(reduction.axes, indices, strict=True)))
    output = replace(loads[0].buffer, shape=reader.outputs[0].shape)
    moved = replace(reduction, outputs=(output,), axes=reader.axes, values=(value,))
    if reader.values[0] in loads:
        return moved, replace(moved, name=reader.name, outputs=reader.outputs)

    def redirect(node: Expr) -> Expr:
        return output[reader.axes] if node in loads else node

    return moved, replace(reader, values=expr.rewrite(reader.values, redirect))


def _accumulation(assignment: _Assignment) -> tuple[str, Expr]:
    """The operation and the term of `x = x + a`, `x = max(a, x)`, `x = x + a - b` and the like."""
    target, node = assignment.target, assignment.value
    steps: list[tuple[str, Expr]] = []
    while not _same_place(node, target):
        if not isinstance(node, Apply) or node.op not in _REDUCTIONS:
            raise _Irregular
        op = node.op
        node, term = (
            node.operands[::-1] if op != "sub" and _same_place(node.operands[1], target) else node.operands
        )
        steps.append((op, term))
    if not steps or len({_REDUCTIONS[op] for op, _ in steps}) > 1:
        raise _Irregular
    first, total = steps.pop()
    for op, term in reversed(steps):
        total = expr.apply(op if first != "sub" else "add" if op == "sub" else "sub", total, term)
    return first, total


def _moved(root: Expr, position: Mapping[Symbol, Dim]) -> Expr:
    """`root` at another position, without the conditions that hold there anyway."""

    def rule(node: Expr) -> Expr:
        match node:
            case Load(buffer, indices):
                return Load(
                    buffer, tuple(i if isinstance(i, Expr) else simplified(i, position) for i in indices)
                )
            case Index(value):
                return expr.as_expr(simplified(value, position))
            case Apply("lt" | "le") if facts := bounds.facts_from(node):
                return expr.as_expr(True) if bounds.proves((), facts[0]) else node
            case Apply("and", (Const(True), other) | (other, Const(True))) if node.dtype == "bool":
                return other
            case Apply("guard", (Const(holds), then, otherwise)):
                return then if holds else otherwise
            case Apply("guard", (_, Const(first) as then, Const(second))) if repr(first) == repr(second):
                return then
        return node

    return expr.rewrite([root], rule)[0]
