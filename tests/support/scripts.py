"""Checks for scripts. The oracle for a kernel is Python itself, running the same text on arrays."""

import ast
import itertools
import math
import textwrap

import numpy as np

from tracetune.ir import symbolic
from tracetune.ir.graph.structural import assert_structural_equal
from tracetune.ir.graph.wellformed import check_well_formed
from tracetune.ir.loop.evaluate import evaluate
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.script.parser import parse, parse_kernel
from tracetune.ir.script.printer import show

PYTHON = {
    "grid": lambda *extents: itertools.product(*map(range, extents)),
    "parallel": range,
    "inf": math.inf,
    "prod": math.prod,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "float32": np.float32,
    "int64": np.int64,
}


def round_trip(program):
    check_well_formed(program)
    again = (parse_kernel if isinstance(program, Kernel) else parse)(show(program))
    assert_structural_equal(program, again)
    return again


def in_python(text, kernel, inputs, sizes):
    definition = ast.parse(textwrap.dedent(text)).body[0]
    values = {symbol: sizes[symbol.name] for symbol in kernel.symbols}

    def zeros(buffer):
        return np.zeros([symbolic.evaluate(dim, values) for dim in buffer.shape], buffer.dtype.numpy)

    class Declarations(ast.NodeTransformer):
        def visit_AnnAssign(self, node):
            if node.value is not None:
                return ast.Assign([node.target], node.value)
            shape, dtype = ast.unparse(node.annotation.slice), node.annotation.value.id
            return ast.parse(f"{node.target.id} = np.zeros(({shape}), '{dtype}')").body[0]

    outputs = [zeros(buffer) for buffer in kernel.outputs]
    arrays = zip(kernel.inputs + kernel.outputs, [*inputs, *outputs], strict=True)
    body = ast.fix_missing_locations(Declarations().visit(ast.Module(definition.body, [])))
    names = {"np": np, **PYTHON, **sizes, **{buffer.name: array for buffer, array in arrays}}
    exec(compile(body, "<kernel>", "exec"), names)
    return outputs


def check_kernel(text, **sizes):
    """Parses `text`, and checks that it computes what Python does and that it survives printing."""
    kernel = parse_kernel(text)
    round_trip(kernel)
    values = {symbol: sizes[symbol.name] for symbol in kernel.symbols}
    random, inputs = np.random.default_rng(0), []
    for buffer in kernel.inputs:
        shape = [symbolic.evaluate(dim, values) for dim in buffer.shape]
        data = random.standard_normal(shape) if buffer.dtype.is_float else random.integers(0, 4, shape)
        inputs.append(data.astype(buffer.dtype.numpy))
    results = evaluate(kernel, inputs, list(values.values()))
    for actual, expected in zip(results, in_python(text, kernel, inputs, sizes), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=f"{text}\n{show(kernel)}")
    return kernel
