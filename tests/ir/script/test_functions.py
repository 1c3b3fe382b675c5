import numpy as np
import pytest
from scripts import round_trip

import tracetune as tt
from tracetune.ir.graph import nodes
from tracetune.ir.graph.types import ScalarType, ShapeType, TensorType, TupleType
from tracetune.ir.passes.pipeline import lower_module
from tracetune.ir.script.parser import parse
from tracetune.ir.script.printer import show
from tracetune.runtime.registry import register_function
from tracetune.runtime.values import Shape

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def built(text):
    """The model of a script that survives printing, before and after lowering."""
    module = round_trip(parse(text))
    round_trip(lower_module(module, "native"))
    return tt.build(module)


def test_nested_calls_and_signs_are_normalised():
    text = """
        SCALE = 0.5
        bias = const([1.0, -2.0, 3.0])

        def main(x: float32[n, 4]):
            with dataflow():
                y = relu(x @ transpose(x, perm=(1, 0)) * SCALE + bias)
                y -= 1
            return -y / n
    """
    assert [b.value.op.name for b in parse(text).main.body.blocks[0].bindings] == [
        *("transpose", "matmul", "multiply", "add", "relu", "subtract")
    ]
    np.testing.assert_allclose(
        built(text)(X), -(np.maximum(X @ X.T * 0.5 + [1, -2, 3], 0) - 1) / 3, rtol=1e-5
    )


def test_shapes_are_not_tuples():
    result = parse("def main(x: float32[n, 4]):\n return shape(n, 4), (n, 4), x.shape").main.result_type
    shape, pair, of_x = result.fields
    assert isinstance(shape, ShapeType) and shape == of_x
    assert isinstance(pair, TupleType) and all(isinstance(field, ScalarType) for field in pair.fields)


def test_shape_values_in_annotations_and_attributes():
    text = """
        def main(x: float32[s], s: Shape[_, _]) -> float32[s[1], s[0]]:
            wider = shape(*s, 1)
            y: float32[wider] = reshape(x, shape=wider)
            z: float32[y.shape[1], x.shape[0]] = reshape(y, shape=(s[1], s[0]))
            return z
    """
    model = built(text)
    np.testing.assert_array_equal(model(X, Shape((3, 4))), X.reshape(4, 3))
    with pytest.raises(tt.Error):
        model(X, Shape((4, 3)))


def test_match_cast_binds_data_dependent_sizes():
    text = """
        def main(x: int64[n]):
            values = match_cast(unique(x), int64[m])
            return values * m
    """
    assert parse(text).main.result_type == TensorType(dtype="int64", rank=1)
    np.testing.assert_array_equal(built(text)(np.array([5, 1, 5, 1])), [2, 10])


def test_an_annotation_that_says_more_than_is_known_is_checked():
    model = built("def main(x: float32[_, _]):\n y: float32[3, 4] = x\n return y + 1")
    np.testing.assert_array_equal(model(X), X + 1)
    with pytest.raises(tt.Error):
        model(X[:2])


def test_recursion_with_early_returns():
    text = """
        def main(x: float32[n, 4], times: Size):
            return double(x, times)

        def double(x: float32[n, 4], k: Size) -> float32[n, 4]:
            if k == 0 or n > 100:
                return x
            return double(x + x, k - 1)
    """
    np.testing.assert_array_equal(built(text)(X, 3), X * 8)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_conditional_sets_several_variables(sign):
    text = """
        def main(x: float32[n, 4]):
            y = x
            if reduce_sum(x, axes=(0, 1), keepdims=False) > 0:
                scratch = x * 2
                y, z = scratch + 1, x
            else:
                scratch = x
                z = x * x
            return y - z
    """
    x = np.abs(X) * sign
    np.testing.assert_allclose(built(text)(x), x + 1 if sign > 0 else x - x * x, rtol=1e-5)


