import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from programs import artifact_of

import tracetune as tt
from tracetune.base.errors import ArtifactError
from tracetune.base.target import host
from tracetune.loading import load
from tracetune.runtime.artifact import FORMAT_VERSION, read_artifact, write_artifacts
from tracetune.runtime.model import Model

SCRIPT = """
def main(x: float32[n, 300]):
    y = x @ weight("first", float32[300, 300])
    return (y + weight("second", float32[300])) @ weight("third", float32[300, 1])
"""
SHAPES = {"third": (300, 1), "second": (300,), "first": (300, 300)}
WEIGHTS = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in SHAPES.items()}
X = np.random.default_rng(1).random((5, 300), np.float32)
EXPECTED = (X @ WEIGHTS["first"] + WEIGHTS["second"]) @ WEIGHTS["third"]
FOREIGN = "aarch64" if host().architecture == "x86_64" else "x86-64"


@pytest.fixture
def saved(build, tmp_path):
    build(SCRIPT, weights=WEIGHTS, metadata={"note": ["kept", 1]}).save(tmp_path / "model.tt")
    return tmp_path / "model.tt"


def test_a_loaded_model_is_the_saved_one(saved, tmp_path):
    model = load(saved)
    np.testing.assert_allclose(model(x=X), EXPECTED, rtol=1e-5)
    assert model.metadata == {"note": ["kept", 1]}
    with pytest.raises(tt.Error, match="main: x, axis 1: expected 300, got 5"):
        model(X.T)
    model.save(tmp_path / "again.tt")
    assert (tmp_path / "again.tt").read_bytes() == saved.read_bytes()


def test_weights_are_aligned_and_in_order_of_use(saved):
    weights = load(saved).artifact.weights
    assert weights.ctypes.data % (2 << 20) == 0
    offset = 0
    for name in ("first", "second", "third"):
        data = WEIGHTS[name].tobytes()
        assert weights[offset : offset + len(data)].tobytes() == data
        offset += len(data) + -len(data) % 128


def test_a_model_outlives_its_file(saved):
    model = load(saved)
    saved.write_bytes(b"something else")
    np.testing.assert_allclose(model(X), EXPECTED, rtol=1e-5)


def test_every_truncation_and_alteration_is_refused(build, tmp_path):
    path = tmp_path / "model.tt"
    build("def main(x: float32[2]): return x + const([1.0, 2.0])").save(path)
    good = path.read_bytes()
    places = [*range(48), *np.random.default_rng(0).integers(len(good), size=150), len(good) - 1]
    altered = [good[:n] + bytes([good[n] ^ 1 << n % 8]) + good[n + 1 :] for n in map(int, places)]
    for contents in [*altered, *(good[:n] for n in places), good + b"\0"]:
        path.write_bytes(contents)
        with pytest.raises(ArtifactError, match=r"model\.tt (is|has)"):
            load(path)


def test_other_files_are_refused_by_cause(saved, tmp_path):
    good = saved.read_bytes()
    newer = good[:12] + (FORMAT_VERSION + 1).to_bytes(4, "little") + good[16:]
    for contents, message in [
        (b"text", "not a tracetune artifact"),
        (good[:-1], "truncated"),
        (newer, "format"),
    ]:
        saved.write_bytes(contents)
        with pytest.raises(ArtifactError, match=message):
            load(saved)
    for path in (tmp_path, tmp_path / "absent.tt"):
        with pytest.raises(ArtifactError, match="cannot read"):
            load(path)


def test_code_that_this_cpu_cannot_run_is_refused(saved):
    artifact = read_artifact(saved)
    demanding = replace(artifact, target=replace(host(), features=host().features | {"amx-future"}))
    foreign = artifact_of(SCRIPT, artifact.mode, FOREIGN, WEIGHTS)
    for unfit, message in [(demanding, "this CPU lacks amx-future"), (foreign, "is built for")]:
        model = Model(unfit)
        for attempt in (model, model.profile):
            with pytest.raises(ArtifactError, match=message):
                attempt(X)
    # A build for another architecture would run only under its emulator, so it is no way out.
    for builds in ([demanding], [demanding, foreign]):
        write_artifacts(saved, builds)
        with pytest.raises(ArtifactError, match="this CPU lacks amx-future"):
            load(saved)


def test_a_file_for_several_targets_loads_the_best_that_runs(saved):
    native, size = read_artifact(saved), saved.stat().st_size
    plain = artifact_of(SCRIPT, native.mode, replace(host(), name="plain", features=frozenset()), WEIGHTS)
    write_artifacts(saved, [artifact_of(SCRIPT, native.mode, FOREIGN, WEIGHTS), plain, native])
    assert load(saved).target == host()
    np.testing.assert_allclose(load(saved)(X), EXPECTED, rtol=1e-5)
    assert saved.stat().st_size < size + WEIGHTS["first"].nbytes


def test_loading_needs_no_compiler_and_no_other_library(saved):
    script = """
import sys, numpy, tracetune
assert tracetune.load("model.tt")(numpy.ones((1, 300), "float32")).shape == (1, 1)
print(*sys.modules)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=saved.parent, capture_output=True, text=True, check=True
    )
    modules = run.stdout.split()
    ours = {name.split(".")[1] for name in modules if name.startswith("tracetune.")}
    assert ours == {"base", "loading", "runtime"}
    packages = {name.partition(".")[0] for name in modules if not name.startswith("_")}
    assert packages - sys.stdlib_module_names - {"cython_runtime"} == {"llvmlite", "numpy", "tracetune"}


def test_builds_in_different_processes_are_identical(tmp_path):
    script = """
import sys, tracetune as tt
text = "def main(a: float32[i, j], b: float32[j, k]): return exp(a @ b), shape(i * j + k // 2)"
tt.build(tt.parse(text)).save(sys.argv[1])
"""
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script, seed], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_a_threaded_model_runs_after_fork(tmp_path):
    model = tt.build(tt.parse(SCRIPT, WEIGHTS), threads=3)
    many = np.tile(X, (100, 1))
    expected = model(many)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if (model(many) == expected).all() and len(os.listdir("/proc/self/task")) > 1 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_allclose(expected[:5], EXPECTED, rtol=1e-5)
