"""Seeded random graphs, lowered under several settings, against NumPy."""

import numpy as np
import pytest
from lowered import lower, run

from tracetune.ir import symbolic
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Constant, Module, Tuple, Var
from tracetune.ir.graph.types import TensorType
from tracetune.ir.ops.catalog import operators
from tracetune.ir.passes.knobs import Choices

OPS = operators()


class Program:
    """Grows a graph and its NumPy results side by side. Each step returns both, or None."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.sizes = {symbolic.Symbol(name): int(self.rng.integers(1, 5)) for name in "bs"}
        dims = [*self.sizes, 1, 2, 4, 6, 9]
        shape = tuple(self.pick(dims) for _ in range(self.rng.integers(1, 5)))
        self.params = [Var(name, TensorType(shape, "float32")) for name in "xy"]
        self.inputs = [self.array([symbolic.evaluate(d, self.sizes) for d in shape]) for _ in "xy"]
        self.pool = list(zip(self.params, self.inputs, strict=True))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def array(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def build(self, length):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_unary, self.step_binary, self.step_binary]
        builder = Builder(self.params)
        with builder.dataflow():
            while len(self.pool) < length:
                value, data = self.pick(self.pool[-2:] if self.rng.random() < 0.8 else self.pool)
                axis = int(self.rng.integers(data.ndim)) if data.ndim else None
                step = self.pick(steps if data.ndim else steps[-3:])
                if (made := step(value, data, axis)) and made[1].size < 5000 and abs(made[1]).max() < 100:
                    self.pool.append((builder.emit(made[0]), np.asarray(made[1])))
        results = [self.pool[-1], self.pick(self.pool)]
        main = builder.function(Tuple(tuple(value for value, _ in results)))
        return Module({"main": main}), [data for _, data in results]

    def step_unary(self, x, a, axis):
        name, function = self.pick([("tanh", np.tanh), ("negative", np.negative), ("absolute", np.abs)])
        return OPS[name](x), function(a)

    def step_binary(self, x, a, axis):
        def broadcasts(other):
            pairs = zip(x.type.shape[::-1], other.type.shape[::-1], strict=False)
            return all(m == n or 1 in (m, n) for m, n in pairs)

        y, b = self.pick([pair for pair in self.pool if broadcasts(pair[0])])
        name = self.pick(["add", "subtract", "multiply", "maximum"])
        return OPS[name](x, y), getattr(np, name)(a, b)

    def step_constant(self, x, a, axis):
        shape = [d if isinstance(d, int) and self.rng.random() < 0.5 else 1 for d in x.type.shape[axis:]]
        b, name = abs(self.array(shape)) + 0.5, self.pick(["add", "divide"])
        return OPS[name](x, OPS["absolute"](Constant(b))), getattr(np, name)(a, b)

    def step_transpose(self, x, a, axis):
        perm = tuple(self.rng.permutation(a.ndim).tolist())
        return OPS["transpose"](x, perm=perm), a.transpose(perm)

    def step_reshape(self, x, a, axis):
        old = x.type.shape
        middle = symbolic.product(old[axis : axis + 2])
        part = self.pick([1, 2, 3])
        parts = self.pick([(middle,), (middle // part, part), (part, middle // part)])
        if symbolic.product(parts) == middle and a.ndim < 5 and middle % part == 0:
            shape = (*old[:axis], *parts, *old[axis + 2 :])
            return OPS["reshape"](x, shape=shape), a.reshape(
                [symbolic.evaluate(d, self.sizes) for d in shape]
            )

    def step_slice(self, x, a, axis):
        start, step = int(self.rng.integers(a.shape[axis])), self.pick([1, 2])
        sliced = OPS["strided_slice"](x, axes=(axis,), starts=(start,), ends=(7,), steps=(step,))
        if start < 7:
            return sliced, a[(slice(None),) * axis + (slice(start, 7, step),)]

    def step_pad(self, x, a, axis):
        before = [int(n == axis) for n in range(a.ndim)]
        return OPS["pad"](x, pads=(*before, *before)), np.pad(a, [(n, n) for n in before])

    def step_concat(self, x, a, axis):
        y, b = self.pick([pair for pair in self.pool if pair[0].type == x.type])
        return OPS["concat"](x, y, axis=axis), np.concatenate([a, b], axis)

    def step_gather(self, x, a, axis):
        indices = self.rng.integers(a.shape[axis], size=3)
        return OPS["gather"](x, Constant(indices), axis=axis), a.take(indices, axis)

    def step_reduce(self, x, a, axis):
        name, keep = self.pick(["sum", "max", "mean"]), self.pick([True, True, False])
        axes = tuple(range(axis, self.pick([axis + 1, a.ndim])))
        return OPS[f"reduce_{name}"](x, axes=axes, keepdims=keep), getattr(np, name)(a, axes, keepdims=keep)

    def step_softmax(self, x, a, axis):
        powers = np.exp(a - a.max(axis, keepdims=True))
        return OPS["softmax"](x, axis=axis), powers / powers.sum(axis, keepdims=True)

    def step_dense(self, x, a, axis):
        if isinstance(x.type.shape[-1], int):
            w = self.array([a.shape[-1], self.pick([1, 4, 9, 16])]) / 2
            return OPS["matmul"](x, Constant(w)), a @ w

    def step_scores(self, x, a, axis):
        if a.ndim > 1:
            y, b = self.pick([pair for pair in self.pool if pair[0].type == x.type])
            perm = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
            return OPS["matmul"](x, OPS["transpose"](y, perm=perm)), a @ b.transpose(perm)


def check(seed):
    program = Program(seed)
    module, expected = program.build(length=16)
    with Choices() as choices:
        results = [lower(module), lower(module, level=0)]
    if others := list(choices.alternatives()):
        with Choices(program.pick(others)):
            results.append(lower(module, "x86-64-v4"))
    for lowered in [*results, lower(results[0])]:
        for actual, wanted in zip(run(lowered, *program.inputs), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize("seed", range(80))
def test_lowering_keeps_the_results(seed):
    check(seed)
