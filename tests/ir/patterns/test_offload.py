import math
import subprocess
import sys

import numpy as np
import pytest
from lowered import kernels, lower, normal
from networks import Network
from onnx_graphs import assert_same, graph_model, runtime_results

import tracetune as tt
from tracetune.ir.patterns.language import anything, call
from tracetune.ir.script.parser import parse, parse_kernel
from tracetune.offloading import register_implementation

erf = np.vectorize(math.erf, otypes=[np.float32])


def attention(query, key, value, mask, scale):
    scores = query @ np.swapaxes(key, -1, -2) * scale + (0 if mask is None else mask)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


def layer_norm(x, scale, bias, epsilon):
    axes = tuple(range(x.ndim - scale.ndim, x.ndim))
    standard = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return standard * scale + (0 if bias is None else bias)


def conv(x, weight, bias, strides, pads, dilations, groups):
    assert groups == 1 and (dilations == 1).all()
    space = range(2, x.ndim)
    padded = np.pad(x, [(0, 0), (0, 0), *pads.reshape(2, -1).T])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], tuple(space))
    windows = windows[:, :, *(slice(None, None, stride) for stride in strides)]
    total = np.tensordot(windows, weight, ([1, *range(x.ndim, windows.ndim)], [1, *space]))
    return np.moveaxis(total + bias, -1, 1)


IN_NUMPY = {
    "attention": attention,
    "layer_norm": layer_norm,
    "conv1d_bias": conv,
    "conv2d_bias": conv,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "linear_bias": lambda x, weight, bias: x @ weight + bias,
    "linear": np.matmul,
    "matmul": np.matmul,
    "embedding": lambda table, indices: table[indices],
}


def graph(inputs, nodes, constants="", opset=23):
    return graph_model(f"({inputs}) => (float y) {f'<{constants}>' * bool(constants)} {{ {nodes} }}", opset)


def convolution(space):
    net = Network()
    return net.model([2, 3, *[7] * space], net.conv("conv", "image", 3, 4, 3, 2, space=space))


QKV = "float[2, 3, 4, 8] q, float[2, 3, 5, 8] k, float[2, 3, 5, 6] v"
TRANSPOSED = "t = Transpose<perm = [0, 1, 3, 2]>(k)"
NORM = "float[2, 3, 4] x, float[4] s, float[4] b"
STANDARD = """m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) p = Pow(d, two) var = ReduceMean<axes = [-1]>(p)
    e = Add(var, eps) r = Sqrt(e) n = Div(d, r)"""
NORM_CONSTANTS = "float two = {2}, float eps = {0.1}"
GELU_CONSTANTS = "float root = {1.4142135}, float one = {1}, float half = {0.5}"

FORMS = [
    ("attention", graph(QKV, "y = Attention(q, k, v)")),
    ("attention", graph(f"{QKV}, float[4, 5] m", "y = Attention<scale = 0.1>(q, k, v, m)")),
    (
        "attention",
        graph(
            f"{QKV}, float[2, 1, 1, 5] m",
            f"{TRANSPOSED} p = MatMul(q, t) s = Div(p, c) b = Add(m, s) w = Softmax(b) y = MatMul(w, v)",
            "float c = {3}",
        ),
    ),
    (
        "attention",
        graph(
            f"{QKV}, float[1] c",
            f"{TRANSPOSED} a = Mul(q, c) b = Mul(t, c) p = MatMul(a, b) w = Softmax(p) y = MatMul(w, v)",
        ),
    ),
    ("layer_norm", graph(NORM, "y = LayerNormalization<epsilon = 0.1>(x, s, b)")),
    ("layer_norm", graph("float[2, 3, 4] x, float[3, 4] s", "y = LayerNormalization<axis = 1>(x, s)")),
    ("layer_norm", graph(NORM, f"{STANDARD} g = Mul(n, s) y = Add(g, b)", NORM_CONSTANTS, 17)),
    ("gelu", graph("float[9] x", "y = Gelu(x)")),
    (
        "gelu",
        graph(
            "float[9] x",
            "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
            GELU_CONSTANTS,
        ),
    ),
    (
        "gelu",
        graph(
            "float[9] x",
            "d = Div(x, root) e = Erf(d) a = Add(one, e) m = Mul(half, a) y = Mul(x, m)",
            GELU_CONSTANTS,
        ),
    ),
    ("gelu_tanh", graph("float[9] x", 'y = Gelu<approximate = "tanh">(x)')),
    ("conv1d_bias", convolution(1)),
    ("conv2d_bias", convolution(2)),
    ("linear_bias", graph("float[2, 3] x, float[4, 3] w, float[4] b", "y = Gemm<transB = 1>(x, w, b)")),
    (
        "linear_bias",
        graph("float[5, 2, 3] x, float[3, 4] w, float[1, 4] b", "p = MatMul(x, w) y = Add(b, p)"),
    ),
    ("linear", graph("float[5, 2] x", "y = MatMul(x, w)", "float[2, 2] w = {1, 2, 3, 4}")),
    ("matmul", graph("float[5, 2, 3] a, float[5, 3, 4] b", "y = MatMul(a, b)")),
    ("embedding", graph("float[5, 3] table", "y = Gather(table, at)", "int64[1, 2] at = {4, 0}")),
]
LOOKALIKES = [
    ("attention", graph(QKV, f"{TRANSPOSED} p = MatMul(q, t) w = Softmax<axis = 2>(p) y = MatMul(w, v)")),
    ("layer_norm", graph(NORM, f"{STANDARD.replace('[-1]', '[1]')} y = Mul(n, s)", NORM_CONSTANTS, 17)),
    (
        "gelu",
        graph(
            "float[9] x",
            "d = Div(x, half) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
            GELU_CONSTANTS,
        ),
    ),
    ("linear_bias", graph("float[4, 3] x, float[3, 4] w, float[4, 1] b", "p = MatMul(x, w) y = Add(p, b)")),
    ("conv1d_bias", graph("float[1, 2, 4] x, float[4, 2, 1] w, float[4] b", "c = Conv(x, w) y = Add(c, b)")),
]


