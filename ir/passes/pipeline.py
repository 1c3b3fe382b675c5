"""The passes that every model goes through, in order."""

from __future__ import annotations

from tracetune.base.target import Target
from tracetune.ir.graph.nodes import Module
from tracetune.ir.loop.evaluate import evaluate as evaluate_in_numpy
from tracetune.ir.passes.canonical import canonicalize_kernels
from tracetune.ir.passes.closures import lift_lambdas
from tracetune.ir.passes.common_subexpressions import share_common_subexpressions
from tracetune.ir.passes.constant_folding import Evaluator, FoldConstants
from tracetune.ir.passes.dead_code import remove_dead_code
from tracetune.ir.passes.fusion.merge import fuse
from tracetune.ir.passes.kinds import Sequence
from tracetune.ir.passes.legalization import legalize
from tracetune.ir.passes.views import reshape_as_view
from tracetune.ir.passes.weight_packing import PackWeights


def lowering(target: Target, evaluate: Evaluator = evaluate_in_numpy) -> Sequence:
    return Sequence(
        [
            lift_lambdas,
            share_common_subexpressions,
            legalize,
            FoldConstants(evaluate),
            remove_dead_code,
            reshape_as_view,
            fuse,
            reshape_as_view,  # Permutations may have cancelled.
            canonicalize_kernels,
            PackWeights(target),
            share_common_subexpressions,  # A shared weight is packed once.
            FoldConstants(evaluate),
            remove_dead_code,
        ],
        "lowering",
    )


def lower_module(module: Module, target: Target | str, evaluate: Evaluator = evaluate_in_numpy) -> Module:
    """The module as calls of fused kernels on packed weights, with no operator or closure left."""
    return lowering(Target.parse(target), evaluate)(module)
