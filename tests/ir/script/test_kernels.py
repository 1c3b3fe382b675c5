import random
import textwrap

import numpy as np
import pytest
from random_kernels import random_kernel
from scripts import check_kernel, round_trip

import tracetune as tt
from tracetune.ir.graph.structural import assert_structural_equal
from tracetune.ir.loop import expr
from tracetune.ir.loop.evaluate import evaluate
from tracetune.ir.loop.kernel import LoopStage, Stage
from tracetune.ir.script.parser import parse, parse_kernel


def kernel(params, body):
    return f"@kernel\ndef k({params}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


MATMUL = "a: float32[n, p], b: float32[p, m], c: Out[float32[n, m]]"
ROWS = "x: float32[n, m], y: Out[float32[n, m]]"
ROW_SUMS = "x: float32[n, m], y: Out[float32[n]]"
VECTOR = "x: float32[n], y: Out[float32[n]]"

MATMULS = {
    "accumulator": """
        for i in range(n):
            for j in range(m):
                acc = 0
                for k in range(p):
                    acc += a[i, k] * b[k, j]
                c[i, j] = acc
    """,
    "in place": """
        for i, j in grid(n, m):
            c[i, j] = 0
            for k in range(p):
                c[i, j] = c[i, j] + a[i, k] * b[k, j]
    """,
    "two nests, reordered": """
        for j, i in grid(m, n):
            c[i, j] = 0.0
        for k, i, j in grid(p, n, m):
            c[i, j] += a[i, k] * b[k, j]
    """,
    "split with a tail": """
        for outer, j, inner in grid((n + 3) // 4, m, 4):
            i = outer * 4 + inner
            if i < n:
                acc: float32 = 0
                for k in range(p):
                    acc = a[i, k] * b[k, j] + acc
                c[i, j] = acc
    """,
    "stepping": """
        for start in range(0, n, 4):
            for i in range(start, start + 4):
                for j in parallel(m):
                    if i < n:
                        c[i, j] = sum(a[i, k] * b[k, j] for k in range(p))
    """,
    "fused": """
        for f in range(n * m):
            acc = 0.0
            for k in range(p):
                acc += a[f // m, k] * b[k, f % m]
            c[f // m, f % m] = acc
    """,
    "fused the other way": """
        for f in range(n * m):
            c[f % n, f // n] = sum(a[f % n, k] * b[k, f // n] for k in range(p))
    """,
}


@pytest.mark.parametrize("form", MATMULS)
def test_every_way_to_write_a_matmul_is_the_same_stage(form):
    plain = "for i, j in grid(n, m):\n    c[i, j] = sum(a[i, k] * b[k, j] for k in range(p))"
    written = check_kernel(kernel(MATMUL, MATMULS[form]), n=7, m=3, p=5)
    assert_structural_equal(written, parse_kernel(kernel(MATMUL, plain)))


REGULAR = {
    "softmax": (
        ROWS,
        """
        for i in range(n):
            top = -inf
            for j in range(m):
                top = max(top, x[i, j])
            total = 0
            for j in range(m):
                y[i, j] = exp(x[i, j] - top)
                total += y[i, j]
            for j in range(m):
                y[i, j] /= total
        """,
    ),
    "layer norm": (
        ROWS,
        """
        for i in range(n):
            mean = sum(x[i, k] for k in range(m)) / m
            variance = sum((x[i, k] - mean) ** 2 for k in range(m)) / m
            for j in range(m):
                y[i, j] = (x[i, j] - mean) / sqrt(variance + 1e-5)
        """,
    ),
    "branches": (
        VECTOR,
        """
        for i in range(n):
            if i == 0:
                y[i] = 0
            elif x[i] > 0:
                y[i] = x[i] - x[i - 1]
            else:
                y[i] = -1
        """,
    ),
    "variable set in both branches": (
        VECTOR,
        """
        for i in range(n):
            if x[i] > 0:
                v = x[i]
            else:
                v = 0
            y[i] = v * 2
        """,
    ),
    "start value and subtraction": (
        ROW_SUMS,
        """
        for i in range(n):
            y[i] = x[i, 0]
            for j in range(1, m):
                y[i] = y[i] - x[i, j] + 1
        """,
    ),
    "counting": (
        ROW_SUMS,
        """
        for i in range(n):
            count = 0
            for j in range(m):
                if x[i, j] > 0:
                    count += 1
            y[i] = count / 2 + sum(x[i, j] for j in range(m) if j % 2 == 0)
        """,
    ),
    "reversed": (VECTOR, "for i in range(n - 1, -1, -1):\n    y[i] = x[n - 1 - i]"),
    "flattened": (
        "x: float32[n, m], y: Out[float32[n * m]]",
        "for i, j in grid(n, m):\n    y[i * m + j] = x[i, j]",
    ),
    "fused and split": (
        "x: float32[24], y: Out[float32[4, 6]]",
        "for a, b in grid(3, 8):\n    f = a * 8 + b\n    y[f // 6, f % 6] = x[f]",
    ),
    "whole sum": (
        "x: float32[n, m], y: Out[float32[()]]",
        "total = 0\nfor i, j in grid(n, m):\n    total += x[i, j]\ny[()] = total",
    ),
    "buffer inside a loop": (
        ROWS,
        """
        for i in range(n):
            row: float32[m]
            for j in range(m):
                row[j] = x[i, j] * 2
            for j in range(m):
                y[i, j] = row[m - 1 - j]
        """,
    ),
    "gather": ("x: float32[n], at: int64[m], y: Out[float32[m]]", "for i in range(m):\n    y[i] = x[at[i]]"),
}


