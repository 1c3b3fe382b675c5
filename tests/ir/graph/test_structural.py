import gc
import subprocess
import sys
import weakref

import pytest

from tracetune.ir.graph.structural import first_difference, structural_equal, structural_hash
from tracetune.ir.loop.key import kernel_key
from tracetune.ir.script.parser import parse, parse_kernel

KERNEL = """
@kernel
def scale(a: float32[p, q], w: Weight[float32[q]], out: Out[float32[p]]):
    assert 1 <= q, "empty"
    for i in range(p):
        out[i] = sum(a[i, k] * w[k] + 0.0 for k in range(q))
"""
PROGRAM = f"""{KERNEL}
def main(x: float32[n, m], y: float32[m], flag: bool[()]):
    with dataflow():
        first = softmax(x, axis=1) - const([1.0])
        second = scale(first, y)
    if flag:
        result = second, shape(n)
    else:
        result = -second, shape(m)
    return result
"""


def test_names_do_not_count():
    renamed = PROGRAM
    for old, new in [
        ("first", "u"),
        ("scale", "f"),
        ("[n, m]", "[z, m]"),
        ("(n)", "(z)"),
        ("flag", "c"),
        ("out", "o"),
    ]:
        renamed = renamed.replace(old, new)
    assert structural_equal(parse(PROGRAM), parse(renamed))
    assert structural_hash(parse(PROGRAM)) == structural_hash(parse(renamed))


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ("axis=1", "axis=0", "main, v"),
        ("[1.0]", "[2.0]", "main, first"),
        ("+ 0.0", "+ -0.0", "main, second, kernel scale, stage out"),
        ("sum(", "max(", "main, second, kernel scale, stage out"),
        ("Weight[float32[q]]", "float32[q]", "main, second, kernel scale, signature"),
        ('"empty"', '"void"', "main, second, kernel scale, signature"),
        ("-second", "exp(second)", "main, result, else, v"),
        ("shape(m)", "shape(m + 1)", "main, result, else, result"),
        ("    if flag", "        output(first, second)\n    if flag", "main"),
        ("with dataflow", "with block", "main"),
        ("y: float32[m]", "y: float32[n]", "main"),
        ("def main", "@attrs(a=1)\ndef main", "main"),
        ("def main", "def other", "the module"),
    ],
)
def test_the_first_difference_is_located(old, new, place):
    left, right = parse(PROGRAM), parse(PROGRAM.replace(old, new))
    difference = first_difference(left, right)
    assert difference.place == place and difference.left != difference.right
    assert structural_hash(left) != structural_hash(right)


def test_a_kernel_key_ignores_sharing():
    loop = "@kernel\ndef k(x: float32[n], y: Out[float32[n]]):\n for i in range(n):\n  "
    shared, repeated = "t = exp(x[i])\n  y[i] = t * t", "y[i] = exp(x[i]) * exp(x[i])"
    assert kernel_key(parse_kernel(loop + shared)) == kernel_key(parse_kernel(loop + repeated))


def test_a_kernel_key_keeps_no_kernel_alive():
    kernel = parse_kernel(KERNEL)
    kernel_key(kernel)
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None


def test_hashes_are_the_same_in_another_process():
    code = (
        "import sys; from tracetune.ir.script.parser import parse\n"
        "from tracetune.ir.graph.structural import structural_hash as hash\n"
        "print(hash(parse(sys.stdin.read())))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], input=PROGRAM, capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == structural_hash(parse(PROGRAM))
