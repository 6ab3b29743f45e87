"""Writes a program's text."""

import json
from pathlib import PurePath
from typing import Any

from fxlower import ops
from fxlower.ir import Graph, Node, Origin, SizeCheck, dims
from fxlower.ir.interface import Argument, Role
from fxlower.runtime.artifact import Result
from fxlower.runtime.convention import Tree
from fxlower.saved.fields import ERROR, LITERAL, SIZE, TYPE
from fxlower.saved.model import SavedFunction, SavedProgram
from fxlower.saved.op_table import HOST_OPS, PLAIN_OPS

_NAMES = {each.kind: name for name, each in PLAIN_OPS.items()} | {kind: name for name, kind in HOST_OPS.items()}


def encode(program: SavedProgram) -> bytes:
    text = {"functions": {name: _function(each) for name, each in program.functions.items()}, "sizes": program.sizes}
    return json.dumps(text, separators=(",", ":"), allow_nan=False).encode()


def _function(function: SavedFunction) -> dict[str, Any]:
    interface, convention, writer = function.interface, function.convention, _GraphWriter()
    count = len(interface.positions(Role.INPUT))
    sizes = (dim for each in interface.arguments for dim in (each.type.shape if each.type else [each.dim or 0]))
    inputs = function.graph.inputs[: len(interface.input_positions)]
    text = {
        "symbols": sorted(dims.symbols(*sizes)),
        "arguments": list(map(_argument, interface.arguments[:count])),
        "state": [
            _argument(each) | {"tensor": name}
            for each, name in zip(interface.arguments[count:], function.state, strict=True)
        ],
        "weights": function.weights,
        "repack": function.repacks,
        "parameters": [[name, _tree(tree)] for name, tree in convention.parameters.items()],
        "positional": convention.positional,
        "returns": _tree(convention.returns),
        "results": list(map(_result, interface.results)),
        "updates": [[each.argument, each.output] for each in interface.write_backs],
        "input_types": [TYPE.write(value.type) for value in inputs],
        "graph": writer.graph(function.graph),
        "origins": [[each.node, each.op, each.module, PurePath(each.file).name, each.line] for each in writer.origins],
    }
    if interface.generator is not None:
        text["generator"] = interface.generator
    return text


def _argument(argument: Argument) -> dict[str, Any]:
    if argument.type is not None:
        return {"name": argument.name, "type": TYPE.write(argument.type)}
    if argument.dim is not None:
        return {"name": argument.name, "size": SIZE.write(argument.dim)}
    return {"name": argument.name, "literal": LITERAL.write(argument.constant)}


def _result(result: Result) -> dict[str, Any]:
    if result.kind == "constant":
        return {"literal": LITERAL.write(result.payload)}
    return {result.kind: SIZE.write(result.payload) if result.kind == "size" else result.payload}


def _tree(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[LITERAL.write(key), _tree(each)] for key, each in tree.items()]}
    return None if tree is None else {type(tree).__name__: list(map(_tree, tree))}


class _GraphWriter:
    def __init__(self) -> None:
        self.origins: dict[Origin, int] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        return {
            "checks": list(map(self._check, graph.sizes.checks)),
            "nodes": [self._node(node) | {"inputs": [numbers[each] for each in node.inputs]} for node in graph.nodes],
            "outputs": [numbers[value] for value in graph.outputs],
        }

    def _check(self, check: SizeCheck) -> dict[str, Any]:
        sides = {"left": SIZE.write(check.left), "relation": check.relation, "right": SIZE.write(check.right)}
        return sides | {"error": ERROR.write(check.error), "message": check.message} | self._origin(check.origin)

    def _node(self, node: Node) -> dict[str, Any]:
        op, name = node.op, _NAMES[type(node.op)]
        if isinstance(op, ops.HostOp):
            attributes: dict[str, Any] = {key: self.graph(each) for key, each in node.subgraphs().items()}
            attributes["binds"] = sorted(op.binds)
            if isinstance(op, ops.Cond):
                attributes["results"] = list(map(TYPE.write, op.results))
            if isinstance(op, ops.Loop) and op.count is not None:
                attributes["count"] = SIZE.write(op.count)
        else:
            attributes = {key: field.write(getattr(op, key)) for key, field in PLAIN_OPS[name].attributes.items()}
        return {"op": name} | attributes | self._origin(node.origin)

    def _origin(self, origin: Origin) -> dict[str, int]:
        return {"origin": self.origins.setdefault(origin, len(self.origins))}
