"""Giving a kernel the fewest symbols of its own, so that equal work gets an equal key."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.define import free_symbols
from tracetune.ir.loop.kernel import Kernel, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.symbolic import Axis, Compound, Dim, Monomial, Symbol, SymInt


def with_own_symbols(kernel: Kernel) -> tuple[Kernel, tuple[Dim, ...]]:
    """The kernel in fresh symbols, and their values in terms of the old ones.

    Any values of the new symbols that meet the requirements make a valid kernel.
    """
    meanings: dict[Symbol, Dim] = {symbol: symbol for symbol in kernel.symbols}
    names = UniqueNames(symbol.name for symbol in kernel.symbols)
    factors = [[symbol] for symbol in kernel.symbols]
    if kernel.symbols and all(isinstance(stage, Stage) for stage in kernel.stages):
        whole = {dim: Symbol(names.fresh("m")) for dim in _independent_extents(kernel)}
        meanings |= {symbol: dim for dim, symbol in whole.items()}
        kernel = _with_extents(kernel, whole) if whole else kernel
        factors = _inseparable(kernel)
    values: dict[Symbol, Dim] = {}
    sizes: dict[Symbol, Dim] = {}
    for first, *others in factors:
        fresh = Symbol(names.fresh("m") if others else first.name, signed=first.low < 0)
        values |= {first: fresh, **dict.fromkeys(others, 1)}
        sizes[fresh] = symbolic.product(meanings[symbol] for symbol in (first, *others))
    return kernel.substitute(values, sizes), tuple(sizes.values())


def _extents(kernel: Kernel) -> list[Dim]:
    reduce_axes = (axis for stage in kernel.stages if isinstance(stage, Stage) for axis in stage.reduce_axes)
    return [
        *(dim for buffer in kernel.buffers for dim in buffer.shape),
        *(axis.extent for axis in reduce_axes),
    ]


def _other_dims(kernel: Kernel) -> list[Dim]:
    values = (value for stage in kernel.stages if isinstance(stage, Stage) for value in stage.values)
    return [*expr.dims_in(*values), *(side for r in kernel.requirements for side in (r.left, r.right))]


def _independent_extents(kernel: Kernel) -> list[Dim]:
    """Extents such as `(h + 1) // 2`, whose symbols occur nowhere else."""
    extents = list(dict.fromkeys(_extents(kernel)))
    elsewhere = symbolic.symbols_of(*_other_dims(kernel))
    return [
        dim
        for dim in extents
        if isinstance(dim, SymInt)
        and (len(dim.terms) > 1 or any(isinstance(atom, Compound) for atom in next(iter(dim.terms))))
        and dim.symbols.isdisjoint(elsewhere | symbolic.symbols_of(*(x for x in extents if x != dim)))
    ]


def _with_extents(kernel: Kernel, new: Mapping[Dim, Symbol]) -> Kernel:
    buffers = {b: replace(b, shape=tuple(new.get(dim, dim) for dim in b.shape)) for b in kernel.buffers}
    stages = []
    for stage in kernel.stages:
        assert isinstance(stage, Stage)
        axes = {a: Axis(a.name, new.get(a.extent, a.extent)) for a in stage.axes + stage.reduce_axes}
        spatial, reduced = (tuple(axes[axis] for axis in old) for old in (stage.axes, stage.reduce_axes))
        outputs = tuple(buffers[output] for output in stage.outputs)
        values = expr.substitute(stage.values, dict(axes.items()), buffers)
        stages.append(Stage(stage.name, outputs, spatial, values, reduced, stage.reducer))
    inputs, outputs = (tuple(buffers[b] for b in old) for old in (kernel.inputs, kernel.outputs))
    symbols = free_symbols(inputs, stages, kernel.requirements)
    return replace(kernel, inputs=inputs, outputs=outputs, symbols=symbols, stages=tuple(stages))


def _inseparable(kernel: Kernel) -> list[list[Symbol]]:
    """The symbols, grouped into those that only ever occur multiplied with each other."""
    monomials = list(
        dict.fromkeys(m for dim in _extents(kernel) + _other_dims(kernel) for m in _monomials(dim))
    )
    groups: dict[object, list[Symbol]] = defaultdict(list)
    for symbol in kernel.symbols:
        powers = tuple(monomial.count(symbol) for monomial in monomials)
        groups[symbol if symbol.low < 0 else powers].append(symbol)
    return list(groups.values())


def _monomials(dim: Dim) -> Iterator[Monomial]:
    for monomial in symbolic.terms_of(dim):
        yield monomial
        for atom in monomial:
            for operand in atom.operands if isinstance(atom, Compound) else ():
                yield from _monomials(operand)
