import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tracetune as tt
from tracetune.ir.graph.traverse import kernel_calls
from tracetune.ir.passes.knobs import Choices
from tracetune.ir.passes.pipeline import lower_module

RNG = np.random.default_rng(0)


def network(shape, weights, pad, stride=1):
    lines = [f'W{n} = weight("{n}", float32{list(w.shape)})' for n, w in enumerate(weights)]
    lines += [f"def main(x: float32[{shape}]):", " with dataflow():"]
    for n in range(len(weights)):
        lines.append(
            f"  x = conv({'relu(x)' if n else 'x'}, W{n}, pads={(pad,) * 4}, strides={(stride,) * 2})"
        )
    return tt.parse("\n".join([*lines, " return x"]), {str(n): w for n, w in enumerate(weights)})


def direct(x, weights, pad):
    for n, w in enumerate(weights):
        padded = np.pad(np.maximum(x, 0) if n else x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        x = np.einsum("ncyxrs,fcrs->nfyx", sliding_window_view(padded.astype("d"), (3, 3), (2, 3)), w)
    return x


def filters(*channels):
    return [RNG.standard_normal((f, c, 3, 3), "f") / (3 * c**0.5) for c, f in zip(channels, channels[1:])]  # noqa: B905, RUF007


def stage_names(module):
    return {
        stage.name for call in kernel_calls(lower_module(module, "x86-64-v4")) for stage in call.kernel.stages
    }


@pytest.mark.parametrize("algorithm", ["winograd2", "winograd4"])
@pytest.mark.parametrize(
    ("height", "width", "pad", "channels"), [(8, 12, 1, (16, 32)), (9, 7, 0, (5, 19, 8))]
)
def test_it_equals_the_direct_sum(algorithm, height, width, pad, channels):
    weights = filters(*channels)
    with Choices({"conv.algorithm": algorithm}):
        module = network(f"n, {channels[0]}, {height}, {width}", weights, pad)
        assert "spectra" in stage_names(module)
        model = tt.build(module)
    for batch in (1, 3):
        x = RNG.standard_normal((batch, channels[0], height, width), "f")
        np.testing.assert_allclose(model(x), direct(x, weights, pad), atol=2e-5)


@pytest.mark.parametrize("algorithm", ["winograd2", "winograd4"])
def test_what_is_not_finite_spreads_no_further_than_in_the_direct_sum(algorithm):
    weights = filters(16, 16)
    with Choices({"conv.algorithm": algorithm}):
        model = tt.build(network("1, 16, 12, 12", weights, 1))
    x = RNG.standard_normal((1, 16, 12, 12), "f")
    x[0, 3, 5, 6], x[0, 1, 0, 11], x[0, 2, 10, 1] = np.inf, np.nan, -np.inf
    np.testing.assert_allclose(model(x), direct(x, weights, 1), atol=2e-5)


def test_by_default_it_is_used_only_where_it_saves_work():
    assert "spectra" in stage_names(network("1, 48, 40, 40", filters(48, 96), 1))
    assert "spectra" not in stage_names(network("1, 3, 40, 40", filters(3, 16), 1))
    assert "spectra" not in stage_names(network("1, 48, 40, 40", filters(48, 96), 1, stride=2))
    assert "spectra" not in stage_names(network("1, 256, 2, 2", filters(256, 256), 1))
