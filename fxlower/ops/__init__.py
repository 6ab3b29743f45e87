"""The core op set."""

from fxlower.ops.attention import Attending, Attention, AttentionGradients, AttentionWithNormalizer
from fxlower.ops.casts import Bitcast, Cast, Check, TensorStaticInfoCast
from fxlower.ops.complexes import Complex
from fxlower.ops.composites import Composite, Gelu, LayerNorm, RmsNorm, RunningExtreme, SegmentSum, Sigmoid, Softmax
from fxlower.ops.elementwise import FUNCTIONS, Elementwise, Pointwise, Where, broadcast_shapes
from fxlower.ops.evaluation import evaluate, run
from fxlower.ops.fourier import Fourier
from fxlower.ops.groups import GroupedMatmul
from fxlower.ops.heavy import Conv, Matmul, Pool
from fxlower.ops.host import Cond, Declared, HostOp, Item, Loop, Materialize, Nested, Nonzero, TorchCall
from fxlower.ops.indexing import Gather, Scatter, Take
from fxlower.ops.loops import TakeBlock, in_blocks, repeat
from fxlower.ops.movement import AsStrided, Broadcast, Concat, Pad, Reshape, Slice, SliceScatter, Transpose
from fxlower.ops.narrow_convs import ImageConv, NarrowConv, QuantizedConv
from fxlower.ops.quantized import Compress, Int4Matmul, IntMatmul, Quantize, QuantizeTwice, SparseMatmul
from fxlower.ops.reduction import ArgReduce, Reduce, Scan, Topk, identity
from fxlower.ops.sources import Constant, DimValue, Iota, constant_of
from fxlower.ops.tensor import Number, Operand, Tensor, concat, constant, emit, full, iota, scalar
from fxlower.ops.updates import OnFailure, Snapshot, Update
from fxlower.ops.window import Window

__all__ = [
    "FUNCTIONS",
    "ArgReduce",
    "AsStrided",
    "Attending",
    "Attention",
    "AttentionGradients",
    "AttentionWithNormalizer",
    "Bitcast",
    "Broadcast",
    "Cast",
    "Check",
    "Complex",
    "Composite",
    "Compress",
    "Concat",
    "Cond",
    "Constant",
    "Conv",
    "Declared",
    "DimValue",
    "Elementwise",
    "Fourier",
    "Gather",
    "Gelu",
    "GroupedMatmul",
    "HostOp",
    "ImageConv",
    "Int4Matmul",
    "IntMatmul",
    "Iota",
    "Item",
    "LayerNorm",
    "Loop",
    "Materialize",
    "Matmul",
    "NarrowConv",
    "Nested",
    "Nonzero",
    "Number",
    "OnFailure",
    "Operand",
    "Pad",
    "Pointwise",
    "Pool",
    "Quantize",
    "QuantizeTwice",
    "QuantizedConv",
    "Reduce",
    "Reshape",
    "RmsNorm",
    "RunningExtreme",
    "Scan",
    "Scatter",
    "SegmentSum",
    "Sigmoid",
    "Slice",
    "SliceScatter",
    "Snapshot",
    "Softmax",
    "SparseMatmul",
    "Take",
    "TakeBlock",
    "Tensor",
    "TensorStaticInfoCast",
    "Topk",
    "TorchCall",
    "Transpose",
    "Update",
    "Where",
    "Window",
    "broadcast_shapes",
    "concat",
    "constant",
    "constant_of",
    "emit",
    "evaluate",
    "full",
    "identity",
    "in_blocks",
    "iota",
    "repeat",
    "run",
    "scalar",
]  # fmt: skip
