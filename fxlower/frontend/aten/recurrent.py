"""LSTM, GRU and plain recurrent layers, defined by a `scan`. torch's own definitions trace every step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxlower import ops
from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import DType

Tensors = Sequence[torch.Tensor]
Cell = Callable[[torch.Tensor, torch.Tensor, Tensors], Tensors]
"""Gives the next state, from the products of the input and of the hidden state with their weights, and the state."""
_ONEDNN_LSTM = 2


def _lstm(driven: torch.Tensor, fed_back: torch.Tensor, state: Tensors) -> Tensors:
    entering, kept, new, shown = (driven + fed_back).chunk(4, -1)
    cell = kept.sigmoid() * state[1] + entering.sigmoid() * new.tanh()
    return shown.sigmoid() * cell.tanh(), cell


def _gru(driven: torch.Tensor, fed_back: torch.Tensor, state: Tensors) -> Tensors:
    (reset, kept, new), (reset_back, kept_back, new_back) = driven.chunk(3, -1), fed_back.chunk(3, -1)
    new = (new + (reset + reset_back).sigmoid() * new_back).tanh()
    return [(state[0] - new) * (kept + kept_back).sigmoid() + new]


_CELLS: dict[Any, Cell] = {
    aten.lstm: _lstm,
    aten.gru: _gru,
    aten.rnn_relu: lambda driven, fed_back, state: [(driven + fed_back).relu()],
    aten.rnn_tanh: lambda driven, fed_back, state: [(driven + fed_back).tanh()],
}


class _Packing(NamedTuple):
    """Where the rows of a packed sequence lie in a padded one, [steps, batch]."""

    rows: torch.Tensor
    is_present: torch.Tensor

    @staticmethod
    def of(batch_sizes: torch.Tensor, batch: int) -> "_Packing":
        member, sizes = torch.arange(batch), batch_sizes[:, None]
        is_present = member < sizes
        return _Packing((sizes.cumsum(0) - sizes + member) * is_present, is_present)

    def packed(self, padded: torch.Tensor, count: int) -> torch.Tensor:
        places = self.rows.where(self.is_present, count).flatten()
        return padded.new_zeros(count + 1, padded.shape[2]).index_put([places], padded.flatten(0, 1))[:count]


def _direction(
    cell: Cell, x: torch.Tensor, state: Tensors, weights: Tensors, is_reversed: bool, packing: _Packing | None = None
) -> tuple[torch.Tensor, Tensors]:
    """The outputs and the last state. The weights are those of the input and the state, any biases, any projection."""
    has_biases, is_projected = len(weights) >= 4, len(weights) % 2
    driven = F.linear(x, weights[0], weights[2] if has_biases else None)
    sequences = [driven[packing.rows], packing.is_present[..., None]] if packing else [driven]
    # Under autocast, eager's state gets the products' dtype where it comes straight from one, or from oneDNN's kernel.
    if cell is _lstm and not (is_projected or packing) and torch.backends.mkldnn.enabled:
        state = [each.to(driven.dtype) for each in state]
    elif is_projected or cell not in (_lstm, _gru):
        state = [state[0].to(driven.dtype), *state[1:]]

    def step(*operands: torch.Tensor) -> Tensors:
        old, (driven, *is_present) = operands[: len(state)], operands[len(state) :][: len(sequences)]
        matrix, *rest = operands[len(state) + len(sequences) :]
        hidden, *others = cell(driven, F.linear(old[0], matrix, rest[0] if has_biases else None), old)
        new = [F.linear(hidden, rest[-1]) if is_projected else hidden, *others]
        new = [a.where(is_present[0], b) for a, b in zip(new, old, strict=True)] if is_present else new
        return [*new, new[0].clone()]

    fixed = [weights[1], *weights[2 + has_biases :]]
    sequences = [each.flip(0) for each in sequences] if is_reversed else sequences
    *last, outputs = torch_private.scan(step, [each.contiguous().clone() for each in state], sequences, fixed)
    outputs = outputs.flip(0) if is_reversed else outputs
    return packing.packed(outputs, x.shape[0]) if packing else outputs, last


def _layers(target: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    is_packed, cell = target is target.overloadpacket.data, _CELLS[target.overloadpacket]
    first, weights, _, layers, chance, is_training, is_bidirectional, *batch_first = args[is_packed:]
    first, directions = [first] if isinstance(first, torch.Tensor) else first, 1 + is_bidirectional
    packing = _Packing.of(args[0], first[0].shape[1]) if is_packed else None
    x, share, finals = x.transpose(0, 1) if any(batch_first) else x, len(weights) // (layers * directions), []
    torch_private.check(x.shape[0] > 0, "Expected sequence length to be larger than 0 in RNN")
    for layer in range(layers):
        x, outputs = aten.native_dropout(x, chance, True)[0] if layer and is_training and chance else x, []
        for at in range(layer * directions, (layer + 1) * directions):
            own = weights[at * share : (at + 1) * share]
            output, last = _direction(cell, x, [each[at] for each in first], own, at % directions == 1, packing)
            outputs.append(output)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if any(batch_first) else x, *map(torch.stack, zip(*finals, strict=True))


RECURRENT_LAYERS: dict[OpOverload, Callable[..., Any] | None] = {
    target: partial(_layers, target) for packet in _CELLS for target in (packet.input, packet.data)
}
"""For each aten op, the definition to trace."""


@lowers(aten.mkldnn_rnn_layer.default)
def onednn_layer(ctx: Context, x: ops.Tensor, *args: Any) -> tuple[ops.Tensor, ...]:
    """What remains of an LSTM in a graph that torch has decomposed already. x is [steps, batch, features]."""
    state, (is_reversed, batch_sizes, mode, _, _, has_biases, *_) = args[4:6], args[6:]
    if mode != _ONEDNN_LSTM or batch_sizes or x.dtype is not DType.F32:
        raise Unsupported("it is not a float32 LSTM on a padded batch")
    if ctx.is_result_read(3):
        raise Unsupported("its backward pass needs the workspace of eager's kernel")
    rows = [each.reshape([x.shape[1], args[1].shape[1]]) for each in state]
    outputs, last = ctx.trace(partial(_direction, _lstm), x, rows, args[: 4 if has_biases else 2], is_reversed)
    return outputs, *(a.reshape(b.shape) for a, b in zip(last, state, strict=True)), ctx.full([0], 0, DType.U8)
