"""The `torch.compile` backend named `tracetune`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tracetune.base.errors import InputError, UsageError
from tracetune.building import build
from tracetune.frontends.torch.decomposition import decompositions
from tracetune.frontends.torch.graphs import Input, Weight, import_graph, placeholders, require_supported
from tracetune.frontends.torch.sizes import SYMBOLIC
from tracetune.frontends.torch.tensors import as_array, as_tensor
from tracetune.runtime.model import Model
from tracetune.tuning import tune

_BUILD_OPTIONS = ("db", "threads", "precision")
_TUNING_OPTIONS = ("time", "trials")
# Loading a checkpoint changes a weight once. One that changes more often is passed in like an input.
_MOST_REBUILDS = 1


def compile_graph(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may hold `db`, `threads` and `precision`, and `time` or `trials` to tune first."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in (*_BUILD_OPTIONS, *_TUNING_OPTIONS)]:
        known = ", ".join((*_BUILD_OPTIONS, *_TUNING_OPTIONS))
        raise UsageError(f"the tracetune backend has no option {', '.join(unknown)}; it takes {known}")

    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        require_supported(aten)
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        return make_boxed_func(CompiledGraph(aten, weights, options))

    is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs)
    with torch.no_grad():
        run = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())(graph, example_inputs)
    return (lambda *args: _WithoutGradient.apply(run, *args)) if is_tracked else run


class _WithoutGradient(torch.autograd.Function):
    """Results that were merely detached would let a model train on with gradients missing."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        return tuple(run(*args))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UsageError("the tracetune backend is for inference, and computes no gradients")


@dataclass(frozen=True)
class _Frozen:
    """A tensor whose values are part of the built model. Holding it keeps its memory from being reused."""

    tensor: torch.Tensor
    address: int
    version: int

    @staticmethod
    def of(tensor: torch.Tensor) -> _Frozen:
        return _Frozen(tensor.detach(), tensor.data_ptr(), _version(tensor))

    def matches(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() == self.address and _version(tensor) == self.version


class CompiledGraph:
    """Builds at the first call, which brings the weights, and again if they have changed."""

    def __init__(self, graph: fx.GraphModule, weights: Sequence[int], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._nodes = placeholders(graph)
        self._changes = {n: 0 for n in weights if _has_fixed_shape(self._nodes[n].meta["val"])}
        self._results: Any = graph.graph.output_node().args[0]
        self._built: tuple[Model, dict[int, _Frozen]] | None = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[Any]:
        with self._lock:
            if self._built is None or not all(x.matches(args[n]) for n, x in self._built[1].items()):
                self._built = self._build(args)
            model, frozen = self._built
        arrays = model(*(_as_input(x) for n, x in enumerate(args) if n not in frozen))
        remaining = iter(arrays if isinstance(arrays, tuple) else (arrays,))
        return [_as_result(next(remaining), x) if isinstance(x, fx.Node) else x for x in self._results]

    def _build(self, args: Sequence[Any]) -> tuple[Model, dict[int, _Frozen]]:
        for n, old in self._built[1].items() if self._built else ():
            self._changes[n] += not old.matches(args[n])
        frozen = {n: _Frozen.of(args[n]) for n, count in self._changes.items() if count <= _MOST_REBUILDS}
        sources = [
            Weight(node.name, as_array(args[n]).copy()) if n in frozen else Input(node.name)
            for n, node in enumerate(self._nodes)
        ]
        outputs = {n: f"output_{n}" for n, x in enumerate(self._results) if isinstance(x, fx.Node)}
        module = import_graph(self._graph, sources, outputs)
        inputs = (x for n, x in enumerate(args) if n not in frozen)
        shapes = {
            str(dim): max(size, 1)
            for param, x in zip(module.main.params, inputs, strict=True)
            for dim, size in zip(getattr(param.type, "shape", ()), np.shape(x), strict=True)
            if not isinstance(dim, int)
        }
        settings = {name: self._options[name] for name in _BUILD_OPTIONS if name in self._options}
        limits: dict[str, Any] = {name: self._options.get(name) for name in _TUNING_OPTIONS}
        if self._built is None and any(limit is not None for limit in limits.values()):
            tune(module, shapes=shapes, **settings, **limits)
        return build(module, shapes=shapes, **settings), frozen


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _has_fixed_shape(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and not any(isinstance(n, SYMBOLIC) for n in example.shape)


def _as_input(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cpu:
        raise InputError(f"the tracetune backend runs on the CPU, and an input is on {value.device}")
    return as_array(value)


def _as_result(array: np.ndarray[Any, Any], node: fx.Node) -> Any:
    return as_tensor(array) if isinstance(node.meta["val"], torch.Tensor) else array.item()
