"""Draws a core graph as Graphviz DOT."""

from fxlower.ir import Graph, Value
from fxlower.ir.printer import format_attributes
from fxlower.ops import TorchCall
from fxlower.runtime.text import printable


def to_dot(graph: Graph) -> str:
    """Fallbacks are shaded."""
    lines = ["digraph core {", "  node [shape=box, fontname=monospace];"]
    sources: dict[Value, str] = {}

    def edges(values: list[Value] | tuple[Value, ...], target: str) -> None:
        lines.extend(f"  {sources[value]} -> {target} [label={_label(value.type.spelled())}];" for value in values)

    for number, value in enumerate(graph.inputs):
        sources[value] = f"input{number}"
        lines.append(f"  input{number} [shape=ellipse, label={_label(value.name)}];")
    for number, node in enumerate(graph.nodes):
        label = _label(node.op.name, *format_attributes(node), node.origin.module)
        style = ", style=filled" if isinstance(node.op, TorchCall) and node.op.reason else ""
        lines.append(f"  node{number} [label={label}{style}];")
        edges(node.inputs, f"node{number}")
        sources.update(dict.fromkeys(node.outputs, f"node{number}"))
    for number, value in enumerate(graph.outputs):
        lines.append(f'  output{number} [shape=ellipse, label="output {number}"];')
        edges([value], f"output{number}")
    return "\n".join([*lines, "}"])


def _label(*rows: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in a quoted label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(row).translate(escapes) for row in rows if row) + '"'
