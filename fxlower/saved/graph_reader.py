"""Rebuilds a saved graph through the builder, which derives every type and size check anew.

What an op takes on trust from a frontend, such as that a slice lies in range, is required here.
"""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from fxlower import ops
from fxlower.ir import (
    Builder,
    CompilerBug,
    Dim,
    DType,
    Graph,
    Op,
    Origin,
    Sizes,
    TensorType,
    Value,
    dims,
)
from fxlower.ir.intervals import ANY_INTEGER, ANY_SIZE, Interval
from fxlower.ir.types import MAX_RANK
from fxlower.saved.container import ProgramFileError
from fxlower.saved.fields import (
    DTYPE,
    ERROR,
    MOST_ELEMENTS,
    MOST_OPERANDS,
    SIZE,
    TEXT,
    Symbols,
    of_type,
    one_of,
    require,
    require_small_product,
)
from fxlower.saved.op_table import HOST_OPS, OPTIONAL_ATTRIBUTES, PLAIN_OPS

MOST_NODES = 200_000
"""The most nodes in a file, counting its size checks and its subgraphs' nodes."""
MOST_NESTING = 16

T = TypeVar("T")
_RELATION = one_of(["==", ">=", "!="])
_PREDICATE = TensorType(DType.BOOL, ())


@contextlib.contextmanager
def reading(part: str) -> Iterator[None]:
    """An op that is given the wrong operands raises much as Python does for a call or an index that is wrong."""
    try:
        yield
    except ProgramFileError:
        raise
    except KeyError as error:
        raise ProgramFileError(f"{part} is not valid: it lacks {error!s:.80}") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, CompilerBug) as error:
        raise ProgramFileError(f"{part} is not valid: {error!s:.400}") from error


def item_of(items: Sequence[T], number: Any) -> T:
    require(0 <= of_type(int, number) < len(items), f"it refers to number {number!s:.40} of only {len(items)}")
    return items[int(number)]


class CautiousSizes(Sizes):
    """Never replaces a symbol by a polynomial: a few such steps would give a size billions of terms."""

    def _solve(self, zero: Dim) -> tuple[Dim, Dim] | None:
        solution = super()._solve(zero)
        return solution if solution and (isinstance(solution[1], int) or dims.is_symbol(solution[1])) else None


def require_bounded(type: TensorType, sizes: Sizes) -> None:
    """Refuses sizes past the limits, so that no address overflows, and sympy stays quick."""
    require(type.rank <= MAX_RANK, f"the limit is {MAX_RANK} axes")
    require_small_product(type.shape)
    known = math.prod(size for size in type.shape if isinstance(size, int) and size)
    for size in (known, type.numel, *type.shape):
        sizes.require(MOST_ELEMENTS, ">=", size, f"a tensor may have {MOST_ELEMENTS} elements")


