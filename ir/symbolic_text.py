"""Symbolic integers as text."""

from __future__ import annotations

from collections.abc import Callable

from tracetune.ir.symbolic import Compound, Dim, Sum, Symbol, SymInt


def dim_text(x: Dim, name: Callable[[Symbol], str] = lambda symbol: symbol.name) -> str:
    """`x` as a Python expression. The text depends on the names alone, not on how `x` was made."""
    if isinstance(x, Symbol):
        return name(x)
    if isinstance(x, Compound):
        if x.op in ("min", "max"):
            return f"{x.op}({', '.join(sorted(dim_text(operand, name) for operand in x.operands))})"
        return f" {x.op} ".join(_factor(operand, name) for operand in x.operands)
    if not isinstance(x, SymInt):
        return str(x)
    parts = []
    for monomial, coefficient in x.terms.items():
        factors = sorted(_factor(atom, name) for atom in monomial)
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        parts.append((not monomial, coefficient < 0, " * ".join(factors)))
    text = "".join(f" {'-' if negative else '+'} {part}" for _, negative, part in sorted(parts))
    return text[3:] if text[1] == "+" else "-" + text[3:]


def _factor(x: Dim, name: Callable[[Symbol], str]) -> str:
    loose = isinstance(x, Sum) or (isinstance(x, Compound) and x.op in ("//", "%"))
    return f"({dim_text(x, name)})" if loose else dim_text(x, name)
