"""Binding parameters, lambda lifting and weight lifting."""

import numpy as np
import pytest
from lowered import bound, kernels, lower, normal, run

from tracetune.base.errors import IRError, UsageError
from tracetune.ir.graph.nodes import Closure, Function, KernelCall, OpCall
from tracetune.ir.graph.operands import all_bindings
from tracetune.ir.passes.parameters import bind_parameters
from tracetune.ir.passes.weight_lifting import lift_weights
from tracetune.ir.script.parser import parse

DENSE = parse("""
def main(x: float32[n, k], w: float32[k, 8], extra: tuple[float32[n * 8], Shape[r]], shift: Size):
    return pad(reshape(x @ w, shape=(n * 8,)) + extra[0], pads=(shift, r))
""")


def test_bound_parameters_fix_their_symbols():
    x, w, z = normal(2, 3), normal(3, 8), normal(16)
    module = bind_parameters({"w": w, "extra": (z, [2]), "shift": 1})(DENSE)
    assert [str(param.type) for param in module.main.params] == ["float32[n, 3]"]
    expected = np.pad((x @ w).ravel() + z, (1, 2))
    w[:] = 0
    np.testing.assert_allclose(run(lower(module), x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"bias": 1}, UsageError, "no parameter bias; choose among x, w"),
        ({"w": normal(3, 7)}, IRError, r"w must be float32\[3, 8\], not float32\[3, 7\]"),
        ({"x": normal(2, 4), "w": normal(3, 8)}, IRError, r"w must be float32\[4, 8\]"),
        ({"w": np.zeros((3, 8))}, IRError, "not float64"),
        ({"w": "text"}, IRError, "not 'text'"),
        ({"shift": 1.5}, IRError, "1.5"),
        ({"shift": -1}, IRError, "shift cannot be negative"),
    ],
)
def test_values_that_do_not_fit_are_refused(values, error, message):
    with pytest.raises(error, match=message):
        bind_parameters(values)(DENSE)


def test_a_function_that_is_called_keeps_its_parameters():
    with pytest.raises(UsageError, match="main calls it"):
        bind_parameters({"x": normal(2)})(parse("def main(x: float32[2]) -> float32[2]:\n    return main(x)"))


def test_closures_take_their_variables_and_symbols_along():
    module = lower("""
def twice(f: Callable[[float32[()]], float32[()]], x: float32[()]):
    return f(f(x))

def main(x: float32[n], steps: int64[()]):
    total = reduce_sum(x)

    def grow(y: float32[()]):
        def add_up(z: float32[()], left: int64[()]) -> float32[()]:
            if left == 0:
                return z
            return add_up(z + total, left - 1)

        return add_up(y, steps) + reduce_sum(broadcast_to(y, shape=(n,)))

    return twice(grow, total), grow(total)
""")
    values = [binding.value for f in module.functions.values() for binding in all_bindings(f)]
    assert not any(isinstance(value, Function) for value in values)
    assert len(bound(module, Closure)) == 1 and len(module.functions) == 4

    def grow(y):
        return y + 2 * 6 + 3 * y

    assert run(module, np.float32([1, 2, 3]), np.array(2)) == (grow(grow(6)), grow(6))


WEIGHTED = """
@attrs(weights=("w", "scale"))
def main(x: float32[n, 4], w: float32[16, 4], scale: float32[k]):
    with dataflow():
        late = exp(stop_lifting(reduce_sum(scale)))
        y = x @ transpose(w * 2.0, perm=(1, 0)) + late
        z = pad(y, pads=(0, 0, 0, k))
    return z
"""


def test_work_on_weights_is_lifted_up_to_the_marker():
    module = lift_weights(parse(WEIGHTED))
    assert [call.op.name for call in bound(module, OpCall, "prepare")] == [
        "reduce_sum",
        "multiply",
        "transpose",
    ]
    assert [call.op.name for call in bound(module, OpCall)] == ["stop_lifting", "exp", "matmul", "add", "pad"]
    assert [param.name for param in module.main.params] == ["x", "prepared"]


@pytest.mark.parametrize("level", [0, 2])
def test_lowering_prepares_weights_once(level):
    module = lower(WEIGHTED, level=level)
    x, w, scale = normal(3, 4), normal(16, 4), normal(2)
    prepared = run(module, w, scale, function="prepare")
    expected = np.pad(x @ (w * 2).T + np.exp(scale.sum()), [(0, 0), (0, 2)])
    np.testing.assert_allclose(run(module, x, prepared), expected, atol=1e-5)
    assert any("exp" in call.kernel.name for call in bound(module, KernelCall))
    assert ((2, 4, 8) in [np.shape(part) for part in prepared]) == (level == 2)


def test_the_marker_stops_folding_too():
    assert (
        len(
            kernels(
                lower("def main():\n with dataflow():\n  y = -stop_lifting(const([1.0, 2.0]))\n return y")
            )
        )
        == 1
    )


def test_an_unknown_weight_is_named():
    with pytest.raises(IRError, match="names no parameter: v"):
        lower('@attrs(weights=("v",))\ndef main(w: float32[2]):\n    return w')


def test_a_weight_whose_size_only_an_input_tells_is_named():
    script = '@attrs(weights=("w",))\ndef main(x: float32[n], w: float32[{}]):\n    return x, exp(w)'
    with pytest.raises(IRError, match=r"weight w is float32\[.*n.*\], but only the other inputs tell n"):
        lower(script.format("2 * n"))
    assert "prepare" in lower(script.format("m")).functions
