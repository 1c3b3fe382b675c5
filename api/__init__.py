"""An auto-tuner and compiler for tensor programs. Each name is imported when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracetune import onnx_backend as onnx_backend
    from tracetune.base.errors import ArtifactError as ArtifactError
    from tracetune.base.errors import DatabaseError as DatabaseError
    from tracetune.base.errors import Error as Error
    from tracetune.base.errors import InputError as InputError
    from tracetune.base.errors import IRError as IRError
    from tracetune.base.errors import ModelError as ModelError
    from tracetune.base.errors import ScheduleError as ScheduleError
    from tracetune.base.errors import UsageError as UsageError
    from tracetune.base.target import Target as Target
    from tracetune.building import ApplyDatabase as ApplyDatabase
    from tracetune.building import build as build
    from tracetune.building import coverage as coverage
    from tracetune.building import report_of as report_of
    from tracetune.database.database import Database as Database
    from tracetune.dump import dumping as dumping
    from tracetune.frontends.onnx.importer import from_onnx as from_onnx
    from tracetune.inspection import RecordView as RecordView
    from tracetune.ir.script.parser import parse as parse
    from tracetune.ir.script.parser import parse_kernel as parse_kernel
    from tracetune.ir.script.printer import show as show
    from tracetune.runners.cpu import CpuRunner as CpuRunner
    from tracetune.runtime.model import Model as Model
    from tracetune.runtime.model import load as load
    from tracetune.runtime.registry import register_function as register_function
    from tracetune.runtime.values import Shape as Shape
    from tracetune.schedules.schedule import Schedule as Schedule
    from tracetune.schedules.trace import Trace as Trace
    from tracetune.tuner.operators import einsum as einsum
    from tracetune.tuning import TuneKernels as TuneKernels
    from tracetune.tuning import record_schedule as record_schedule
    from tracetune.tuning import tasks as tasks
    from tracetune.tuning import tune as tune

_EXPORTS = {
    "base.errors": (
        "ArtifactError",
        "DatabaseError",
        "Error",
        "IRError",
        "InputError",
        "ModelError",
        "ScheduleError",
        "UsageError",
    ),
    "base.target": ("Target",),
    "building": ("ApplyDatabase", "build", "coverage", "report_of"),
    "database.database": ("Database",),
    "dump": ("dumping",),
    "frontends.onnx.importer": ("from_onnx",),
    "inspection": ("RecordView",),
    "ir.script.parser": ("parse", "parse_kernel"),
    "ir.script.printer": ("show",),
    "runners.cpu": ("CpuRunner",),
    "runtime.model": ("Model", "load"),
    "runtime.registry": ("register_function",),
    "runtime.values": ("Shape",),
    "schedules.schedule": ("Schedule",),
    "schedules.trace": ("Trace",),
    "tuner.operators": ("einsum",),
    "tuning": ("TuneKernels", "record_schedule", "tasks", "tune"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = ["onnx_backend", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "onnx_backend":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
