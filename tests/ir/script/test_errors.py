import random
import re

import pytest

from tracetune.ir.script.parser import ScriptError, parse
from tracetune.ir.script.reading.source import MAX_NESTING

F = "def main(x: float32[n, 4]):\n"
K = "@kernel\ndef k(x: float32[n], y: Out[float32[n]]):\n"
LOOP = K + "    for i in range(n):\n"

# The error must point at the place of the ^, which is no part of the script.
MISTAKES = [
    (F + "    return x +^", "invalid syntax"),
    ("def main(x: float32[n], a: float32):\n    return ^x * a", "not a scalar"),
    (F + "    return ^xx", "unknown name xx"),
    (F + "    return ^rleu(x)", "did you mean relu"),
    (F + "    return exp(^x @ x @ const([1.0]))", "matmul"),
    (F + "    return ^softmax(x, axes=1)", "softmax cannot take these arguments"),
    (F + "    y: ^float32[n, 5] = x\n    return y", "the value is float32[n, 4], not float32[n, 5]"),
    (F + "    y: float32[^m, 4] = x\n    return y", "unknown name m"),
    (F + "    é = x\n    return é + ^y", "unknown name y"),
    (
        F + "    with dataflow():\n        a = exp(x)\n        b = exp(a)\n        output(b)\n    return ^a",
        "not an output",
    ),
    (F + "    with dataflow():\n        ^a = extern('f', x)\n    return a", "cannot hold"),
    (F + "    ^for i in range(3):\n        x = exp(x)\n    return x", "loops belong in a @kernel"),
    (F + "    if ^x:\n        return x\n    return x", "one element"),
    (F + "    if n > 1:\n        y = x\n    return ^y", "unknown name y"),
    (F + "    return ^main(x)", "must state its result"),
    (F + "    return ^view(x, float32[n, 3])", "as many elements"),
    (F + "    return match_cast(x, float32[2 * ^k, 4])", "k appears only inside expressions"),
    (F + "    return weight(^'w', float32[3])", "no weight w was given"),
    (F + "    return const(^[[1], [2, 3]])", "equal length"),
    (F + "    return ^const([300], int8)", "300 is not a value of int8"),
    ("^" + F + "    y = x", "does not return"),
    ("def main(x: float32[2 * ^n]):\n    return x", "n appears only inside expressions"),
    ("def main(x: ^flaot32[n]):\n    return x", "did you mean float32"),
    ("def main(x: float32[^-1]):\n    return x", "cannot be negative"),
    ("def main(k: int64, x: float32[^k]):\n    return x", "k: Size"),
    ("def main(x: float32[3]) -> ^int8[3]:\n    return x", "must return"),
    ("^import os", "never run"),
    ("^", "must define a function"),
    (LOOP + "        ^x[i] = 0", "x is an input"),
    (LOOP + "        y[i] = ^x[i, i]", "has 1 dimensions"),
    (LOOP + "        y[i] = x[^x[i]]", "an index must be an integer"),
    (K + "    j = 0\n    while x[^j] > 0:\n        j += 1\n    y[0] = j", "must be an integer"),
    (LOOP + "        y[i] = ^x[i] + float64(x[i])", "operands of one type"),
    (LOOP + "        y[i] = ^int64(i) / 2", "/ is for floats"),
    (LOOP + "        ^i = 0", "cannot be assigned"),
    (LOOP + "        ^break", "no break"),
    (K + "    ^for i in range(n):\n        y[i] += x[i]", "reads y before anything writes it"),
    (K.replace("def", "^def") + "    pass", "nothing writes the result y"),
    (K + "    for i in ^x:\n        y[i] = 0", "a loop runs over range"),
    (LOOP + "        y[i] = 0\ndef main(x: float32[2, 3]):\n    return k(^x)", "x of k is float32[2]"),
]


@pytest.mark.parametrize(("marked", "reason"), MISTAKES, ids=[reason for _, reason in MISTAKES])
def test_a_mistake_is_named_with_line_and_column(marked, reason):
    lines = marked[: marked.index("^")].split("\n")
    with pytest.raises(ScriptError, match=re.escape(reason)) as caught:
        parse(marked.replace("^", ""))
    assert (caught.value.line, caught.value.column) == (len(lines), len(lines[-1]) + 1)
    assert f"line {len(lines)}, column {len(lines[-1]) + 1}" in str(caught.value)


