"""Reads a pure graph's scatters, and the views between them, as successive writes to one piece of memory.

Functionalization spells `x[0][rows] = v` as a slice of x, a scatter into that, and a `slice_scatter` of the result into
x. Here the scatter is a write to a window of x, and the last step is no write at all.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Graph, Node, Value
from fxlower.ops import Window

WRITES = ops.Scatter, ops.SliceScatter


class Place(NamedTuple):
    """Where a value lies."""

    version: Value
    """Names the memory and its contents: the value that first filled it, or the result of the last write to it."""
    window: Window
    cut: tuple[Node, Value] | None = None
    """The last slice that narrowed the window, and the version at that time."""


class Places:
    def __init__(
        self,
        graph: Graph,
        targets: Collection[Value],
        follows: Callable[[Node], bool] = lambda node: True,
    ) -> None:
        """`targets` are inputs that may be written. A slice or write that it does not `follow` has new memory."""
        self._sizes, self._targets, self._places = graph.sizes, targets, dict[Value, Place]()
        self.writes: dict[Node, Place] = {}
        """What each write overwrites, or scatters into."""
        self.idle: set[Node] = set()
        """The `slice_scatter`s whose source lies in its place already."""
        self.returning: set[Node] = set()
        """The slices that those put back."""
        for node in filter(follows, graph.nodes):
            if isinstance(node.op, WRITES):
                self._write(node)
            elif node.op.is_pure and len(node.inputs) == 1 and node.inputs[0].type.ranked:
                self._view(node)

    def __getitem__(self, value: Value) -> Place:
        return self._places.get(value) or self._own(value)

    def history(self, version: Value) -> Iterator[Value]:
        """A version and those before it, back to the value that first filled the memory."""
        yield version
        while version.node and version.node in self.writes:
            yield (version := self.writes[version.node].version)

    def _own(self, value: Value) -> Place:
        return Place(value, Window.whole(self._sizes.simplify_all(value.type.shape)))

    def _view(self, node: Node) -> None:
        if isinstance(node.op, ops.Reshape | ops.Transpose | ops.Slice | ops.AsStrided):
            place = self[node.inputs[0]]
            if window := place.window.after(node.op, self._sizes):
                cut = (node, place.version) if isinstance(node.op, ops.Slice) else place.cut
                self._places[node.output] = Place(place.version, window, cut)

    def _write(self, node: Node) -> None:
        place = self[node.inputs[0]]
        if isinstance(node.op, ops.SliceScatter):
            source = self[node.inputs[1]]
            if source.cut and source.cut[1] is place.version and source.window == self._written(node, place):
                self.idle.add(node)
                self.returning.add(source.cut[0])
                self._places[node.output] = place._replace(version=source.version)
                return
        is_continued = place.cut or place.version in self._targets or place.version.node in self.writes
        if not (is_continued and self._written(node, place)):
            place = self._own(node.inputs[0])
        # Only an empty tensor has no window for a slice, and then nothing is written.
        window = self._written(node, place) or Window.whole(node.inputs[1].type.shape)
        self.writes[node] = place._replace(window=window)
        self._places[node.output] = place._replace(version=node.output)

    def _written(self, node: Node, place: Place) -> Window | None:
        is_slice = isinstance(node.op, ops.SliceScatter)
        return place.window.after(node.op.slice, self._sizes) if is_slice else place.window  # type: ignore[attr-defined]
