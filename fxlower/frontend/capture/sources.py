"""Brings a GraphModule or an ExportedProgram to one form: functional, with its weights as its last inputs."""

import collections
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.branches import editable_copy, lift_writes_from_branches
from fxlower.frontend.capture.complex_weights import with_complex_as_pairs
from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.hazards import Unfaithful, require_faithful
from fxlower.frontend.capture.writes import keep_layouts_of_destinations
from fxlower.frontend.interpret.layout import is_written, view_base, view_root
from fxlower.frontend.interpret.origins import input_name, origin_of
from fxlower.runtime.convention import Convention, Tree

aten = torch.ops.aten

_LIFTS = {aten.lift_fresh.default, aten.lift_fresh_copy.default}
_EXPORTED_LITERAL = "lifted_tensor_"
_ADVICE = "trace torch.func.functionalize(fn), or use torch.export"


@dataclass
class Source:
    module: GraphModule
    tensors: list[torch.Tensor]
    """The model's own, which are the module's last inputs: first those that it writes."""
    convention: Convention
    size_names: dict[str, str] = field(default_factory=dict)
    """Names to use for torch's symbols."""
    is_exported: bool = False
    state: list[str] = field(default_factory=list)
    """The names of the first tensors, which some function of its program writes. `share_state` finds them."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes of state that a session may choose, with their traced values."""

    @property
    def weights(self) -> list[torch.Tensor]:
        return self.tensors[len(self.state) :]

    @property
    def held(self) -> dict[Node, torch.Tensor]:
        """The placeholder of each of the model's own tensors."""
        placeholders = self.module.graph.find_nodes(op="placeholder")
        return dict(zip(placeholders[len(placeholders) - len(self.tensors) :], self.tensors, strict=True))


def share_state(sources: Sequence[Source]) -> None:
    """Makes each tensor that any of the functions writes a piece of state in all that read it, under one name."""
    names: dict[object, str] = {}
    for node, x in (each for source in sources for each in source.held.items()):
        if is_written(node) and _place_of(x) not in names:
            spellings = (input_name(node) + "'" * count for count in itertools.count())
            names[_place_of(x)] = next(each for each in spellings if each not in names.values())
    storages = {place[0] for place in names if isinstance(place, tuple)}
    for source in sources:
        held = source.held
        for node, x in list(held.items()):
            if _place_of(x) in names and not node.users:
                source.module.graph.erase_node(node)
                del held[node]
            elif (
                len(sources) > 1
                and isinstance(place := _place_of(x), tuple)
                and place[0] in storages
                and place not in names
            ):
                raise ValueError(f"{input_name(node)} shares memory with a tensor that a function updates in place")
        state = {node for node, x in held.items() if _place_of(x) in names}
        source.tensors = move_last(source.module.graph, held, state.__contains__)
        source.state = [names[_place_of(x)] for x in source.tensors if _place_of(x) in names]


def _place_of(x: torch.Tensor) -> object:
    """Where a tensor lies, which is equal for two names of one tensor."""
    if not torch_private.is_plain(x) or not x.numel():
        return id(x)
    return x.untyped_storage().data_ptr(), x.storage_offset(), x.shape, x.stride(), x.dtype


def source_of(graph: object) -> Source:
    if isinstance(graph, ExportedProgram):
        return _from_exported(graph)
    if not isinstance(graph, GraphModule):
        kinds = "a torch.fx.GraphModule or an ExportedProgram, or else a model with `examples`"
        raise TypeError(f"expected {kinds}, not {type(graph).__name__}")
    module = editable_copy(graph)
    if lift_writes_from_branches(module):
        raise ValueError("a branch of torch.cond mutates its operand: use torch.export")
    attributes = {
        node: operator.attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")
    }
    weights = {node: tensor for node, tensor in attributes.items() if isinstance(tensor, torch.Tensor)}
    parameters: dict[str, Tree] = {node.name: None for node in module.graph.find_nodes(op="placeholder")}
    convention = Convention(parameters, len(parameters), torch_private.structure_of(module.graph.output_node().args[0]))
    held = move_last(module.graph, {n: t for n, t in weights.items() if not _is_literal(n)})
    _make_functional(module.graph)
    return Source(module, with_complex_as_pairs(module.graph, held), convention)


def _is_literal(node: Node) -> bool:
    """Whether the tensor was written out in the traced code. Any other may change between calls."""
    return bool(node.users) and all(user.target in _LIFTS for user in node.users)


