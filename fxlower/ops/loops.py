"""Builds counted loops."""

from collections.abc import Callable, Sequence

from fxlower.ir import Builder, Dim, DType, Shape, dims
from fxlower.ops.host import Loop
from fxlower.ops.tensor import Tensor, full, iota, scalar

TakeBlock = Callable[[Tensor, int], Tensor]
"""Gives the current block of a tensor's axis."""


def repeat(
    count: Dim, carried: Sequence[Tensor], others: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """The carried values after `count` rounds. `step(round, *carried, *others)` gives the next ones.

    If it gives more values than that, each is stacked over the rounds, and follows among the results.
    """
    outer = (*carried, *others)[0].builder
    inner = Builder(outer.sizes.child())
    inner.origin = outer.origin
    first = [scalar(outer, 0, DType.I64), *carried]
    number, *given = (Tensor(inner, inner.input(each.type)) for each in (*first, *others))
    results = list(step(number, *given))
    for at in range(len(carried), len(results)):
        entry = results[at].unsqueeze(0)
        first.append(full(outer, [count, *entry.shape[1:]], 0, entry.dtype))
        results[at] = Tensor(inner, inner.input(first[-1].type)).scatter(0, number.reshape([1] * entry.rank), entry)
        inner.inputs.insert(1 + at, inner.inputs.pop())
    body = inner.finish(each.value for each in (*results, number + 1))
    body.outputs.insert(0, body.outputs.pop())  # Counting comes last, so that no reader needs a copy of the count.
    return first[0].apply_for_all(Loop(tuple(each.type for each in first), body, count=count), *first[1:], *others)[1:]


def in_blocks(
    shape: Shape, dtype: DType, axis: int, longest: int, operands: Sequence[Tensor], compute: Callable[..., Tensor]
) -> Tensor:
    """A result that is made a block of one axis at a time, which bounds the memory that is needed on the way.

    `compute(take_block, *operands)` gives a block.
    """
    builder, length = operands[0].builder, shape[axis]
    if isinstance(length, int) and length <= longest:
        return compute(lambda x, axis: x, *operands)
    count = dims.floor_div(length + longest - 1, longest)
    size = -(-length // int(count)) if isinstance(length, int) else longest

    def step(number: Tensor, result: Tensor, *operands: Tensor) -> list[Tensor]:
        places = number * size + iota(number.builder, size)  # Those past the end are clamped, and repeat the last.
        block = compute(lambda x, axis: x.take(axis, places), *operands)
        return [result.scatter(axis, places.reshape(size if at == axis else 1 for at in range(len(shape))), block)]

    return repeat(count, [full(builder, shape, 0, dtype)], operands, step)[0]
