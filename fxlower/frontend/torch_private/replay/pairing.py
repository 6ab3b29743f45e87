"""Pairs all that a recorded call of a block read with what another call would read."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ConstantVariable, ConstDictVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard, Source
from torch.fx import Node
from torch.fx.node import map_arg

from fxlower.frontend.torch_private.replay import variables
from fxlower.frontend.torch_private.replay.likeness import are_alike, is_literal
from fxlower.frontend.torch_private.replay.recording import Read, Recording
from fxlower.frontend.torch_private.replay.sources import MISSING, Relocation, Values, bare, root_finder
from fxlower.frontend.torch_private.replay.variables import Call, Variable, is_a, is_unread
from fxlower.frontend.torch_private.reuse import is_plain_example
from fxlower.frontend.torch_private.tracing import dynamo_example

Sharing = dict[Variable | Source, bool]
"""For each thing that a block reads, whether the other blocks read that very thing."""


class Unlike(Exception):
    """Tracing the call could go another way than the recorded one did."""


def _require(condition: object) -> None:
    if not condition:
        raise Unlike


class Pairing:
    """Making one raises `Unlike`, or proves that Dynamo would trace the call as it traced the recorded one.

    Either way, the call's weights may have become inputs of the graph.
    """

    def __init__(self, tx: Any, values: Values, recording: Recording, call: Call, expected: Sharing) -> None:
        self.recording, self.call, self._tx, self._values, self._expected = recording, call, tx, values, expected
        self._effects = tx.output.side_effects
        self.variables: dict[Variable, Variable] = {}
        self.nodes: dict[Node, Node] = {}
        self.guards: list[Guard] = []
        self.ordered: list[Source] = []
        """The dicts whose order of keys needs a guard."""
        self.sharing: Sharing = {}
        self._moves: dict[Source, Source] = {}
        self._inputs: list[Source] = []
        self._counterparts: dict[int, tuple[object, object]] = {}

        _require(not recording.is_outdated())
        self._pair_all([recording.call.module, *recording.call.args], [call.module, *call.args])
        self._pair_by_name(recording.call.kwargs, call.kwargs)
        self._pair_items_looked_up()
        self.relocate = Relocation(self._moves)
        self._require_consistent_moves()
        for source, read in recording.reads_through(frozenset(self._moves)).items():
            self._pair_read(source, read)
        for source in self._inputs:
            self._pair_input(source)
        for owner in recording.stores.keys() - self.variables.keys():
            _require(owner.source and type(owner) in variables.PLAIN_OBJECTS)
            self.variables[owner] = self.build(self.relocate(owner.source))
        _require(all(self.variables[owner] is not owner for owner in recording.stores))
        _require(len({id(new) for _, new in self._counterparts.values()}) == len(self._counterparts))

    def is_confirmed_by(self, actual: Recording) -> bool:
        """Whether the call, when traced, made the expected nodes and met nothing of the recorded block's.

        Until then, `self.weight` cannot be told from `model.layers[1].weight` in layer 1.
        """
        expected = self.recording.nodes
        if len(expected) != len(actual.nodes):
            return False
        nodes = self.nodes | dict(zip(expected, actual.nodes, strict=True))
        return all(
            (old.op, old.target, map_arg((old.args, old.kwargs), lambda x: nodes.get(x, x)))
            == (new.op, new.target, (new.args, new.kwargs))
            for old, new in zip(expected, actual.nodes, strict=True)
        ) and not any(actual.has_met(old) for old, new in self._counterparts.values() if old is not new)

    def build(self, source: Source) -> Variable:
        return VariableBuilder(self._tx, source)(self._values[source]).realize()

    def _pair(self, old: Variable, new: Variable) -> None:
        old = old.unwrap()
        new = new.unwrap() if is_unread(old) else new.realize()
        if old in self.variables:
            _require(variables.are_same(self.variables[old], new))
            return
        self.variables[old] = new
        if is_a(old, ConstantVariable):
            _require(variables.are_same(old, new))
            return
        is_shared = old is new or (is_unread(old) and old.source == new.source)
        self._note_sharing(old, new, is_shared)
        if is_shared:
            self._identify(variables.subject(old), variables.subject(old))
            return
        if old.source or new.source:
            _require(old.source and new.source)
            self._moves[bare(old.source)] = bare(new.source)
        if not is_unread(old):
            self._pair_contents(old, new)

    def _pair_contents(self, old: Variable, new: Variable) -> None:
        _require(type(old) is type(new))
        self._identify(variables.subject(old), variables.subject(new))
        if type(old) in variables.IN_THE_GRAPH:
            self._pair_nodes(old.proxy.node, new.proxy.node)
        elif type(old) in variables.SEQUENCES:
            self._pair_all(old.items, new.items)
        elif type(old) is ConstDictVariable:
            _require(all(is_a(key.vt, ConstantVariable) for each in (old, new) for key in each.items))
            self._pair_by_name(*({repr(key.vt.value): x for key, x in each.items.items()} for each in (old, new)))
        else:
            _require(type(old) in variables.PLAIN_OBJECTS and type(old.value) is type(new.value))
        stores = self._effects.store_attr_mutations
        self._pair_by_name(self.recording.stores_before.get(old, {}), stores.get(new, {}))

    def _pair_all(self, old: Sequence[Variable], new: Sequence[Variable]) -> None:
        _require(len(old) == len(new))
        for pair in zip(old, new, strict=True):
            self._pair(*pair)

    def _pair_by_name(self, old: Mapping[str, Variable], new: Mapping[str, Variable]) -> None:
        _require(list(old) == list(new))
        self._pair_all(list(old.values()), list(new.values()))

    def _pair_nodes(self, old: Node, new: Node) -> None:
        _require(self.nodes.setdefault(old, new) is new and _kind(dynamo_example(old)) == _kind(dynamo_example(new)))

    def _pair_items_looked_up(self) -> None:
        relocate = Relocation(self._moves)
        for items, index, item in self.recording.lookups:
            at = self._values[relocate(index)]
            _require(type(at) is int and 0 <= at < len(items.items))
            self._pair(items, items)
            self._pair(item, items.items[at])
            self.guards.append(relocate(index).make_guard(GuardBuilder.CONSTANT_MATCH))

    def _require_consistent_moves(self) -> None:
        """What lies inside something that moves must move with it. A list that the block looks into stays."""
        lists = {each.items.source: each.items.source for each in self.recording.lookups if each.items.source}
        for old, new in (self._moves | lists).items():
            if outer := root_finder(self._moves.keys() - {old})(old):
                _require(Relocation({outer: self._moves[outer]})(old) == new)

    def _pair_read(self, source: Source, read: Read) -> None:
        moved = self.relocate(source)
        old, new = self._values[source], self._values[moved]
        _require(old is not MISSING and type(old) is type(new))
        _require(old is new or read.is_of_type or are_alike(old, new, read.guards))
        if not is_literal(old):
            self._note_sharing(source, moved, old is new)
            self._pair_objects(old, new)
        if source in self._tx.output.guard_on_key_order:
            self.ordered.append(moved)
        if isinstance(old, torch.Tensor) or (read.is_of_value and type(old) in (int, float)):
            self._inputs.append(source)
        self.guards += (self.relocate.of_guard(each) for each in read.guards if each.create_fn_name() != "TENSOR_MATCH")

    def _pair_input(self, source: Source) -> None:
        """Dynamo itself decides whether a tensor's sizes or a number vary, and guards them."""
        old, new = self.build(source), self.build(self.relocate(source))
        if type(old) not in variables.IN_THE_GRAPH or type(old) is not type(new):
            _require(variables.are_same(old, new))
            return
        examples = variables.subject(old), variables.subject(new)
        if all(isinstance(each, torch.SymInt) for each in examples):
            _require(operator.eq(*examples))  # A guard keeps the layers' counters equal, so one symbol serves.
        self._identify(*examples)
        self._pair_nodes(old.proxy.node, new.proxy.node)

    def _pair_objects(self, old: object, new: object) -> None:
        self._identify(old, new)
        if old is new:
            return
        tracked = self._effects.id_to_variable
        old_variable, new_variable = tracked.get(id(old)), tracked.get(id(new))
        if old_variable:  # It is read through the source by which Dynamo first found it.
            _require(old_variable.source and self._values[self.relocate(old_variable.source)] is new)
        if old_variable not in self.variables:
            _require(old_variable not in self.recording.modified_before)
            _require(not (new_variable and self._effects.is_modified(new_variable)))

    def _identify(self, old: object, new: object) -> None:
        """`is` must give the same answers, so `new` is nothing that the recorded call met."""
        _require(self._counterparts.setdefault(id(old), (old, new))[1] is new)
        _require(old is new or not self.recording.has_found(new))

    def _note_sharing(self, old: Variable | Source, new: Variable | Source, is_shared: bool) -> None:
        _require(self._expected.get(old, is_shared) == is_shared)
        self.sharing[new] = is_shared


def _kind(x: Any) -> object:
    """All that tracing sees of a fake."""
    if not isinstance(x, torch.Tensor):
        return type(x), (x.node.expr if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x)
    _require(is_plain_example(x))
    flags = x.requires_grad, x.is_leaf, x._is_view(), x.is_neg(), x.is_conj(), x.is_inference()
    return x.dtype, x.device, flags, [_kind(each) for each in (*x.shape, *x.stride(), x.storage_offset())]
