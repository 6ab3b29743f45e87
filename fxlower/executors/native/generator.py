"""What the native executor supports, its passes, and the way from a graph to an artifact."""

from collections.abc import Collection, Sequence

from fxlower import ops
from fxlower.executors.native import dialect
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.compile.assembly import assemble
from fxlower.executors.native.compile.listing import format_llvm, format_schedule
from fxlower.executors.native.expr.definitions import is_defined
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.loader.artifact import NativeArtifact
from fxlower.executors.native.micro.table import for_weights
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.executors.native.schedule.nests import can_be_in_line
from fxlower.executors.native.schedule.order import small_work_first
from fxlower.executors.native.schedule.templates import own_kernels
from fxlower.executors.protocol import Dump
from fxlower.ir import DType, Graph, Node
from fxlower.passes.once import Pass


class Generator:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def supports(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, ops.Softmax):
            shape = node.output.type.shape
            is_lone = node.output.type.is_static and node.output.type.numel == shape[-1] > tuning.LONGEST_LONE_ROW
            return op.axis == len(shape) - 1 and not is_lone
        if isinstance(op, ops.Loop):
            inside = (each for each in op.body.walk() if not isinstance(each.op, ops.Loop))
            return can_be_in_line(op) and all(map(self.supports, inside))
        if isinstance(op, ops.Nonzero):
            return node.inputs[0].type.rank > 0 and node.inputs[0].type.numel != 0
        if isinstance(op, ops.Gelu | ops.AttentionWithNormalizer | ops.AttentionGradients):
            return node.outputs[0].type.dtype is DType.F32
        if isinstance(op, ops.IntMatmul):
            return (
                node.inputs[1].type.dtype is not DType.U8
                and len({each.type.dtype.itemsize for each in node.inputs}) == 1
            )
        if isinstance(op, ops.GroupedMatmul):
            matrices = node.inputs[1].type
            return matrices.dtype.is_float or (matrices.is_static and matrices.numel > 0)
        is_special = isinstance(op, ops.Constant | ops.Check | ops.Quantize | ops.Int4Matmul | ops.NarrowConv)
        if isinstance(op, ops.SparseMatmul):
            return node.inputs[1].type.numel > 0
        is_product = isinstance(op, dialect.PrepackedMatmul | dialect.Grouped | dialect.Sparse)
        return is_special or is_product or is_defined(op) or type(op) in own_kernels.registry

    def passes(self) -> Sequence[Pass]:
        return (
            dialect.only_rows_that_are_read,
            dialect.attention_in_blocks,
            dialect.folded_scales,
            dialect.wide_transposed_windows,
            dialect.few_filters,
            dialect.choosing_layouts(self._format),
            dialect.transposed_convolutions,
            dialect.long_reductions,
            dialect.for_microkernels(self._format),
        )

    def _format(self, stored: DType) -> dialect.Format:
        micro = for_weights(self.isa, stored)
        return dialect.Format(self.isa.lanes, micro.depth, micro.broadcast, micro.packed)

    def compile(self, graph: Graph, dump: Dump | None, shared: Collection[int] | None = None) -> NativeArtifact:
        graph = graph if shared is None else dialect.batched(graph, shared)
        scheduled = small_work_first(schedule(graph, self.isa))
        if dump is not None:
            dump("schedule.txt", format_schedule(scheduled))
            dump("kernels.ll", format_llvm(scheduled, self.isa))
        return assemble(graph.inputs, scheduled, self.isa)
