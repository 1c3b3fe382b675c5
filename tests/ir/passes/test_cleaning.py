"""Common subexpressions, dead code, constant folding and legalisation."""

import numpy as np
import pytest
from lowered import bound, kernels, lower, normal, run

from tracetune.base.errors import InputError, IRError
from tracetune.ir.graph.nodes import Constant, ExternCall, If, MatchCast, OpCall
from tracetune.ir.graph.structural import structural_equal
from tracetune.ir.graph.traverse import kernel_calls
from tracetune.ir.loop.evaluate import evaluate
from tracetune.ir.passes.common_subexpressions import share_common_subexpressions
from tracetune.ir.passes.constant_folding import MAX_GROWTH, SMALL_ELEMENTS
from tracetune.ir.passes.dead_code import remove_dead_code
from tracetune.ir.passes.pipeline import lower_module
from tracetune.ir.script.parser import parse
from tracetune.ir.script.printer import show


def assert_rewrites(step, before, after):
    result = step(parse(before))
    assert structural_equal(result, parse(after)), show(result)


def test_common_subexpressions_respect_scopes_and_effects():
    before = """
def main(x: float32[4], c: bool):
    pair = (x + 1.0, x + 1.0)
    extern("log", x)
    extern("log", x)
    if c:
        y = exp(pair[1]) * (x + 1.0)
    else:
        y = exp(pair[0])
    return y, exp(pair[0]), x * 0.0, x * -0.0
"""
    after = """
def main(x: float32[4], c: bool):
    a = x + 1.0
    extern("log", x)
    extern("log", x)
    if c:
        y = exp(a) * a
    else:
        y = exp(a)
    return y, exp(a), x * 0.0, x * -0.0
"""
    assert_rewrites(share_common_subexpressions, before, after)


def test_dead_code_goes_with_the_functions_that_only_it_called():
    kept = "@attrs(entry=True)\ndef other(x: float32[4]):\n    return x\n"
    before = """
def endless(x: float32[4]) -> float32[4]:
    return endless(x)

def main(x: float32[4], c: bool):
    unused = endless(exp(x))
    if c:
        dead = -x
        y = x
    else:
        y = exp(x)
    return y
"""
    after = """
def main(x: float32[4], c: bool):
    if c:
        y = x
    else:
        y = exp(x)
    return y
"""
    assert_rewrites(remove_dead_code, kept + before, kept + after)


def test_effects_and_checks_are_not_dead():
    module = lower("""
def main(x: float32[n]):
    extern("pure", x, pure=True)
    extern("log", x)
    proved = match_cast(x, float32[n])
    checked = match_cast(x, float32[4])
    return x
""")
    assert [call.name for call in bound(module, ExternCall)] == ["log"]
    assert [cast.type.shape for cast in bound(module, MatchCast)] == [(4,)]


def test_unused_outputs_of_a_kernel_go_so_that_it_can_fuse():
    module = lower("""
@kernel
def both(x: float32[n], a: Out[float32[n]], b: Out[float32[n]]):
    for i in range(n):
        a[i] = exp(x[i])
    for i in range(n):
        b[i] = x[i] + 1

def main(x: float32[n]):
    with dataflow():
        y = -both(x)[1]
    return y
""")
    assert len(kernels(module)) == 1 and "exp" not in show(module)
    np.testing.assert_array_equal(run(module, normal(3)), -(normal(3) + 1))


def test_constants_are_folded_by_the_given_evaluator():
    seen = []

    def watching(kernel, inputs, sizes):
        seen.append(kernel.name)
        return evaluate(kernel, inputs, sizes)

    text = "def main():\n    c = const([1.0, 2.0])\n    return reshape(c * c, shape=(2, 1))"
    result = lower_module(parse(text), "haswell", watching).main.body.result
    assert isinstance(result, Constant) and result.data.tolist() == [[1], [4]]
    assert seen == ["multiply", "reshape"]


@pytest.mark.parametrize(
    "lines",
    [["c = broadcast_to(c, shape=(1000000, 2))"], ["c = concat(c, c)"] * 40],
    ids=["at once", "by steps"],
)
def test_small_constants_do_not_become_huge(lines):
    module = lower("\n    ".join(["def main():", "c = const([1.0, 2.0])", *lines, "return c"]))
    constants = [x for call in kernel_calls(module) for x in call.args if isinstance(x, Constant)]
    assert 0 < max(constant.data.size for constant in constants) <= MAX_GROWTH * SMALL_ELEMENTS


def test_a_constant_call_that_fails_does_so_only_if_it_runs():
    module = lower("""
def main(c: bool):
    if c:
        return gather(const([1.0, 2.0]), const([5]))
    return const([3.0])
""")
    assert run(module, False).tolist() == [3]
    with pytest.raises(InputError, match="out of range"):
        run(module, True)


def test_the_constant_stages_of_a_kernel_are_folded():
    module = lower("""
@kernel
def scaled(x: float32[n, 2], w: float32[2], y: Out[float32[n, 2]]):
    root: float32[2]
    for j in range(2):
        root[j] = sqrt(w[j])
    for i, j in grid(n, 2):
        y[i, j] = x[i, j] * root[j]

def main(x: float32[n, 2]):
    return scaled(x, const([4.0, 9.0]))
""")
    assert "sqrt" not in show(module)
    np.testing.assert_array_equal(run(module, normal(3, 2)), normal(3, 2) * np.float32([2, 3]))


def test_sizes_that_become_known_are_put_in():
    module = lower("""
def main(x: float32[6]):
    sizes = match_cast(to_shape(const([1, 2]) + 1), Shape[a, b])
    return -reshape(x, shape=(a, b))
""")
    assert not bound(module, MatchCast) and not any(kernel.symbols for kernel in kernels(module))
    np.testing.assert_array_equal(run(module, normal(6)), -normal(6).reshape(2, 3))


def test_operands_of_unknown_sizes_are_legalised_and_those_of_unknown_rank_refused():
    module = lower("def main(x: float32[n]):\n    with dataflow():\n        y = nonzero(x) + 1\n    return y")
    assert run(module, np.float32([0, 5, 0, 7])).tolist() == [[2, 4]]
    with pytest.raises(IRError, match=r"y = relu.*known rank and dtype.*match_cast"):
        lower("def main(x: float32[...]):\n    y = relu(x)\n    return y")


def test_a_function_that_is_not_optimised_is_still_legalised():
    module = lower(
        "@attrs(no_optimize=True)\ndef main(x: float32[4]):\n with dataflow():\n  y = -exp(x)\n return y"
    )
    assert len(kernels(module)) == 2 and not bound(module, OpCall) and module.main.attrs["no_optimize"]


def test_a_module_without_main_is_refused():
    with pytest.raises(IRError, match="function main"):
        lower("def other(x: float32[4]):\n    return x")


def test_a_conditional_on_a_constant_becomes_its_branch():
    module = lower("""
def main(x: float32[n]):
    if const(2) * 2 > 3:
        with dataflow():
            y = -x
    else:
        y = exp(x)
    return y * y
""")
    assert not bound(module, If) and "exp" not in show(module)
    np.testing.assert_array_equal(run(module, normal(3)), normal(3) ** 2)
