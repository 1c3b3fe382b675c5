"""Extending a rule for fully described tensors to operands of unknown dtype, rank or sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir.graph import relations
from tracetune.ir.graph.types import ObjectType, TensorType, TupleType, Type
from tracetune.ir.symbolic import Symbol

_DTYPES = (DType.FLOAT32, DType.FLOAT64, DType.INT64, DType.INT32, DType.UINT8, DType.INT8, DType.BOOL)
_MAX_RANK = 5
_MAX_ATTEMPTS_AT_RANKS = 1000

# For the positions of some operands, a dtype or a rank to try.
Dtypes = dict[int, DType]
Ranks = dict[int, int]


def infer_by_example(infer: Callable[[tuple[Type, ...]], Type], types: tuple[Type, ...]) -> Type:
    """Tries `infer` on examples of what is unknown, and gives what the results all agree on."""
    tensors = {
        position: type if isinstance(type, TensorType) else TensorType()
        for position, type in enumerate(types)
        if isinstance(type, ObjectType) or (isinstance(type, TensorType) and None in (type.shape, type.dtype))
    }
    if not tensors:
        return infer(types)
    unranked = [position for position, tensor in tensors.items() if tensor.rank is None]
    known = [type.dtype for type in types if isinstance(type, TensorType) and type.dtype]
    all_dtypes = _dtype_examples(
        [position for position, tensor in tensors.items() if not tensor.dtype], known
    )
    refusals: list[IRError] = []

    def attempt(dtypes: Dtypes, ranks: Ranks) -> Type | None:
        example, fresh = list(types), set[Symbol]()
        for position, tensor in tensors.items():
            sizes = [Symbol("unknown") for _ in range(tensor.rank or ranks.get(position, 0))]
            fresh.update(sizes)
            shape = tuple(sizes) if tensor.shape is None else tensor.shape
            example[position] = TensorType(shape, dtypes.get(position, tensor.dtype))
        try:
            return relations.erase(infer(tuple(example)), fresh)
        except IRError as error:
            refusals.append(error)
            return None
        except (LookupError, ValueError):
            if not unranked:
                raise
            return None  # A definition that takes its operands' ranks for granted.

    # An unknown rank leaves nothing of the result but its dtype, so any ranks that work will do.
    candidates = itertools.islice(
        itertools.product(all_dtypes, _rank_examples(unranked)), _MAX_ATTEMPTS_AT_RANKS
    )
    ranks = next((ranks for dtypes, ranks in candidates if attempt(dtypes, ranks)), None)
    if ranks is None:
        if unranked:
            return ObjectType()
        raise refusals[0]
    joined = functools.reduce(relations.join, filter(None, (attempt(dtypes, ranks) for dtypes in all_dtypes)))
    return _without_rank(joined) if unranked else joined


def _dtype_examples(positions: list[int], known: list[DType]) -> list[Dtypes]:
    """Those with at most two dtypes, the uniform ones first. Past the third, positions go together."""
    choices = itertools.product(dict.fromkeys([*known, *_DTYPES]), repeat=min(len(positions), 3))
    plain = sorted(
        (chosen for chosen in choices if len(set(chosen)) <= 2), key=lambda chosen: len(set(chosen))
    )
    return [{position: chosen[min(n, 2)] for n, position in enumerate(positions)} for chosen in plain]


def _rank_examples(positions: list[int]) -> Iterator[Ranks]:
    """Low ranks first, which are the cheapest to try. The later operands are like the first, or small."""
    for first in range(_MAX_RANK + 1) if positions else [0]:
        for others in dict.fromkeys([first, 1, 0] if len(positions) > 1 else [0]):
            yield {position: others if n else first for n, position in enumerate(positions)}


def _without_rank(type: Type) -> Type:
    if isinstance(type, TupleType):
        return TupleType(tuple(map(_without_rank, type.fields)))
    return TensorType(dtype=type.dtype) if isinstance(type, TensorType) else type
