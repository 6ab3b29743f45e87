"""The LSTM layer that eager has a fused kernel for. torch traces other recurrent layers step by step."""

from typing import Any

from fxlower import ops
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.ir import DType
from fxlower.ops import Tensor

_LSTM = 2
_MOST_STEPS = 256
"""Each is compiled for itself."""


@lowers(aten.mkldnn_rnn_layer.default)
def lstm_layer(ctx: Context, x: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """x is [steps, batch, features]."""
    of_input, of_hidden, input_bias, hidden_bias, first_hidden, first_cell = args[:6]
    is_reversed, batch_sizes, mode, _, _, has_biases, *_ = args[6:]
    steps, width = x.shape[0], of_hidden.shape[1]
    if mode != _LSTM or batch_sizes or x.dtype is not DType.F32:
        raise Unsupported("it is not a float32 LSTM on a padded batch")
    if ctx.is_result_read(3):
        raise Unsupported("its backward pass needs the workspace of eager's kernel")
    if not (isinstance(steps, int) and 0 < steps <= _MOST_STEPS):
        raise Unsupported(f"its length varies, or is above {_MOST_STEPS}")
    driven = x @ of_input.swap_axes(0, 1)
    driven = driven + (input_bias + hidden_bias) if has_biases else driven
    hidden, cell = (each.reshape([1, x.shape[1], width]) for each in (first_hidden, first_cell))
    results = {}
    for step in range(steps)[:: -1 if is_reversed else 1]:
        gates = hidden @ of_hidden.swap_axes(0, 1) + driven.slice(0, step, 1)
        entering, kept, new, shown = (gates.slice(2, at * width, width) for at in range(4))
        cell = kept.apply(ops.Sigmoid()) * cell + entering.apply(ops.Sigmoid()) * new.map("tanh")
        hidden = results[step] = shown.apply(ops.Sigmoid()) * cell.map("tanh")
    states = hidden.reshape(first_hidden.shape), cell.reshape(first_cell.shape)
    return ops.concat([results[step] for step in range(steps)], 0), *states, ctx.full([0], 0, DType.U8)
