"""Each rule keeps values, and each guard has a case in which it alone blocks its rule."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from fxlower import ops, passes
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ir import DType
from fxlower.pipeline.observer import Observer
from tests.support import core_graph, op_names, optimise, run_core

SIZES = {"n": 3, "m": 3}
ATTEND = ops.Attention(0.5)
QKV = "f32[1,4,n,2]", "f32[1,4,n,2]", "f32[1,4,n,2]"


def rms_norm(x, axis=1, count=None, eps=1e-3):
    return x * (1 / ((x * x).reduce("sum", [axis]) / (count or x.shape[axis]) + eps).map("sqrt"))


def repeated(x, times=2):
    batch, groups, *rest = x.shape
    return x.unsqueeze(2).broadcast((batch, groups, times, *rest)).reshape((batch, groups * times, *rest))


def masked(keep):
    def build(q, k, v):
        positions = ops.iota(q.builder, q.shape[2])
        visible = keep(positions.reshape((1, 1, 1, q.shape[2])), positions.unsqueeze(1))
        return q.apply(ATTEND, k, v, visible.where(q.like(0), -math.inf))

    return build


def exp_of_view(x, shape):
    return x.reshape(shape).map("exp")


def padded_convolution(x, weight, fill=0.0, channels=(0, 0)):
    padded = x.apply(ops.Pad(((0, 0), channels, (0, 1), (2, 1))), x.like(fill))
    return padded.apply(ops.Conv((2, 1), ((1, 1), (0, 2)), (1, 1)), weight)


# name: (ops that remain, program, *input types)
REWRITTEN = {
    "reshapes cancel": ([], lambda x: x.reshape((6,)).reshape((2, 3)), "f32[2,3]"),
    "transposes compose": (["transpose"], lambda x: x.transpose((1, 2, 0)).swap_axes(0, 1), "f32[2,3,4]"),
    "unit axes move freely": (["reshape"], lambda x: x.transpose((1, 0, 2)), "f32[n,1,4]"),
    "broadcasts merge": (["broadcast"], lambda x: x.broadcast((2, 3)).broadcast((4, 2, 3)), "f32[3]"),
    "a stretched scalar": (["broadcast"], lambda x: x.broadcast((4, 6)).swap_axes(0, 1).slice(0, 1, 2), "f32[]"),
    "slices compose": (["slice"], lambda x: x.slice(0, 8, 5, -2).slice(0, 1, 2, 2), "f32[9]"),
    "slices join": (["slice"], lambda x: ops.concat([x.slice(1, 1, 2), x.slice(1, 3, 1)], 1), "f32[n,5]"),
    "parts pair up again": ([], lambda x: ops.Complex.from_pairs(x).pairs(), "f32[n,2]"),
    "empty parts go": ([], lambda x, nothing: ops.concat([nothing, x], 0), "f32[n]", "f32[0]"),
    "take of iota": ([], lambda x: x.take(0, ops.iota(x.builder, x.shape[0])), "f32[n]"),
    "uneven padding": (["conv"], padded_convolution, "f32[1,2,5,n]", "f32[4,2,3,3]"),
    "exact round trip": ([], lambda x: x.cast(DType.F32).cast(DType.BF16), "bf16[n]"),
    "identities": ([], lambda x: (1 * x / 1 - 0) + -0.0, "f32[n]"),
    "known branch": (
        ["broadcast"],
        lambda x, y: ops.scalar(x.builder, True, DType.BOOL).where(x, y),
        "f32[3]",
        "f32[2,3]",
    ),
    "implicit broadcast": (["add"], lambda x, y: x + y.broadcast((2, 3)), "f32[2,3]", "f32[3]"),
    "repeated work": (["exp", "add"], lambda x: x.map("exp") + x.map("exp"), "f32[n]"),
    "dead work": (["neg"], lambda x: (x.map("exp"), -x)[1], "f32[n]"),
    "positions in range": (
        [],
        lambda x: (ops.iota(x.builder, x.shape[0]) < x.shape[0]).check(IndexError, "") or x,
        "f32[n]",
    ),
    "views around an activation": (["exp"], lambda x: exp_of_view(x, (2, 3, 4)).reshape((6, 4)), "f32[6,4]"),
    "views around a bias": (["add"], lambda x, b: (x.reshape((2, 3, 4)) + b).reshape((6, 4)), "f32[6,4]", "f32[4]"),
    "views around a gate": (
        ["mul"],
        lambda x, y: (x.reshape((6,)) * y.reshape((6,))).reshape((2, 3)),
        "f32[2,3]",
        "f32[2,3]",
    ),
    "a scalar of high rank": (
        ["neg", "reshape", "mul"],
        lambda x, s: ((-x).reshape((2, 3)) * s).reshape((6,)),
        "f32[6]",
        "f32[1,1]",
    ),
    "rms norm": (["rms_norm"], rms_norm, "f32[2,n]"),
    "grouped heads": (
        ["neg"] * 4 + ["attention"],
        lambda q, k: q.map("neg").map("neg").map("neg").map("neg").apply(ATTEND, repeated(k), repeated(k)),
        QKV[0],
        "f32[1,2,n,2]",
    ),
    "causal mask": (["attention"], masked(lambda column, row: column <= row), *QKV),
    "folded causal mask": (["attention"], masked(lambda column, row: column <= row), *["f32[1,4,3,2]"] * 3),
    "mask that hides nothing": (["attention"], masked(lambda column, row: column + row >= 0), *QKV),
}

# name: (guard, program, *input types)
DECLINED = {
    "rounding round trip": ("first_cast_is_exact", lambda x: x.cast(DType.F16).cast(DType.F32), "f32[n]"),
    "padding of ones": ("pads_with_zeros", lambda *xs: padded_convolution(*xs, fill=1), "f32[1,2,5,5]", "f32[4,2,3,3]"),
    "padded channels": (
        "pads_space_by_known_widths",
        lambda *xs: padded_convolution(*xs, channels=(1, 0)),
        "f32[1,2,5,5]",
        "f32[4,3,3,3]",
    ),
    "plus zero": ("keeps_signed_zero", lambda x: x + 0.0, "f32[n]"),
    "a view that is stretched": ("view_is_not_broadcast", lambda x, y: x.reshape((3, 1)) + y, "f32[3]", "f32[3,3]"),
    "equal counts only": (
        "sources_share_a_shape",
        lambda x, y: x.reshape((6,)) + y.reshape((6,)),
        "f32[6,1]",
        "f32[1,6]",
    ),
    "a broadcast operand": ("other_operands_span_kept_axes", lambda x, b: x.reshape((2, 8)) + b, "f32[4,4]", "f32[8]"),
    "an operand that fits both ways": (
        "other_operands_span_kept_axes",
        lambda x, b: x.reshape((2, 2, 2)) + b,
        "f32[2,4]",
        "f32[2,1]",
    ),
    "a transposed operand": (
        "other_operands_span_kept_axes",
        lambda x, y: x.reshape((3, 3)) + y.swap_axes(0, 1),
        "f32[9]",
        "f32[3,3]",
    ),
    "unranked data": ("source_is_ranked", lambda x: exp_of_view(x, (2, 3)), "f32[*]"),
    "a late bias": ("cost_falls", lambda x, b: x.reshape((2, 3, 4)) + b.map("exp").map("sin"), "f32[6,4]", "f32[4]"),
    "norm of columns": ("sums_the_last_axis", lambda x: rms_norm(x, axis=0), "f32[3,3]"),
    "unbiased norm": ("divides_by_the_length", lambda x: rms_norm(x, count=2), "f32[2,3]"),
    "eps as an input": ("eps_is_one_constant", lambda x, eps: rms_norm(x, eps=eps * eps), "f32[2,3]", "f32[]"),
    "only keys repeat": (
        "keys_and_values_repeat_alike",
        lambda q, k: q.apply(ATTEND, repeated(k), q),
        QKV[0],
        "f32[1,2,n,2]",
    ),
}

# name: (program, *input types)
UNTOUCHED = {
    "slices out of order": (lambda x: ops.concat([x.slice(0, 1, 1), x.slice(0, 0, 1)], 0), "f32[2]"),
    "slices of two": (lambda x, y: ops.concat([x.slice(0, 0, 1), y.slice(0, 1, 1)], 0), "f32[2]", "f32[2]"),
    "slices with gaps": (lambda x: ops.concat([x.slice(0, 0, 2, 2), x.slice(0, 2, 2, 2)], 0), "f32[5]"),
    "slices side by side": (lambda x: ops.concat([x.slice(0, 0, 1), x.slice(0, 1, 1)], 1), "f32[2,1]"),
    "times zero": (lambda x: x * 0, "f32[n]"),
    "plus a little": (lambda x: x + 1e-9, "f32[n]"),
    "nearly one": (lambda x: x * 1.000005, "f32[n]"),
    "one over": (lambda x: 1 / x, "f32[n]"),
    "an index that may be out of range": (
        lambda x, y: ops.iota(x.builder, x.shape[0]) < y.shape[0],
        "f32[n]",
        "f32[m]",
    ),
    "take past the end": (lambda x: x.take(0, ops.iota(x.builder, x.shape[0] + 1)), "f32[n]"),
    "anti-causal mask": (masked(lambda column, row: row <= column), *QKV),
    "strictly causal mask": (masked(lambda column, row: column < row), *QKV),
}


def optimised(build, *types):
    """The graph after the passes and the driver's decisions, once its values are known to be the same."""
    before, observer = core_graph(build, *types), Observer()
    inputs, sizes = [], SIZES | {"?0": 6}
    for value in before.inputs:
        x = torch.randn(value.type.concrete(sizes).shape).to(TORCH_DTYPES[value.type.dtype])
        if x.numel() > 2 and x.dim() == 1:
            x[:3] = torch.tensor([-0.0, math.inf, math.nan])
        inputs.append(x)
    want = run_core(before, *inputs, **sizes)
    after = optimise(before, observer)
    got = run_core(after, *inputs, **sizes)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert all(torch.equal(a[a == 0].signbit(), b[a == 0].signbit()) for a, b in zip(got, want, strict=True))
    return after, observer.rewrites


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(name):
    remaining, *program = REWRITTEN[name]
    graph, _ = optimised(*program)
    assert op_names(graph) == remaining


