import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_graphs import Fixed, assert_same, check_node, floats, node_model, pick, run, run_node, seeds

import tracetune as tt

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@seeds(30)
def test_resize(rng, dynamic):
    x = floats(rng, 1, 2, *rng.integers(4, 10, 2))
    attrs = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": pick(rng, *COORDINATES),
        "nearest_mode": pick(rng, *ROUNDINGS),
    }
    if attrs["mode"] == "nearest" and attrs["coordinate_transformation_mode"] == "half_pixel_symmetric":
        # The centre is an exact tie, which ONNX Runtime's rounding errors break either way.
        attrs["mode"] = "linear"
    if attrs["mode"] == "cubic":
        attrs |= {"exclude_outside": pick(rng, 0, 1), "cubic_coeff_a": pick(rng, -0.5, -0.75)}
    if pick(rng, True, False):
        inputs = [x, None, Fixed(np.float32([1, 1, *rng.choice([0.5, 0.6, 1.5, 2, 2.7], 2)]))]
    else:
        inputs = [x, None, None, Fixed([1, 2, *rng.integers(1, 20, 2)])]
    check_node("Resize", inputs, dynamic=dynamic, **attrs)


def test_nearest_rounds_halves_down():
    y = run_node("Resize", [np.float32([0, 1, 2]), None, Fixed(np.float32([1.5]))], mode="nearest")
    assert y.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets_of_resize(mode):
    x = floats(np.random.default_rng(0), 1, 1, 5, 6)
    check_node("Upsample", [x], scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    check_node("Upsample", [x, Fixed(np.float32([1, 1, 3, 2]))], mode=mode, opset=9)
    check_node("Resize", [x, Fixed(np.float32([1, 1, 0.7, 2.5]))], mode=mode, opset=10)


@seeds(12)
def test_grid_sample(rng, dynamic):
    mode = pick(rng, "nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else pick(rng, 2, 3)
    padding = "zeros" if mode == "cubic" else pick(rng, "zeros", "border", "reflection")
    inputs = [floats(rng, 2, 3, *rng.integers(2, 6, rank)), floats(rng, 2, *[3] * rank, rank)]
    check_node(
        "GridSample", inputs, mode=mode, padding_mode=padding, align_corners=pick(rng, 0, 1), dynamic=dynamic
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_image(padding):
    grid = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0]).reshape(1, 1, 3, 2)
    y = run_node(
        "GridSample", [np.ones((1, 1, 2, 2), np.float32), grid], padding_mode=padding, mode="nearest"
    )
    assert set(y.ravel().tolist()) <= {0, 1}


@seeds(4)
def test_roi_align(rng, dynamic):
    corners = rng.uniform(-2, 8, (5, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.5, 9, (5, 2))]).astype(np.float32)
    attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": pick(rng, 0, 2), "spatial_scale": 0.8}
    inputs = [floats(rng, 2, 3, 9, 8), boxes, rng.integers(0, 2, 5)]
    check_node("RoiAlign", inputs, opset=pick(rng, 10, 16), dynamic=dynamic, **attrs)


@pytest.mark.parametrize("scale", [np.nan, 0, -2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scale_must_be_a_positive_number(scale, dynamic):
    with pytest.raises(tt.Error, match="scales"):
        run_node("Resize", [np.ones(3, np.float32), None, Fixed(np.float32([scale]))], dynamic=dynamic)


def test_interpolated_integers_round_and_saturate():
    inputs = [np.uint8([0, 255, 255, 0, 3]), None, Fixed(np.float32([2]))]
    for mode in ("linear", "cubic"):
        model, feeds = node_model("Resize", inputs, mode=mode)
        assert_same(run(model, feeds)[0], ReferenceEvaluator(model).run(None, feeds)[0])


@seeds(4)
def test_deformable_conv(rng, dynamic):
    groups, offset_groups, stride = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 1, 2)
    steps = (2, 4 // stride + 1)
    x, weight = floats(rng, 2, 4, 4, 5), floats(rng, 6, 4 // groups, 2, 3)
    offsets, mask = (floats(rng, 2, offset_groups * n, *steps) for n in (12, 6))
    attrs = {"group": groups, "offset_group": offset_groups, "pads": [0, 1, 0, 1], "dilations": [2, 1]}
    inputs = [x, Fixed(weight), offsets, floats(rng, 6), pick(rng, mask, None)]
    check_node("DeformConv", inputs, opset=22, dynamic=dynamic, strides=[1, stride], **attrs)
