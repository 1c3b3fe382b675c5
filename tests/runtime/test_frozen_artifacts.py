"""Artifacts of every format keep running. If this fails, the format needs a new version."""

import subprocess
import sys

import numpy as np
import pytest
from freeze import ARTIFACTS, WEIGHTS

import tracetune as tt
from tracetune.runtime.artifact import FORMAT_VERSION, read_artifact
from tracetune.runtime.instructions import Instruction
from tracetune.runtime.program import encode

FILES = [
    ARTIFACTS / f"{mode}-{version}.artifact"
    for version in range(1, FORMAT_VERSION + 1)
    for mode in ("compiled", "bytecode")
]
X = (np.arange(16_000, dtype=np.float32) % 11).reshape(-1, 16)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_frozen_artifact_runs(path):
    tt.register_function("frozen.flip", np.flip)
    model = tt.load(path, threads=2)
    scores, labels, count, (size, column, row) = model(X, labels=np.int64([5, 1, 5, 2]), times=3)
    np.testing.assert_array_equal(scores, (np.maximum(X @ WEIGHTS["first"], 0) @ WEIGHTS["second"]).ravel())
    assert (labels.tolist(), count, size) == ([40, 16, 8], (3,), (1000,))
    assert column.tolist() == [[5], [1], [5], [2]] and row.tolist() == [1] * 16
    with pytest.raises(tt.InputError, match="x, axis 1: expected 16, got 15"):
        model(X[:, 1:], np.int64([1]), 0)
    assert model.input_shapes({"n": 2, "k": 3, "times": 1})["x"] == (2, 16)
    assert {kernel.note for kernel in tt.report_of(model).kernels if kernel.is_tunable} == {
        "there is no database"
    }


def test_the_newest_has_every_instruction_with_every_field():
    artifact = read_artifact(FILES[-1])
    used = {type(step) for function in artifact.program.functions for step in function.code}
    assert used == set(Instruction.__subclasses__())
    assert encode(artifact.program) == artifact.bytecode


def test_a_new_model_runs_on_the_thread_pool_of_an_old_one(tmp_path):
    """A process takes its one pool from the first model that it loads."""
    tt.build(tt.parse("def main(x: float32[n, 16]): return exp(x)"), threads=2).save(tmp_path / "new.tt")
    script = """if True:
        import sys, numpy as np, tracetune as tt
        tt.register_function("frozen.flip", np.flip)
        x = np.ones((99_000, 16), np.float32)
        tt.load(sys.argv[1], threads=2)(x, np.int64([1]), 0)
        np.testing.assert_allclose(tt.load(sys.argv[2], threads=2)(x), np.e, rtol=1e-6)
    """
    subprocess.run([sys.executable, "-c", script, FILES[0], tmp_path / "new.tt"], check=True)
