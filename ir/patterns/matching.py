"""Finding the matches of composites, and putting something else in their place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracetune.ir.graph.nodes import Binding, Block, Function, OpCall, Value, Var
from tracetune.ir.graph.operands import bodies, use_counts, used_variables, walk
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.patterns.language import Partial, Pattern


@dataclass(frozen=True, eq=False)
class Match:
    """`bindings` are in program order, and only the last one's variable is used by anything else."""

    composite: Composite
    parts: Mapping[str, Value]
    bindings: tuple[Binding, ...]

    @property
    def result(self) -> Var:
        return self.bindings[-1].var

    def __getitem__(self, name: str) -> Value:
        return self.parts[name]

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def call(self, name: str) -> OpCall:
        """The call of an operator that the part `name` matched."""
        for binding in self.bindings:
            if binding.var is self.parts[name] and isinstance(binding.value, OpCall):
                return binding.value
        raise KeyError(f"{name} is no call of an operator")

    def arguments(self) -> Sequence[Value | None]:
        """What an implementation gets, with None for each optional part that is absent."""
        if self.composite.arguments:
            return self.composite.arguments(self)
        return [self.parts.get(name) for name in self.composite.pattern.operand_names]


@dataclass(frozen=True, eq=False)
class Composite:
    """A pattern with a name. `check` can veto a match.

    An implementation gets the pattern's named operands from left to right, or else `arguments(match)`,
    which may compute them so that all the forms of a composite look alike. `parameters` names those.
    """

    name: str
    pattern: Pattern
    check: Callable[[Match], object] | None = None
    arguments: Callable[[Match], Sequence[Value | None]] | None = None
    parameters: tuple[str, ...] = ()


def find_matches(function: Function, composites: Iterable[Composite]) -> list[Match]:
    """Matches that do not overlap, in program order. An earlier composite goes before a later one.

    A match lies within one block, and is passed over if the rest of the program needs its insides.
    """
    uses, composites = use_counts(function), tuple(composites)
    blocks = (block for value in walk(function) for body in bodies(value) for block in body.blocks)
    return [match for block in blocks for match in _in_block(block, composites, uses)]


def _in_block(block: Block, composites: Sequence[Composite], uses: Counter[Var]) -> Iterator[Match]:
    positions = {binding.var: position for position, binding in enumerate(block.bindings)}
    free = {binding.var: binding.value for binding in block.bindings}
    outputs, found = set(block.outputs), {}
    for composite in composites:
        # From the end, so that a longer alternative is seen before its own beginning.
        for root in reversed(positions):
            for way in composite.pattern.matches(root, free, Partial()) if root in free else ():
                bindings = tuple(block.bindings[n] for n in sorted(positions[var] for var in way.inside))
                inner = Counter(var for binding in bindings for var in used_variables(binding.value))
                if not bindings or any(uses[v] != inner[v] or v in outputs for v in way.inside - {root}):
                    continue
                match = Match(composite, way.parts, bindings)
                named = (way.parts.get(name) for name in composite.pattern.operand_names)
                if way.inside.isdisjoint(named) and (composite.check is None or composite.check(match)):
                    found[root] = match
                    for var in way.inside:
                        del free[var]
                    break
    return (found[var] for var in positions if var in found)


def replace_matches(function: Function, replacements: Mapping[Match, Value]) -> Function:
    """Each match's result gets the given value, which may be nested. Its other bindings go."""
    return _Replacer(replacements).function(function) if replacements else function


class _Replacer(Mutator):
    def __init__(self, replacements: Mapping[Match, Value]) -> None:
        super().__init__()
        self._new = {match.result: value for match, value in replacements.items()}
        self._gone = {binding.var for match in replacements for binding in match.bindings[:-1]}

    def binding(self, binding: Binding) -> None:
        if binding.var in self._new:
            self.builder.bind(binding.var, self.value(self._new[binding.var]))
        elif binding.var not in self._gone:
            super().binding(binding)