def test_columns_count_in_the_indented_text():
    with pytest.raises(ScriptError) as caught:
        parse("\n      def main():\n          return y\n  ")
    assert (caught.value.line, caught.value.column) == (3, 18)


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "a = {}",
        "attrs(a={})",
        "@{}\ndef main():\n return 1",
        "def main(x: {}):\n return x",
        "def main(x={}):\n return x",
        "def main():\n return {}",
        "def main():\n return const({})",
        LOOP + "        y[i] = {}",
    ],
)
def test_the_text_is_never_executed(template, tmp_path):
    with pytest.raises(ScriptError):
        parse(template.format(f"open({str(tmp_path / 'made')!r}, 'w')"))
    assert not list(tmp_path.iterdir())


TOO_MUCH = {
    "calls": F + "    return " + "relu(" * MAX_NESTING + "x" + ")" * MAX_NESTING,
    "parentheses": F + "    return " + "(" * 5000 + "x" + ")" * 5000,
    "a sum": F + "    return x" + " + x" * 100_000,
    "signs": F + "    return " + "-" * 100_000 + "x",
    "early returns": F + "    if n > 1:\n        return x\n" * 500 + "    return x",
    "doubling tuples": F + "    x = x, x\n" * 100 + "    return x",
    "nested tuples": F + "    x = (x,)\n" * 5000 + "    return x",
    "powers of a size": F + "    m = n + 1\n" + "    m = m * m\n" * 50 + "    return m",
    "powers of a symbol": F + "    m = n\n" + "    m = m * m\n" * 50 + "    return m",
    "quotients of a size": F + "    m = n\n" + "    m = m // 3 + m % 5\n" * 200 + "    return m",
    "a huge number": F + "    m = 10\n" + "    m = m * m\n" * 50 + "    return m",
    "variables": LOOP + "".join(f"        v{k}: float32 = 0\n" for k in range(2000)) + "        y[i] = 0",
    "NUL": F + "    return x\0",
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_text_past_a_limit_is_refused(name):
    with pytest.raises(ScriptError) as caught:
        parse(TOO_MUCH[name])
    assert len(str(caught.value)) < 500


def test_nesting_just_below_the_limit_works():
    depth = MAX_NESTING - 5
    module = parse(F + "    return " + "relu(" * depth + "x" + ")" * depth)
    assert len(list(module.main.body.bindings)) == depth
    parse(LOOP + "        y[i] = " + "exp(" * depth + "x[i]" + ")" * depth)


SAMPLE = """
w = const([[1.0, 2.0], [3.0, 4.0]], float32)
@kernel
def k(x: float32[n, 2], y: Out[float32[n]], z: Out[int64[n]], s: Size):
    assert s <= n, "short"
    t: float32[n]
    for i in range(n):
        acc = 0
        for j in range(0, 2, 1):
            if x[i, j] > 0 and j < s:
                acc += x[i, j] * 2
        t[i] = max(acc, sum(x[i, q] for q in range(2)))
    @reducer(float32(0), int64(0))
    def both(a, b, c, d):
        return a + c, b + d
    for i in range(n):
        for j in reduction(n):
            y[i], z[i] = both(t[j], j)
@attrs(note="a")
def main(x: float32[n, 2], s: Shape[_], c: bool[()]) -> tuple[float32[n], Object]:
    def f(v: float32[m]):
        return softmax(v, axis=0)
    with dataflow():
        y, z = k(x @ w, s=s[0])
        output(y)
    if c:
        y = f(y) + 1
    u = match_cast(unique(y), float32[p])
    return y, extern("g", u, shape(p, 2))
"""


def test_damaged_scripts_parse_or_get_a_script_error():
    parse(SAMPLE)
    tokens = re.findall(r"\w+(?:\.\d+)?|\s+|.", SAMPLE)
    words = [n for n, token in enumerate(tokens) if token[0].isalnum()]
    choices = [
        *(tokens[n] for n in words),
        "()",
        "None",
        "-1",
        "1.5",
        "'a'",
        "(n, 1)",
        "x.shape",
        "True",
        "[1]",
        "*s",
    ]
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        damaged = list(tokens)
        damaged[draw.choice(words)] = draw.choice(choices)
        try:
            parse("".join(damaged))
        except ScriptError:
            refused += 1
    assert 1000 < refused < 1500
