import numpy as np
import pytest
from lowered import bound, kernels, lower, normal, run
from scripts import check_kernel

from tracetune.base.dtypes import DType
from tracetune.base.errors import InputError
from tracetune.ir.graph.nodes import View
from tracetune.ir.loop import stmt
from tracetune.ir.loop.define import as_written, compute, define
from tracetune.ir.loop.expr import Buffer, as_expr
from tracetune.ir.passes.kernels.flat_order import flat_source
from tracetune.ir.passes.legalization import legalize
from tracetune.ir.passes.views import reshape_as_view
from tracetune.ir.script.parser import parse
from tracetune.ir.symbolic import Axis, Symbol


def views_in(params, value, kernel=""):
    text = f"{kernel}\ndef main({params}):\n with dataflow():\n  y = {value}\n  z = -y\n return z"
    return bound(reshape_as_view(legalize(parse(text))), View)


def kernel(source, result, loops, copy):
    return f"@kernel\ndef k(x: float32[{source}], y: Out[float32[{result}]]):\n for {loops}:\n  {copy}"


@pytest.mark.parametrize(
    ("source", "result", "loops", "copy", "is_view"),
    [
        ("24", "6, 4", "i, j in grid(6, 4)", "y[i, j] = x[i * 4 + j]", True),
        ("2, 3, 4", "24", "f in range(24)", "y[f] = x[f // 12, f // 4 % 3, f % 4]", True),
        ("2, 3, 4", "24", "f in range(24)", "y[f] = x[f // 12, f % 12 // 4, f % 4]", True),
        ("6, 4", "24", "j, i in grid(4, 6)", "y[i * 4 + j] = x[i, j]", True),
        ("6, 4", "3, 8", "f in range(24)", "y[f // 8, f % 8] = x[f // 4, f % 4]", True),
        ("6, 4", "3, 8", "a, b in grid(12, 2)", "y[a // 4, a % 4 * 2 + b] = x[a // 2, a % 2 * 2 + b]", True),
        ("10", "10, 1", "a, b in grid(3, 4)", "if a * 4 + b < 10: y[a * 4 + b, 0] = x[a * 4 + b]", True),
        ("()", "1", "i in range(1)", "y[i] = x[()]", True),
        ("1, 5", "5, 1", "i, j in grid(5, 1)", "y[i, j] = x[j, i]", True),
        ("8", "4", "i in range(4)", "y[i] = x[i * 2]", False),
        ("8", "4", "i in range(4)", "y[i] = x[i]", False),
        ("8", "8", "i in range(8)", "y[i] = x[7 - i]", False),
        ("4, 4", "4, 4", "i, j in grid(4, 4)", "y[i, j] = x[j, i]", False),
        ("6, 4", "24", "f in range(24)", "y[f] = x[f % 6, f // 6]", False),
        ("24", "6, 4", "i, j in grid(6, 4)", "y[i, j] = x[i * 4 + j] + 1", False),
    ],
)
def test_the_loops_decide(source, result, loops, copy, is_view):
    assert bool(views_in(f"x: float32[{source}]", "k(x)", kernel(source, result, loops, copy))) == is_view


@pytest.mark.parametrize(
    ("result", "loops", "copy", "is_view"),
    [
        ("n * m * 4", "f in range(n * m * 4)", "y[f] = x[f // (m * 4), f // 4 % m, f % 4]", True),
        ("n * m * 4", "f in range(n * m * 4)", "y[f] = x[f // 4 // m, f % (m * 4) // 4, f % 4]", True),
        ("n * m, 4", "f in range(n * m * 4)", "y[f // 4, f % 4] = x[f // (m * 4), f // 4 % m, f % 4]", True),
        ("n * 4, m", "f in range(n * m * 4)", "y[f // m, f % m] = x[f // (m * 4), f // 4 % m, f % 4]", True),
        (
            "n * m * 4",
            "a, b in grid((n * m * 4 + 6) // 7, 7)",
            "f = a * 7 + b\n  if f < n * m * 4: y[f] = x[f // (m * 4), f // 4 % m, f % 4]",
            True,
        ),
        ("n * m, 4", "f in range(n * m * 4)", "y[f // 4, f % 4] = x[f // 4 % n, f // (n * 4), f % 4]", False),
    ],
)
def test_split_and_fused_loops_over_symbolic_sizes(result, loops, copy, is_view):
    text = kernel("n, m, 4", result, loops, copy)
    assert bool(views_in("x: float32[n, m, 4]", "k(x)", text)) == is_view
    check_kernel(text, n=3, m=5)


