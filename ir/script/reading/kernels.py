"""Reading a function that is marked `@kernel`."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph import relations
from tracetune.ir.graph.types import TensorType
from tracetune.ir.loop import expr, stmt
from tracetune.ir.loop.define import standard_reducer
from tracetune.ir.loop.expr import Buffer, Const, Expr, Placeholder
from tracetune.ir.loop.kernel import Kernel, LoopStage, Reducer, Requirement, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.script.bounds import with_bounds_checks
from tracetune.ir.script.reading import source
from tracetune.ir.script.reading.expressions import COMPARISONS, Retype
from tracetune.ir.script.reading.scope import Scope, is_size, symbol_kind
from tracetune.ir.script.reading.source import at, called, elements, fail, is_filler, name_of
from tracetune.ir.script.reading.statements import REDUCER_KINDS, Frame, StatementReader
from tracetune.ir.script.reading.writes import Writes, assigned, assigned_in_both_branches
from tracetune.ir.script.staging import stages_of
from tracetune.ir.symbolic import Axis, Symbol


def read_kernel(node: ast.FunctionDef, numbers: Mapping[str, float]) -> Kernel:
    """`numbers` are those that the script has named."""
    marks = source.decorators(node, "kernel", "attrs")
    dtypes: dict[ast.AST, DType] = {}
    reader = _KernelReader(node, numbers, dtypes)
    options = reader.scope.attributes(marks["kernel"])
    unchecked = options.pop("unchecked", False)
    if options or not isinstance(unchecked, bool):
        fail(marks["kernel"], "expected @kernel or @kernel(unchecked=True)")
    attrs, kernel = reader.scope.attributes(marks.get("attrs")), None
    while kernel is None:
        try:
            kernel = reader.read(attrs)
        except Retype:
            reader = _KernelReader(node, numbers, dtypes)
    with at(node):
        return kernel if unchecked else with_bounds_checks(kernel)


class _KernelReader:
    def __init__(
        self, node: ast.FunctionDef, numbers: Mapping[str, float], dtypes: dict[ast.AST, DType]
    ) -> None:
        self.node = node
        self.scope = Scope()
        self.scope.names.update(numbers)
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        self.symbols = self.signature()
        self.body = [statement for statement in node.body if not is_filler(statement)]
        self.writes = Writes(self.body)
        self.statements = StatementReader(self.scope, Frame(self.writes), self.inputs, self.symbols)
        self.statements.dtypes = dtypes
        self.values = self.statements.expressions
        self.reducers: dict[str, Reducer] = {}
        self.requirements: list[Requirement] = []
        self.stage_names = UniqueNames(self.scope.names)

    def signature(self) -> tuple[Symbol, ...]:
        params = source.parameters(self.node)
        if self.node.returns and not isinstance(self.node.returns, ast.Constant):
            fail(self.node.returns, "a kernel returns nothing; its results are parameters, Out[...]")
        kinds = {param.arg: symbol_kind(param.annotation) for param in params}
        declared = [Symbol(name, signed=signed) for name, signed in kinds.items() if signed is not None]
        self.scope.names.update({symbol.name: symbol for symbol in declared})
        with self.scope.binding() as types:
            for param in params:
                if kinds[param.arg] is None:
                    types.append(self.buffer(param))
        if not self.outputs:
            fail(self.node, "a kernel needs a result: a parameter such as `out: Out[float32[n]]`")
        shapes = (TensorType(buffer.shape) for buffer in self.inputs + self.outputs)
        return tuple(dict.fromkeys([*declared, *relations.bare_symbols(*shapes)]))

    def buffer(self, param: ast.arg) -> TensorType:
        annotation, role = param.annotation, ""
        match annotation:
            case ast.Subscript(ast.Name(name), inner) if name in ("Out", "Weight"):
                annotation, role = inner, name
        type = self.scope.type(annotation) if annotation else None
        if not isinstance(type, TensorType) or type.shape is None or type.dtype is None:
            fail(param, f"{param.arg} must be a Size, or a tensor with dtype and sizes such as float32[n, 4]")
        if param.arg in self.scope.names:
            fail(param, f"{param.arg} is already the name of a size")
        self.scope.names[param.arg] = buffer = Buffer(param.arg, type.shape, type.dtype, role == "Weight")
        (self.outputs if role == "Out" else self.inputs).append(buffer)
        return type

    def read(self, attrs: dict[str, Any]) -> Kernel:
        stages: list[Stage | LoopStage] = []
        ready = set(self.inputs)
        for run in self.runs():
            for stage in self.stages(run):
                if early := [buffer.name for buffer in stage.reads if buffer not in ready]:
                    fail(self.body[run[0]], f"this reads {early[0]} before anything writes it")
                if again := [buffer.name for buffer in stage.outputs if buffer in ready]:
                    fail(self.body[run[0]], f"{again[0]} is already written")
                ready.update(stage.outputs)
                stages.append(stage)
        if missing := [buffer.name for buffer in self.outputs if buffer not in ready]:
            fail(self.node, f"nothing writes the result {missing[0]}")
        parts = tuple(self.inputs), tuple(self.outputs), self.symbols, tuple(stages)
        return Kernel(self.node.name, *parts, tuple(self.requirements), attrs)

    def runs(self) -> list[range]:
        """The body in the shortest runs of statements such that each buffer is written in one run."""
        lasting = {param.arg for param in source.parameters(self.node)}
        for node in self.body:
            if isinstance(node, ast.If):
                lasting.update(assigned_in_both_branches(node))
            elif isinstance(node, ast.AnnAssign):
                lasting.add(name_of(node.target))
            elif isinstance(node, ast.Assign):
                lasting.update(assigned(node))
        runs, start, end = [], 0, 0
        for position, node in enumerate(self.body):
            end = max(
                [end, position, *(self.writes.last(name) for name in assigned(node) if name in lasting)]
            )
            if end == position:
                runs.append(range(start, end + 1))
                start = end + 1
        return runs

    def stages(self, run: range) -> Sequence[Stage | LoopStage]:
        before = dict(self.scope.names.maps[0]) if len(run) > 1 else None
        while True:
            try:
                return self.attempt(run)
            except Retype as retype:
                if retype.origin in self.statements.dtypes:
                    raise  # An earlier run made the variable, so the whole kernel is read again.
                self.statements.dtypes[retype.origin] = retype.dtype
                if before is not None:
                    self.scope.names.maps[0] = dict(before)

    def attempt(self, run: range) -> Sequence[Stage | LoopStage]:
        first = self.body[run[0]]
        self.statements.frame = frame = Frame(self.writes)
        if len(run) == 1 and (stage := self.whole_stage(first)):
            return [stage]
        for frame.position in run:
            self.statements.depth = 0
            self.top_level(self.body[frame.position])
        if any(isinstance(item, tuple) for item in frame.items):
            fail(first, "at this level, a Size or an Index with a value needs a `with scope():` around it")
        with at(first):
            return stages_of(tuple(i for i in frame.items if isinstance(i, stmt.Stmt)), self.stage_names)

    def top_level(self, node: ast.stmt) -> None:
        match node:
            case ast.FunctionDef():
                self.reducers[node.name] = self.reducer(node)
            case ast.Assert(ast.Compare(left, [sign], [right]), message) if type(sign) in COMPARISONS:
                op, swapped = COMPARISONS[type(sign)]
                sides = [self.values.value(side) for side in ((right, left) if swapped else (left, right))]
                if op == "ne" or not all(map(is_size, sides)):
                    return self.statements.statement(node)
                text = source.text_of(message) if message else f"{ast.unparse(node.test)} does not hold"
                relation: Literal["==", "<="] = "==" if op == "eq" else "<="
                self.requirements.append(Requirement(sides[0] + (op == "lt"), relation, sides[1], text))
            case _:
                self.statements.statement(node)
        return None

    def reducer(self, node: ast.FunctionDef) -> Reducer:
        mark = source.decorators(node, "reducer").get("reducer")
        params = source.parameters(node)
        if mark is None or not mark.args or len(params) != 2 * len(mark.args):
            fail(node, "expected @reducer(identity, ...) on a function of two operands for each identity")
        identities = [expr.as_expr(self.values.value(part)) for part in mark.args]
        constants = tuple(identity for identity in identities if isinstance(identity, Const))
        if len(constants) < len(identities):
            fail(mark, "an identity must be a constant, such as float32(0)")
        operands = tuple(Placeholder(p.arg, i.dtype) for p, i in zip(params, constants * 2, strict=True))
        *temporaries, last = node.body
        outer, self.scope.names = self.scope.names, Scope().names
        self.scope.names.update({operand.name: operand for operand in operands})
        if not self.temporaries(temporaries) or not isinstance(last, ast.Return) or last.value is None:
            fail(node, "a reducer names expressions, and then returns one for each identity")
        results = self.typed(last, elements(last.value), constants)
        self.scope.names = outer
        return Reducer(node.name, constants, operands[: len(constants)], operands[len(constants) :], results)

    def temporaries(self, nodes: Sequence[ast.stmt]) -> bool:
        """Reads `nodes` if they all just name expressions."""
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if name not in self.scope.names:
                    self.scope.names[name] = self.values.value(value)
                    self.values.reads(self.scope.names[name])
                case _ if not is_filler(node):
                    return False
        return True

    def typed(self, node: ast.AST, parts: Sequence[ast.expr], like: Sequence[Any]) -> tuple[Expr, ...]:
        if len(parts) != len(like):
            fail(node, f"expected {len(like)} values, not {len(parts)}")
        pairs = zip(parts, like, strict=True)
        return tuple(self.values.typed(part, self.values.value(part), other.dtype) for part, other in pairs)

    def whole_stage(self, node: ast.stmt) -> Stage | LoopStage | None:
        """The stage that `node` spells out, as the printer would. Other loops go through `stages_of`."""
        match node:
            case ast.With([ast.withitem(ast.Call(ast.Name("as_written"), results, []), None)], body):
                written = list(dict.fromkeys(assigned(node, variables=False)))
                names = [name_of(result) for result in results] or [
                    n for n in written if n in self.scope.names
                ]
                outputs = tuple(self.scope.names.get(name) for name in names)
                loops = self.statements.block(body)
                stored = {s.target.buffer for s in stmt.walk(loops) if isinstance(s, stmt.Store)}
                outside = [b for b in stored if self.scope.names.get(b.name) is b and b not in outputs]
                if outside or not outputs or not all(isinstance(output, Buffer) for output in outputs):
                    fail(node, "as_written(...) lists the buffers that its loops write")
                return LoopStage(names[0], outputs, loops)  # type: ignore[arg-type]
            case ast.For() | ast.Assign([ast.Subscript() | ast.Tuple()]):
                with self.scope.nested(), suppress(_NotAStage):
                    return self.stage(node)
                self.statements.frame.items.clear()
        return None

    def stage(self, node: ast.stmt) -> Stage:
        axes, node = self.loops(node, ("range", "grid", "parallel"))
        reduces = isinstance(node, ast.For)
        reduce_axes, node = self.loops(node, ("reduction",))
        if not isinstance(node, ast.Assign) or len(node.targets) > 1:
            raise _NotAStage
        places = elements(node.targets[0])
        targets = [self.values.access(place) for place in places if isinstance(place, ast.Subscript)]
        outputs = tuple(target.buffer for target in targets)
        whole = tuple(axes), tuple(axis.extent for axis in axes)
        if len(set(outputs) - set(self.inputs)) < len(places):
            raise _NotAStage
        if any((target.indices, target.buffer.shape) != whole for target in targets):
            raise _NotAStage
        terms, reducer = elements(node.value), None
        match node.value:
            case ast.Call(ast.Name(name), [ast.GeneratorExp(term, clauses)], []) if not reduces:
                if any(clause.ifs for clause in clauses):
                    raise _NotAStage
                reduce_axes = [axis for c in clauses for axis in self.statements.axes(c.target, c.iter)]
                terms, reducer = elements(term), self.reducer_for(node.value, name, outputs)
            case ast.Call(ast.Name(name), given, []) if reduces:
                terms, reducer = given, self.reducer_for(node.value, name, outputs)
            case _ if reduces:
                fail(node.value, "expected a reducer applied to its terms, as in sum(x[i, k])")
        values = self.typed(node.value, terms, outputs)
        stage = Stage(outputs[0].name, outputs, tuple(axes), values, tuple(reduce_axes), reducer)
        rectangular = symbolic.symbols_of(*(axis.extent for axis in reduce_axes)) <= set(self.symbols)
        if self.statements.frame.items or not rectangular or set(outputs) & set(stage.reads):
            raise _NotAStage
        return stage

    def loops(self, node: ast.stmt, functions: tuple[str, ...]) -> tuple[list[Axis], ast.stmt]:
        """The axes of a nest of loops, and the one statement in it that does more than name things."""
        axes: list[Axis] = []
        while isinstance(node, ast.For) and called(node.iter) in functions and not node.orelse:
            axes += self.statements.axes(node.target, node.iter)
            if not self.temporaries(node.body[:-1]):
                raise _NotAStage
            node = node.body[-1]
        return axes, node

    def reducer_for(self, node: ast.AST, name: str, outputs: tuple[Buffer, ...]) -> Reducer:
        if name not in self.reducers and name not in REDUCER_KINDS:
            fail(node, f"expected sum, prod, min, max or a function marked @reducer, not {name}")
        with at(node):
            reducer = self.reducers.get(name) or standard_reducer(REDUCER_KINDS[name], outputs[0].dtype)
        dtypes = [identity.dtype for identity in reducer.identities]
        if dtypes != [output.dtype for output in outputs]:
            fail(node, f"{name} gives {', '.join(dtypes)}")
        return reducer


class _NotAStage(Exception):
    pass
