"""`fxlower.lower`: a shape checker and a compiler for graphs that did not come from Dynamo."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxlower.finishing import function_of
from fxlower.frontend import lower_typed, source_of
from fxlower.ir import TensorType, format_graph
from fxlower.options import Options
from fxlower.pipeline.compilation import Compiled, compile_graph


class Program:
    """A compiled graph. `str()` prints its core graph; calling it returns a tuple."""

    def __init__(self, compiled: Compiled) -> None:
        self._graph, self._interface, self._function = compiled.graph, compiled.lowered.interface, function_of(compiled)
        arguments = self._interface.arguments
        self._names = [each.name for each in arguments[: len(arguments) - len(self._interface.held)]]

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        """The type of each tensor that a call returns. Each prints as it is written, such as `f32[batch,384]`."""
        return tuple(
            self._graph.outputs[each.payload].type for each in self._interface.results if each.kind == "tensor"
        )

    def __str__(self) -> str:
        return format_graph(self._graph)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> tuple[Any, ...]:
        if len(args) != len(self._names):
            raise TypeError(
                f"the program takes {len(self._names)} input(s) ({', '.join(self._names)}), not {len(args)}"
            )
        with torch.no_grad():
            return tuple(self._function([*args, *self._interface.held]))


def lower(graph: GraphModule | ExportedProgram, *input_types: str, **options: object) -> Program:
    """Compile an aten-level graph for inputs of the given types, such as `"f32[batch,384]"`, or else for its own."""
    chosen = Options.parse(options)
    return Program(compile_graph(lambda: lower_typed(source_of(graph), input_types), chosen))
