"""Runs a legalised module in NumPy, so that tests of passes need no code generator."""

import math

import numpy as np

from tracetune.ir import symbolic
from tracetune.ir.graph import nodes, relations
from tracetune.ir.graph.traverse import kernel_calls
from tracetune.ir.graph.types import TensorType, TupleType
from tracetune.ir.loop.evaluate import evaluate
from tracetune.ir.passes.context import PassContext
from tracetune.ir.passes.instruments import WellFormed
from tracetune.ir.passes.pipeline import lower_module
from tracetune.ir.script.parser import parse


def lower(program, target="x86-64-v3", weights=None, **context):
    """A script or a module, lowered with a check after every pass."""
    module = parse(program, weights) if isinstance(program, str) else program
    with PassContext(instruments=[WellFormed()], **context):
        return lower_module(module, target)


def kernels(module):
    return [call.kernel for call in kernel_calls(module)]


def bound(module, kind, function="main"):
    """The values of one kind that a function's own body binds."""
    return [b.value for b in module.functions[function].body.bindings if isinstance(b.value, kind)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run(module, *args, function="main"):
    callee = module.functions[function]
    frame = _Frame(module)
    for param, arg in zip(callee.params, args, strict=True):
        frame.values[param] = frame.match(param.type, arg)
    return frame.body(callee.body)


class _Frame:
    def __init__(self, module):
        self.module, self.values, self.sizes = module, {}, {}

    def dims(self, dims):
        return tuple(symbolic.evaluate(dim, self.sizes) for dim in dims)

    def match(self, type, data):
        if isinstance(type, TupleType):
            return tuple(map(self.match, type.fields, data))
        if (dims := relations.dims_of(type)) is not None:
            actual = data.shape if isinstance(type, TensorType) else np.atleast_1d(data).tolist()
            for dim, size in zip(dims, actual, strict=True):
                if isinstance(dim, symbolic.Symbol):
                    assert self.sizes.setdefault(dim, size) == size
        return data

    def body(self, body):
        for binding in body.bindings:
            self.values[binding.var] = self.value(binding.value)
        return self.value(body.result)

    def value(self, value):
        match value:
            case nodes.Var():
                return self.values[value]
            case nodes.Constant(data):
                return data
            case nodes.Shape(dims):
                return self.dims(dims)
            case nodes.Scalar(number):
                return symbolic.substitute(number, self.sizes)
            case nodes.Tuple(fields):
                return tuple(map(self.value, fields))
            case nodes.TupleItem(source, index):
                return self.value(source)[index]
            case nodes.View(source, type):
                assert math.prod(self.dims(type.shape)) == self.value(source).size
                return self.value(source).reshape(self.dims(type.shape))
            case nodes.ShapeOf(source, _, contents):
                return tuple(self.value(source).tolist()) if contents else self.value(source).shape
            case nodes.MatchCast(source, type):
                return self.match(type, self.value(source))
            case nodes.If(condition, then, otherwise):
                return self.body(then if self.value(condition) else otherwise)
            case nodes.GlobalRef(name):
                return lambda *args: run(self.module, *args, function=name)
            case nodes.Closure(function, captured):
                callee, extra = self.value(function), [self.value(x) for x in captured]
                return lambda *args: callee(*args, *extra)
            case nodes.Call(callee, args):
                return self.value(callee)(*map(self.value, args))
            case nodes.KernelCall(kernel, args, sizes, type):
                results = evaluate(kernel, [self.value(arg) for arg in args], self.dims(sizes))
                shapes = (self.dims(leaf.shape) for leaf in relations.leaves(type))
                arrays = tuple(map(np.reshape, results, shapes))
                return arrays if isinstance(type, TupleType) else arrays[0]
        raise TypeError(f"a {value.__class__.__name__} should not be left")
