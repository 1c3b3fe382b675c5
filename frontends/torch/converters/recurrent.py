"""RNN, GRU and LSTM layers: one product for the inputs of all steps, and then a loop over the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tracetune.frontends.control import Step, item_at, iterate
from tracetune.frontends.torch.converters.activations import require_no_dropout
from tracetune.frontends.torch.converters.linear import dense
from tracetune.frontends.torch.node import Node, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir.ops.activation import relu, sigmoid
from tracetune.ir.ops.elementwise import tanh
from tracetune.ir.ops.manipulation import concat


@dataclass(frozen=True)
class _Direction:
    """One direction of one layer. Each cell maps the two products and the state to the next state."""

    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None

    @staticmethod
    def of(weights: Sequence[Tensor], has_biases: bool) -> _Direction:
        biases = weights[2:4] if has_biases else (None, None)
        return _Direction(
            weights[0], weights[1], biases[0], biases[1], weights[-1] if len(weights) % 2 else None
        )

    def run(self, kind: str, x: Tensor, initial: Sequence[Tensor], backward: bool) -> list[Tensor]:
        """The hidden state of every step, and then the last states."""
        projected, steps = dense(x, self.input_weight, self.input_bias), x.shape[0]

        def step(index: Tensor, state: Sequence[Tensor]) -> Step:
            own = item_at(projected, steps - 1 - index if backward else index)
            new = getattr(self, kind)(own, dense(state[0], self.hidden_weight, self.hidden_bias), *state)
            return Step(new, new[:1])

        finals, (sequence,) = iterate(x.writer, steps, initial, step)
        return [sequence.flip(0) if backward else sequence, *finals]

    def rnn_tanh(self, x: Tensor, recurred: Tensor, hidden: Tensor) -> list[Tensor]:
        return [(x + recurred).apply(tanh)]

    def rnn_relu(self, x: Tensor, recurred: Tensor, hidden: Tensor) -> list[Tensor]:
        return [(x + recurred).apply(relu)]

    def gru(self, x: Tensor, recurred: Tensor, hidden: Tensor) -> list[Tensor]:
        new, old = _gates(x, 3), _gates(recurred, 3)
        reset, update = ((new[n] + old[n]).apply(sigmoid) for n in range(2))
        candidate = (new[2] + reset * old[2]).apply(tanh)
        return [candidate + update * (hidden - candidate)]

    def lstm(self, x: Tensor, recurred: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        admit, keep, candidate, show = _gates(x + recurred, 4)
        cell = keep.apply(sigmoid) * cell + admit.apply(sigmoid) * candidate.apply(tanh)
        hidden = show.apply(sigmoid) * cell.apply(tanh)
        return [dense(hidden, self.projection, None) if self.projection else hidden, cell]


@converts("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
def _layers(
    node: Node,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    require_no_dropout(dropout if train and num_layers > 1 else 0)
    writer, directions = node.writer, 1 + bidirectional
    states = [initial] if isinstance(initial, Tensor) else initial
    each, x = len(weights) // (num_layers * directions), x.move_axis(int(batch_first), 0)
    finals: list[list[Tensor]] = []
    for _ in range(num_layers):
        sequences = []
        for backward in range(directions):
            n = len(finals)
            direction = _Direction.of(weights[n * each : (n + 1) * each], has_biases)
            own = [item_at(state, writer.constant(n)) for state in states]
            sequence, *last = direction.run(node.name, x, own, bool(backward))
            sequences.append(sequence)
            finals.append([state.reshape(1, *state.shape) for state in last])
        x = writer.call(concat, *sequences, axis=2)
    stacked = (writer.call(concat, *parts, axis=0) for parts in zip(*finals, strict=True))
    return [x.move_axis(0, int(batch_first)), *stacked]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x.slice(-1, n * size, (n + 1) * size) for n in range(count)]
