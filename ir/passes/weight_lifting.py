"""Moving the work that depends on weights alone into a function that runs once."""

from __future__ import annotations

from dataclasses import replace

from tracetune.base.errors import IRError
from tracetune.ir.graph import relations
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Body, Function, Module, Tuple, Value, Var
from tracetune.ir.graph.operands import size_carriers, used_symbols, used_variables
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.kinds import is_optimizable, module_pass
from tracetune.ir.passes.parameters import function_to_change
from tracetune.ir.passes.weights import weight_parameters, weight_variables


@module_pass
def lift_weights(module: Module) -> Module:
    """Splits a `main` whose attribute `weights` names some of its parameters.

    `prepare(weights...)` returns one tuple, which `main` takes last in place of those parameters.
    """
    main = module.functions.get("main")
    if main is None or not (is_optimizable(main) and weight_parameters(main)):
        return module
    if "prepare" in module.functions:
        raise IRError("the weights cannot be lifted, because the module has a function prepare already")
    prepare, main = _split(function_to_change(module, "main"))
    return replace(module, functions={**module.functions, "main": main, "prepare": prepare})


def _split(function: Function) -> tuple[Function, Function]:
    params, weights = weight_parameters(function), weight_variables(function)
    blocks = (
        replace(
            block,
            bindings=tuple(binding for binding in block.bindings if binding.var not in weights),
            outputs=tuple(var for var in block.outputs if var not in weights),
        )
        for block in function.body.blocks
    )
    inputs = tuple(param for param in function.params if param not in weights)
    rest = replace(function, params=inputs, body=Body(tuple(blocks), function.body.result))
    passed = [var for var in dict.fromkeys(used_variables(rest)) if var in weights]
    bound = relations.bare_symbols(*(param.type for param in params))
    symbols = tuple(symbol for symbol in used_symbols(rest) if symbol in bound)
    fields: list[Value] = [*passed, *size_carriers(symbols)]

    builder = Builder(params)
    with builder.dataflow():
        for binding in function.body.bindings:
            if binding.var in weights:
                builder.bind(binding.var, binding.value)
    prepare = builder.function(Tuple(tuple(fields)), attrs={"entry": True})

    prepared = Var(UniqueNames(param.name for param in inputs).fresh("prepared"), prepare.result_type)
    opener, renamer = Builder(), Mutator()
    with opener.dataflow():
        renamer.replaced = {var: opener.item(prepared, n, var.name) for n, var in enumerate(passed)}
    opening = opener.finish(Tuple(tuple(renamer.replaced.values()))).blocks
    body = replace(rest.body, blocks=(*opening, *rest.body.blocks))
    attrs = {name: value for name, value in function.attrs.items() if name != "weights"}
    return prepare, renamer.function(replace(rest, params=(*inputs, prepared), body=body, attrs=attrs))
