"""Running the `tracetune` command."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import onnx
import onnx.parser
import pytest

from tracetune.cli import main

PROGRAM = [sys.executable, "-m", "tracetune"]


def in_this_process(*arguments):
    """Quick, but blind to what child processes and native code print."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:  # noqa: SIM117
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, ending.value.code, out.getvalue(), err.getvalue())


def in_new_process(*arguments):
    return subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)


def succeeds(*arguments, run=in_this_process):
    """What it prints, parsed if `--json` is among the arguments."""
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def is_refused(*arguments):
    """The message of a user's mistake."""
    done = in_this_process(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done
    assert "Traceback" not in done.stderr and 0 < len(done.stderr.splitlines()) <= 5
    return done.stderr


def small_model():
    """`y = relu(x @ w)`, with a symbolic number of rows."""
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        small (float[rows, 48] x, float[48, 40] w) => (float[rows, 40] y) {
            product = MatMul (x, w)
            y = Relu (product)
        }""")
