"""Which names the statements of a block assign to, read off the syntax alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

_COMPOUND = (ast.For, ast.While, ast.If, ast.With)


class Writes:
    def __init__(self, block: Sequence[ast.stmt]) -> None:
        self._last: dict[str, int] = {}
        self._last_in_block: dict[str, int] = {}
        for position, node in enumerate(block):
            for name in assigned(node):
                self._last[name] = position
                if isinstance(node, _COMPOUND):
                    self._last_in_block[name] = position

    def last(self, name: str) -> int:
        return self._last.get(name, -1)

    def from_on(self, name: str, position: int) -> bool:
        """Whether the statement at `position`, or a later one, assigns to `name` or its elements."""
        return self.last(name) >= position

    def in_a_later_block(self, name: str, position: int) -> bool:
        return self._last_in_block.get(name, -1) > position


def assigned(node: ast.stmt, elements: bool = True, variables: bool = True) -> Iterator[str]:
    """The buffers whose `elements`, and the `variables`, that `node` or a statement in it assigns."""
    match node:
        case ast.Assign(targets):
            places = [place for t in targets for place in (t.elts if isinstance(t, ast.Tuple) else [t])]
        case ast.AugAssign(target) | ast.AnnAssign(target, _, ast.expr()):
            places = [target]
        case ast.For() | ast.While() | ast.If() | ast.With():
            for inner in [*node.body, *getattr(node, "orelse", [])]:
                yield from assigned(inner, elements, variables)
            return
        case _:
            return
    for place in places:
        match place:
            case ast.Name(name) if variables:
                yield name
            case ast.Subscript(ast.Name(name)) if elements:
                yield name


def assigned_in_both_branches(node: ast.If) -> list[str]:
    def always(block: list[ast.stmt]) -> list[str]:
        names: list[str] = []
        for inner in block:
            if isinstance(inner, ast.If):
                names += assigned_in_both_branches(inner)
            elif isinstance(inner, ast.Assign):
                names += assigned(inner, elements=False)
        return names

    others = set(always(node.orelse))
    return [name for name in always(node.body) if name in others]
