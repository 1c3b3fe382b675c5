"""Reading a script. The text goes through `ast.parse` and is never executed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tracetune.base.errors import UsageError
from tracetune.ir.graph.builder import caller_of
from tracetune.ir.graph.nodes import Constant, Function, GlobalRef, Module, Value
from tracetune.ir.graph.types import FunctionType
from tracetune.ir.loop.arithmetic import Array
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.script.reading.functions import FunctionReader
from tracetune.ir.script.reading.kernels import read_kernel
from tracetune.ir.script.reading.scope import Scope
from tracetune.ir.script.reading.source import ScriptError, Source, at, called, fail, is_filler
from tracetune.ir.script.reading.values import Global, ValueReader
from tracetune.ir.script.weights import Script

__all__ = ["ScriptError", "parse", "parse_kernel"]


def parse(text: str, weights: Mapping[str, Array] | None = None, origin: str = "script") -> Module:
    """The module that `text` describes. A script of just one kernel gets a `main` that calls it.

    `weights` holds the arrays for `weight("key", type)`; what `show` returns brings its own.
    `origin` names the text in errors.
    """
    reader = _read(text, weights, origin)
    if reader.functions:
        return Module(reader.functions, reader.attrs)
    return Module({"main": caller_of(reader.only_kernel("a function, or exactly one @kernel"))}, reader.attrs)


def parse_kernel(text: str) -> Kernel:
    """The one kernel of a script."""
    return _read(text, None, "script").only_kernel("exactly one @kernel")


def _read(text: str, weights: Mapping[str, Array] | None, origin: str) -> _ModuleReader:
    if not isinstance(text, str):
        raise UsageError(f"a script is a str, not {type(text).__name__}; load_script reads a file")
    own = text.weights if isinstance(text, Script) else {}
    source = Source(text, origin)
    with source.reporting():
        return _ModuleReader(source, {**own, **(weights or {})})


class _ModuleReader:
    def __init__(self, source: Source, weights: Mapping[str, Array]) -> None:
        self.source = source
        self.scope = Scope()
        self.values = ValueReader(self.scope, weights)
        self.attrs: dict[str, Any] = {}
        self.kernels: list[Kernel] = []
        self.numbers: dict[str, float] = {}
        self.definitions: dict[str, ast.FunctionDef] = {}
        self.finished: dict[str, Function] = {}
        self.readers: dict[str, FunctionReader] = {}
        for node in source.statements():
            self.statement(node)
        for name, node in self.definitions.items():
            with at(node):
                self.readers[name] = FunctionReader(node, self.values)
        for name in self.callees_first():
            with at(self.definitions[name]):
                self.finished[name] = self.readers[name].read()
        self.functions: dict[str, Function] = {}
        for name, reader in self.readers.items():
            if (real_name := reader.real_name(name)) in self.functions:
                fail(reader.node, f"there are two functions called {real_name}")
            self.functions[real_name] = self.finished[name]

    def only_kernel(self, wanted: str) -> Kernel:
        if len(self.kernels) != 1:
            raise self.source.error(f"the script must define {wanted}", 1, 0)
        return self.kernels[0]

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) if name in self.scope.names:
                fail(node, f"{name} is already defined")
            case ast.FunctionDef(name, decorator_list=marks) if any(map(_marks_kernel, marks)):
                with at(node):
                    self.kernels.append(read_kernel(node, self.numbers))
                self.scope.names[name] = self.kernels[-1]
            case ast.FunctionDef(name):
                self.definitions[name] = node
                self.scope.names[name] = Global(lambda user: self.reference(name, user))
            case ast.Assign([ast.Name(name)], value):
                term = None if isinstance(value, ast.Name) else self.values.term(value)
                if not isinstance(term, (Constant, int, float)):
                    fail(value, "outside functions a name can stand for a number, const(...) or weight(...)")
                if isinstance(term, Constant):
                    self.scope.names[name] = replace(term, name=name)
                else:
                    self.scope.names[name] = self.numbers[name] = term
            case ast.Expr(ast.Call() as call) if called(call) == "attrs":
                self.attrs |= self.scope.attributes(call)
            case ast.Import() | ast.ImportFrom():
                fail(node, "a script is never run, and needs no imports")
            case _ if not is_filler(node):
                fail(node, "expected a function, a @kernel, a constant or attrs(...)")

    def reference(self, name: str, user: ast.AST) -> Value:
        if name not in self.readers:
            fail(user, "a function can be used only inside a function")
        reader = self.readers[name]
        type = self.finished[name].type if name in self.finished else reader.promise(user)
        assert isinstance(type, FunctionType)
        return GlobalRef(reader.real_name(name), type)

    def callees_first(self) -> Iterator[str]:
        """The functions in an order in which only recursion meets an unread one."""
        seen: set[str] = set()
        stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(self.readers))]
        while stack:
            name, uses = stack[-1]
            callee = next((used for used in uses if used in self.readers and used not in seen), None)
            if callee is not None:
                seen.add(callee)
                stack.append((callee, iter(self.readers[callee].used_names)))
            elif stack.pop() and name is not None:
                yield name


def _marks_kernel(decorator: ast.expr) -> bool:
    return called(decorator) == "kernel" or (isinstance(decorator, ast.Name) and decorator.id == "kernel")
