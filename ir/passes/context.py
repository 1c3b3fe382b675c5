"""The settings under which passes run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass, field

from tracetune.base.errors import UsageError
from tracetune.ir.graph.nodes import Module


class Instrument:
    """Watches passes. A sequence is not reported itself, its passes are."""

    def before(self, name: str, module: Module) -> None:
        pass

    def after(self, name: str, module: Module) -> None:
        pass


@dataclass
class PassContext:
    """Inside `with PassContext(...)`, sequences skip the passes that are `disabled` or above `level`."""

    level: int = 2
    disabled: Collection[str] = ()
    instruments: Sequence[Instrument] = ()
    _tokens: list[Token[PassContext]] = field(default_factory=list, init=False, repr=False)

    @staticmethod
    def current() -> PassContext:
        return _current.get(None) or PassContext()

    def __post_init__(self) -> None:
        if not isinstance(self.level, int):
            raise UsageError(f"the level must be a whole number, not {self.level!r}")
        self.disabled = frozenset([self.disabled] if isinstance(self.disabled, str) else self.disabled)

    def __enter__(self) -> PassContext:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())


_current: ContextVar[PassContext] = ContextVar("pass_context")
