"""A digest of all that compiling a graph depends on."""

import dataclasses
import hashlib
from enum import Enum
from types import NoneType
from typing import Any

import numpy as np

from fxlower.ir import dims
from fxlower.ir.graph import Graph, Value
from fxlower.ir.interface import Interface

_ATOMS = str, int, float, NoneType, Enum, type


def fingerprint(graph: Graph, interface: Interface) -> str:
    """A digest of the graph. It leaves out the functions that ops call, which an artifact does not hold."""
    return hashlib.sha256(repr(_plain((graph, interface))).encode()).hexdigest()


def structure_digest(graph: Graph, *more: object) -> str:
    """A digest that is equal for graphs without subgraphs that compute the same, wherever in a model they come from."""
    numbers = _numbers(graph)
    nodes = [(node.op, [numbers[each] for each in node.inputs]) for node in graph.nodes]
    parts = nodes, [value.type for value in graph.inputs], [numbers[each] for each in graph.outputs], more
    return hashlib.sha256(repr(_plain(parts)).encode()).hexdigest()


def _numbers(graph: Graph) -> dict[Value, int]:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    return {value: number for number, value in enumerate(values)}


def _plain(x: Any) -> object:
    if isinstance(x, _ATOMS):
        return x
    if isinstance(x, (tuple, list)):
        return list(map(_plain, x))
    if isinstance(x, (set, frozenset)):
        return sorted(x)
    if dims.is_dim(x):
        return "size", dims.formula(x)
    if isinstance(x, np.ndarray):
        return x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).digest()
    if isinstance(x, Graph):
        numbers = _numbers(x)
        nodes = [(node.op, node.origin, [numbers[each] for each in node.inputs]) for node in x.nodes]
        distinct: dict[object, int] = {}
        types = [(distinct.setdefault(value.type, len(distinct)), value.name) for value in numbers]
        return _plain((nodes, list(distinct), types, [numbers[each] for each in x.outputs], x.sizes.facts()))
    if dataclasses.is_dataclass(x):
        return type(x), [_plain(getattr(x, name)) for name in x.__dataclass_fields__]
    return None if callable(x) else repr(x)
