"""Whether loops visit each element of a buffer, and which iteration visits which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracetune.ir import symbolic
from tracetune.ir.script.bounds import Facts, atoms_in, proves
from tracetune.ir.symbolic import Axis, Compound, Dim, Symbol


@dataclass(frozen=True)
class Covering:
    """`position` gives each loop's variable from the element (`axes`) and the loops left over."""

    axes: tuple[Axis, ...]
    reduce_axes: tuple[Axis, ...]
    position: Mapping[Symbol, Dim]


def simplified(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` after a substitution, with `i // 8 * 8 + i % 8` made `i` again."""
    return _rejoined(symbolic.substitute(dim, values))


def _rejoined(dim: Dim) -> Dim:
    def inside(atom: Dim) -> Dim:
        if not isinstance(atom, Compound):
            return atom
        return symbolic.apply_compound(atom.op, tuple(map(_rejoined, atom.operands)))

    terms = symbolic.terms_of(dim).items()
    whole = symbolic.total(symbolic.product(map(inside, atoms)) * scale for atoms, scale in terms)
    return symbolic.flat_index([whole], [1])


def covering(
    loops: Sequence[Axis], indices: Sequence[Dim], shape: Sequence[Dim], facts: Facts
) -> Covering | None:
    """How `loops` cover `shape` through `indices`: reordered, reversed, split, fused, or both.

    Loops may overshoot the shape where `facts` say that a condition stops them.
    """
    names = (index.name if isinstance(index, Axis) else f"i{n}" for n, index in enumerate(indices))
    axes = tuple(map(Axis, names, shape))
    for unfuse in (True, False):
        parts, whole = _unfused(loops, indices) if unfuse else (list(loops), {})
        split = [simplified(index, whole) for index in indices]
        known = tuple(simplified(fact, whole) for fact in facts)
        if unfuse:
            digits = _digits(parts, list(zip(split, shape, axes, strict=True)), known)
        else:
            flat = (
                symbolic.flat_index(split, shape),
                symbolic.product(shape),
                symbolic.flat_index(axes, shape),
            )
            in_range = tuple(split) == symbolic.unflatten(flat[0], shape)
            digits = _digits(parts, [flat], known) if in_range else None
        if digits is not None:
            digits |= {part: 0 for part in parts if part.extent == 1}
            left_over = {
                part: Axis(part.name, symbolic.maximum(part.extent, 0))
                for part in parts
                if part not in digits
            }
            digits.update(left_over.items())
            position = {loop: simplified(whole.get(loop, loop), digits) for loop in loops}
            return Covering(axes, tuple(left_over.values()), dict(position.items()))
    return None


def _unfused(loops: Sequence[Axis], indices: Sequence[Dim]) -> tuple[list[Axis], dict[Symbol, Dim]]:
    """Takes each loop that is used as `f // n` or `f % n` apart: the loops now, and the old ones by them."""
    parts, whole = list(loops), dict[Symbol, Dim]({loop: loop for loop in loops})
    while True:
        atoms = atoms_in(*(simplified(index, whole) for index in indices))
        for atom in (atom for atom in atoms if isinstance(atom, Compound)):
            fused, inner = atom.operands[:2]
            if atom.op in ("//", "%") and isinstance(fused, Axis) and fused in parts:
                outer = fused.extent // inner
                if outer * inner == fused.extent and symbolic.symbols_of(inner).isdisjoint(parts):
                    high, low = Axis(fused.name, outer), Axis(fused.name, inner)
                    parts[parts.index(fused) : parts.index(fused) + 1] = high, low
                    whole = {k: symbolic.substitute(v, {fused: high * inner + low}) for k, v in whole.items()}
                    break
        else:
            return parts, whole
        if len(parts) > len(loops) + 2 * len(indices):
            return parts, whole


def _digits(loops: list[Axis], numbers: list[tuple[Dim, Dim, Dim]], facts: Facts) -> dict[Symbol, Dim] | None:
    """Reads each index as a number with loops for digits. Entries are the index, its extent and its value."""
    digits: dict[Symbol, Dim] = {}
    for index, extent, value in numbers:
        used = [loop for loop in loops if loop in symbolic.symbols_of(index)]
        if any(loop in digits for loop in used):
            return None
        rest = symbolic.substitute(index, {loop: 0 for loop in used if loop.extent == 1})
        used = [loop for loop in used if loop.extent != 1]
        weight: Dim = 1
        while used:
            strides = {loop: parts[0] for loop in used if (parts := symbolic.linear(rest, loop))}
            loop = next((loop for loop, stride in strides.items() if stride in (weight, -weight)), None)
            if loop is None:
                return None
            used.remove(loop)
            digit = value // weight % loop.extent if used else value // weight
            forwards = strides[loop] == weight
            digits[loop] = digit if forwards else loop.extent - 1 - digit
            rest = rest - weight * (loop if forwards else loop.extent - 1 - loop)
            weight = weight * loop.extent
        stopped = weight == extent or (symbolic.at_most(extent, weight) and proves(facts, extent - 1 - index))
        if rest != 0 or not stopped:
            return None
    return digits
