"""The executor protocol, on generated code."""

from fxlower import ops
from fxlower.executors.native.codegen import target
from fxlower.executors.native.compile.executable import NativeExecutable
from fxlower.executors.native.compile.listing import format_llvm, format_schedule
from fxlower.executors.native.expr.definitions import is_defined
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.executors.protocol import Dump, Executable
from fxlower.host import process
from fxlower.ir import DType, Graph, Node


def available() -> bool:
    """Whether this is a platform on which the executor is tested, and a process that may run it."""
    return target.host_is_supported() and process.may_run_generated_code()


def describe_host() -> str:
    return str(target.host())


class NativeExecutor:
    name = "native"
    updates_in_place = True
    has_own_threads = False

    def __init__(self, machine: target.Target | None = None) -> None:
        self._target = machine or target.host()

    def supports(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, ops.Softmax):
            return op.axis == node.output.type.rank - 1
        if isinstance(op, ops.Gelu | ops.Attention):
            return node.output.type.dtype is DType.F32
        return is_defined(op) or isinstance(op, ops.Constant | ops.Check | ops.Scatter | ops.Scan)

    def compile(self, graph: Graph, dump: Dump | None) -> Executable:
        plan = schedule(graph, self._target)
        if dump is not None:
            dump("schedule.txt", format_schedule(plan))
            dump("kernels.ll", format_llvm(plan, self._target))
        return NativeExecutable(graph.inputs, plan, self._target)
