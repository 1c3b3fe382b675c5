import numpy as np
import pytest
from onnx_graphs import check_model, check_node, floats, graph_model, run_node

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("as_float", [False, True])
def test_a_fully_masked_row_gives_zeros(as_float):
    mask = np.ones((3, 5), bool)
    mask[1] = False
    operands = [floats(RNG, 2, 2, length, 8) for length in (3, 5, 5)]
    y = run_node(
        "Attention", [*operands, np.where(mask, 0, -np.inf).astype("f") if as_float else mask], opset=23
    )
    assert not y[:, :, 1].any()
    np.testing.assert_allclose(y[:, :, ::2], run_node("Attention", operands, opset=23)[:, :, ::2], atol=1e-6)


@pytest.mark.parametrize("penalty", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_a_fully_masked_row_of_softmax_leaves_the_other_rows_alone(penalty):
    x = np.float32([[penalty] * 20, [0] * 10 + [penalty] * 10])
    expected = [[np.nan if penalty == -np.inf else 0.05] * 20, [0.1] * 10 + [0] * 10]
    np.testing.assert_allclose(run_node("Softmax", [x]), expected, rtol=1e-6)


def test_grouped_causal_attention_with_a_cache_of_any_length():
    model = graph_model(
        """(float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v,
            float[b, 2, p, 8] pk, float[b, 2, p, 8] pv) => (y, nk, nv) {
            y, nk, nv = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, , pk, pv)
        }""",
        opset=23,
    )

    def feeds(b, s, p):
        shapes = {"q": (b, s, 32), "k": (b, s, 16), "v": (b, s, 16), "pk": (b, 2, p, 8), "pv": (b, 2, p, 8)}
        return {name: floats(RNG, *shape) for name, shape in shapes.items()}

    check_model(model, feeds(1, 5, 0), feeds(2, 1, 9), feeds(1, 3, 4))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, places = [floats(RNG, 20, 3), floats(RNG, 20, 3)], RNG.integers(0, 20, (2, 5))
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": 6, "num_heads": 2}
    check_node("RotaryEmbedding", [floats(RNG, 2, 5, 16), *tables, places], opset=23, **attrs)
