"""Compiles a core graph to an ONNX model, and runs that on the caller's memory."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from fxlower.executors.onnx import support
from fxlower.executors.onnx.emitter import LARGEST_SMALL_CONSTANT, OPSET, Emitter, onnx_dtype, unreshaped
from fxlower.executors.onnx.session import open_session
from fxlower.executors.protocol import Dump
from fxlower.ir import Array, Bindings, DType, Graph, Node, TensorType, dims
from fxlower.ops import Attention, HostOp, RmsNorm
from fxlower.passes.once import Pass
from fxlower.runtime.artifact import Code, Executable


class OnnxExecutor:
    name = "onnx"
    has_updates = False
    has_own_threads = True
    wants_constant_weights = True
    target = None

    def __init__(self, opset: int | None = None) -> None:
        self._opset = opset or OPSET

    def supports(self, node: Node) -> bool:
        if self._opset < OPSET and isinstance(node.op, Attention | RmsNorm):
            return False
        return support.supports(node) and not isinstance(node.op, HostOp)  # A loop's body has updates by now.

    def passes(self) -> Sequence[Pass]:
        return ()

    def compile(self, graph: Graph, dump: Dump | None, shared: Collection[int] | None = None) -> Code:
        return OnnxExecutable(graph, dump)


class Port(NamedTuple):
    """An input or output of the model, and the place of its address in a call."""

    place: int
    name: str
    element_type: int
    shape: Callable[[Bindings], tuple[int, ...]]


def _port(place: int, value: ir.Value, type: TensorType) -> Port:
    return Port(place, str(value.name), int(onnx_dtype(type.dtype)), dims.evaluator(type.shape))


class OnnxExecutable:
    """The model reads the graph's inputs and one i64[1] for each size symbol. It also counts the failed checks."""

    is_plain_data: ClassVar[bool] = False

    def __init__(self, graph: Graph, dump: Dump | None) -> None:
        e = Emitter()
        symbols = {symbol: e.placeholder(TensorType(DType.I64, (1,))) for symbol in graph.symbols()}
        for symbol, value in symbols.items():
            e.bind(symbol, value)
        inputs = [e.placeholder(value.type) for value in graph.inputs]
        # A last Reshape would copy, and the caller's dense memory can be given any shape.
        results = [source if (source := unreshaped(each)) in e.types else each for each in e.graph(graph, inputs)]
        outputs = e.outputs(results, [e.types[result] for result in results])
        self.checks = [check for check, _ in e.checks]
        # The first entry gives even a graph without checks or outputs something to compute.
        counts = e.op("Concat", e.constant(np.zeros(1, np.int32)), *(count for _, count in e.checks), axis=0)
        (failures,) = e.outputs([counts], [TensorType(DType.I32, (1 + len(self.checks),))])
        main = e.finish([], [*outputs, failures])
        main.inputs.extend(value for value in (*inputs, *symbols.values()) if value.uses())
        model = e.model(main)

        self.is_static = not symbols
        self.symbols = {symbol: str(value.name) for symbol, value in symbols.items() if value.uses()}
        self.failures = str(failures.name)
        self.inputs = [_port(i, value, e.types[value]) for i, value in enumerate(inputs) if value.uses()]
        self.outputs = [_port(i, value, e.types[value]) for i, value in enumerate(outputs)]
        self._weights = _move_out_weights(model)
        self._model: bytes = ir.to_proto(model).SerializeToString()
        if dump:
            dump("model.onnx", self._model)
            dump("model.txt", str(model))
        self._sessions: dict[int, ort.InferenceSession] = {}
        self._opening = threading.Lock()
        self._idle: defaultdict[int, list[Binding]] = defaultdict(list)

    def load(self) -> Executable:
        return self

    def __call__(self, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        idle = self._idle[threads]
        try:
            call = idle.pop()
        except IndexError:
            call = Binding(self, self._session(threads))
        failed = call.run(self, sizes, inputs, outputs)
        idle.append(call)
        if failed is not None:
            raise self.checks[failed].error(self.checks[failed].message)

    def _session(self, threads: int) -> ort.InferenceSession:
        if threads not in self._sessions:  # A session's thread count is fixed.
            with self._opening:
                if threads not in self._sessions:
                    self._sessions[threads] = open_session(self._model, self._weights, threads, self.is_static)
        return self._sessions[threads]


def _move_out_weights(model: ir.Model) -> dict[str, Array]:
    """Large constants reach the session beside the model, which spares copies and protobuf's limit of 2 GiB."""
    weights = {}
    for name, value in model.graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.nbytes > LARGEST_SMALL_CONSTANT:
            weights[name] = tensor.numpy()
            value.const_value = ir.ExternalTensor(
                "weights", 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(weights[name].shape), name=name
            )
    return weights


class Binding:
    """An IOBinding, which serves one thread at a time. It remembers its addresses, so weights are bound only once."""

    def __init__(self, executable: OnnxExecutable, session: ort.InferenceSession) -> None:
        self._session, self._binding = session, session.io_binding()
        self._sizes = np.full(len(executable.symbols), -1, np.int64)
        self._failures = np.zeros(1 + len(executable.checks), np.int32)
        for index, name in enumerate(executable.symbols.values()):
            self._binding.bind_input(name, "cpu", 0, np.int64, (1,), self._sizes[index:].ctypes.data)
        self._spare = self._failures.ctypes.data
        """Stands in for the address of an empty tensor, since ONNX Runtime refuses 0."""
        self._binding.bind_output(executable.failures, "cpu", 0, np.int32, self._failures.shape, self._spare)
        self._bound: dict[str, tuple[int, tuple[int, ...]]] = {}

    def run(
        self, executable: OnnxExecutable, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int]
    ) -> int | None:
        """Returns the number of the first check that failed."""
        self._sizes[:] = [sizes[symbol] for symbol in executable.symbols]
        self._bind(self._binding.bind_input, executable.inputs, inputs, sizes)
        self._bind(self._binding.bind_output, executable.outputs, outputs, sizes)
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            if "Failed to allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise
        return int(self._failures.nonzero()[0][0]) - 1 if self._failures.any() else None

    def _bind(self, bind: Callable[..., None], ports: list[Port], addresses: Sequence[int], sizes: Bindings) -> None:
        for place, name, element_type, shape_of in ports:
            memory = addresses[place], shape_of(sizes)
            if self._bound.get(name) != memory:
                bind(name, "cpu", 0, element_type, memory[1], memory[0] or self._spare)
                self._bound[name] = memory
