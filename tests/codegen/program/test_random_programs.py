"""Random programs are written as scripts that NumPy can run too, under other meanings of the names."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import tracetune as tt
from tracetune.ir.passes.context import PassContext
from tracetune.runtime.registry import register_function

# Each step takes tensors of the shapes before the arrow, as a, b and c. Values stay small.
STEPS = [
    ("n,4 n,4 -> n,4", "tanh({a} + {b})"),
    ("n,4 n,4 -> n,4", "maximum({a}, {b}) * 0.5"),
    ("n,4 4 -> n,4", "({a} - {b}) * 0.5"),
    ("n,4 4,4 -> n,4", "({a} @ {b}) * 0.25"),
    ("n,4 n,4 -> n,n", "tanh({a} @ transpose({b}, perm=(1, 0)))"),
    ("n,n n,4 -> n,4", "tanh({a} @ {b})"),
    ("n,4 n,4 -> 4,4", "tanh(transpose({a}, perm=(1, 0)) @ {b})"),
    ("n,4 -> n*2,2", "reshape({a}, shape=(n * 2, 2))"),
    ("n*2,2 -> n,4", "reshape(-{a}, shape=(n, 4))"),
    ("n,4 n,4 -> n*2,2", "reshape(concat({a}, {b}, axis=1) @ const({table}), shape=(n * 2, 2))"),
    ("n,4 -> 4", "tanh(reduce_sum({a}, axes=(0,)))"),
    ("4 -> ()", "tanh(reduce_sum({a}, axes=(0,)))"),
    ("() 4,4 -> 4,4", "{a} * {b}"),
    ("4 -> 4", "{a} * tanh(const([1.0, -2.0, 0.5, 3.0]) + 1.0)"),
    ("n,4 4 -> n,4", "({a}, ({b}, {a} * {b}))[1][1]"),
    ("n,4 4 -> n,4", "repeat({a}, {b}, k)"),
    ("n,4 4,4 -> n,4", "both(({a}, {b}))[0]"),
    ("n,4 -> n,4", "match_cast(extern('test.keep', {a}), float32[n, 4])"),
    ("n,4 () -> ()", "tanh(reduce_sum(cast(nonzero(positions), dtype=float32), axes=(0, 1)) * 0.01) * {b}"),
]
PRELUDE = """
def repeat(x: float32[m, 4], y: float32[4], k: Size) -> float32[m, 4]:
    if k == 0:
        return x
    return repeat(tanh(x + y), y, k - 1)

def both(pair: tuple[float32[m, 4], float32[4, 4]]):
    return tanh(pair[0] @ pair[1]), pair

def main(x: float32[n, 4], w: float32[4, 4], v: float32[4], positions: int8[p], flag: bool, k: Size):
"""


class Writer:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.names = (f"t{n}" for n in itertools.count())
        self.lines = []

    def pick(self, options):
        return options[-1 - min(int(self.rng.geometric(0.5)) - 1, len(options) - 1)]

    def body(self, values, length, indent):
        """Writes statements, and adds their variables to `values`, which lists them by shape."""
        for _ in range(length):
            name, form = next(self.names), self.rng.random() if len(indent) < 12 else 1
            if form < 0.12:
                for header in (f"if {self.rng.choice(['flag', 'n > 2', 'k == 1'])}:", "else:"):
                    self.lines.append(indent + header)
                    self.nested(values, indent + "    ", f"{name} =")
                shape = "n,4"
            elif form < 0.2:
                self.lines.append(f"{indent}def f{name}(z{name}: float32[n, 4]):")
                self.nested(values | {"n,4": [*values["n,4"], f"z{name}"]}, indent + "    ", "return")
                self.lines.append(f"{indent}{name} = f{name}(f{name}({self.pick(values['n,4'])}))")
                shape = "n,4"
            else:
                shape = self.step(values, name, indent)
            values[shape] = [*values.get(shape, ()), name]

    def nested(self, values, indent, ending):
        self.body(inner := dict(values), 2, indent)
        self.lines.append(f"{indent}{ending} {inner['n,4'][-1]}")

    def step(self, values, name, indent):
        possible = [step for step in STEPS if all(shape in values for shape in step[0].split()[:-2])]
        signature, text = possible[self.rng.integers(len(possible))]
        *operands, _, shape = signature.split()
        chosen = dict(zip("abc", (self.pick(values[operand]) for operand in operands), strict=False))
        text = text.format(table=[[0.25, -0.125, 0.0, 0.125]] * 8, **chosen)
        # The optimising passes work within dataflow blocks, which may hold no call with effects.
        is_open = self.lines and self.lines[-1].startswith(indent + " ") and self.lines[-1].endswith("# pure")
        if "extern" in text:
            self.lines.append(f"{indent}{name} = {text}")
        else:
            self.lines += [f"{indent}with dataflow():"] * (not is_open) + [
                f"{indent} {name} = {text}  # pure"
            ]
        return shape


def random_script(seed):
    writer, values = Writer(seed), {"n,4": ["x"], "4,4": ["w"], "4": ["v"]}
    writer.body(values, 12, "    ")
    results = ", ".join(names[-1] for names in values.values())
    return PRELUDE + "\n".join(writer.lines) + f"\n    return {results}\n"


def in_numpy(script, inputs):
    names = {
        "tanh": np.tanh,
        "maximum": np.maximum,
        "const": np.float32,
        "transpose": lambda x, perm: x.transpose(perm),
        "reshape": lambda x, shape: x.reshape(shape),
        "concat": lambda *parts, axis: np.concatenate(parts, axis),
        "reduce_sum": lambda x, axes: x.sum(axes),
        "cast": lambda x, dtype: x.astype(np.float32),
        "nonzero": lambda x: np.array(x.nonzero()),
        "extern": lambda name, x: x,
        "match_cast": lambda x, type: x,
        "dataflow": np.errstate,
        "float32": {(len(inputs[0]), 4): None},
        "n": len(inputs[0]),
    }
    exec("from __future__ import annotations\n" + script, names)
    return names["main"](*inputs)


@pytest.mark.parametrize("seed", range(12))
def test_all_ways_of_running_equal_numpy(seed):
    kept = []
    register_function("test.keep", lambda x: kept.append((x, x.copy())) or x)
    script, rng = random_script(seed), np.random.default_rng(seed)
    cases = [
        [
            *(rng.uniform(-1, 1, s).astype(np.float32) for s in ((n, 4), (4, 4), 4)),
            rng.integers(2, size=n, dtype=np.int8),
            flag,
            k,
        ]
        for n, flag, k in [(5, True, 2), (0, False, 1), (1, True, 0), (19, False, 1)]
    ]
    for level in (0, 2):
        with PassContext(level=level):
            compiled = tt.build(tt.parse(script), threads=3)
        # The modes share their kernels and their program, so one build serves both.
        bytecode = tt.Model(replace(compiled.artifact, mode="bytecode"), threads=3)
        for inputs in cases:
            results = zip(compiled(*inputs), bytecode(*inputs), in_numpy(script, inputs), strict=True)
            for first, second, expected in results:
                np.testing.assert_array_equal(first, second, script, strict=True)
                np.testing.assert_allclose(first, expected, atol=1e-4, err_msg=script, strict=True)
    for array, copy in kept:
        np.testing.assert_array_equal(array, copy)
