import sys

import numpy as np
import pytest
import torch

import fxlower
from fxlower import ops
from fxlower.ir import CompilerBug, DType
from fxlower.passes import SIMPLIFY, Driver
from fxlower.passes.folding import MOST_ELEMENTS
from fxlower.passes.rule import made_by, rule
from tests.support import core_graph, fx_graph, op_names, run_core

aten = torch.ops.aten


def test_a_rule_cannot_undo_another():
    @rule(ops.Reshape)
    def hoist_reshape(op, x):
        found = made_by(x, ops.Elementwise)
        return found and found[1][0].reshape(op.shape).apply(found[0])

    decisions = []
    graph = Driver([*SIMPLIFY, hoist_reshape], decisions.append).run(core_graph(lambda x: -x.reshape((6,)), "f32[2,3]"))
    assert op_names(graph) == ["neg", "reshape"]
    assert {each.declined for each in decisions if each.rule == "hoist_reshape"} == {"cost_falls"}


def test_a_replacement_of_another_type_is_a_bug():
    @rule(ops.Transpose)
    def forget_transpose(op, x):
        return x

    with pytest.raises(CompilerBug, match=r"forget_transpose replaced f32\[3,2\] by f32\[2,3\]"):
        Driver([forget_transpose]).run(core_graph(lambda x: x.swap_axes(0, 1), "f32[2,3]"))


def test_a_failing_check_is_neither_folded_nor_dropped():
    graph = core_graph(lambda x: ops.scalar(x.builder, False, DType.BOOL).check(IndexError, "kept") or x, "f32[2]")
    with pytest.raises(IndexError, match="kept"):
        run_core(Driver(SIMPLIFY).run(graph), torch.ones(2))


@pytest.mark.parametrize(("length", "is_folded"), [(8, True), (1000, False)])
def test_a_large_mask_does_not_become_a_constant(length, is_folded):
    def mask(x):
        positions = ops.iota(x.builder, length)
        return positions <= positions.unsqueeze(1)

    graph = Driver(SIMPLIFY).run(core_graph(mask, "f32[]"))
    assert (op_names(graph) == []) == is_folded
    assert all(node.op.array.size <= MOST_ELEMENTS for node in graph.nodes if node.op.name == "constant")


def test_a_large_constant_folds_when_it_does_not_grow():
    def build(x):
        weight = ops.constant(x.builder, np.ones((100, 100), np.float32))
        return [(weight * 2).swap_axes(0, 1), weight.cast(DType.F64)]

    assert op_names(Driver(SIMPLIFY).run(core_graph(build, "f32[]"))) == ["cast"]


def test_a_long_chain_hits_no_recursion_limit(executor):
    def chain(x):
        for _ in range(sys.getrecursionlimit() // 2):
            x = aten.add.Tensor(aten.t.default(aten.neg.default(x)), 1)
        return x

    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(fxlower.lower(fx_graph(chain), "f32[n,3]", executor=executor)(x), (chain(x),))
