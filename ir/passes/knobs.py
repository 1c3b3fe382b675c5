"""Graph-level choices that passes offer, and the trace of what was chosen.

with Choices({"fuse.rows": False}) as choices:
    lowered = lower_module(module, target)
choices.knobs    # what was on offer
choices.trace    # every decision, as JSON; Choices(trace) replays it
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from typing import TypeAlias, TypeVar

from tracetune.base.errors import UsageError

Option: TypeAlias = bool | int | str
T = TypeVar("T", bound=Option)


class Choices:
    """While it is entered, knobs take their values from `given`, or else their first option.

    A given value for a knob that no pass offers is left unused, so one trace serves related models.
    """

    def __init__(self, given: Mapping[str, Option] | None = None) -> None:
        if not isinstance(given or {}, Mapping):
            raise UsageError(f"a trace of choices maps knobs to options; this is a {type(given).__name__}")
        self.given = dict(given or {})
        self.knobs: dict[str, tuple[Option, ...]] = {}
        self.trace: dict[str, Option] = {}
        self._tokens: list[Token[Choices | None]] = []

    @staticmethod
    def current() -> Choices | None:
        return _current.get()

    def __enter__(self) -> Choices:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())

    def choose(self, name: str, options: Sequence[T]) -> T:
        if self.knobs.setdefault(name, tuple(options)) != tuple(options):
            raise UsageError(f"the knob {name} is offered with both {self.knobs[name]} and {tuple(options)}")
        wanted = self.given.get(name, options[0])
        for option in options:
            if type(option) is type(wanted) and option == wanted:
                self.trace[name] = option
                return option
        raise UsageError(f"the knob {name} takes one of {', '.join(map(repr, options))}, not {wanted!r}")

    def alternatives(self) -> Iterator[dict[str, Option]]:
        """The traces that differ from this one in a single knob."""
        for name, options in self.knobs.items():
            yield from (self.trace | {name: option} for option in options if option != self.trace[name])


def choose(name: str, options: Sequence[T]) -> T:
    """Offers a choice from inside a pass. The first option is the default; all must be correct."""
    if not options:
        raise UsageError(f"the knob {name} has no options")
    choices = Choices.current()
    return choices.choose(name, options) if choices else options[0]


_current: ContextVar[Choices | None] = ContextVar("choices", default=None)
