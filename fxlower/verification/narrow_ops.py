"""`verify` under a lower precision: each narrow op is held against its numpy definition, on the operands that it got.

Whole results cannot be compared, since the least difference in rounding changes which way later values are quantised.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxlower import ops
from fxlower.adapter.compiled import Compiled
from fxlower.adapter.frozen import Frozen
from fxlower.adapter.tensors import load_on_tensors
from fxlower.frontend.interpret.arrays import to_array
from fxlower.ir import Array, DType, Graph, Node
from fxlower.ops.quantized import RESIDUAL_GAIN
from fxlower.pipeline.stages import PREPARING, generate, run_stages
from fxlower.runtime.artifact import Result
from fxlower.runtime.function import Function
from fxlower.verification.reference import Difference, VerificationError, difference


def checker(compiled: Compiled, weights: Frozen) -> Function:
    """A function of the graph's arguments that raises if an op is wrong."""
    settings = compiled.settings(weights)
    graph = run_stages(compiled.graph, settings, PREPARING)
    nodes = list(filter(_is_narrow, graph.nodes))
    touched = dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs))
    constants = {value: array for value in touched if (array := ops.constant_of(value)) is not None}
    exposed = [value for value in touched if value not in constants]
    graph = run_stages(Graph(graph.inputs, graph.nodes, exposed, graph.sizes), settings, slice(PREPARING.stop, None))
    results = [Result("tensor", at) for at in range(len(exposed))]
    interface = dataclasses.replace(compiled.lowered.interface, results=results, write_backs=[], borrowed=set())
    function, stage = load_on_tensors(*generate(graph, interface, settings), settings.weights), compiled.executor.name

    def check(args: Sequence[Any]) -> list[Any]:
        arrays = constants | dict(zip(exposed, map(to_array, function(args)), strict=True))
        for node in nodes:
            if found := _difference(node, *([arrays[value] for value in each] for each in (node.inputs, node.outputs))):
                raise VerificationError(f"the {stage} executor's {node.op.name}", node.origin, found, "its definition")
        return []

    return check


def _is_narrow(node: Node) -> bool:
    if isinstance(node.op, ops.Matmul | ops.Conv):
        return node.inputs[0].type.dtype is DType.BF16
    if isinstance(node.op, ops.GroupedMatmul):
        return node.inputs[0].type.dtype in (DType.BF16, DType.I8)
    if isinstance(node.op, ops.Attention):
        return node.op.may_round
    return isinstance(node.op, ops.Quantize | ops.IntMatmul | ops.Int4Matmul | ops.QuantizedConv | ops.SparseMatmul)


def _difference(node: Node, operands: list[Array], results: list[Array]) -> Difference | None:
    if isinstance(node.op, ops.Attention):
        return _attention_difference(node.op, operands, *results)
    wanted = ops.run(node.op, *operands)
    if isinstance(node.op, ops.QuantizedConv):  # Its codes are not seen, and a few of them may go either way.
        return _compare_roughly(results[0], wanted[0])
    if isinstance(node.op, ops.QuantizeTwice) and (found := _residual_difference(results, wanted)):
        return found
    if isinstance(node.op, ops.Quantize):  # A value that lies between two codes may go either way.
        is_finite = np.isfinite(wanted[1])
        is_close = (np.abs(results[0].astype(np.int16) - wanted[0]) <= 1) | ~is_finite
        scales = np.where(is_finite | np.isfinite(results[1]), results[1], wanted[1])
        results = [np.where(is_close, wanted[0], results[0]), scales]
    return next(filter(None, map(_compare, results, wanted)), None)


def _residual_difference(results: Sequence[Array], wanted: Sequence[Array]) -> Difference | None:
    """In the rows to which both gave a residual, the two codes together may differ by one of its steps."""
    rows = np.isfinite(wanted[1]) & (results[3] != 0) & (wanted[3] != 0)
    ours, theirs = (np.where(rows, each[0] * float(RESIDUAL_GAIN) + each[2], 0) for each in (results, wanted))
    return _compare(np.where(np.abs(ours - theirs) <= 1, theirs, ours), theirs)


def _attention_difference(op: ops.Attention, operands: list[Array], result: Array) -> Difference | None:
    """The executor is free to round, or not to."""
    q, k, v, *masks = operands
    if _compare(result, *ops.run(op, *operands)) is None:
        return None
    return _compare_roughly(result, *ops.run(op, q, k, v.astype(DType.BF16.numpy).astype(v.dtype), *masks))


def _compare_roughly(result: Array, wanted: Array) -> Difference | None:
    return difference(torch.tensor(result).bfloat16(), torch.tensor(wanted).bfloat16())


def _compare(result: Array, wanted: Array) -> Difference | None:
    return difference(torch.tensor(result), torch.tensor(wanted))
