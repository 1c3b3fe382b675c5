"""What is left after Ctrl-C and after SIGKILL."""

import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
from commands import PROGRAM, small_model, succeeds

import tracetune as tt
from tracetune.demo_network import encoder_layer

# Raise it for a longer soak.
KILLS = int(os.environ.get("TRACETUNE_TEST_KILLS", 6))
TUNE = ["tune", "encoder.onnx", "--db", "runs.db", "--shape", "tokens=24"]


def start(*arguments):
    """In a session of its own, by which all that it starts can be found."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*PROGRAM, *arguments], text=True, start_new_session=True, **pipes)


def survivors(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, own_session, *_ = path.read_text().rpartition(")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            continue
        found += [path.parent.name] if int(own_session) == session and state != "Z" else []
    return found


def assert_no_worker_is_left(process):
    deadline = time.monotonic() + 20
    while survivors(process.pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert survivors(process.pid) == []


def reported_trials(text):
    return (
        int(re.findall(r"([\d,]+) trials? recorded", text)[-1].replace(",", "")) if " recorded" in text else 0
    )


def wait_for_a_trial(process):
    for line in process.stderr:
        if reported_trials(line):
            return line
    raise AssertionError("tuning ended before it recorded a trial")


def test_ctrl_c_gives_a_summary_and_the_same_command_resumes():
    onnx.save(encoder_layer(), "encoder.onnx")
    with start(*TUNE, "-o", "never.tt") as process:
        wait_for_a_trial(process)
        os.killpg(process.pid, signal.SIGINT)
        summary, errors = process.communicate()
    assert process.returncode == 130 and "Traceback" not in errors
    assert "Interrupted" in summary and not Path("never.tt").exists()
    assert_no_worker_is_left(process)

    succeeds(*TUNE, "--trials", 10)
    with tt.Database("runs.db") as db:
        first, second = db.sessions()
        assert (first.state, second.state) == ("interrupted", "finished")
        assert first.trials >= reported_trials(summary) > 0
        for summary in db.workloads():
            tried = [
                t.fingerprint for t in db.trials(summary.workload, summary.target) if t.cost and not t.verdict
            ]
            assert len(tried) == len(set(tried))


def test_a_killed_tune_keeps_what_it_reported_and_leaves_no_worker():
    onnx.save(encoder_layer(), "encoder.onnx")
    rng = random.Random(0)
    for kill in range(KILLS // 2):
        with start(*TUNE) as process:
            # Every other kill comes at any moment of the start-up.
            said = "" if kill % 2 else wait_for_a_trial(process)
            time.sleep(rng.uniform(0, 2))
            process.kill()
            process.wait()
            assert_no_worker_is_left(process)
            said += process.stderr.read()
        with tt.Database("runs.db") as db:
            assert db.sessions()[-1].trials >= reported_trials(said)
            assert sum(s.trials for s in db.sessions()) == sum(w.trials for w in db.workloads())


def test_a_killed_build_leaves_a_whole_artifact_or_none():
    model = small_model()
    # Large weights, so that writing the file is a good part of the time.
    weights = np.ones((48, 200_000), np.float32)
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = weights.shape[1]
    onnx.save(model, "wide.onnx")
    began = time.monotonic()
    with start("build", "wide.onnx", "-o", "whole.tt") as process:
        assert process.wait() == 0
    duration, rng = time.monotonic() - began, random.Random(0)
    for _ in range(KILLS // 2):
        with start("build", "wide.onnx", "-o", "wide.tt") as process:
            time.sleep(rng.uniform(0.6, 1) * duration)
            process.kill()
        assert_no_worker_is_left(process)
        if Path("wide.tt").exists():
            assert Path("wide.tt").read_bytes() == Path("whole.tt").read_bytes()
            Path("wide.tt").unlink()
        assert sorted(path.name for path in Path().iterdir()) == ["whole.tt", "wide.onnx"]
