"""Looks at Dynamo's variables without realising the lazy ones, which would add guards."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch._dynamo.variables import (
    ConstantVariable,
    LazyVariableTracker,
    ListVariable,
    TensorVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.nn_module import UnspecializedBuiltinNNModuleVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from fxlower.frontend.torch_private.replay.likeness import are_equal
from fxlower.frontend.torch_private.tracing import dynamo_example

Variable = Any
Stores = dict[Variable, dict[str, Variable]]
"""The attributes that the frame has set so far, of each object."""

SEQUENCES = TupleVariable, ListVariable
IN_THE_GRAPH = TensorVariable, SymNodeVariable
PLAIN_OBJECTS = UserDefinedObjectVariable, UnspecializedNNModuleVariable, UnspecializedBuiltinNNModuleVariable


class Call(NamedTuple):
    module: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]


def is_a(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    return issubclass(type(variable), kind)


def is_unread(variable: Variable) -> bool:
    return is_a(variable.unwrap(), LazyVariableTracker)


def are_same(x: Variable, y: Variable) -> bool:
    x, y = x.unwrap(), y.unwrap()
    return x is y or (is_a(x, ConstantVariable) and is_a(y, ConstantVariable) and are_equal(x.value, y.value))


def subject(variable: Variable) -> object:
    """The object whose identity the variable has."""
    if is_a(variable, IN_THE_GRAPH):
        return dynamo_example(variable.proxy.node)
    if is_unread(variable):
        return vars(variable._cache).get("value", variable)
    return vars(variable).get("value", variable)


def with_contents(variables: Iterable[Variable]) -> list[Variable]:
    """With the items of containers, but without the attributes of objects."""
    found, visited = list[Variable](), dict[int, Any]()

    def add(variable: Variable) -> None:
        found.append(variable)
        if isinstance(items := vars(variable).get("items"), dict):
            VariableTracker.visit(add, [key.vt for key in items], visited)

    VariableTracker.visit(add, list(variables), visited)
    return found


def stores_of(side_effects: Any) -> Stores:
    return {owner: dict(attributes) for owner, attributes in side_effects.store_attr_mutations.items()}


def stored_since(side_effects: Any, before: Stores) -> Stores:
    """An attribute that has its old value again does not count."""
    stores: Stores = {}
    for owner, attributes in side_effects.store_attr_mutations.items():
        old = before.get(owner, {})
        if new := {name: x for name, x in attributes.items() if name not in old or not are_same(x, old[name])}:
            stores[owner] = new
    return stores
