import numpy as np
import pytest
from networks import resnet50

import tracetune as tt
from tracetune.ir.graph.structural import assert_structural_equal
from tracetune.ir.passes.names import Names, annotate, assign_names
from tracetune.ir.script.parser import parse

TEXT = """
    shared = const([[1.0, 2.0], [3.0, 4.0]])

    def main(x: float32[n, 2], flag: bool[()]):
        with dataflow():
            first = x @ shared
            second = relu(first @ shared + const([1.0, 1.0]))
            best = exp(top_k(second, k=1, axis=1)[0])
        if flag:
            best = relu(relu(best))
        return best, (x, first)
"""


def test_every_part_has_a_unique_name_that_says_what_it_is():
    labels = Names(parse(TEXT)).values()
    assert [(label.name, label.kind) for label in labels] == [
        *[("x", "parameter"), ("flag", "parameter"), ("main.dataflow", "block")],
        *[("first", "matmul"), ("shared", "constant"), ("matmul", "matmul"), ("add", "add")],
        *[("add.bias", "constant"), ("second", "relu"), ("top_k", "top_k"), ("top_k.0", "tuple_item")],
        *[("best", "exp"), ("main.block", "block"), ("best_1", "if"), ("best_1.then.block", "block")],
        *[("relu", "relu"), ("best_2", "relu"), ("main.result", "tuple"), ("main.result.1", "tuple")],
    ]


def test_roles_and_shared_weights():
    names = Names(parse(TEXT))
    assert (names["first"].roles, names["add"].roles) == (("input", "weight"), ("input", "bias"))
    assert (names["shared"].first_user, names["shared"].users) == ("first", ("first", "matmul"))
    assert "# shared [IO] shared, first used by first" in annotate(parse(TEXT))


def test_names_are_stable():
    module = parse(TEXT)
    named = assign_names(module)
    assert_structural_equal(named, module)
    assert list(Names(named).values()) == list(Names(module).values())
    assert [binding.var.name for binding in named.main.body.bindings][:3] == ["first", "matmul", "add"]
    longer = Names(parse(TEXT.replace("first = x @", "first = tanh(x) @")))
    assert {label.name for label in Names(module).values()} < {label.name for label in longer.values()}


def test_a_recursive_closure_can_be_renamed():
    text = """
        def main(x: float32[3]):
            f = exp(x)
            def f(k: Size) -> float32[3]:
                if k == 0:
                    return x
                return f(k - 1)
            return f(2)
    """
    assert_structural_equal(assign_names(parse(text)), parse(text))


def test_profiles_and_errors_use_the_names():
    model = tt.build(resnet50(width=4, shape=(1, 3, 32, 32)))
    names = [timing.name for timing in model.profile(image=np.zeros((1, 3, 32, 32), np.float32))]
    assert len(set(names)) == len(names) and {"head/add", "stage1.0.shortcut.norm"} & set(names)
    lookup = parse("def main(x: float32[3], at: int64[1]):\n picked = gather(x, at, axis=0)\n return picked")
    with pytest.raises(tt.Error, match="picked"):
        tt.build(lookup)(np.zeros(3, np.float32), np.array([7]))


def test_values_that_are_no_tensors_are_annotated_without_a_layout():
    module = parse("""
        def main(x: float32[n, 4], k: Size, anything: Object):
            def twice(y: float32[n, 4]):
                return y + y
            sizes = x.shape
            return twice(x), sizes, (sizes, k), anything
    """)
    text = tt.annotate(module)
    assert "# x [??]" in text
    assert_structural_equal(parse(text), module)
