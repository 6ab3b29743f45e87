"""The higher-order ops that go along an axis. Each becomes one counted loop."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fxlower import ops
from fxlower.frontend.lowering import Context, Unsupported, lowers_named
from fxlower.ops import Tensor


@lowers_named("scan")
def scan(
    ctx: Context,
    body: GraphModule,
    first: Sequence[Tensor],
    sequences: Sequence[Tensor],
    others: Sequence[Any],
    *,
    mutated_arg_indices: str = "",
) -> list[Tensor | None]:
    """`body(*carried, *entries, *others)` gives the next carried values, and then values to stack."""
    if mutated_arg_indices or not sequences:
        raise Unsupported("its body writes an operand, or it has no sequence")
    tensors, results = [each for each in others if isinstance(each, Tensor)], list[Tensor | None]()

    def step(number: Tensor, *operands: Tensor) -> list[Tensor]:
        given = iter(operands)
        carried, entries = [next(given) for _ in first], [next(given).take(0, number) for _ in sequences]
        fixed = [type(each)(number.builder, next(given).value) if isinstance(each, Tensor) else each for each in others]
        results.extend(ctx.nested(number.builder).inline(body, *carried, *entries, *fixed))
        return [each for each in results if each is not None]

    finals = iter(ops.repeat(sequences[0].shape[0], first, [*sequences, *tensors], step))
    return [None if each is None else next(finals) for each in results]


@lowers_named("map_impl")
def map_rows(
    ctx: Context, body: GraphModule, sequences: Sequence[Tensor], others: Sequence[Any], **options: Any
) -> list[Tensor | None]:
    return scan(ctx, body, [], sequences, others, **options)
