import numpy as np
import pytest

from tracetune.base.errors import IRError
from tracetune.ir.graph import infer, nested
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Constant, ExternCall, Module, OpCall, Scalar, Tuple, Var
from tracetune.ir.graph.operands import free_variables, is_atom, operands
from tracetune.ir.graph.operator import Attributes, operator
from tracetune.ir.graph.traverse import Mutator, Visitor
from tracetune.ir.graph.types import ObjectType, TensorType, TupleType
from tracetune.ir.graph.wellformed import check_well_formed
from tracetune.ir.loop.define import compute
from tracetune.ir.ops.activation import relu
from tracetune.ir.ops.contraction import matmul
from tracetune.ir.ops.elementwise import add, cast, less, negative
from tracetune.ir.ops.reduction import reduce_sum
from tracetune.ir.script.parser import parse
from tracetune.ir.symbolic import Symbol

n = Symbol("n")
x = Var("x", TensorType((n, 4), "float32"))


def test_nested_values_are_bound_once_and_in_order():
    builder = Builder([x])
    shared = relu(x)
    function = builder.function(Tuple((add(shared, negative(shared)), shared)))
    assert [b.value.op.name for b in function.body.bindings] == ["relu", "negative", "add"]
    assert all(is_atom(part) for b in function.body.bindings for part in operands(b.value))
    assert function.result_type == TupleType((x.type, x.type))


def test_deep_nesting_and_long_bodies_need_no_recursion():
    value = x
    for _ in range(5000):
        value = negative(value)
    function = Mutator().function(Builder([x]).function(value))
    Visitor().value(function)
    assert len(list(function.body.bindings)) == 5000 and free_variables(function.body) == [x]


def test_what_is_used_later_becomes_an_output_of_its_block():
    builder = Builder([x])
    with builder.dataflow():
        hidden = builder.emit(relu(x))
        in_branch, returned = builder.emit(negative(hidden)), builder.emit(relu(hidden))
    chosen = builder.if_(Scalar(n), lambda inner: relu(in_branch), lambda inner: x)
    function = builder.function(Tuple((chosen, returned)))
    assert function.body.blocks[0].outputs == (in_branch, returned)
    check_well_formed(Module({"main": function}))


def test_symbols_bound_inside_do_not_leak_out():
    k, unknown = Symbol("k"), Var("u", TensorType(dtype="float32", rank=2))
    builder = Builder([x, unknown])

    def refine(inner):
        return inner.match_cast(unknown, TensorType((k, n), "float32"))

    assert builder.if_(Scalar(n), refine, refine).type == unknown.type
    refined = refine(builder)
    assert builder.if_(Scalar(n), refine, refine).type == refined.type
    assert builder.function(refined).result_type == unknown.type


def test_mistakes_are_refused_as_they_are_made():
    builder, effect = Builder([x]), ExternCall("log", (x,), ObjectType())
    with pytest.raises(IRError, match="cannot hold"), builder.dataflow():
        builder.emit(effect)
    with pytest.raises(IRError, match="never succeed"):
        builder.match_cast(x, TensorType((n, 5), "float32"))
    with pytest.raises(IRError, match="no item 1"):
        builder.item(Tuple((x,)), 1)
    with pytest.raises(IRError, match="only a function"):
        builder.call(x)
    assert not builder.function(effect).pure


def test_a_mutator_infers_again_through_calls_and_keeps_attributes():
    class Widen(Mutator):
        def rewrite(self, value, var):
            return cast(value, dtype="float64") if isinstance(value, OpCall) and value.op is relu else value

    module = Widen().module(
        parse("""
attrs(author="me")
def inner(x: float32[n, 4]):
    return relu(x)

def outer(x: float32[n, 4]):
    return inner(x)

@attrs(note=1)
def main(x: float32[n, 4], c: bool):
    kept = -x
    pair = (outer(kept), x)
    if c:
        y = -pair[0]
    else:
        y = pair[0]
    return reduce_sum(y, axes=(1,))
""")
    )
    check_well_formed(module)
    assert str(module.main.result_type).startswith("float64[n")
    assert module.attrs == {"author": "me"} and module.main.attrs["note"] == 1


def test_nested_tuples_are_mapped_leaf_by_leaf():
    pair = Var("pair", TupleType((x.type, TupleType((x.type, x.type)))))
    builder = Builder([pair, x])
    function = builder.function(nested.map_leaves(add, pair, nested.pack((x, (x, x)))))
    assert function.result_type == pair.type
    assert sum(isinstance(b.value, OpCall) for b in function.body.bindings) == 3
    assert list(nested.flatten(nested.map_nested(abs, (-1, ((), -2))))) == [1, 2]
    with pytest.raises(IRError, match="not nested alike"):
        nested.map_leaves(add, pair, Tuple((x, x)))


def test_what_is_unknown_is_not_checked_and_the_rest_is_inferred():
    def tensor(**known):
        return Var("t", TensorType(**known))

    w = Constant(np.zeros((4, 8), np.float32))
    assert matmul(tensor(dtype="float32", rank=3), w).type == TensorType(dtype="float32", rank=3)
    assert matmul(tensor(shape=(n, 4)), w).type == TensorType((n, 8), "float32")
    assert less(tensor(), tensor()).type == TensorType(dtype="bool")
    assert negative(tensor(shape=(n,))).type == TensorType((n,))
    assert reduce_sum(tensor(dtype="float32"), axes=(3,)).type == TensorType(dtype="float32")
    assert negative(Var("o", ObjectType())).type == TensorType()
    with pytest.raises(IRError, match="matmul"):
        matmul(tensor(shape=(n, 5)), w)


def test_equal_attributes_of_different_kinds_are_told_apart():
    @operator
    def filled_like(like, *, value):
        return compute(like.shape, lambda *i: value[0])

    assert [filled_like(x, value=(v,)).type.dtype for v in (1, 1.0, True)] == ["int64", "float32", "bool"]
    assert Attributes({"a": 0.0}) != Attributes({"a": -0.0})
    assert Attributes({"a": 1, "b": float("nan")}) == Attributes({"b": float("nan"), "a": 1})


def test_a_kernel_call_reads_its_sizes_off_the_arguments():
    kernel = relu.legalize(Builder(), relu(x)).kernel
    assert infer.kernel_call(kernel, Constant(np.zeros((3, 4), np.float32))).type.shape == (3, 4)
    with pytest.raises(IRError, match="12 of float32"):
        infer.kernel_call(kernel, Constant(np.zeros((3, 5), np.float32)))
