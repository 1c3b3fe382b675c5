"""The ways in which measuring goes wrong."""

from __future__ import annotations

from enum import StrEnum

from tracetune.base.errors import Error


class Cause(StrEnum):
    COMPILE = "compile"
    CRASH = "crash"
    MEMORY = "memory"
    TIMEOUT = "timeout"
    WRONG = "wrong"


class Failed(Exception):
    """A candidate is at fault. Runners turn this into a failed measurement."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message


class OutOfTime(Exception):
    """The caller's deadline came first, which says nothing about the candidate."""


class Unmeasurable(Error):
    """No candidate for a job can be judged, because there is no reference to check it against."""


class WorkerError(Error):
    """No worker process can be started."""
