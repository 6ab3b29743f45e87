"""Has AOTAutograd trace each kind of repeated block once.

Every block becomes a call of the function that AOTAutograd made of its kind. That function's forward and backward
passes are each one opaque op, so tracing the whole graph is quick. Their aten graphs are then put in those ops' places.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.capture.repeats import Block, repeated_blocks
from fxlower.frontend.capture.structure import Indescribable
from fxlower.frontend.torch_private import pytree

TraceBlock = Callable[[GraphModule, Sequence[Any], Callable[..., Any]], Callable[..., Any]]
"""Gives AOTAutograd a module, its examples and a compiler of aten graphs."""

_REPLACEMENT = "fxlower_replacement"
_STACKS = "nn_module_stack", "fwd_nn_module_stack"
_bodies: dict[int, tuple[GraphModule, int]] = {}
"""While they are being traced: the aten graph behind each opaque op, and the depth of its block."""
_numbers = itertools.count()

_library = torch.library.Library("fxlower", "DEF")
_library.define(
    "block(int body, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=[torch.Tag.nondeterministic_seeded]
)
_BLOCK = torch.ops.fxlower.block.default


@torch.library.register_fake(_BLOCK, lib=_library)  # type: ignore[untyped-decorator]
def _results_of(body: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    return [torch_private.fake_like(node.meta["val"]) for node in _results(_bodies[body][0])]


@contextlib.contextmanager
def outlined(module: GraphModule, trace: TraceBlock) -> Iterator[None]:
    """Afterwards the module still computes what it did."""
    calls = []
    for blocks in repeated_blocks(module.graph):
        with contextlib.suppress(Indescribable):  # They stay as they are.
            calls.append(_outline(module, blocks, trace))
    module.recompile()
    try:
        yield
    finally:
        for each in calls:
            each.end_tracing()


class _Calls:
    """What the graph calls in place of the blocks of one kind."""

    __name__ = "block"

    def __init__(self, module: GraphModule, examples: Sequence[Any], depth: int, trace: TraceBlock) -> None:
        self._module, self._depth, self._numbers = module, depth, list[int]()
        self._function: Callable[..., Any] = trace(
            GraphModule(module, module.graph.__deepcopy__()), examples, self._as_one_op
        )

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def end_tracing(self) -> None:
        self._function = self._module
        for number in self._numbers:
            del _bodies[number]

    def _as_one_op(self, body: GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        """The op gives only new tensors. A size travels as that of an empty one."""
        if any(torch_private.depends_on_data(node.meta.get("val")) for node in body.graph.nodes):
            raise Indescribable  # Each block would need symbols of its own.
        graph, inputs = body.graph, body.graph.find_nodes(op="placeholder")
        results = pytree.tree_leaves(graph.output_node().args[0])
        computed = list(dict.fromkeys(each for each in results if isinstance(each, Node) and each not in inputs))
        graph.output_node().args = ([_as_tensor(graph, each) for each in computed],)
        self._numbers.append(number := next(_numbers))
        _bodies[number] = body, self._depth

        def call(args: list[Any]) -> list[Any]:
            tensors, sizes = ([x for x in args if isinstance(x, torch.Tensor) == each] for each in (True, False))
            values = dict(zip([*inputs, *computed], [*args, *_BLOCK(number, tensors, sizes)], strict=True))
            values |= {node: values[node].size(1) for node in computed if not _is_tensor(node)}
            return list(map_arg(results, values.__getitem__))

        return torch_private.taking_a_list(call)


def _results(body: GraphModule) -> list[Node]:
    return list(body.graph.output_node().all_input_nodes)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _as_tensor(graph: Graph, node: Node) -> Node:
    if _is_tensor(node):
        return node
    with graph.inserting_before(graph.output_node()):
        carrier = graph.call_function(aten.empty.memory_format, ([0, node],))
    with torch_private.faking(torch_private.current_fake_mode()):
        carrier.meta["val"] = torch.empty(0, node.meta["val"])
    return carrier


def _now(node: Node) -> Node:
    """A block's input may be the result of one that has been outlined since."""
    replacement: Node = node.meta.get(_REPLACEMENT, node)
    return replacement


def _outline(module: GraphModule, blocks: Sequence[Block], trace: TraceBlock) -> _Calls:
    graph, first, body = module.graph, blocks[0], Graph()
    copies = {_now(node): body.placeholder(node.name) for node in first.inputs}
    for node, copy in copies.items():
        copy.meta["example_value"] = torch_private.dynamo_example(node)
    for node in first.nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in first.outputs))
    examples = [torch_private.fake_like(torch_private.dynamo_example(node)) for node in first.inputs]
    calls = _Calls(GraphModule(torch.nn.Module(), body), examples, first.depth, trace)
    for nodes, inputs, outputs, depth in blocks:
        with graph.inserting_before(nodes[0]):
            call = graph.call_function(calls, tuple(map(_now, inputs)))
            call.meta["nn_module_stack"] = dict(itertools.islice(nodes[0].meta["nn_module_stack"].items(), depth + 1))
            for at, node in enumerate(outputs):
                node.meta[_REPLACEMENT] = graph.call_function(operator.getitem, (call, at))
                node.meta[_REPLACEMENT].meta["example_value"] = torch_private.dynamo_example(node)
                node.replace_all_uses_with(node.meta[_REPLACEMENT])
        for node in reversed(nodes):
            graph.erase_node(node)
    return calls


def inline_blocks(module: GraphModule) -> None:
    """Puts each block's aten graph in the place of its opaque op."""
    graph = module.graph
    for call in graph.find_nodes(op="call_function", target=_BLOCK):
        number, tensors, sizes = call.args
        (body, depth), operands = _bodies[number], {True: iter(tensors), False: iter(sizes)}
        copies = {node: next(operands[_is_tensor(node)]) for node in body.graph.find_nodes(op="placeholder")}
        with graph.inserting_before(call):
            for node in (each for each in body.graph.nodes if each.op not in ("placeholder", "output")):
                if node.op == "get_attr":
                    setattr(module, name := f"block{number}_{node.target}", getattr(body, node.target))
                copies[node] = (
                    graph.create_node("get_attr", name)
                    if node.op == "get_attr"
                    else graph.node_copy(node, copies.__getitem__)
                )
                copies[node].meta = node.meta | _moved_stacks(node, call, depth)
        for item in list(call.users):
            item.replace_all_uses_with(copies[_results(body)[item.args[1]]])
            graph.erase_node(item)
        graph.erase_node(call)
    module.recompile()


def _moved_stacks(node: Node, call: Node, depth: int) -> dict[str, Any]:
    """Where the node is in this block, from where it is in the one that was traced."""
    stacks: list[dict[str, Any]] = [next(filter(None, map(each.meta.get, _STACKS)), {}) for each in (node, call)]
    if min(map(len, stacks)) <= depth:
        return {}
    old, new = (list(each.values())[depth][0] for each in stacks)
    inside = itertools.islice(stacks[0].items(), depth + 1, None)
    return {_STACKS[0]: stacks[1] | {key: (path.replace(old, new, 1), kind) for key, (path, kind) in inside}}
