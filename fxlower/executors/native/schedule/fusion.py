"""Decides which values are stored, and which are computed inside the kernels that read them.

The graph is walked backwards, so when a node is reached every read of its result is known, with the kernel and the
point of each. The node is then inlined into those kernels, or takes one over as a product with an epilogue, or becomes
a kernel of its own. Either way its reads of its operands join the list.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fxlower import ops
from fxlower.executors.native import dialect
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, define
from fxlower.executors.native.expr.elements import Expr, Literal, Load, Read
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Size, Var
from fxlower.executors.native.expr.terms import Rewriter, Term, find, terms_in
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.control import CloseLoop, OpenLoop
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.quantize import QuantizeRows
from fxlower.executors.native.micro.gemv import MOST_COLUMNS
from fxlower.executors.native.schedule import attention, convolutions, counts, indexing, products, templates  # noqa: F401  (they register)
from fxlower.executors.native.schedule.launches import Launch, Schedule
from fxlower.executors.native.schedule.loops import loop_over
from fxlower.executors.native.schedule.nests import Boundary, with_loops_in_line
from fxlower.executors.native.schedule.templates import Contraction, Sketch
from fxlower.ir import Array, Dim, DType, Graph, Node, Value, dims
from fxlower.ops.heavy import Windowed

_VIEWS = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.AsStrided, dialect.Unfold, dialect.Split)
_ALWAYS_STORED = (ops.Snapshot, ops.Update, dialect.Join)
_READING_STORED = (dialect.Split, dialect.WhereComputed)
_ROW_OPS = (ops.Softmax, ops.LayerNorm, ops.RmsNorm)
_FOLDING_OPS = (
    ops.Reduce,
    ops.ArgReduce,
    ops.Pool,
    ops.Conv,
    ops.Matmul,
    ops.IntMatmul,
    dialect.ChannelsLast,
    dialect.Grouped,
    dialect.Overlap,
    dialect.Sparse,
    dialect.PrepackedMatmul,
)
_CHEAP_FUNCTIONS = {
    "neg", "abs", "not", "add", "sub", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "lt", "le", "where",
    "shift_right",
}  # fmt: skip


def schedule(graph: Graph, isa: Isa) -> Schedule:
    return _Scheduler(with_loops_in_line(graph), isa).run()


@dataclass(eq=False)
class _Group:
    """A kernel in the making."""

    written: tuple[Value, ...]
    nodes: list[Node]
    loop: Node | None
    """The end of the innermost loop that it is in."""
    sketch: Sketch | None = None
    """None while it is a plain loop that stores `element` at each offset `var`."""
    var: Var | None = None
    element: Expr | None = None
    row: Index = ONE
    has_folds: bool = False
    inlined: dict[Term, Expr] = field(default_factory=dict)


@dataclass(frozen=True)
class _Use:
    """How a kernel reads a value at one point."""

    depth: int = 0
    is_repeated: bool = False
    """Whether the same element is read many times."""
    is_nested: bool = False
    """Whether it is read inside a reduction or a template, where no other reduction may go."""


class _Scheduler:
    def __init__(self, graph: Graph, isa: Isa) -> None:
        self._graph, self.isa = graph, isa
        self._values: list[Value] = []
        self._tensors: dict[Value, Indexable] = {}
        self._costs: dict[Value, float] = {}
        self._uses: dict[Value, dict[tuple[_Group, Read], _Use]] = defaultdict(dict)
        self._stored = {node.output for node in graph.nodes if isinstance(node.op, _ALWAYS_STORED)}
        self._stored.update(node.inputs[0] for node in graph.nodes if isinstance(node.op, _READING_STORED))
        self._memories: dict[Value, Value] = {}
        """For each result of an update, the input or snapshot whose memory it is."""
        self._groups: list[_Group] = []
        self._loops: list[Node | None] = [None]
        """The ends of the loops around the node that is being visited."""
        self._formulas = set(graph.inputs)
        """Values that are a little arithmetic on inputs and constants."""
        self._normalised: set[Value] = set()
        """Values that are arithmetic on the result of a norm or a softmax."""

    def run(self) -> Schedule:
        nodes = self._graph.nodes
        for node in nodes:
            self._costs.update(dict.fromkeys(node.outputs, self._cost(node)))
            self._classify(node)
            if isinstance(node.op, ops.Update):
                self._memories[node.output] = self._memory(node.inputs[0])
        outputs = self._place_outputs()
        for node in reversed(nodes):
            self._visit(node)
        launches = [self._finish(group) for group in reversed(self._groups)]
        for at, sketch in sorted(counts.derived_sizes(launches), key=lambda each: -each[0]):
            launches.insert(at + 1, self._finish(_Group((), [], None, sketch)))
        return Schedule(launches, outputs)

    @property
    def is_in_a_loop(self) -> bool:
        return self._loops[-1] is not None

    def is_stored(self, element: Expr) -> bool:
        source = self._through_views(element)
        if not isinstance(source, Read):
            return False
        value = self._values[source.value]
        return value.node is None or value in self._stored or ops.constant_of(value) is not None

    def as_arithmetic(self, element: Expr) -> Expr:
        source = self._through_views(element)
        node = self._values[source.value].node if isinstance(source, Read) else None
        if node is None or not isinstance(node.op, ops.Pointwise) or node.output not in self._costs:
            return element
        assert isinstance(source, Read)
        return self._define(node, source)

    def as_formula(self, element: Expr) -> Expr | None:
        def expanded(term: Term) -> Term | None:
            value = self._values[term.value] if isinstance(term, Read) else None
            if value is None or value.node is None or value in self._stored or ops.constant_of(value) is not None:
                return None
            assert isinstance(term, Read)
            return expand(self._define(value.node, term))

        if (
            not isinstance(element, Read)
            or self._values[element.value] not in self._formulas
            or self.is_stored(element)
        ):
            return None
        expand = Rewriter(expanded)
        formula = expand(element)
        return formula if find(Read, [formula]) else None

    def leading_read(self, formula: Expr) -> Expr:
        return max(find(Read, [formula]), key=lambda read: dims.typical(self._values[read.value].type.numel))

    def strides(self, element: Expr, *variables: Var) -> list[Index | None]:
        source = self._through_views(element)
        offset = self._offset(source) if isinstance(source, Read) else ZERO
        return [offset.stride(var) for var in variables]

    def in_place(self, element: Expr, *variables: Var, unit: Var | None = None, granule: int = 1) -> Expr:
        if not isinstance(element, Read):  # Empty, so never read.
            return templates.result(element.dtype, ZERO)
        source = self._through_views(element)
        strides = dict(zip(variables, self.strides(source, *variables), strict=True))
        is_regular = all(
            each == ONE if var == unit else each is not None and each.exact_quotient(ix.number(granule)) is not None
            for var, each in strides.items()
        )
        if not (isinstance(source, Read) and is_regular):
            source = element
        self._stored.add(self._values[source.value])
        return source

    def in_place_if_strided(self, element: Expr, var: Var) -> None:
        if isinstance(element, Read) and self.strides(element, var)[0] not in (ZERO, ONE):
            self._stored.add(self._values[element.value])

    def _memory(self, value: Value) -> Value:
        return self._memories.get(value, value)

    def _tensor(self, value: Value) -> Indexable:
        if value not in self._tensors:
            shape = ix.extents(value.type.simplified(self._graph.sizes).shape)
            self._tensors[value] = Indexable(len(self._values), value.type.dtype, shape)
            self._values.append(value)
        return self._tensors[value]

    def _define(self, node: Node, read: Read) -> Expr:
        return define(node.op, self._tensor(node.output), read.point, *map(self._tensor, node.inputs))

    def _through_views(self, element: Expr) -> Expr:
        while isinstance(element, Read) and (node := self._values[element.value].node) and isinstance(node.op, _VIEWS):
            if node.output in self._stored or node.output not in self._costs:
                break
            element = self._define(node, element)
        return element

    def _offset(self, read: Read) -> Index:
        value = self._values[read.value]
        return ix.flatten(read.point, self._tensors[value].shape)

    def _cost(self, node: Node) -> float:
        """An estimate of the work to compute one element from values that are stored in any case."""
        op = node.op
        if _template(node) or isinstance(op, _ROW_OPS):
            return math.inf  # What follows is best done once, in the same kernel.
        if isinstance(op, (*_FOLDING_OPS, ops.Pad, ops.Snapshot, dialect.Join, dialect.Split)) or _has_own_kernels(
            node
        ):
            return 0  # Padding is only a mask, and its operand is judged by its own cost.
        is_free = not node.inputs or isinstance(op, (*_VIEWS, ops.Cast, ops.Bitcast))
        takes_rows = (
            isinstance(op, ops.Take)
            and dims.typical(dims.product(node.inputs[0].type.shape[op.axis + 1 :])) >= tuning.SHORTEST_TAKEN_ROW
        )
        own = 0 if is_free else 1 if takes_rows or op.name in _CHEAP_FUNCTIONS else 4
        # A costly operand that is broadcast will be stored, and so costs only its load.
        costs = ((self._costs.get(value, 0), self._repeats(node, value)) for value in node.inputs)
        return own + sum(
            cost for cost, repeats in costs if not repeats or (is_free and cost <= tuning.MOST_REPEATED_COST)
        )

    def _classify(self, node: Node) -> None:
        is_arithmetic = isinstance(node.op, (*_VIEWS, ops.Pointwise))
        if isinstance(node.op, _ROW_OPS) or (is_arithmetic and not self._normalised.isdisjoint(node.inputs)):
            self._normalised.add(node.output)
        is_cheap = is_arithmetic and self._costs[node.output] <= tuning.MOST_FORMULA_COST
        if isinstance(node.op, ops.Constant) or (is_cheap and self._formulas.issuperset(node.inputs)):
            self._formulas.add(node.output)

    def _place_outputs(self) -> list[Value]:
        """A result is computed straight into its output. Inputs, constants and repeats are copied."""
        outputs: dict[Value, None] = {}
        for output in self._graph.outputs:
            value = output
            while value in self._costs and value.node and isinstance(value.node.op, ops.Reshape):
                value = value.node.inputs[0]
            value = self._memory(value)
            if value not in self._costs or value in outputs or ops.constant_of(value) is not None:
                source, value = self._tensor(value), Value(output.type)
                if source.numel != ZERO:
                    self._start_loop(value, source)
            self._stored.add(value)
            outputs[value] = None
        return list(outputs)

    def _visit(self, node: Node) -> None:
        op, operands = node.op, [self._tensor(value) for value in node.inputs]
        if isinstance(op, Boundary):
            self._cross(node, op)
            return
        if isinstance(op, ops.Check):
            self._start(node, indexing.check(*operands))
            return
        if _has_own_kernels(node):
            results = [self._tensor(value) for value in node.outputs]
            is_used = any(self._uses[value] or value in self._stored for value in node.outputs)
            if not (is_used or isinstance(op, ops.Nonzero)) or all(each.numel == ZERO for each in results):
                return
            if isinstance(op, ops.Quantize):
                self._start_quantize(node, *operands)
            else:
                for sketch in reversed(templates.own_kernels(op, self, *results, *operands)):
                    self._start(node, sketch)
            return
        value, out = node.output, self._tensor(node.output)
        uses = self._uses[value]
        if isinstance(op, ops.Constant) or out.numel == ZERO or not (uses or value in self._stored):
            return
        if value in self._stored or not self._can_inline(node, uses):
            uses.clear()
            self._start_loop(value, out)
        for (group, read), use in uses.items():
            self._inline(node, group, read, use)

    def _cross(self, node: Node, boundary: Boundary) -> None:
        if boundary.count is None:
            self._start(node, Sketch(CloseLoop, (boundary.depth,)))
            self._loops.append(node)
        else:
            self._loops.pop()
            self._start(node, Sketch(OpenLoop, (boundary.depth, ix.size(boundary.count))))

    def _start(self, node: Node, sketch: Sketch) -> None:
        self._groups.append(_Group(tuple(map(self._memory, node.outputs)), [node], self._loops[-1], sketch))
        is_repeated = isinstance(node.op, ops.Attending)
        self._record(self._groups[-1], sketch.arguments, lambda _: _Use(is_repeated=is_repeated, is_nested=True))

    def _start_loop(self, out: Value, source: Indexable) -> None:
        var, _, point = templates.all_points(source)
        self._groups.append(_Group((out,), [], self._loops[-1], var=var, element=source[point]))
        self._record(self._groups[-1], source[point], lambda _: _Use())

    def _start_quantize(self, node: Node, x: Indexable) -> None:
        """Starts a loop over rows, so a norm can be computed in it. Anything else is best left to an epilogue."""
        var, _, point = templates.all_points(x)
        self._groups.append(
            _Group(node.outputs, [node], self._loops[-1], var=var, element=x[point], row=x.shape[-1], has_folds=True)
        )
        is_apart = node.inputs[0] not in self._normalised
        self._record(self._groups[-1], x[point], lambda _: _Use(is_repeated=is_apart, is_nested=is_apart))

    def _record(self, group: _Group, terms: object, use_of: Callable[[Read], _Use]) -> None:
        for read in find(Read, terms_in(terms)):
            uses, use = self._uses[self._values[read.value]], use_of(read)
            old = uses.get((group, read), use)
            uses[group, read] = _Use(
                max(old.depth, use.depth), old.is_repeated or use.is_repeated, old.is_nested or use.is_nested
            )

    def _can_inline(self, node: Node, uses: dict[tuple[_Group, Read], _Use]) -> bool:
        op, out = node.op, self._tensor(node.output)
        if any(
            use.depth >= tuning.DEEPEST_FUSION or len(group.inlined) >= tuning.MOST_INLINED
            for (group, _), use in uses.items()
        ):
            return False
        if isinstance(op, _VIEWS) or (isinstance(op, ops.Cast) and node.inputs[0].type.dtype.is_half):
            return True
        ((group, read), use), *others = uses.items()
        is_computed_once = not others and not use.is_repeated and group.loop is self._loops[-1]
        if not isinstance(op, _ROW_OPS + _FOLDING_OPS):
            return is_computed_once or self._costs[node.output] <= tuning.MOST_REPEATED_COST
        if not is_computed_once or use.is_nested or group.sketch is not None:
            return False
        assert group.var is not None
        is_in_step = group.var.extent == out.numel and (out.numel == ONE or self._offset(read) == group.var.index)
        if _template(node):
            return is_in_step and not group.has_folds
        if isinstance(op, _ROW_OPS):
            return is_in_step and group.row in (ONE, out.shape[-1])
        return is_in_step

    def _inline(self, node: Node, group: _Group, read: Read, use: _Use) -> None:
        op, out = node.op, self._tensor(node.output)
        if not group.nodes or group.nodes[-1] is not node:
            group.nodes.append(node)
        if template := _template(node):
            assert group.var is not None
            assert group.element is not None
            product = template(op, self, out, *map(self._tensor, node.inputs))
            group.sketch = Sketch(Contraction.kernel, (product, self.isa, group.var, group.element))
            group.inlined[read] = product.accumulator
            self._record(group, product, lambda _: _Use(is_repeated=True, is_nested=True))
            return
        element = group.inlined[read] = self._define(node, read)
        if isinstance(op, dialect.Unfold) or _gathers_most_rows(node):
            self._store_in_rows(self._tensor(node.inputs[0]))
        has_folds = isinstance(op, _ROW_OPS + _FOLDING_OPS)
        group.has_folds |= has_folds
        if isinstance(op, _ROW_OPS):
            group.row = out.shape[-1]

        def use_of(operand: Read) -> _Use:
            is_repeated = use.is_repeated or self._repeats(node, self._values[operand.value])
            return _Use(use.depth + 1, is_repeated, use.is_nested or has_folds)

        self._record(group, element, use_of)

    def _store_in_rows(self, source: Indexable) -> None:
        """Stores an operand whose elements are read many times, so that they are transposed or padded only once."""
        row = source[(*[ZERO] * (len(source.shape) - 1), (along := Var("x", source.shape[-1])).index)]
        self.in_place_if_strided(row, along)
        if isinstance(first := self._through_views(row), Read):
            self._stored.add(self._values[first.value])

    def _repeats(self, node: Node, operand: Value) -> bool:
        """Whether the node reads an element of the operand for several of its own."""
        if isinstance(node.op, ops.Pointwise | ops.Broadcast | ops.LayerNorm):
            return self._tensor(operand).numel != self._tensor(node.output).numel
        if isinstance(node.op, ops.Take):
            if operand is node.inputs[0]:
                return _reads_most(node)
            return self._tensor(operand).numel != self._tensor(node.output).numel
        is_gathered = isinstance(node.op, ops.Gather) and operand is node.inputs[0]
        return is_gathered or isinstance(node.op, Windowed | ops.Matmul | dialect.ChannelsLast)

    def _finish(self, group: _Group) -> Launch:
        buffers = list(group.written)
        sizes: dict[Size, Dim] = {}

        def resolve(term: Term) -> Term | None:
            if isinstance(term, Size):
                numbered = Size(dims.symbol(f"n{len(sizes)}"))
                sizes[numbered] = term.dim
                return numbered
            if not isinstance(term, Read):
                return None
            if term in group.inlined:
                return rewrite(group.inlined[term])
            value = self._memory(self._values[term.value])
            array = ops.constant_of(value)
            if array is not None and _is_plain_number(array) and value not in self._stored:
                return Literal(array.reshape(()))
            if value not in buffers:
                buffers.append(value)
            offset = self._offset(term)
            if (start := offset.terms.get((), 0)) >= tuning.FARTHEST_FIXED_START:
                offset += Size(start).index - start
            return Load(buffers.index(value), term.dtype, rewrite(offset))

        rewrite, sketch = Rewriter(resolve), group.sketch
        if sketch is None:
            assert group.var is not None
            assert group.element is not None
            out = templates.result(group.element.dtype, group.var.index)
            sketch = Sketch(loop_over, (group.var, out, group.element, group.row))
            if group.nodes and isinstance(op := group.nodes[0].op, ops.Quantize):
                sketch = Sketch(QuantizeRows.of, (group.var, group.element, group.row, op))
        kernel = _build(sketch.build, *rewrite.within(sketch.arguments))
        return Launch(kernel, group.written, tuple(buffers[len(group.written) :]), sizes, tuple(reversed(group.nodes)))


@functools.lru_cache(1024)
def _build(build: Callable[..., Kernel], *arguments: Any) -> Kernel:
    """Repeated layers resolve to equal terms, so each distinct kernel is built once."""
    return build(*arguments)


def _has_own_kernels(node: Node) -> bool:
    is_long = isinstance(node.op, ops.Concat) and len(node.inputs) > tuning.MOST_FUSED_PARTS
    is_registered = type(node.op) in templates.own_kernels.registry and not isinstance(node.op, ops.Concat)
    return is_long or is_registered or isinstance(node.op, ops.Quantize)


def _reads_most(node: Node) -> bool:
    """Whether a take or a gather reads over half as many elements as its source has."""
    return 2 * dims.typical(node.output.type.numel) > dims.typical(node.inputs[0].type.numel)


def _gathers_most_rows(node: Node) -> bool:
    if not isinstance(node.op, ops.Gather):
        return False
    source = node.inputs[0].type
    has_rows = node.op.axis < source.rank - 1 and dims.typical(source.shape[-1]) >= tuning.SHORTEST_TAKEN_ROW
    return has_rows and _reads_most(node)


def _template(node: Node) -> convolutions.Template | None:
    """The template for a node that is a product with an epilogue."""
    if isinstance(node.op, ops.Conv):
        return convolutions.template_for(node)
    if isinstance(node.op, ops.Pool):
        return convolutions.pooling_template_for(node)
    if isinstance(node.op, ops.IntMatmul):
        return products.int_matmul
    if isinstance(node.op, dialect.PrepackedMatmul):
        return products.prepacked_matmul
    if isinstance(node.op, dialect.Sparse):
        return products.sparse
    if isinstance(node.op, dialect.Grouped):
        return products.grouped
    if isinstance(node.op, dialect.ChannelsLast):
        return convolutions.channels_last_template_for(node)
    if not isinstance(node.op, ops.Matmul):
        return None
    out = node.output.type
    return products.matmul if out.dtype is DType.F32 or min(map(dims.typical, out.shape[-2:])) > MOST_COLUMNS else None


def _is_plain_number(array: Array) -> bool:
    """Whether a constant may go into code. Any other might be a frozen weight, which must not reach the disk."""
    return array.size == 1 and (math.isinf(number := float(array.item())) or number.is_integer())