def calls_made(composite, model):
    """Checks the model against ONNX Runtime with the composite in NumPy, and counts the calls of that."""
    for output in model.graph.output:
        output.ClearField("type")
    calls = []
    with register_implementation(composite, lambda *args: calls.append(args) or IN_NUMPY[composite](*args)):
        built = tt.build(model)
    feeds = {spec.name: normal(*spec.shape, seed=seed) for seed, spec in enumerate(built.inputs)}
    assert_same(built(**feeds), runtime_results(model, feeds)[0])
    return len(calls)


@pytest.mark.parametrize(("composite", "model"), FORMS)
def test_every_form_of_a_composite_reaches_its_implementation(composite, model):
    assert calls_made(composite, model) == 1


@pytest.mark.parametrize(("composite", "model"), LOOKALIKES)
def test_lookalikes_do_not(composite, model):
    assert calls_made(composite, model) == 0


DENSE = """
    def main(x: float32[n, 3, 4], w: float32[4, 5]):
        with dataflow():
            y = relu(x @ w)
        return y
"""
X, W = normal(2, 3, 4), normal(4, 5)
PRODUCT = """
    @kernel
    def product(a: float32[m, k], b: float32[k, p], c: Out[float32[m, p]]):
        for i, j in grid(m, p):
            acc = 0
            for r in range(k):
                acc += b[r, j] * a[i, r]
            c[i, j] = acc
"""
# These differ from what they replace, which shows that they ran.
DOUBLED = PRODUCT.replace("= acc", "= acc * 2").replace("product", "doubled")
LEAKY = """
    @kernel
    def leaky(x: float32[a, b, 5], y: Out[float32[a, b, 5]]):
        for i, j, k in grid(a, b, 5):
            y[i, j, k] = max(x[i, j, k], -0.5)
"""


def test_a_function_for_a_graph_pattern_until_it_is_removed():
    pattern = call("relu", anything("x") @ anything("w"))
    with register_implementation(pattern, lambda x, w: x @ w + 1):
        model = tt.build(parse(DENSE))
    with register_implementation(pattern, lambda x, w: x @ w, check=lambda match: match["x"].type.rank == 2):
        vetoed = tt.build(parse(DENSE))
    assert_same(model(X, W), X @ W + 1)
    assert_same(vetoed(X, W), np.maximum(X @ W, 0))
    assert_same(tt.build(parse(DENSE))(X, W), np.maximum(X @ W, 0))


def test_a_kernel_for_a_graph_pattern_takes_the_matches_that_it_fits():
    with register_implementation(call("relu", anything("x")), parse_kernel(LEAKY)):
        assert_same(tt.build(parse(DENSE))(X, W), np.maximum(X @ W, -0.5))
        narrow = tt.build(parse(DENSE.replace("4, 5", "4, 2")))
    assert_same(narrow(X, W[:, :2].copy()), np.maximum(X @ W[:, :2], 0))


@pytest.mark.parametrize("implementation", [lambda a, b: 2 * (a @ b), parse_kernel(DOUBLED)])
def test_a_loop_pattern_matches_what_computes_the_same(implementation):
    seen = []
    with register_implementation(
        parse_kernel(PRODUCT), implementation, lambda match: not seen.append(match.sizes)
    ):
        assert_same(tt.build(parse(DENSE))(X, W), np.maximum(2 * (X @ W), 0))
        assert (str(seen[0]["m"]), seen[0]["k"], seen[0]["p"]) == ("n * 3", 4, 5)
        other = "def main(a: float32[4, 4], b: float32[4, 4]):\n return einsum(a, b, equation='ik,jk->ij')"
        assert_same(tt.build(parse(other))(W[:, :4].copy(), W[:, 1:].copy()), W[:, :4] @ W[:, 1:].T)


def test_a_loop_pattern_matches_a_fused_kernel():
    with register_implementation(parse_kernel(PRODUCT.replace("= acc", "= max(acc, 0)")), lambda a, b: a @ b):
        assert not kernels(lower(DENSE))
        assert_same(tt.build(parse(DENSE))(X, W), X @ W)


def test_mistakes_are_named():
    with pytest.raises(tt.Error, match="no composite called dense"):
        register_implementation("dense", np.matmul)
    with pytest.raises(tt.Error, match="takes x, weight, bias"):
        register_implementation("linear_bias", lambda x, weight: x)
    with (
        register_implementation(anything("x") @ anything(), np.negative),
        pytest.raises(tt.Error, match="w without naming"),
    ):
        tt.build(parse(DENSE))
    with register_implementation("matmul", lambda a, b: a), pytest.raises(tt.Error):
        tt.build(parse(DENSE))(X, W)


def test_another_process_registers_the_function_by_its_name(tmp_path):
    with register_implementation("matmul", np.matmul, name="my.matmul"):
        tt.build(parse(DENSE)).save(tmp_path / "dense.tt")
    code = (
        "import sys, numpy as np, tracetune as tt\n"
        "tt.register_function('my.matmul', lambda a, b: a @ b + 1)\n"
        "print(tt.load(sys.argv[1])(np.ones((1, 3, 4), 'f'), np.ones((4, 5), 'f')).mean())"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "dense.tt"], capture_output=True, text=True)
    assert done.stdout.strip() == "5.0", done.stderr
