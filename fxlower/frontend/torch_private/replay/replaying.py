"""Does for a call of a block what Dynamo did for the recorded call that it is paired with."""

import itertools
from typing import Any

from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.nn_module import record_nn_module_stack
from torch.fx import Node, Proxy

from fxlower.frontend.torch_private.replay import variables
from fxlower.frontend.torch_private.replay.pairing import Pairing
from fxlower.frontend.torch_private.replay.recording import tensors_of
from fxlower.frontend.torch_private.replay.sources import Values
from fxlower.frontend.torch_private.replay.variables import Variable, is_a


def replay(tx: Any, values: Values, pairing: Pairing) -> Variable:
    """Adds the call's guards, nodes and stores, and returns its result."""
    output, recording, module = tx.output, pairing.recording, pairing.call.module
    for guard in pairing.guards:
        output.guards.add(guard, collect_debug_stack=False)
    output.guard_on_key_order.update(pairing.ordered)
    with record_nn_module_stack(str(id(module.value)), module.get_nn_module_stack_source(), tx, module.value):
        computed = _copy_nodes(tx, pairing)
    copies = dict(pairing.variables)

    def copy(old: Variable) -> Variable:
        if (old := old.unwrap()) not in copies:
            copies[old] = make_again(old)
        return copies[old]

    def make_again(old: Variable) -> Variable:
        if is_a(old, ConstantVariable):
            return ConstantVariable.create(old.value)
        if old.source and (source := pairing.relocate(old.source)) != old.source:
            return VariableTracker.build(tx, values[source], source)
        if not recording.is_own(old):
            return old
        if type(old) in variables.SEQUENCES:
            return type(old)(list(map(copy, old.items)), mutation_type=old.mutation_type and ValueMutationNew())
        return computed[old.proxy.node]

    for owner, attributes in recording.stores.items():
        for name, value in attributes.items():
            kind = output.side_effects.get_attr_mutation_kind(owner, name)
            output.side_effects.store_attr(copies[owner], name, copy(value), kind)
    return copy(recording.result)


def _copy_nodes(tx: Any, pairing: Pairing) -> dict[Node, Variable]:
    """Gives a variable for each recorded node whose value outlives the call.

    A copy keeps its original's example, unless that shares memory with something outside the block. Then it is run.
    """
    recording, copies, computed = pairing.recording, dict(pairing.nodes), dict[Node, Variable]()
    outcomes = {x.proxy.node for x in recording.outcomes if is_a(x, variables.IN_THE_GRAPH)}
    exposed = {x.untyped_storage() for node in (*outcomes, *copies) for x in tensors_of(node)}
    for node in recording.nodes:
        copy = copies[node] = tx.output.graph.node_copy(node, lambda each: copies.get(each, each))
        copy.meta["nn_module_stack"] = _moved_stack(node, recording.depth, tx.nn_module_stack)
        if node in outcomes:
            del copy.meta["example_value"]
            computed[node] = wrap_fx_proxy(tx, Proxy(copy, tx.output.current_tracer))
        elif any(x.untyped_storage() in exposed for x in tensors_of(node)):
            del copy.meta["example_value"]
            copy.meta["example_value"] = get_fake_value(copy, tx)
    return computed


def _moved_stack(node: Node, depth: int, stack: dict[str, tuple[str, type]]) -> dict[str, tuple[str, type]]:
    """The modules around a node's copy, where `stack` ends with the block."""
    (_, (old_path, _)), *inside = itertools.islice(node.meta["nn_module_stack"].items(), depth, None)
    block, (new_path, _) = next(reversed(stack.items()))
    return stack | {f"{block}/{key}": (path.replace(old_path, new_path, 1), kind) for key, (path, kind) in inside}
