"""An auto-tuner and compiler for tensor programs.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that loading a
built model needs only NumPy and llvmlite.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES[name] or name}", __name__)
    return getattr(module, name) if _HOMES[name] else module


def __dir__() -> list[str]:
    return __all__
