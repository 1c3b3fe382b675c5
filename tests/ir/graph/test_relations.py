import itertools

import pytest

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir.graph.relations import call_type, conflicts, covers, erase, join, substitute_type
from tracetune.ir.graph.types import FunctionType, ObjectType, ScalarType, ShapeType, TensorType, TupleType
from tracetune.ir.symbolic import Symbol

n, m = Symbol("n"), Symbol("m")


def f32(*shape):
    return TensorType(shape, "float32")


FLOATS = TensorType(dtype="float32")
MATRIX = TensorType(dtype="float32", rank=2)
DOUBLING = FunctionType((f32(n),), f32(n * 2))
TYPES = [
    *(ObjectType(), TensorType(), FLOATS, MATRIX, f32(n, 4), f32(m, 4), f32(3, 4), f32(4), f32()),
    *(TensorType((n, 4), "int8"), ShapeType(), ShapeType(rank=2), ShapeType((n, 4)), ShapeType(())),
    *(ScalarType(), ScalarType(DType.INT64), ScalarType(DType.INT64, n), ScalarType(DType.INT64, 0)),
    *(TupleType(()), TupleType((f32(4), MATRIX)), TupleType((f32(4), f32(n, 4))), TupleType((FLOATS,))),
    *(FunctionType(), FunctionType(pure=False), DOUBLING, FunctionType((f32(3),), f32(6))),
]


@pytest.mark.parametrize(
    ("general", "specific"),
    [
        (ObjectType(), f32(4)),
        (TensorType(), FLOATS),
        (FLOATS, MATRIX),
        (MATRIX, f32(n, 4)),
        (ShapeType(rank=2), ShapeType((n, 4))),
        (ScalarType(DType.INT64), ScalarType(DType.INT64, n)),
        (TupleType((FLOATS, MATRIX)), TupleType((f32(), f32(n, 4)))),
        (FunctionType(pure=False), DOUBLING),
        (FunctionType((f32(3),), f32(6)), DOUBLING),
    ],
)
def test_covering_goes_one_way(general, specific):
    assert covers(general, specific) and not covers(specific, general)


def test_a_functions_own_symbols_may_have_any_name():
    assert covers(FunctionType((f32(m),), f32(m * 2)), DOUBLING)
    assert not covers(FunctionType((f32(m),), f32(m)), DOUBLING)


def test_the_laws_of_covering_joining_and_conflict():
    for a, b in itertools.product(TYPES, repeat=2):
        assert covers(a, a) and covers(join(a, b), a) and covers(join(a, b), b)
        assert conflicts(a, b) == conflicts(b, a)
        if covers(a, b):
            assert not conflicts(a, b)
            assert all(covers(a, c) for c in TYPES if covers(b, c))


def test_only_provable_differences_conflict():
    assert conflicts(f32(n), f32(n + 1)) and conflicts(f32(4), MATRIX) and conflicts(f32(2), ShapeType())
    assert not conflicts(f32(n, 4), f32(3, m))


def test_joining_keeps_what_is_common():
    assert join(f32(n, 4), f32(m, 4)) == MATRIX
    assert join(f32(n, 4), TensorType((n, 4), "int8")) == TensorType((n, 4))


def test_symbols_are_substituted_and_erased_inside_tuples():
    nested = TupleType((TupleType((f32(n * 2, 4),)), ShapeType((m,))))
    assert substitute_type(nested, {n: 3}).fields[0].fields == (f32(6, 4),)
    assert erase(nested, {n}) == TupleType((TupleType((MATRIX,)), ShapeType((m,))))


def test_a_call_has_the_result_for_its_arguments():
    assert call_type(DOUBLING, (f32(m + 1),)) == f32(m * 2 + 2)
    assert call_type(DOUBLING, (FLOATS,)) == TensorType(dtype="float32", rank=1)
    with pytest.raises(IRError, match=r"argument 1 must be float32\[3\], not float32\[4\]"):
        call_type(FunctionType((f32(n), f32(n)), f32(n)), (f32(3), f32(4)))
