"""Python functions that programs can call by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from tracetune.base.errors import UsageError
from tracetune.runtime.arguments import convert
from tracetune.runtime.instructions import CallExtern

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {
    "tracetune.random_seed": lambda: np.array(int.from_bytes(os.urandom(8)), np.uint64),
}


@overload
def register_function(name: str) -> Callable[[F], F]: ...
@overload
def register_function(name: str, function: F) -> F: ...
def register_function(name: str, function: Any = None) -> Any:
    """Registers `function` under `name`, in place of any earlier one. Also works as a decorator.

    It gets tensors as read-only arrays, which it may keep or return.
    """
    if not isinstance(name, str) or not (function is None or callable(function)):
        raise UsageError("register_function takes a name, and then a function")
    if function is None:
        return lambda decorated: register_function(name, decorated)
    _functions[name] = function
    return function


def call_registered(call: CallExtern, arguments: tuple[Any, ...]) -> Any:
    if call.function not in _functions:
        raise UsageError(f"{call.name} calls {call.function!r}, which needs register_function first")
    return _detached(convert(_functions[call.function](*arguments), call.result))


def _detached(value: Any) -> Any:
    """Copies the arrays that the function could write to again, such as a buffer that it reuses."""
    if type(value) is tuple:
        return tuple(map(_detached, value))
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value
