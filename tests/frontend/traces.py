"""What Dynamo makes of a model under `fxlower.compile`, with and without replaying its blocks."""

import contextlib
import copy
import re
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._guards import TracingContext
from torch.fx.node import map_arg
from torch.testing import assert_close

import fxlower
from fxlower.dynamo import tracer
from fxlower.frontend import torch_private
from fxlower.frontend.capture.hazards import base_of
from fxlower.frontend.interpret.origins import origin_of
from fxlower.frontend.torch_private.replay import blocks


@dataclass
class Trace:
    graphs: list = field(default_factory=list)
    guards: list = field(default_factory=list)
    replayed: int = 0
    result: object = None


def described(graph):
    """Inputs go by their sources, since replaying may add them in another order."""
    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    names = {node: torch_private.source_text(node) for node in graph.find_nodes(op="placeholder")}
    names |= {node: at for at, node in enumerate(nodes)}

    def describe(node):
        x, origin = torch_private.dynamo_example(node), origin_of(node)
        layout = (x.shape, x.stride(), [x.storage_offset()]) if isinstance(x, torch.Tensor) else None
        kind = layout and (*map(torch_private.example_values, layout), x.dtype, x.requires_grad, x._is_view())
        operands = map_arg((node.args, node.kwargs), names.get)
        text = repr((node.op, node.target, operands, kind, names[base_of(node)], origin.module, origin.line))
        return re.sub(r" at 0x\w+", "", text)

    return list(map(describe, nodes))


def traced(model, run, *, replaying):
    """PyTorch runs the graphs, so that only tracing is under test."""
    trace, guards, replay = Trace(), [], blocks.replay

    def backend(module, *args, **kwargs):
        trace.graphs.append(described(module.graph))
        guards.append(TracingContext.get().guards_context.dynamo_guards)
        return module.forward

    def counting(*args):
        trace.replayed += 1
        return replay(*args)

    torch.compiler.reset()
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(tracer, "compile_captured", backend))
        patches.enter_context(mock.patch.object(blocks, "replay", counting))
        if not replaying:
            patches.enter_context(mock.patch.object(blocks, "_MOST_MISSES", 0))
        torch.manual_seed(0)
        trace.result = run(fxlower.compile(copy.deepcopy(model), fallback=False))
    trace.guards = [{_described_guard(guard) for guard in each} for each in guards]
    return trace


def _described_guard(guard):
    name = re.sub(r"_\d{6,}_c\d+", "", guard.name)  # Dynamo numbers the globals that it adds.
    return name, guard.create_fn_name().replace("EQUALS", "CONSTANT")


def replays(model, run):
    """How many blocks were replayed, which must have changed no graph, dropped no guard and given eager's answer."""
    plain, quick = (traced(model, run, replaying=each) for each in (False, True))
    assert plain.graphs
    assert quick.graphs == plain.graphs
    assert not any(dropped := [old - new for old, new in zip(plain.guards, quick.guards, strict=True)]), dropped
    torch.manual_seed(0)
    assert_close(quick.result, run(copy.deepcopy(model)))
    return quick.replayed
