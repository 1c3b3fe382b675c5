"""Random expressions are built twice, on symbols and on Python's integers."""

import operator
import pickle
import random

import pytest

from tracetune.ir import symbolic
from tracetune.ir.symbolic import Axis, Symbol, at_most, ceil_div, evaluate, flat_index, minimum, unflatten

N, M, SIGNED = Symbol("n"), Symbol("m"), Symbol("s", signed=True)
ROW, LANE = Axis("i", N), Axis("lane", 4)


def random_expression(rng, depth):
    """The symbolic integer, and a function that computes it from the symbols' values."""
    if depth == 0:
        leaf = rng.choice([N, M, SIGNED, ROW, LANE, rng.randint(-4, 16)])
        return leaf, lambda values: values.get(leaf, leaf)
    left, compute_left = random_expression(rng, depth - 1)
    if rng.random() < 0.4:
        op, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([1, 2, 4, 6, 16, N, M + 1])
        return op(left, divisor), lambda values: op(compute_left(values), evaluate(divisor, values))
    right, compute_right = random_expression(rng, rng.randrange(depth))
    pairs = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
    ours, theirs = rng.choice([*pairs, *pairs, (minimum, min), (symbolic.maximum, max)])
    return ours(left, right), lambda values: theirs(compute_left(values), compute_right(values))


@pytest.mark.parametrize("seed", range(10))
def test_simplifications_bounds_and_proofs_hold(seed):
    rng = random.Random(seed)
    for _ in range(200):
        (x, compute_x), (y, compute_y) = (random_expression(rng, rng.randint(1, 4)) for _ in range(2))
        proved, (low, high) = at_most(x, y), symbolic.interval(x)
        for _ in range(10):
            n = rng.randint(1, 20)
            values = {N: n, M: rng.randint(0, 40), SIGNED: rng.randint(-9, 9), ROW: rng.randrange(n)}
            values[LANE] = rng.randrange(4)
            assert low <= evaluate(x, values) == compute_x(values) <= high
            assert not proved or compute_x(values) <= compute_y(values)
            assert eval(str(x), {symbol.name: value for symbol, value in values.items()}) == compute_x(values)


def test_indices_simplify():
    batch = Axis("b", M)
    assert unflatten(batch * N + ROW, (M, N)) == (batch, ROW)
    assert flat_index(unflatten(ROW, (M, 3, 5)), (M, 3, 5)) is ROW
    assert (ROW * 4 + LANE) // 16 == ROW // 4
    assert ((N + 1) // 2 + 1) // 2 == (N + 3) // 4
    assert minimum(N, N + 1, 600, 512) == minimum(512, N)
    assert at_most(Axis("tile", ceil_div(N, 6)) * 6 + 1, N)


def test_an_empty_extent_divides_like_one():
    assert unflatten(0, (2, 0, 3)) == (0, 0, 0)
    assert ceil_div(5, 0) == evaluate(M // N, {M: 5, N: 0}) == 5


def test_pickling_keeps_symbols_shared():
    n, x = pickle.loads(pickle.dumps((N, N * N + minimum(N, 3) // 2)))
    assert x == n * n + minimum(n, 3) // 2
