"""Lower precision on request, against NumPy's and ONNX Runtime's float32."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_graphs import floats, runtime_results
from qdq import float_model

import tracetune as tt
from tracetune.ir.passes.kernels.access import contraction_factors
from tracetune.schedules.search.space import Space

RNG = np.random.default_rng(0)
WEIGHT = floats(RNG, 131, 70)
DENSE = float_model("(float[n, 131] x) => (y) { y = MatMul(x, w) }", RNG, w=WEIGHT)
IMAGES = float_model(
    """(float[2, 3, 12, 12] x) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, first, bias)
        b = Relu(a)
        c = Conv<group=16>(b, depthwise)
        y = Conv<group=2, strides=[2, 2]>(c, last)
    }""",
    RNG,
    first=(16, 3, 3, 3),
    bias=16,
    depthwise=(16, 1, 3, 3),
    last=(20, 8, 2, 2),
)
# The small branch adds a thousandth as much error as the large one, and does most of the work.
BRANCHES = float_model(
    "(float[128, 512] x) => (y, z) { y = MatMul(x, large) z = MatMul(x, small) }",
    RNG,
    large=floats(RNG, 512, 16),
    small=floats(RNG, 512, 1024) / 1000,
)
SAMPLE = {"x": floats(RNG, 128, 512)}


def error_of(model, built, feeds):
    results = built(**feeds)
    pairs = zip(
        results if isinstance(results, tuple) else [results], runtime_results(model, feeds), strict=True
    )
    return max(np.abs(ours - theirs).max() for ours, theirs in pairs)


def test_bf16_rounds_the_operands_and_not_the_sums():
    x = floats(RNG, 9, 131)
    a, b = (array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (x, WEIGHT))
    np.testing.assert_allclose(tt.build(DENSE, precision="bf16")(x), a @ b, atol=1e-4)


def test_int8_scales_each_row_by_itself():
    x = floats(RNG, 5, 131) * np.array([[1e-6], [1], [1e6], [0], [np.nan]], np.float32)
    y, exact = tt.build(DENSE, precision="int8")(x), x @ WEIGHT
    errors = np.abs(y - exact)[:3].max(1) / np.abs(exact[:3]).max(1)
    assert ((errors > 1e-4) & (errors < 0.02)).all()
    assert (y[3] == 0).all()
    assert np.isnan(y[4]).all()


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.01), ("int8", 0.04)])
def test_convolutions_are_lowered_and_the_error_is_reported(precision, bound):
    feeds = {"x": floats(RNG, 2, 3, 12, 12)}
    built = tt.build(IMAGES, precision=precision, inputs=feeds)
    error, report = error_of(IMAGES, built, feeds), built.metadata["precision"]
    assert 1e-4 < error / np.abs(built(**feeds)).max() < bound
    assert report["layers"] == {precision: 2}
    assert report["error"] == pytest.approx(error, abs=1e-4)


@pytest.mark.parametrize(
    ("precision", "target", "intrinsic"),
    [
        ("int8", "cascadelake", "int8_avx512vnni"),
        ("int8", "neoverse-n1", "int8_neon"),
        ("bf16", "znver4", "bfloat16"),
    ],
)
def test_layers_reach_the_dot_product_instruction(precision, target, intrinsic):
    tasks = tt.tasks(DENSE, target=target, passes=tt.LowerPrecision(precision))
    (task,) = (task for task in tasks if any(map(contraction_factors, task.kernel.stages)))
    space = Space(task.static, tt.Target.parse(target), 1)
    assert intrinsic in str(space.schedule(space.default()).trace)


@pytest.fixture
def narrow_is_faster(monkeypatch):
    """A clock that takes no time, by which each lowered layer helps."""

    def seconds(self, plans):
        return {plan: sum({"float32": 4, "bf16": 2, "int8": 1}[name] for name in plan) for plan in plans}

    monkeypatch.setattr("tracetune.precision._Search._time", seconds)


@pytest.mark.parametrize(
    ("tolerance", "layers"),
    [(0, {"float32": 2}), (0.01, {"float32": 1, "int8": 1}), (0.4, {"bf16": 1, "int8": 1}), (9, {"int8": 2})],
)
def test_a_tolerance_lowers_as_much_as_it_allows(tolerance, layers, narrow_is_faster):
    built = tt.build(BRANCHES, tolerance=tolerance, inputs=SAMPLE)
    assert built.metadata["precision"]["layers"] == layers
    assert built.metadata["precision"]["error"] <= tolerance
    assert error_of(BRANCHES, built, SAMPLE) <= tolerance + 1e-3


def test_the_command_line_tunes_and_builds_within_a_tolerance(tmp_path):
    onnx.save(DENSE, tmp_path / "model.onnx")
    np.savez(tmp_path / "samples.npz", x=floats(RNG, 3, 64, 131))
    line = "tune model.onnx --trials 3 --precision int8 --tolerance 2 --inputs samples.npz -o model.tt --json"
    command = [sys.executable, "-m", "tracetune", *line.split()]
    printed = json.loads(subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout)
    assert printed["build"]["precision"]["error"] <= 2
    assert tt.load(tmp_path / "model.tt").metadata["precision"] == printed["build"]["precision"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "must be float32, bf16 or int8"),
        ({"tolerance": 0.1}, "needs inputs"),
        ({"tolerance": float("nan"), "inputs": SAMPLE}, "at least 0"),
        ({"inputs": SAMPLE}, "give one of them"),
        ({"tolerance": 1, "inputs": SAMPLE, "target": "hexagon-v73"}, "cannot run"),
        ({"tolerance": 1, "inputs": {"y": 1}}, "missing: x"),
        ({"tolerance": 1, "inputs": []}, "no sample"),
        ({"tolerance": 1, "inputs": "absent.npz"}, "cannot read"),
    ],
)
def test_mistaken_options(options, message):
    with pytest.raises(tt.Error, match=message):
        tt.build(BRANCHES, **options)