@pytest.mark.parametrize("name", DECLINED)
def test_declined(name):
    guard, *program = DECLINED[name]
    graph, rewrites = optimised(*program)
    assert {each.declined for each in rewrites if each.declined} - {"view_is_not_broadcast"} <= {guard}
    assert guard in {each.declined for each in rewrites}
    assert "rms_norm" not in op_names(graph)


@pytest.mark.parametrize("name", UNTOUCHED)
def test_untouched(name):
    graph, _ = optimised(*UNTOUCHED[name])
    assert op_names(graph) == op_names(core_graph(*UNTOUCHED[name]))


def test_every_guard_and_every_rule_has_a_case():
    source = "".join(path.read_text() for path in Path(passes.__file__).parent.glob("*.py"))
    assert set(re.findall(r'Declined\("(\w+)"\)', source)) == {guard for guard, *_ in DECLINED.values()}
    used = {each.rule for _, *program in REWRITTEN.values() for each in optimised(*program)[1] if not each.declined}
    assert {rule.name for rule in passes.REFINE + passes.SIMPLIFY} - used == {"drop_static_info_cast"}


def test_constants_are_merged_by_their_bits():
    graph, _ = optimised(lambda x: [x * 0.0, x * -0.0, x * np.nan, x * np.nan], "f32[n]")
    assert op_names(graph) == ["mul"] * 3