def test_sizes_may_come_from_a_scalar_parameter():
    text = """
@kernel
def k(x: float32[n * 12], y: Out[float32[n * 3, 4]], n: Size):
    for i, j in grid(n * 3, 4):
        y[i, j] = x[i * 4 + j]
"""
    (view,) = views_in("x: float32[n * 12], n: Size", "k(x, n=n)", text)
    assert str(view.type) == "float32[n * 3, 4]"
    assert len(views_in("x: float32[a, b, 6]", "reshape(x, shape=(b, 2, a * 3))")) == 1


def test_a_fused_kernel_with_unused_arguments_from_a_tuple():
    text = """
@kernel
def k(unused: float32[24], x: float32[2, 12], y: Out[float32[6, 4]]):
    flat: float32[24]
    for i in range(24):
        flat[i] = x[i // 12, i % 12]
    for i, j in grid(6, 4):
        y[i, j] = flat[i * 4 + j]
"""
    (view,) = views_in("t: tuple[float32[24], float32[2, 12]]", "k(t[0], t[1])", text)
    assert view.source.type.shape == (2, 12)


@pytest.mark.parametrize(
    "body",
    [
        "with dataflow():\n  y = reshape(x, shape=(6,))\n  z = -y\n return y, z",
        "y = reshape(x, shape=(6,))\n return -y",
        'with dataflow():\n  y: float32[6] = extern("reshape", x, pure=True)\n  z = -y\n return z',
    ],
    ids=["output of the block", "outside dataflow", "external call"],
)
def test_calls_that_stay(body):
    assert not bound(lower(f"def main(x: float32[2, 3]):\n {body}"), View)


def test_a_count_that_is_not_proved_is_still_checked():
    module = lower("def main(x: float32[n]):\n with dataflow():\n  y = -reshape(x, shape=(2, 3))\n return y")
    assert not bound(module, View)
    np.testing.assert_array_equal(run(module, normal(6)), -normal(6).reshape(2, 3))
    with pytest.raises(InputError):
        run(module, normal(7))


@pytest.mark.parametrize(("step", "limit", "source"), [(4, 0, 0), (8, 0, None), (4, 1, None)])
def test_written_loops_must_cover_the_output(step, limit, source):
    n = Symbol("n")

    def split(x):
        y, i, j = Buffer("y", (n,), x.dtype), Axis("i", (n + 3) // 4), Axis("j", 4)
        copy = stmt.If(as_expr(i * step + j) < n - limit, (stmt.Store(y[i * step + j], x[i * step + j]),))
        as_written("split", [y], [stmt.For(i, (stmt.For(j, (copy,)),))])
        return y

    assert flat_source(define(split, [Buffer("x", (n,), DType.FLOAT32)])) == source


def test_two_transposes_in_one_kernel_restore_the_order():
    def twice(x):
        once = compute((3, 2), lambda i, j: x[j, i])
        return compute((2, 3), lambda i, j: once[j, i])

    assert flat_source(define(twice, [Buffer("x", (2, 3), DType.FLOAT32)])) == 0


def test_a_slice_takes_over_the_view_that_splits_it():
    module = lower("""
def main(x: float32[n, 24]):
    with dataflow():
        part = reshape(strided_slice(x, axes=(1,), starts=(6,), ends=(18,)), shape=(n, 3, 4))
        y = -transpose(part, perm=(1, 0, 2))
    return y
""")
    x = normal(5, 24)
    assert len(kernels(module)) == 1
    np.testing.assert_array_equal(run(module, x), -x[:, 6:18].reshape(5, 3, 4).transpose(1, 0, 2))


def test_a_reshaped_output_is_written_in_place():
    module = lower(
        "def main(x: float32[n, 6]):\n with dataflow():\n  y = reshape(-x, shape=(2, n * 3))\n return y"
    )
    (only,) = kernels(module)
    assert not bound(module, View) and only.outputs[0].rank == 1
    np.testing.assert_array_equal(run(module, normal(4, 6)), -normal(4, 6).reshape(2, 12))