@pytest.mark.parametrize("name", REGULAR)
def test_regular_loops_become_stages(name):
    assert all(isinstance(stage, Stage) for stage in check_kernel(kernel(*REGULAR[name]), n=5, m=7).stages)


IRREGULAR = {
    "insertion sort": """
        for i in range(n):
            y[i] = x[i]
        for i in range(1, n):
            key = y[i]
            j = i
            while j > 0 and y[j - 1] > key:
                y[j] = y[j - 1]
                j -= 1
            y[j] = key
    """,
    "swaps": """
        for i in range(n):
            y[i] = x[i]
        for i in range(n // 2):
            y[i], y[n - 1 - i] = y[n - 1 - i], y[i]
    """,
    "running sum": """
        total = 0
        for i in range(n):
            total += x[i]
            y[i] = total
    """,
    "recurrence": """
        for i in range(n):
            y[i] = x[i] + (y[i - 1] * 0.5 if i > 0 else 0)
    """,
    "triangle": """
        for i in range(n):
            y[i] = sum(x[k] for k in range(i + 1))
    """,
    "condition that its branch changes": """
        for i in range(n):
            y[i] = x[i]
            if y[i] > 0:
                y[i] = -1
                y[i] = y[i] * 3
    """,
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_other_loops_run_as_written(name):
    text = kernel(VECTOR, IRREGULAR[name])
    written = check_kernel(text, n=9)
    assert [type(stage) for stage in written.stages] == [LoopStage]
    x = np.random.default_rng(1).standard_normal(33).astype(np.float32)
    np.testing.assert_allclose(
        tt.build(parse(text))(x), evaluate(written, [x], [33])[0], rtol=1e-5, atol=1e-6
    )


def random_nest(seed):
    """Loops with and without dependences between their iterations. All accesses are in range."""
    choose = random.Random(seed).choice

    def element(axes):
        first, second = (choose([*axes, *axes, f"3 - {choose(axes)}", "0"]) for _ in range(2))
        flat = f"{choose(axes)} * 4 + {choose(axes)}"
        plain = f"{axes[0]}, {axes[-1]}"
        return choose([plain, plain, plain, f"{first}, {second}", f"({flat}) // 4, ({flat}) % 4"])

    def value(axes):
        return choose([f"x[{element(axes)}]"] * 4 + [f"y[{element(axes)}]", f"s[{choose(axes)}]", "v", "2.0"])

    def block(axes, depth):
        for _ in range(choose([1, 1, 2])):
            kind = choose(["loop"] * (3 - len(axes)) * 2 + ["store", "if"] if depth < 4 else ["store"])
            if kind == "loop":
                yield f"for {'ijk'[len(axes)]} in range(4):"
                yield from ("    " + line for line in block([*axes, "ijk"[len(axes)]], depth + 1))
            elif kind == "if":
                yield f"if {choose([f'{value(axes)} > 0', f'{choose(axes)} < 2'])}:"
                yield from ("    " + line for line in block(axes, depth + 1))
            else:
                target = choose([f"y[{element(axes)}]", f"s[{axes[0]}]", "v"])
                forms = [f"= {value(axes)}", f"+= {value(axes)}", f"-= {value(axes)}", f"*= {value(axes)}"]
                yield f"{target} {choose([*forms, f'= max({target}, {value(axes)})'])}"

    start = ["for i, j in grid(4, 4):", "    y[i, j] = x[j, i]", "for i in range(4):", "    s[i] = 0"]
    loops = ["for i in range(4):", "    v: float32 = 1", *("    " + line for line in block(["i"], 1))]
    body = "\n".join([*start, *loops, "    s[i] += v"])
    return kernel("x: float32[4, 4], y: Out[float32[4, 4]], s: Out[float32[4]]", body)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_random_loops_compute_what_python_does():
    staged = [isinstance(check_kernel(random_nest(seed)).stages[-1], Stage) for seed in range(150)]
    assert 15 < sum(staged) < 135


def checks(written):
    return [
        node for stage in written.stages for node in expr.walk(*stage.values) if isinstance(node, expr.Check)
    ]


def test_accesses_that_are_proved_in_range_cost_nothing():
    body = """
        assert n <= m
        for i in range(n):
            beside = (x[i - 1] if i > 0 else 0) + (x[i + 1] if i + 1 < n else 0)
            y[i] = beside + x[i // 2] + x[(i + 3) % n] + z[i]
    """
    assert not checks(check_kernel(kernel(f"z: float32[m], {VECTOR}", body), n=5, m=6))


@pytest.mark.parametrize(
    ("body", "at"),
    [
        ("for i in range(n):\n    y[i] = x[i + 1]", [0]),
        ("for i in range(n):\n    y[i] = x[i - 1]", [0]),
        ("for i in range(n):\n    y[i] = x[at[0]]", [-1]),
        ("for i in range(n):\n    y[i] = x[at[0]]", [2**40]),
        ("for i in range(n):\n    y[i] = float32(at[i])", [0]),
        ("for i in range(n):\n    y[i] = float32(at[i % m])", []),
        ("for i in range(n):\n    y[i] = x[(i + n * m) // m]", [0, 0]),
        ("for i in range(n):\n    y[i] = float32(at[i // (n * m)])", []),
        ("for i in range(n + 1):\n    y[i] = 0", [0]),
        ("for i in range(n):\n    y[i] = 0\ny[at[0]] = 1", [2**40]),
        ("for i in range(at[0]):\n    y[i] = 0", [4]),
        ("j = 0\nwhile x[j] >= 0:\n    j += 1\nfor i in range(n):\n    y[i] = float32(j)", [0]),
    ],
)
def test_other_accesses_are_checked_at_run_time(body, at):
    module = round_trip(parse(kernel(f"at: int64[m], {VECTOR}", body)))
    with pytest.raises(tt.Error, match="out of range"):
        tt.build(module)(np.array(at, np.int64), np.ones(3, np.float32))


def test_a_variable_may_meet_its_dtype_after_the_loops_that_write_it():
    body = """
        count = 0
        for i in range(n):
            if x[i] > 0:
                count += 1
        for i in range(n):
            y[i] = x[i] * count
    """
    check_kernel(kernel(VECTOR, body), n=7)


def test_a_variable_may_meet_its_dtype_through_a_copy():
    body = """
        a = 0
        b = 1
        for i in range(n):
            old = a
            a = b
            b = old + x[i]
            y[i] = a
    """
    check_kernel(kernel(VECTOR, body), n=7)


def test_a_reducer_of_several_values():
    text = """
        @kernel
        def extremes(x: float32[n, m], low: Out[float32[n]], high: Out[float32[n]]):
            @reducer(inf, -inf)
            def both(low_a, high_a, low_b, high_b):
                return min(low_a, low_b), max(high_a, high_b)
            for i in range(n):
                low[i], high[i] = both((x[i, k], x[i, k]) for k in range(m))
    """
    x = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
    low, high = evaluate(round_trip(parse_kernel(text)), [x], [3, 5])
    assert (low == x.min(1)).all() and (high == x.max(1)).all()


def test_a_size_that_no_tensor_tells_is_a_parameter():
    params = "x: float32[n * 12], y: Out[float32[n * 3, 4]], n: Size"
    model = tt.build(parse(kernel(params, "for i, j in grid(n * 3, 4):\n    y[i, j] = x[i * 4 + j] * n")))
    x = np.arange(24, dtype=np.float32)
    np.testing.assert_array_equal(model(x, 2), x.reshape(6, 4) * 2)


def test_random_kernels_round_trip():
    for seed in range(100):
        round_trip(random_kernel(random.Random(seed)))


def test_a_long_run_of_updates_is_cut_into_stages():
    updates = "    y[i] = y[i] * 0.5 + v\n    if y[i] > 0:\n        v = v * 0.9 - x[i]\n" * 60
    check_kernel(kernel(VECTOR, f"for i in range(n):\n    v = x[i]\n    y[i] = 1\n{updates}"), n=6)


def test_long_chains_of_shared_expressions_stay_linear():
    steps = "".join(f"    t{k + 1} = t{k} * t{k} + 0.25\n" for k in range(2000))
    round_trip(parse_kernel(kernel(VECTOR, f"for i in range(n):\n    t0 = x[i]\n{steps}    y[i] = t2000")))
