"""What is fused, what is stored, and what is shared."""

import re

import numpy as np
import pytest
import torch

import fxlower
from fxlower.executors.native.executor import NativeExecutor
from fxlower.executors.native.loader.executable import SECTION, NativeExecutable
from fxlower.executors.native.loader.table import SIZES
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.executors.native.schedule.memory import plan_arena
from fxlower.ops import Attention, Conv, Gelu, LayerNorm, RmsNorm, Snapshot, Softmax, Update, Window, concat
from tests.executors.native.harness import HOST_ISA, agrees, finely_shared, kernels, lowered, random, trace


def linear(x, weight):
    return x @ weight.swap_axes(0, 1)


def block(x, weight, bias):
    def heads(y):
        return (y + bias).reshape((*x.shape[:2], 2, 16)).swap_axes(1, 2)

    q, k, v = (heads(linear(x, weight)) for _ in range(3))
    attended = q.apply(Attention(0.25), k, v).swap_axes(1, 2).reshape(x.shape)
    x = (linear(attended, weight) + bias + x).apply(LayerNorm(1e-5), bias, bias)
    return linear((linear(x, weight) + bias).apply(Gelu()), weight) + bias + x


def test_a_transformer_block_copies_nothing():
    steps = kernels(block, random(3, 9, 32), random(32, 32), random(32))
    assert steps == ["Gemm"] * 3 + ["TiledAttention", "Gemm", "Loop", "Gemm", "Gemm"]


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_norm_fuses_with_both_neighbours(symbolic):
    def function(x, weight):
        return ((x.map("exp") * x).apply(RmsNorm(1e-6)) * weight).map("tanh")

    assert kernels(function, random(9, 40), random(40), symbolic=symbolic) == ["Loop"]


def test_costly_work_is_not_repeated():
    assert kernels(lambda x, row: x * row.map("exp"), random(9, 40), random(40)) == ["Loop", "Loop"]
    assert kernels(lambda x, row: x * -row, random(9, 40), random(40)) == ["Loop"]


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_row_is_computed_once_for_all_its_passes(symbolic):
    def function(x, weight):
        return x.map("sqrt").apply(LayerNorm(1e-5), weight, weight).apply(Softmax(1))

    files = {}
    graph, _ = trace(function, [random(9, 40), random(40)], symbolic)
    NativeExecutor().compile(graph, files.__setitem__)
    assert len(re.findall(r"call .*@llvm.sqrt.v", files["kernels.ll"])) == 1


def test_a_product_with_two_readers_is_computed_once():
    def function(x):
        y = x @ x
        return y + 1, y * 2

    assert kernels(function, random(9, 9)) == ["Gemm", "Loop", "Loop"]


@pytest.mark.parametrize(
    ("weight", "stride", "groups", "kernel"),
    [((64, 64, 3, 3), 2, 1, "Gemm"), ((64, 1, 3, 3), 1, 64, "Depthwise")],
)
def test_a_convolution_takes_its_norm_and_activation(weight, stride, groups, kernel):
    def function(x, weight, scale):
        y = x.apply(Conv((stride, stride), ((1, 1), (1, 1)), (1, 1), groups), weight)
        return (y * scale + scale).map("maximum", 0)

    assert kernels(function, random(1, 64, 8, 8), random(*weight), random(64, 1, 1)) == [kernel]


def stack(layers):
    def function(x, weight, bias):
        for _ in range(layers):
            x = block(x, weight, bias)
        return x

    graph, _ = trace(function, [random(3, 7, 32), random(32, 32), random(32)])
    return graph, schedule(graph, HOST_ISA)


def test_more_layers_need_no_more_kernels_or_memory():
    def needs(layers):
        graph, plan = stack(layers)
        return {step.kernel for step in plan.launches}, plan_arena(plan, {*graph.inputs, *plan.outputs}).slot_bytes

    assert needs(9) == needs(3)


def test_a_chain_of_scatters_updates_one_slot():
    def function(x, position, row):
        for _ in range(4):
            x = x.scatter(0, position, row)
        return x + 1

    graph, _ = lowered(function, [random(9, 8), np.array([[3]]), random(1, 8)], symbolic=False)
    plan = schedule(graph, HOST_ISA)
    assert len(plan_arena(plan, {*graph.inputs, *plan.outputs}).slot_bytes) == 1