class GraphReader:
    def __init__(self, origins: Sequence[Origin]) -> None:
        self._origins, self._count, self._depth = origins, 0, 0

    def graph(self, found: Any, builder: Builder, symbols: dict[str, Dim]) -> Graph:
        """`builder` has the inputs. `symbols` gains those that the nodes bind."""
        with reading("its graph"):
            nodes, checks = of_type(list, found["nodes"]), of_type(list, found["checks"])
            self._count += len(nodes) + len(checks)
            require(self._count <= MOST_NODES, f"the limit is {MOST_NODES} nodes")
            waiting: dict[str, list[Any]] = collections.defaultdict(list)
            self._require(checks, builder.sizes, symbols, waiting)
        values, bounded = list(builder.inputs), set[TensorType]()
        for number, node in enumerate(nodes):
            with reading(f"node {number} of its graph"):
                builder.origin = item_of(self._origins, node["origin"])
                operands = [item_of(values, each) for each in of_type(list, node["inputs"])]
                op = self._op(node, builder, operands, symbols)
                _require_preconditions(op, builder.sizes, [each.type for each in operands])
                results = builder.add(op, *operands).outputs
                for type in (each.type for each in results if each.type not in bounded):
                    require_bounded(type, builder.sizes)
                    bounded.add(type)
                values += results
                for name in node["binds"] if isinstance(op, ops.HostOp) else ():
                    self._require(waiting.pop(name, []), builder.sizes, symbols, waiting)
        with reading("its graph"):
            require(not waiting, "a size check has a symbol that nothing binds")
            outputs = [item_of(values, each) for each in of_type(list, found["outputs"])]
            for each in outputs:
                each.type.require_ranked()
            return builder.finish(outputs)

    def _require(self, checks: list[Any], sizes: Sizes, symbols: Symbols, waiting: dict[str, list[Any]]) -> None:
        """A check with a symbol that has no value yet goes to `waiting`, under that symbol."""
        for check in checks:
            if unbound := [
                name for side in ("left", "right") for name in _names_in(check[side]) if name not in symbols
            ]:
                require(len(unbound) <= 2 * MOST_OPERANDS, f"a size may have {MOST_OPERANDS} operands")
                waiting[unbound[0]].append(check)
                continue
            sizes.origin = item_of(self._origins, check["origin"])
            left, right = SIZE.read(check["left"], symbols), SIZE.read(check["right"], symbols)
            relation, error = _RELATION.read(check["relation"], symbols), ERROR.read(check["error"], symbols)
            sizes.require(left, relation, right, TEXT.read(check["message"], symbols), error)

    def _op(self, node: Any, builder: Builder, operands: Sequence[Value], symbols: dict[str, Dim]) -> Op:
        name, sizes = TEXT.read(node["op"], symbols), builder.sizes
        if name in PLAIN_OPS:
            kind, attributes = PLAIN_OPS[name]
            given = [key for key in attributes if key in node or key not in OPTIONAL_ATTRIBUTES]
            return kind(**{key: attributes[key].read(node[key], symbols) for key in given})
        require(name in HOST_OPS, f"there is no op {name!r:.40}")
        new = [TEXT.read(each, symbols) for each in of_type(list, node["binds"])]
        require(symbols.keys().isdisjoint(new), "it binds a symbol that has a value")
        if name == "cond":
            return self._cond(node, sizes, operands, symbols, new)
        if name == "while":
            return self._while(node, sizes, operands, symbols)
        require(len(new) == 1, "it must bind one symbol")
        within: Interval = ANY_INTEGER if name == "item" else ANY_SIZE
        symbols[new[0]] = sizes.fresh(within)
        return (ops.Item if name == "item" else ops.Nonzero)(dims.show(symbols[new[0]]))

    def _cond(self, node: Any, sizes: Sizes, operands: Sequence[Value], symbols: dict[str, Dim], new: list[str]) -> Op:
        require(operands[0].type == _PREDICATE, "the predicate must be one bool")
        then, otherwise = (self._subgraph(node[key], sizes, operands[1:], symbols) for key in ("then", "otherwise"))
        bound: dict[str, Dim] = {}
        results = []
        for found, *outputs in zip(node["results"], then.outputs, otherwise.outputs, strict=True):
            dtype, shape = DTYPE.read(found["dtype"], symbols), []
            require(
                all((each.type.dtype, each.type.rank) == (dtype, len(found["shape"])) for each in outputs),
                "a branch returns another type",
            )
            for axis, size in enumerate(found["shape"]):
                if size in new and size not in bound:
                    shape.append(bound.setdefault(size, sizes.fresh()))
                    continue
                shape.append(SIZE.read(size, symbols))
                for branch, output in zip((then, otherwise), outputs, strict=True):
                    branch.sizes.require_equal(output.type.shape[axis], shape[-1])
            results.append(TensorType(dtype, tuple(shape)))
        symbols.update(bound)
        return ops.Cond(tuple(results), then, otherwise, new_symbols=dims.symbols(*bound.values()))

    def _while(self, node: Any, sizes: Sizes, operands: Sequence[Value], symbols: Symbols) -> Op:
        body = self._subgraph(node["body"], sizes, operands, symbols)
        if "count" in node:
            count = SIZE.read(node["count"], symbols)
            sizes.require(MOST_ELEMENTS, ">=", count, f"a loop may go round {MOST_ELEMENTS} times")
            return ops.Loop(_carried(operands, body), body, count=count)
        condition = self._subgraph(node["condition"], sizes, operands, symbols)
        require([each.type.numel for each in condition.outputs] == [1], "the condition must be one element")
        return ops.Loop(_carried(operands, body), body, condition)

    def _subgraph(self, found: Any, sizes: Sizes, operands: Sequence[Value], symbols: Symbols) -> Graph:
        require(self._depth < MOST_NESTING, f"graphs may nest {MOST_NESTING} deep")
        builder = Builder(sizes.child())
        for each in operands:
            builder.input(each.type)
        self._depth += 1
        graph = self.graph(found, builder, dict(symbols))
        self._depth -= 1
        return graph


def _carried(operands: Sequence[Value], body: Graph) -> tuple[TensorType, ...]:
    carried = tuple(each.type.require_ranked() for each in operands[: len(body.outputs)])
    for before, after in zip(carried, body.outputs, strict=True):
        before.meet(body.sizes, after.type)
    return carried


def _names_in(formula: Any) -> Iterator[str]:
    if isinstance(formula, list):
        for each in formula[1:]:
            yield from _names_in(each)
    elif isinstance(formula, str):
        yield formula


def _require_preconditions(op: Op, sizes: Sizes, operands: Sequence[TensorType]) -> None:
    match op:
        case ops.Slice(axis, start, size, step) | ops.SliceScatter(axis, start, size, step):
            sizes.require(size, ">=", 0, "a size cannot be negative")
            last = operands[0].shape[axis] - 1
            for end in (start, start + (size - 1) * step):
                for room in (end, last - end):
                    if not sizes.is_at_least(room, 0):  # An empty slice may start anywhere.
                        sizes.require(dims.minimum(size, 1) * room, ">=", 0, "a slice is out of range")
        case ops.DimValue(dim):
            sizes.require(dim, ">=", int(DType.I64.lowest), "an integer must fit 64 bits")
            sizes.require(int(DType.I64.highest), ">=", dim, "an integer must fit 64 bits")
        case ops.Pad(widths):
            for width in (each for pair in widths for each in pair):
                sizes.require(width, ">=", 0, "a width cannot be negative")
        case ops.Conv():
            for size in operands[1].shape[2:]:
                sizes.require(size, ">=", 1, "a kernel cannot be empty")
