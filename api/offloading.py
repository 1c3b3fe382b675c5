"""Registering your own implementations for parts of models."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tracetune.base.errors import UsageError
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.offload import OFFLOADS, Offload
from tracetune.ir.patterns.language import Pattern
from tracetune.ir.patterns.library import as_composite
from tracetune.ir.patterns.matching import Composite
from tracetune.runtime.registry import register_function

# A name is not used twice, or a model that was built earlier would call the later function.
_names = UniqueNames()


@dataclass(frozen=True)
class Registration:
    """Holds until `remove()`, or until the end of a `with` block. Models that are built keep working."""

    offload: Offload

    def remove(self) -> None:
        if self.offload in OFFLOADS:
            OFFLOADS.remove(self.offload)

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_implementation(
    pattern: str | Composite | Pattern | Kernel,
    implementation: Callable[..., Any] | Kernel,
    check: Callable[..., object] | None = None,
    name: str | None = None,
) -> Registration:
    """From now on, `build` and `tune` hand whatever matches `pattern` to `implementation`.

    `pattern` is the name of a built-in composite, a graph pattern, or a kernel as a loop-IR pattern.
    `check(match)` can veto a match. An artifact calls a Python function by `name`, so a process that
    loads it must register one under the same name.
    """
    if isinstance(pattern, Pattern):
        pattern = Composite(name or "pattern", pattern)
    elif isinstance(pattern, str):
        pattern = as_composite(pattern)
    elif not isinstance(pattern, (Composite, Kernel)):
        raise UsageError(
            f"a pattern is a name, a Pattern, a Composite or a Kernel, not {type(pattern).__name__}"
        )
    if isinstance(implementation, Kernel):
        offload = Offload(pattern, implementation, check)
    elif callable(implementation):
        _check_parameters(pattern, implementation)
        name = name or _names.fresh(f"{pattern.name}.{getattr(implementation, '__name__', 'function')}")
        register_function(name, lambda *args: implementation(*map(_absent_as_none, args)))
        offload = Offload(pattern, name, check)
    else:
        raise UsageError(f"an implementation is a function or a Kernel, not {type(implementation).__name__}")
    OFFLOADS.append(offload)
    return Registration(offload)


def _check_parameters(pattern: Composite | Kernel, implementation: Callable[..., Any]) -> None:
    if isinstance(pattern, Kernel):
        names = tuple(buffer.name for buffer in pattern.inputs)
    elif pattern.arguments and not pattern.parameters:
        return
    else:
        names = pattern.parameters or pattern.pattern.operand_names
    try:
        inspect.signature(implementation).bind(*names)
    except ValueError:
        return  # Some built-in functions do not tell their signature.
    except TypeError as error:
        raise UsageError(f"an implementation of {pattern.name} takes {', '.join(names)}: {error}") from None


def _absent_as_none(argument: Any) -> Any:
    return None if type(argument) is tuple and not argument else argument
