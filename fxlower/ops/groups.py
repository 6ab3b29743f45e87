"""Products in which consecutive rows form groups, and each group has its own matrix, as in a mixture of experts.

Groups are given by their `ends`: group g stops before row ends[g]. Ends are clamped into range, one that falls counts
as the highest before it, and the last group takes all the rows that are left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxlower.ir import Dim, DType, Op, Sizes, TensorType, dims
from fxlower.ops.composites import Composite, RunningExtreme
from fxlower.ops.heavy import Matmul
from fxlower.ops.loops import repeat
from fxlower.ops.quantized import integer_product
from fxlower.ops.reduction import Scan
from fxlower.ops.tensor import Tensor, full, iota
from fxlower.ops.weight_formats import WeightFormat


@dataclass(frozen=True)
class GroupedMatmul(Composite):
    """(x [S, K], matrices [G, N, K], ends [G]): each group of rows times the transpose of its matrix.

    The matrices hold floats, or i8 as `IntMatmul` takes, or with a format, blocks as `Int4Matmul` does.
    """

    format: WeightFormat | None = None
    is_heavy = True

    def product(self, matrices: DType) -> Op:
        """The op that multiplies one group."""
        return Matmul() if matrices.is_float else integer_product(self.format)

    def infer(self, sizes: Sizes, x: TensorType, matrices: TensorType, ends: TensorType) -> TensorType:
        self.expect((x.rank, matrices.rank, ends.rank, ends.dtype) == (2, 3, 1, DType.I64), "bad operands")
        self.expect(matrices.dtype.is_float or x.dtype is DType.I8, "bad dtypes")
        self.expect((matrices.dtype is DType.U8) == bool(self.format), "blocks need a format")
        sizes.require_equal(ends.numel, matrices.shape[0], "there must be an offset for each matrix")
        sizes.require(ends.numel, ">=", 1, "there must be a group")
        matrix = matrices.with_shape(matrices.shape[:0:-1] if x.dtype.is_float else matrices.shape[1:])
        result = self.product(matrices.dtype).infer(sizes, x, matrix)
        assert isinstance(result, TensorType)
        return result

    def expand(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        out, rows = self.infer(x.sizes, x.type, matrices.type, ends.type), x.shape[0]

        def step(group: Tensor, places: Tensor, result: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
            matrix = matrices.take(0, group)
            block = x.take(0, places).apply(self.product(matrix.dtype), matrix.swap_axes(0, int(x.dtype.is_float)))
            return result.scatter(0, places.unsqueeze(1), block)

        spare = full(x.builder, [rows + 1, out.shape[1]], 0, out.dtype)
        return over_groups(ends, rows, spare, [x, matrices], step).slice(0, 0, rows)


def over_groups(
    ends: Tensor, rows: Dim, first: Tensor, operands: Sequence[Tensor], step: Callable[..., Tensor]
) -> Tensor:
    """Loops over equal blocks of rows, each within one group. A block is as long as the average group.

    `step(group, places, result, *operands)` gives the next result. A place that the group does not fill holds `rows`.
    """
    builder, groups = ends.builder, ends.numel
    size, rounds = dims.maximum(dims.ceil_div(rows, groups), 1), dims.minimum(rows, 2 * groups)
    stops = _stops(ends, rows)
    starts = stops.pad([(1, 0)]).slice(0, 0, groups)
    blocks = (stops - starts + (size - 1)) / size
    passed = blocks.apply(Scan("sum", 0))
    group = _count_up_to(passed, rounds)
    tops = starts.take(0, group) + (iota(builder, rounds) - (passed - blocks).take(0, group)) * size
    places = tops.unsqueeze(1) + iota(builder, size)
    places = ((places < stops.take(0, group).unsqueeze(1)) & (group < groups).unsqueeze(1)).where(places, rows)

    def round_of(number: Tensor, result: Tensor, group: Tensor, places: Tensor, *operands: Tensor) -> list[Tensor]:
        return [step(group.take(0, number), places.take(0, number), result, *operands)]

    return repeat(rounds, [first], [group, places, *operands], round_of)[0]


def group_of_each_row(ends: Tensor, rows: Dim) -> Tensor:
    return _count_up_to(_stops(ends, rows), rows)


def _stops(ends: Tensor, rows: Dim) -> Tensor:
    """The ends as they count: rising, in range, and the last one `rows`."""
    rising = ends.apply(RunningExtreme("max", 0)).map("maximum", 0).map("minimum", rows)
    return (iota(ends.builder, ends.numel) < ends.numel - 1).where(rising, rows)


def _count_up_to(marks: Tensor, length: Dim) -> Tensor:
    """For each number below the length, how many marks are no greater."""
    return (marks <= iota(marks.builder, length).unsqueeze(1)).cast(DType.I64).reduce("sum", [1]).squeeze(1)
