"""What the executors' harnesses share: tracing a function of arrays to a core graph, and comparing results."""

import numpy as np

from fxlower.ir import Builder, DType, Node, TensorType
from fxlower.ops import Composite, Tensor


class ExpandingBuilder(Builder):
    def add(self, op, *inputs):
        if isinstance(op, Composite):
            return Node(op, inputs, op.expansion(self, inputs), self.origin)
        return super().add(op, *inputs)


def trace(function, arrays, symbolic=False, builder=None):
    """The graph of `function`, and its sizes. If `symbolic`, each distinct size but 1 is a symbol that may be 0."""
    builder, sizes = builder or Builder(), {}

    def dim(size):
        if not symbolic or size == 1:
            return size
        name = next((name for name, known in sizes.items() if known == size), f"n{len(sizes)}")
        sizes[name] = size
        return builder.sizes.declare(name)

    types = [TensorType(DType.of(array), tuple(map(dim, array.shape))) for array in arrays]
    results = function(*(Tensor(builder, builder.input(type)) for type in types))
    return builder.finish(each.value for each in (results if isinstance(results, tuple) else (results,))), sizes


def addresses(arrays):
    return [array.ctypes.data if array.size else 0 for array in arrays]


def assert_same(results, expected, rtol=1e-5, atol=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        if DType.of(wanted).is_float:
            np.testing.assert_allclose(result.astype(np.float64), wanted.astype(np.float64), rtol, atol)
        else:
            np.testing.assert_array_equal(result, wanted)
