"""What the two modes of the VM have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tracetune.runtime.arguments import convert, in_order
from tracetune.runtime.artifact import Artifact
from tracetune.runtime.values import Closure


class Machine(ABC):
    def __init__(self, artifact: Artifact, threads: int) -> None:
        self.artifact = artifact
        self.threads = threads

    @abstractmethod
    def run(self, function: int, arguments: tuple[Any, ...]) -> Any:
        """The result of a function on converted arguments, as many as it has parameters."""

    def call_closure(self, closure: Closure, args: tuple[Any, ...]) -> Any:
        signature = self.artifact.signatures[closure.function]
        params = signature.params[: closure.arity]
        values = in_order(signature.name, [param.name for param in params], args, {})
        return self.run(closure.function, (*map(convert, values, params), *closure.captured))
