"""The core graph and its types."""

from fxlower.ir import dims
from fxlower.ir.builder import Builder
from fxlower.ir.dims import Dim, Shape
from fxlower.ir.errors import CompilerBug
from fxlower.ir.graph import Graph, Node, Value
from fxlower.ir.op import Op
from fxlower.ir.origin import Origin
from fxlower.ir.printer import format_graph
from fxlower.ir.sizes import SizeCheck, Sizes
from fxlower.ir.types import OPAQUE, Concrete, TensorType, parse_type
from fxlower.ir.verifier import verify
from fxlower.runtime.dtypes import Array, DType
from fxlower.runtime.errors import ShapeError
from fxlower.runtime.formulas import Bindings

__all__ = [
    "OPAQUE", "Array", "Bindings", "Builder", "CompilerBug", "Concrete", "DType", "Dim", "Graph", "Node", "Op",
    "Origin", "Shape", "ShapeError", "SizeCheck", "Sizes", "TensorType", "Value", "dims", "format_graph",
    "parse_type", "verify",
]  # fmt: skip