def test_closures_and_functions_as_arguments():
    text = """
        def twice(f: Callable[[float32[k, 4]], float32[k, 4]], x: float32[n, 4]):
            return f(f(x))

        def main(x: float32[n, 4], b: float32[4]):
            def shift(y: float32[k, 4]):
                return y + b
            def count(y: float32[n, 4], steps: Size) -> float32[n, 4]:
                if steps > 0:
                    y = count(shift(y), steps - 1)
                return y
            return count(twice(shift, x), 3)
    """
    np.testing.assert_allclose(built(text)(X, X[0]), X + 5 * X[0], rtol=1e-5)


def test_kernels_registered_functions_and_tuples():
    register_function("script_test.flip")(lambda x: x[::-1].copy())
    text = """
        @kernel
        def halves(x: float32[2 * h, 4], top: Out[float32[h, 4]], bottom: Out[float32[h, 4]]):
            for i, j in grid(h, 4):
                top[i, j], bottom[i, j] = x[i, j], x[h + i, j]

        def main(pair: tuple[float32[2 * h, 4], int64(h)]):
            top, bottom = halves(pair[0], h=h)
            flipped: float32[h, 4] = extern("script_test.flip", bottom)
            return top + flipped, view(top, float32[h * 4])
    """
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    total, flat = built(text)((x, 2))
    np.testing.assert_array_equal(total, x[:2] + x[:1:-1])
    np.testing.assert_array_equal(flat, x[:2].ravel())
    assert not parse(text).main.pure


def test_a_kernel_refuses_arguments_of_other_sizes_at_run_time():
    text = """
        @kernel
        def plus(a: float32[n, m], b: float32[n, m], c: Out[float32[n, m]]):
            for i, j in grid(n, m):
                c[i, j] = a[i, j] + b[i, j]

        def main(a: float32[p, q], b: float32[r, s]):
            return plus(a, b)
    """
    model = built(text)
    np.testing.assert_array_equal(model(X, X), X + X)
    for other in (X[:2], X.T.copy()):
        with pytest.raises(tt.Error):
            model(X, other)


def test_names_and_attributes_of_any_text_survive():
    text = r"""
        attrs(note="a \"b\"\n\u00e9", **{"odd key": (1, -2.5, None, [True], {"a": int8})})

        @names(x="input.1", n="batch size", k="for")
        @signed(k)
        @attrs(no_optimize=True, output_names=("y:0",))
        def main(x: float32[n], p: int64(k), o: Object, t: Tensor, s: Shape, c: Scalar, e: tuple[()]):
            with block("first"):
                relu = op.relu(x)
            return relu, const([nan, -0.0]), const(1e-45), float16(0.1), bool(True)
    """
    module = round_trip(parse(text))
    x, p, *_ = module.main.params
    assert (x.name, x.type.shape[0].name, p.type.value.name) == ("input.1", "batch size", "for")
    assert p.type.value.low < 0 and module.attrs["note"] == 'a "b"\n\u00e9'


def test_a_long_chain_needs_no_recursion():
    steps = "".join(f"    x{k + 1} = relu(x{k})\n" for k in range(5000))
    module = round_trip(parse(f"def main(x0: float32[n]):\n{steps}    return x5000"))
    assert len(list(module.main.body.bindings)) == 5000


def test_a_long_chain_of_functions_needs_no_recursion():
    text = "".join(f"def f{k}(x: float32[n]):\n    return f{k + 1}(x)\n" for k in range(1500))
    module = parse(f"{text}def f1500(x: float32[n]):\n    return x")
    assert isinstance(next(module.functions["f0"].body.bindings).value, nodes.Call)


def test_printing_is_stable():
    text = show(parse("def main(x: float32[n, 4]):\n with dataflow('body'):\n  y = exp(x) + 1\n return y"))
    assert text == (
        "def main(x: float32[n, 4]) -> float32[n, 4]:\n"
        '    with dataflow("body"):\n'
        "        v: float32[n, 4] = exp(x)\n"
        "        y: float32[n, 4] = add(v, const(1.0, float32))\n"
        "        output(y)\n"
        "    return y\n"
    )
    assert show(parse(text)) == text


def test_modules_and_functions_print_as_script():
    module = parse("def main(x: float32[n]):\n    return x + const([1.0])")
    assert str(module) == str(module.main) == show(module)
