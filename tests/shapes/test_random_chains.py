"""On random chains of ops, the inferred type, the folded value, every executor and eager agree."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxlower import passes
from fxlower.adapter.tensors import TENSORS, load_on_tensors
from fxlower.executors.choice import executor_named
from fxlower.frontend import lower_typed, source_of
from fxlower.frontend.interpret.arrays import to_array
from fxlower.ir import dims, format_graph, verify
from fxlower.passes.folding import MOST_ELEMENTS
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.planning.plans import plan_function
from fxlower.planning.signatures import signature_of
from fxlower.runtime.binder import Binder
from fxlower.runtime.preparation import Weights
from tests.support import EXECUTORS, fx_graph, op_names, optimise, run_core

aten = torch.ops.aten
bounds = st.none() | st.integers(-4, 4)


@st.composite
def steps(draw, shape):
    """One op that eager accepts on the shape, as a function of the current value."""
    rank = len(shape)
    choices = [aten.neg.default, aten.relu.default, lambda x: aten.add.Tensor(x, x), lambda x: aten.mul.Tensor(x, 1)]
    choices.append(lambda x: aten.reshape.default(x, [-1]))
    choices.append(lambda x: aten._to_copy.default(aten._to_copy.default(x, dtype=torch.float64), dtype=torch.float32))
    order = draw(st.permutations(range(rank)))
    choices.append(lambda x: aten.permute.default(x, order))
    choices.append(lambda x: aten.reshape.default(x, [aten.sym_size.int(x, axis) for axis in order]))
    if rank < 5:
        place, copies = draw(st.integers(-rank - 1, rank)), draw(st.integers(0, 2))
        choices.append(lambda x: aten.unsqueeze.default(x, place))
        choices.append(lambda x: aten.expand.default(x, [copies] + [-1] * rank))
    if rank:
        axis, keep = draw(st.integers(-rank, rank - 1)), draw(st.booleans())
        start, stop, step = draw(bounds), draw(bounds), draw(st.integers(1, 3))
        choices += [
            lambda x: aten.slice.Tensor(x, axis, start, stop, step),
            lambda x: aten.flip.default(x, [axis]),
            lambda x: aten.cat.default([x, aten.slice.Tensor(x, axis, start, stop, step)], axis),
            lambda x: aten.sum.dim_IntList(x, [axis], keep),
            lambda x: aten.sub.Tensor(x, aten.sum.dim_IntList(x, [axis], True)),
            lambda x: aten.cumsum.default(x, axis),
            lambda x: aten.constant_pad_nd.default(x, [1, step], 0.5),
            lambda x: aten.flatten.using_ints(x, 0, axis),
        ]
        if shape[axis]:
            index = draw(st.integers(-shape[axis], shape[axis] - 1))
            choices += [lambda x: aten.select.int(x, axis, index), lambda x: aten.amax.default(x, [axis], keep)]
        if shape[axis] == 1:
            choices.append(lambda x: torch.ops.prims.squeeze.default(x, [axis % rank]))
        if rank < 5 and shape[axis] % 2 == 0:
            choices.append(lambda x: aten.unflatten.int(x, axis, [2, -1]))
    if rank >= 2 and math.prod(shape) < 100:
        choices.append(lambda x: aten.matmul.default(x, aten.transpose.int(x, -1, -2)))
    return draw(st.sampled_from(choices[::-1]))


@st.composite
def chains(draw):
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 4, 0]), max_size=5))
    entries = [draw(st.sampled_from([f"s{axis}", str(size), "?"])) for axis, size in enumerate(shape)]
    # Small whole numbers keep every sum exact, whatever its order.
    x = torch.randint(-2, 3, [2 * size for size in shape], generator=torch.Generator().manual_seed(0)).float()
    x = x[tuple(slice(None, None, 2) if draw(st.booleans()) else slice(size) for size in shape)]
    if len(shape) > 1 and draw(st.booleans()):
        x = x.mT.contiguous().mT
    chain, value = [], x
    for _ in range(draw(st.integers(1, 6))):
        chain.append(draw(steps(value.shape)))
        value = chain[-1](value)

    def fn(x):
        for step in chain:
            x = step(x)
        return x

    return fx_graph(fn), f"f32[{','.join(entries)}]", x, value


@settings(max_examples=120)
@given(chains())
def test_all_descriptions_of_a_chain_agree(case):
    module, declared, x, want = case
    lowered = lower_typed(source_of(module), [declared])
    graph = optimise(lowered.graph, Observer())
    verify(graph)

    sizes = Binder(signature_of(lowered.interface, graph.sizes, (), {}), TENSORS)([x])
    for each in (lowered.graph, graph):
        assert dims.evaluator(each.outputs[0].type.shape)(sizes) == want.shape

    for name in EXECUTORS:
        executor = executor_named(name)
        untouched = passes.Driver(fuel=0).run(lowered.graph)
        for each in (untouched, run_stages(graph, Settings(executor))):
            torch.testing.assert_close(load_on_tensors(*plan_function(each, lowered.interface, executor))([x]), [want])

    again = Observer()
    assert format_graph(optimise(graph, again)) == format_graph(graph)
    assert all(each.declined for each in again.rewrites)


@settings(max_examples=150)
@given(chains())
def test_a_chain_on_a_constant_folds_to_eagers_value(case):
    module, _, x, want = case
    graph = lower_typed(source_of(module), [f"f32[{','.join(map(str, x.shape))}]"]).graph
    folded = run_stages(graph, Settings(executor_named("numpy"), weights=Weights({0: to_array(x)}), is_standalone=True))
    assert folded.outputs[0].type.shape == want.shape
    # Only a broadcast, or a result past the cap, stops folding.
    is_large = any(node.output.type.numel > MOST_ELEMENTS for node in graph.nodes)
    assert op_names(folded) == [] or "broadcast" in op_names(graph) or is_large
    torch.testing.assert_close(run_core(folded, x if not graph.nodes else torch.full_like(x, math.nan)), [want])
