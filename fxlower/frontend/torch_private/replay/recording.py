"""Watches Dynamo trace one call of a block: what it reads, what it meets and what it does."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_constant_source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, VariableTracker
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.lazy import LazyConstantVariable
from torch._guards import Guard, Source
from torch.fx import Node
from torch.utils import _pytree as pytree

from fxlower.frontend.torch_private.replay import variables
from fxlower.frontend.torch_private.replay.sources import bare, root_finder
from fxlower.frontend.torch_private.replay.variables import Call, Stores, Variable, is_a, is_unread
from fxlower.frontend.torch_private.reuse import depends_on_data, is_plain_example
from fxlower.frontend.torch_private.tracing import dynamo_example

_REPLAYED_OR_HARMLESS = {
    *("store_attr_mutations", "attr_mutation_kinds", "mutated_sources", "guard_on_key_order"),
    *("input_source_to_var", "input_source_to_sizes_strides", "param_name_to_source", "unspec_variable_map"),
    *("id_to_variable", "keepalive", "tracked_fakes", "tracked_fakes_id_to_source"),
    *("attr_source_cache", "variable_tracker_cache", "mro_source_cache"),
    *("traced_code", "mutation_user_stacks", "used_inlined_inbuilt_modules_names"),
}
"""Tables of Dynamo's that a block may add to. A block that adds to any other is always traced."""


class Lookup(NamedTuple):
    """A block has found its place in a list by a number of its own, as in `cache.layers[self.layer_idx]`."""

    items: Variable
    index_source: Source
    item: Variable


@dataclasses.dataclass
class Read:
    guards: list[Guard] = dataclasses.field(default_factory=list)
    is_of_value: bool = False
    """Otherwise only guards mention it."""

    @property
    def is_of_type(self) -> bool:
        return not self.is_of_value and all(each.create_fn_name() == "TYPE_MATCH" for each in self.guards)


