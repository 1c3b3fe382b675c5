import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download
from scripts import round_trip

import tracetune as tt
from tracetune.base.dtypes import DType
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Constant
from tracetune.ir.graph.structural import assert_structural_equal
from tracetune.ir.passes.pipeline import lower_module
from tracetune.ir.script.files import load_script, save_script
from tracetune.ir.script.parser import parse
from tracetune.ir.script.printer import show

WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
DENSE = "def main(x: float32[n, 8]):\n    return x @ weight('w', float32[8, 8])  # \u00e9\n"


def test_minilm_round_trips_before_and_after_lowering(tmp_path):
    module = tt.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert len(show(module)) < 200_000
    round_trip(module)
    lowered = lower_module(module, "x86-64-v3")
    save_script(lowered, tmp_path / "minilm.py")
    assert_structural_equal(load_script(tmp_path / "minilm.py"), lowered)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 4), (40,)])
def test_constants_keep_every_bit(dtype, shape):
    bits = np.random.default_rng(1).integers(
        0, 2 if dtype is DType.BOOL else 256, (*shape, dtype.bytes), np.uint8
    )
    data = bits.view(dtype.numpy).reshape(shape).T
    again = parse(show(Builder().function(Constant(data)))).main.body.result.data
    assert (again.dtype, again.shape, again.tobytes()) == (data.dtype, data.shape, data.tobytes())


def test_edited_text_needs_the_weights_passed():
    script = show(parse(DENSE, {"w": WEIGHT}))
    with pytest.raises(tt.Error, match="pass weights="):
        parse(script.replace("[n,", "[2,"))
    assert parse(script.replace("[n,", "[2,"), script.weights).main.params[0].type.shape == (2, 8)


@pytest.mark.parametrize("wrong", [WEIGHT[:4], WEIGHT.astype(np.int32), WEIGHT.reshape(4, 16), [1.0]])
def test_a_weight_must_be_what_the_script_says(wrong):
    with pytest.raises(tt.Error, match="the weight w "):
        parse(DENSE, {"w": wrong})


@pytest.mark.parametrize(
    "saved",
    [
        DENSE.encode("utf-8-sig"),
        *(DENSE.replace(*pair).encode() for pair in [("\n", "\r\n"), ("\n", "\r"), ("    ", "\t")]),
    ],
)
def test_files_as_editors_save_them_are_models(saved, tmp_path):
    (tmp_path / "dense.py").write_bytes(saved)
    safetensors.numpy.save_file({"w": WEIGHT}, tmp_path / "dense.py.safetensors")
    np.testing.assert_allclose(tt.build(tmp_path / "dense.py")(WEIGHT), WEIGHT @ WEIGHT, rtol=1e-4, atol=1e-5)


def test_damaged_files_are_refused(tmp_path):
    path, weights = tmp_path / "dense.py", tmp_path / "dense.py.safetensors"
    with pytest.raises(tt.Error, match="cannot read"):
        load_script(path)
    save_script(parse(DENSE, {"w": WEIGHT}), path)
    intact = weights.read_bytes()
    for damaged, reason in [(intact[:-1] + b"\x01", "is damaged"), (intact[:-9], "cannot read the weights")]:
        weights.write_bytes(damaged)
        with pytest.raises(tt.Error, match=reason):
            load_script(path)
    weights.unlink()
    with pytest.raises(tt.Error, match=r"dense\.py, line 1, .* no weight"):
        load_script(path)
    for content, reason in [
        (DENSE.encode("utf-16"), "not UTF-8"),
        (b"def f():\n return 1", "no function called main"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tt.Error, match=reason):
            load_script(path)
