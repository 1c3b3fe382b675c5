import io
from dataclasses import replace

import pytest

import tracetune as tt
from tracetune.base.errors import IRError, UsageError
from tracetune.ir.graph.nodes import Binding, MatchCast, OpCall, Var
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.ops.activation import relu
from tracetune.ir.passes.context import PassContext
from tracetune.ir.passes.instruments import Dump, Timer, WellFormed
from tracetune.ir.passes.kinds import Sequence, block_pass, function_pass, module_pass
from tracetune.ir.passes.knobs import Choices, choose
from tracetune.ir.script.parser import parse
from tracetune.ir.script.printer import show
from tracetune.ir.symbolic import Symbol

MODULE = parse("""
@attrs(external=True)
def outside(x: float32[2]):
    return x

@attrs(no_optimize=True)
def verbatim(x: float32[2]):
    with dataflow():
        y = relu(x)
    return y

def main(x: float32[...], c: bool):
    with dataflow():
        sized = match_cast(x, float32[k])
        y = relu(sized)
    if c:
        with dataflow():
            z = relu(y)
    else:
        z = y
    return z
""")


def named(name, **options):
    return module_pass(name=name, **options)(lambda module: module)


def names_run(step, **context):
    timer = Timer()
    with PassContext(instruments=[timer], **context):
        step(MODULE)
    return [name for name, _ in timer.times]


def test_a_sequence_obeys_the_level_and_the_disabled_passes():
    inner = Sequence([named("b", level=2)], "inner")
    steps = Sequence([named("a", level=1), inner, named("c", level=3, required=[named("d", level=9)])])
    assert names_run(steps) == ["a", "b"]
    assert names_run(steps, level=1) == ["a"]
    assert names_run(steps, level=3, disabled=["a", "inner"]) == ["d", "c"]
    assert names_run(named("direct", level=9)) == ["direct"]
    assert PassContext.current().level == 2


def test_a_class_makes_passes_and_marked_functions_are_skipped():
    @function_pass(level=1)
    class Tag:
        def __init__(self, tag):
            self.tag = tag

        def __call__(self, function, module):
            return replace(function, attrs={"tag": self.tag})

    tagged = Tag("seen")(MODULE)
    assert [name for name, f in tagged.functions.items() if "tag" in f.attrs] == ["main"]
    assert (Tag(1).name, Tag(1).level) == ("Tag", 1)


def test_a_block_pass_reaches_branches_and_a_mutator_keeps_the_outputs():
    class DropRelu(Mutator):
        def rewrite(self, value, var):
            return value.args[0] if isinstance(value, OpCall) and value.op is relu else value

    with PassContext(instruments=[WellFormed()]):
        result = block_pass(lambda block, module: DropRelu().mutate_block(block))(MODULE)
    assert "relu" not in show(result.main) and "relu" in show(result.functions["verbatim"])


def lookalike_variable(block):
    *others, last = block.bindings
    twin = Var(last.var.name, last.var.type)
    return replace(block, bindings=(*others, Binding(twin, last.value)), outputs=(twin,))


def lookalike_symbol(block):
    first, *others = block.bindings
    cast = MatchCast(first.value.source, replace(first.value.type, shape=(Symbol("k"),)))
    return replace(block, bindings=(Binding(first.var, cast), *others))


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda block: replace(block, bindings=block.bindings[:-1]), "the variable y"),
        (lambda block: replace(block, outputs=()), "the variable y"),
        (lookalike_variable, "the variable y"),
        (lambda block: replace(block, bindings=block.bindings[1:]), "the symbol k"),
        (lookalike_symbol, "the symbol k"),
    ],
)
def test_a_block_pass_must_keep_what_is_visible_outside(change, lost):
    with pytest.raises(IRError, match=f"block pass careless drops or replaces {lost}"):
        block_pass(name="careless")(lambda block, module: change(block))(MODULE)


def test_instruments_dump_and_name_the_pass_that_broke_the_module():
    text, breaking = io.StringIO(), function_pass(name="breaking")(lambda f, module: replace(f, params=()))
    with PassContext(instruments=[WellFormed(), Dump(text)]), pytest.raises(IRError, match="after breaking"):
        Sequence([named("fine"), breaking])(MODULE)
    assert text.getvalue() == f"# after fine\n{show(MODULE)}\n"


def test_a_pass_that_returns_nothing_is_named():
    with pytest.raises(IRError, match="pass forgetful must return a Function, not NoneType"):
        function_pass(name="forgetful")(lambda function, module: None)(MODULE)


def test_choices_are_recorded_and_replayed():
    def decide():
        return choose("fuse", (True, False)), choose("layout", ("a", "b", "c"))

    with Choices({"layout": "b", "other": 1}) as first:
        assert decide() == (True, "b")
    assert first.trace == {"fuse": True, "layout": "b"} and decide() == (True, "a")
    replayed = []
    for trace in first.alternatives():
        with Choices(trace):
            replayed.append(decide())
    assert replayed == [(False, "b"), (True, "a"), (True, "c")]
    with Choices({"fuse": 1}), pytest.raises(UsageError, match="fuse takes one of True, False, not 1"):
        decide()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda module: Sequence([lambda module: module]),
        lambda module: Sequence(Sequence([])),
        lambda module: module_pass(required=["legalize"]),
        lambda module: PassContext(level="2"),
        lambda module: tt.build(module, passes=[Sequence([])]),
        lambda module: tt.build(module, passes=lambda module: None),
    ],
)
def test_what_is_no_pass_is_refused(mistake):
    with pytest.raises(tt.Error, match=r"pass|level"):
        mistake(parse("def main(x: float32[2]): return x"))