def _from_exported(program: ExportedProgram) -> Source:
    convention, program = torch_private.convention_of(program), torch_private.with_state_as_buffers(program)
    lift_writes_from_branches(program.graph_module)
    try:
        require_faithful(program.graph_module, ())
    except Unfaithful as refusal:
        raise ValueError(f"{refusal.origin} cannot be lowered: {refusal}") from None
    keep_layouts_of_destinations(program.graph_module)
    try:
        program = torch_private.functionalized(program, EAGER_KERNELS)
    except AssertionError as error:  # All that torch says of a write to memory that two inputs share.
        if sharers := _sharing_memory({**program.state_dict, **program.constants}):
            raise ValueError(f"tensors that are updated in place cannot share memory, as do {sharers}") from error
        raise
    program = torch_private.without_effect_tokens(program)
    module, signature = editable_copy(program.graph_module), program.graph_signature
    graph, state = module.graph, {**program.state_dict, **program.constants}
    inputs = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    by_name = {spec.target or spec.arg.name: node for spec, node in inputs}
    output, returned = graph.output_node(), []
    for spec, result in zip(signature.output_specs, torch_private.pytree.tree_leaves(output.args[0]), strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(result)
        elif spec.target in by_name:
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (by_name[spec.target], result))
        else:
            raise ValueError(f"an ExportedProgram with an output of kind {spec.kind.name} is not supported")
    output.args = (tuple(returned),)
    weights = {node: state[str(spec.target)] for spec, node in inputs if spec.kind is not InputKind.USER_INPUT}
    written = {spec.target for spec in signature.output_specs}
    literals = [
        node for spec, node in inputs if str(spec.target).startswith(_EXPORTED_LITERAL) and spec.target not in written
    ]
    for node in (node for node in literals if node.users):
        module.register_buffer(node.name, weights.pop(node))
        with graph.inserting_before(min(node.users)):
            node.replace_all_uses_with(graph.get_attr(node.name))
        graph.erase_node(node)
    return Source(module, with_complex_as_pairs(graph, move_last(graph, weights)), convention, is_exported=True)


def _sharing_memory(held: Mapping[str, object]) -> list[list[str]]:
    names = collections.defaultdict(list)
    for name, x in held.items():
        if type(x) is torch.Tensor and x.layout is torch.strided:
            names[x.untyped_storage()].append(name)
    return [each for each in names.values() if len(each) > 1]


def move_last(
    graph: torch.fx.Graph, weights: dict[Node, torch.Tensor], is_state: Callable[[Node], bool] = is_written
) -> list[torch.Tensor]:
    """Makes them the last inputs, with the state first."""
    weights = {node: weights[node] for node in sorted(weights, key=lambda node: not is_state(node))}
    first_step = next(node for node in graph.nodes if node.op != "placeholder" and node not in weights)
    for node in weights:
        with graph.inserting_before(first_step):
            placeholder = graph.placeholder(node.name)
        node.replace_all_uses_with(placeholder, propagate_meta=True)
        graph.erase_node(node)
        placeholder.name = node.name
    return list(weights.values())


def _make_functional(graph: torch.fx.Graph) -> None:
    """An in-place op on a temporary that nothing else can see is its out-of-place twin. Any other is refused."""
    steps = [node for node in graph.nodes if node.op == "call_function"]
    write_backs = []
    while steps and steps[-1].target is aten.copy_.default and steps[-1].all_input_nodes[0].op == "placeholder":
        write_backs.append(steps.pop())
    late_reads = [*graph.output_node().all_input_nodes, *(node.all_input_nodes[-1] for node in write_backs)]
    for node in write_backs:
        if any(view_root(each) is node.args[0] for each in late_reads):
            raise ValueError(f"{origin_of(node)} mutates an input that is read afterwards: {_ADVICE}")
    for node in steps:
        if torch_private.is_mutating(node.target):
            twin = torch_private.out_of_place_twin(node.target)
            if twin is None or not _is_private(node.args[0]):
                raise ValueError(f"{origin_of(node)} mutates a tensor that is read elsewhere: {_ADVICE}")
            # The result takes the dtype of what it overwrites.
            with graph.inserting_before(node):
                result = graph.call_function(twin, node.args, node.kwargs)
            node.target, node.args, node.kwargs = aten.copy.default, (node.args[0], result), {}


def _is_private(node: object) -> bool:
    while isinstance(node, Node) and node.op == "call_function" and len(node.users) == 1:
        if (node := view_base(node)) is None:
            return True
    return False