def test_only_a_write_to_an_input_waits_for_the_checks():
    def function(x, positions, rows):
        return tuple(each.apply(Update(Window.whole(x.shape), 0), positions, rows) for each in (x.apply(Snapshot()), x))

    graph, _ = trace(function, [random(900, 800), np.arange(700)[:, None], random(700, 800)], symbolic=False)
    assert [step.updates_input for step in schedule(graph, HOST_ISA).launches] == [False, False, True, False]


def test_kernels_are_shared_between_different_symbols():
    graph, _ = trace(lambda *xs: tuple(concat([x, x], 0) for x in xs), [random(3), random(5)], symbolic=True)
    first, second = schedule(graph, HOST_ISA).launches
    assert first.kernel == second.kernel
    assert first.sizes != second.sizes


def test_the_steps_of_an_unrolled_loop_share_their_kernels_and_pack_their_weight():
    def distinct_kernels(steps):
        def function(rows, weight):
            state = rows.slice(0, 0, 1)
            for step in range(steps):
                state = (state @ weight + rows.slice(0, step, 1)).map("tanh")
            return state

        graph, _ = lowered(function, [random(40, 8, 32), random(32, 32)], symbolic=False)
        return {step.kernel for step in schedule(graph, HOST_ISA).launches}

    assert distinct_kernels(40) == distinct_kernels(9)
    assert "PrepackedGemv" in {type(each).__name__ for each in distinct_kernels(9)}


@pytest.mark.parametrize(("rows", "width", "is_packed"), [(1, 64, False), (5, 64, True), (8, 1024, True)])
def test_a_loop_packs_its_matrix_once_if_that_pays(rows, width, is_packed, tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_DUMP", str(tmp_path))
    layer, x = torch.nn.RNN(4, width).requires_grad_(False), torch.randn(9, rows, 4)
    torch.testing.assert_close(fxlower.lower(layer, examples=[(x,)], executor="native", freeze=False).run(x), layer(x))
    before, inside = next(tmp_path.glob("*/*schedule.txt")).read_text().split("OpenLoop")
    assert ("prepacked_matmul" in inside) == bool(re.search(r"\bprepack\b", before)) == is_packed


def test_a_long_concatenation_is_one_small_kernel_many_times():
    graph, _ = trace(lambda *parts: concat(parts, 1), [random(4, 1, 32)] * 300)
    assert len({step.kernel for step in schedule(graph, HOST_ISA).launches}) == 1


def test_the_dump_has_the_schedule_and_the_llvm_ir():
    files = {}
    graph, _ = trace(lambda x: (x @ x).map("tanh"), [np.eye(20, dtype=np.float32)])
    NativeExecutor().compile(graph, files.__setitem__)
    assert "# matmul tanh" in files["schedule.txt"]
    assert "define void @Gemm_" in files["kernels.ll"]
    assert "define void @Tile_" in files["kernels.ll"]


def test_small_work_on_the_inputs_adds_no_barrier_for_each_layer():
    def layers(x, weight, *vectors):
        for vector in vectors:
            scale = vector.map("exp")
            x = (x @ weight) * scale + scale.map("sin")
        return x

    def barriers(count):
        arrays = random(64, 40), random(40, 40) / 9, *(random(40) / (1 + n) for n in range(count))
        agrees(layers, *arrays, symbolic=False, rtol=1e-4, atol=1e-4)
        return sum(each.waits for each in finely_shared(lowered(layers, arrays, False)[0], HOST_ISA).calls)

    assert barriers(6) - barriers(3) == 3


def test_values_that_share_a_slot_share_its_middle():
    def function(x, wide, square):
        return x @ wide @ wide.swap_axes(0, 1) @ square @ square @ square

    graph, _ = lowered(function, [random(64, 32), random(32, 256), random(32, 32)], symbolic=False)
    artifact = NativeExecutor(HOST_ISA).compile(graph, None)
    _, _, table = NativeExecutable(artifact)._set_up({}, [], 2)
    addresses = table[SECTION + SIZES + len(artifact.sizes) + len(artifact.slot_bytes) :]
    middles = {
        (slot, address + length // 2) for (slot, length), address in zip(artifact.parts, addresses, strict=False)
    }
    assert len(artifact.parts) > len(middles) == len(artifact.slot_bytes)