class Recording:
    def __init__(self, tx: Any, call: Call, trace: Callable[[], Variable], mutations: list[Variable]) -> None:
        """Traces the call. `mutations` grows by each list, dict or iterator that the frame changes."""
        self.call, self.depth, self.lookups = call, len(tx.nn_module_stack), list[Lookup]()
        self._output, self._effects, self._mutations = tx.output, tx.output.side_effects, mutations
        self._made: set[Variable] = set()
        self._handled = collections.Counter([call.module, *call.args, *call.kwargs.values()])
        """How often each variable was on the interpreter's stack."""
        self._reads: dict[frozenset[Source], dict[Source, Read]] = {}

        self.stores_before = variables.stores_of(self._effects)
        self.modified_before = set(filter(self._effects.is_modified, self._effects.id_to_variable.values()))
        last_node, mutations_before, tables_before = last_of(self._output.graph), len(mutations), self._tables()
        with self._watching():
            self.result = trace()
            self._sources, self._guards = list(self._output.root_tracer.traced_sources), list(self._output.guards)
        self.nodes = nodes_after(last_node, self._output.graph)
        self._stores_after, self._mutations_after = variables.stores_of(self._effects), len(mutations)

        stores = variables.stored_since(self._effects, self.stores_before)
        self.stores: Stores = {owner: attributes for owner, attributes in stores.items() if not self.is_own(owner)}
        stored = (x for attributes in self.stores.values() for x in attributes.values())
        self.outcomes = variables.with_contents([self.result, *stored])
        """What outlives the call."""
        self._met = set(variables.with_contents(+self._handled))
        self._subjects = {id(each): each for each in map(variables.subject, self._met)}
        self._results = {id(dynamo_example(node)) for node in self.nodes}
        self.is_repeatable = (
            self._tables() == tables_before
            and all(map(self.is_own, mutations[mutations_before:]))
            and all(map(self._can_be_copied, self.nodes))
            and all(map(self._can_be_made_again, self.outcomes))
            and not any(map(self._hides_state, self._met))
        )

    def is_own(self, variable: Variable) -> bool:
        return variable in self._made and variable.source is None

    def reads_through(self, roots: frozenset[Source]) -> dict[Source, Read]:
        """With reads from before the call, which Dynamo does not repeat."""
        if roots not in self._reads:
            reads, root_of = collections.defaultdict[Source, Read](Read), root_finder(roots)
            for source in filter(root_of, self._sources):
                reads[source].is_of_value = True
            for guard in (each for each in self._guards if root_of(each.originating_source)):
                reads[guard.originating_source].guards.append(guard)
            self._reads[roots] = reads
        return self._reads[roots]

    def has_met(self, subject: object) -> bool:
        return id(subject) in self._subjects

    def has_found(self, subject: object) -> bool:
        """Whether the block met it, and did not compute it."""
        return self.has_met(subject) and id(subject) not in self._results

    def is_outdated(self) -> bool:
        """Whether the frame has since changed something that the block may have read."""
        changed = [
            *self._mutations[self._mutations_after :],
            *variables.stored_since(self._effects, self._stores_after),
        ]
        # Globals, classes, hooks and modes are read without being handled.
        return any(x in self._met or (x.source and type(x) not in variables.PLAIN_OBJECTS) for x in changed)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        make, push, call = VariableTracker.__init__, InstructionTranslatorBase.push, BuiltinVariable.call_function

        def making(variable: Variable, **kwargs: Any) -> None:
            make(variable, **kwargs)
            self._made.add(variable)

        def pushing(tx: Any, variable: Variable) -> None:
            self._handled[variable] += 1
            push(tx, variable)

        def calling(builtin: Variable, tx: Any, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
            is_subscript = builtin.fn is operator.getitem and len(args) == 2
            return (is_subscript and self._look_up(*args)) or call(builtin, tx, args, kwargs)

        try:
            with (
                mock.patch.object(VariableTracker, "__init__", making),
                mock.patch.object(InstructionTranslatorBase, "push", pushing),
                mock.patch.object(BuiltinVariable, "call_function", calling),
            ):
                yield
        finally:  # Only now, since a guard on an index is the sign that it was used in another way too.
            install_guard(*(each.index_source.make_guard(GuardBuilder.CONSTANT_MATCH) for each in self.lookups))

    def _look_up(self, operand: Variable, index: Variable) -> Variable | None:
        """Takes an item without reading the index, if that is a number of the block's."""
        if not (is_a(index, LazyConstantVariable) and is_unread(index) and type(at := index.peek_value()) is int):
            return None
        items, is_the_blocks = operand.realize(), root_finder([bare(self.call.module.source)])(index.source)
        if not is_the_blocks or type(items) not in variables.SEQUENCES or self.is_own(items):
            return None
        if not 0 <= at < len(items.items):
            return None
        self._handled[operand] -= 1  # The block does not meet the other items.
        self.lookups.append(Lookup(items, index.source, items.items[at]))
        return items.items[at]

    def _tables(self) -> dict[str, int]:
        tables = (vars(self._output) | vars(self._effects)).items()
        return {name: len(x) for name, x in tables if isinstance(x, Sized) and name not in _REPLAYED_OR_HARMLESS}

    def _hides_state(self, variable: Variable) -> bool:
        """A generator moves on unseen, and `assume_constant_result` reads without guards."""
        if is_a(variable, LocalGeneratorObjectVariable):
            return not self.is_own(variable)
        return variable.source is not None and is_constant_source(variable.source)

    def _can_be_copied(self, node: Node) -> bool:
        """A result that depends on data would need a symbol of its own in each block."""
        if node.op == "get_attr" or len(node.meta.get("nn_module_stack", ())) <= self.depth:
            return False
        return all(map(is_plain_example, tensors_of(node))) and not depends_on_data(dynamo_example(node))

    def _can_be_made_again(self, variable: Variable) -> bool:
        if not self.is_own(variable) or is_a(variable, ConstantVariable) or type(variable) in variables.SEQUENCES:
            return True
        is_computed = type(variable) in variables.IN_THE_GRAPH and variable.proxy.node in self.nodes
        return is_computed and variable not in self._stores_after


def last_of(graph: torch.fx.Graph) -> Node | None:
    return next(reversed(graph.nodes), None)


def nodes_after(last: Node | None, graph: torch.fx.Graph) -> list[Node]:
    nodes = []
    for node in reversed(graph.nodes):
        if node is last or node.op == "placeholder":
            break
        nodes.append(node)
    return nodes[::-1]


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(dynamo_example(node)) if isinstance(x, torch.Tensor)]
