"""From text to a syntax tree, and from a place in the tree to an error that points at the text."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from tracetune.base.errors import Error, IRError

# Of the syntax tree, in which each `elif` and each `+` of a long sum is one level.
MAX_NESTING = 100
_EXCERPT_WIDTH = 100


class ScriptError(IRError):
    """A mistake in a script. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int = 0, column: int = 0) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


class Mistake(Exception):
    """What the readers raise. `Source.reporting` turns it into a `ScriptError`."""

    def __init__(self, node: ast.AST, reason: str) -> None:
        self.node = node
        self.reason = reason


def fail(node: ast.AST, reason: str) -> NoReturn:
    raise Mistake(node, reason)


@contextmanager
def at(node: ast.AST) -> Iterator[None]:
    """Blames `node` for what the IR refuses."""
    try:
        yield
    except Error as error:
        fail(node, str(error))
    except RecursionError:
        fail(node, "this builds a value that is nested too deeply")


class Source:
    def __init__(self, text: str, origin: str) -> None:
        self.origin = origin
        self.lines = re.split("\r\n|\r|\n", text.removeprefix("\ufeff"))
        self.code = textwrap.dedent("\n".join(self.lines))

    def statements(self) -> list[ast.stmt]:
        if (position := self.code.find("\0")) >= 0:
            line = self.code.count("\n", 0, position) + 1
            raise self.error("a script is text, and cannot hold a NUL character", line, 0)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.code)
        except SyntaxError as error:
            raise self.error(error.msg, error.lineno or 1, max((error.offset or 1) - 1, 0)) from None
        except UnicodeError as error:
            raise self.error(str(error), 1, 0) from None
        except (RecursionError, MemoryError):
            longest = max(range(len(self.lines)), key=lambda number: len(self.lines[number]))
            raise self.error(_TOO_DEEP, longest + 1, 0) from None
        _check_nesting(tree)
        return tree.body

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            line, offset = getattr(mistake.node, "lineno", 1), getattr(mistake.node, "col_offset", 0)
            # The syntax tree counts bytes.
            before = self.code.split("\n")[line - 1].encode()[:offset].decode()
            raise self.error(mistake.reason, line, len(before)) from None

    def error(self, reason: str, line: int, offset: int) -> ScriptError:
        line = min(line, len(self.lines))
        text = self.lines[line - 1]
        if text.strip():
            offset += len(text) - len(self.code.split("\n")[line - 1])
        start = max(offset - _EXCERPT_WIDTH // 2, 0) if offset >= _EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in text[start : start + _EXCERPT_WIDTH])
        message = f"{self.origin}, line {line}, column {offset + 1}: {reason}"
        return ScriptError(f"{message}\n    {excerpt}\n    {' ' * (offset - start)}^", line, offset + 1)


_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep; give parts of it names"


def _check_nesting(tree: ast.Module) -> None:
    level: list[ast.AST] = list(tree.body)
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    for node in level:
        if hasattr(node, "lineno"):
            fail(node, _TOO_DEEP)


def called(node: ast.AST) -> str | None:
    """The name that `node` calls, if it is a call of a plain name."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def arguments(call: ast.Call, usage: str, least: int, most: int | None = None) -> list[ast.expr]:
    """The arguments of a call that takes them by position. `most` of -1 is no limit."""
    most = least if most is None else len(call.args) if most < 0 else most
    if call.keywords or not least <= len(call.args) <= most:
        fail(call, f"expected {usage}")
    return call.args


def elements(node: ast.expr) -> Sequence[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def text_of(node: ast.expr) -> str:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        fail(node, "expected a string")
    return node.value


def name_of(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        fail(node, "expected a name")
    return node.id


def is_filler(node: ast.stmt) -> bool:
    """Whether `node` is `pass` or a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def parameters(node: ast.FunctionDef) -> list[ast.arg]:
    takes = node.args
    extras: list[ast.AST | None] = [takes.vararg, takes.kwarg, *takes.defaults, *takes.kw_defaults]
    if extra := next(filter(None, extras), None):
        fail(extra, "parameters have no defaults, and there is no *args or **kwargs")
    found: dict[str, ast.arg] = {}
    for param in [*takes.posonlyargs, *takes.args, *takes.kwonlyargs]:
        if found.setdefault(param.arg, param) is not param:
            fail(param, f"there are two parameters called {param.arg}")
    return list(found.values())


def decorators(node: ast.FunctionDef, *allowed: str) -> dict[str, ast.Call]:
    """The decorators by name. One without parentheses becomes a call without arguments."""
    found = {}
    for decorator in node.decorator_list:
        call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
        name = called(ast.copy_location(call, decorator))
        if name is None or name not in allowed or name in found:
            fail(decorator, f"expected each at most once of {', '.join(f'@{word}' for word in allowed)}")
        found[name] = call
    return found
