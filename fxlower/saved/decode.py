"""Reads a program's text: its signature here, and its graph with `GraphReader`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxlower.ir import Builder, Dim, Graph, Origin, TensorType, dims
from fxlower.ir.interface import GENERATOR, Argument, Caller, Interface, Role
from fxlower.ir.intervals import ANY_INTEGER
from fxlower.runtime.artifact import Result, WriteBack
from fxlower.runtime.convention import DEFAULT_FUNCTION, Convention, Tree, paths_of
from fxlower.saved.container import ArrayType, parse_json
from fxlower.saved.fields import BOOLEAN, LITERAL, SIZE, TEXT, TYPE, Symbols, integer, of_type, require
from fxlower.saved.graph_reader import CautiousSizes, GraphReader, item_of, reading, require_bounded
from fxlower.saved.model import SavedFunction, SavedProgram

MOST_FUNCTIONS = 64
MOST_SIZE = 1 << 40
MOST_SYMBOLS = 1024
MOST_TREE_DEPTH = 32


def decode(content: bytes, types: Mapping[str, ArrayType]) -> SavedProgram:
    """`types` are the file's tensors'. Raises ProgramFileError. Whatever it returns is safe to compile and run."""
    text, tensors = parse_json(content, "graph"), {name: TensorType(*each) for name, each in types.items()}
    with reading("its functions"):
        texts = of_type(dict, text.get("functions", {DEFAULT_FUNCTION: text}))  # Before version 3 there is one.
        require(0 < len(texts) <= MOST_FUNCTIONS, f"there must be from 1 to {MOST_FUNCTIONS}")
        sizes = {name: integer(1, MOST_SIZE).read(each, {}) for name, each in text.get("sizes", {}).items()}
    functions = {name: _function(each, tensors, sizes) for name, each in texts.items()}
    with reading("its state"):
        pieces: dict[str, object] = {}
        for function in functions.values():
            held = [each for each in function.interface.arguments if each.role is Role.STATE]
            require(len({each.name for each in held}) == len(held), "a name repeats")
            for each, first in zip(held, function.state, strict=True):
                is_same = pieces.setdefault(each.name, (each.type, first)) == (each.type, first)
                require(is_same, f"functions disagree about {each.name!r:.80}")
    return SavedProgram(functions, sizes)


def _function(text: Any, tensors: Mapping[str, TensorType], sizes: Mapping[str, int]) -> SavedFunction:
    builder = Builder(CautiousSizes())
    with reading("its signature"):
        symbols = _symbols(text["symbols"], builder)
        given = [_argument(each, symbols) for each in text["arguments"]]
        held = [replace(_argument(each, symbols), role=Role.STATE, is_dense=True) for each in text["state"]]
        arguments = given + held
        _declare_inputs(builder, arguments, [TYPE.read(each, symbols) for each in text["input_types"]], symbols)
        state = [_state(each, found["tensor"], tensors, sizes) for each, found in zip(held, text["state"], strict=True)]
        weights = [TEXT.read(name, {}) for name in text["weights"]]
        for name in weights:
            builder.input(tensors[name], name)
        reader = GraphReader(list(map(_origin, text["origins"])))
    graph = reader.graph(text.get("graph"), builder, symbols)
    with reading("its signature"):
        builder.origin = Origin()
        interface = Interface(arguments, Caller.USER)
        interface.results = [_result(each, graph, symbols) for each in text["results"]]
        interface.write_backs = [_update(each, arguments, graph) for each in text["updates"]]
        require(len({each.argument for each in interface.write_backs}) == len(text["updates"]), "an update repeats")
        if "generator" in text:
            piece = item_of(arguments, text["generator"])
            require(piece.role is Role.STATE and piece.type == GENERATOR, "the generator must be state of two i64")
            interface.generator = text["generator"]
        convention = _convention(text, len(given), len(interface.results))
        return SavedFunction(graph, interface, convention, state, weights, BOOLEAN.read(text["repack"], {}))


def _symbols(names: Any, builder: Builder) -> dict[str, Dim]:
    require(len(of_type(list, names)) <= MOST_SYMBOLS, f"the limit is {MOST_SYMBOLS} symbols")
    sizes = builder.sizes
    return {
        name: sizes.declare(name, ANY_INTEGER) if name.isidentifier() else sizes.fresh(ANY_INTEGER, from_input=True)
        for name in (TEXT.read(each, {}) for each in names)
    }


def _argument(found: Any, symbols: Symbols) -> Argument:
    name = TEXT.read(found["name"], symbols)
    if "type" in found:
        return Argument(name, TYPE.read(found["type"], symbols))
    if "size" in found:
        return Argument(name, dim=SIZE.read(found["size"], symbols))
    return Argument(name, constant=LITERAL.read(found["literal"], symbols))


def _declare_inputs(
    builder: Builder, arguments: Sequence[Argument], refined: Sequence[TensorType], symbols: Symbols
) -> None:
    places = [dim for each in arguments for dim in (each.type.shape if each.type else [each.dim or 0])]
    solved = dims.solve_for_symbols((dim, None) for dim in places)
    require(dims.symbols(*symbols.values()) <= solved.keys(), "no argument gives a symbol its value")
    tensors = [(each.name, each.type) for each in arguments if each.type]
    require(len(tensors) == len(refined), "each tensor argument needs one input type")
    for (name, declared), type in zip(tensors, refined, strict=True):
        for dim in declared.shape:
            builder.sizes.require(dim, ">=", 0, "a size cannot be negative")
        require(declared.ranked == type.ranked, f"the input {name!r:.80} has a rank in only one of its types")
        declared.meet(builder.sizes, type)
        require_bounded(builder.input(type, name).type, builder.sizes)


def _state(argument: Argument, name: Any, tensors: Mapping[str, TensorType], sizes: Mapping[str, int]) -> str | None:
    type = argument.type
    is_known = type and type.ranked and all(isinstance(dim, int) or dims.show(dim) in sizes for dim in type.shape)
    require(bool(is_known), "state must have a known shape")
    require(name is None or tensors[name] == type, f"the state {argument.name!r:.80} is not of its type")
    return None if name is None else str(name)


def _origin(found: Any) -> Origin:
    node, op, module, file = (TEXT.read(each, {}) for each in found[:-1])
    return Origin(node, op, module, file, of_type(int, found[-1]))


def _result(found: Any, graph: Graph, symbols: Symbols) -> Result:
    match found:
        case {"tensor": output}:
            item_of(graph.outputs, output)
            return Result("tensor", output)
        case {"number": output}:
            require(item_of(graph.outputs, output).type.shape == (), "a number must have rank 0")
            return Result("number", output)
        case {"size": size}:
            return Result("size", SIZE.read(size, symbols))
    return Result("constant", LITERAL.read(found["literal"], symbols))


def _update(found: Any, arguments: Sequence[Argument], graph: Graph) -> WriteBack:
    argument, output = found
    destination, value = item_of(arguments, argument).type, item_of(graph.outputs, output).type
    if destination is None or destination.dtype is not value.dtype:
        raise ValueError("an update must have the dtype of what it overwrites")
    destination.require_ranked().meet(graph.sizes, value)
    return WriteBack(argument, output)


def _convention(text: Mapping[str, Any], arguments: int, results: int) -> Convention:
    parameters = {TEXT.read(name, {}): _tree(tree) for name, tree in text["parameters"]}
    convention = Convention(
        parameters, integer(0, len(parameters)).read(text["positional"], {}), _tree(text["returns"])
    )
    require(len(paths_of(parameters)) == arguments, "the parameters do not match the arguments")
    require(len(paths_of(convention.returns)) == results, "what it returns does not match the results")
    return convention


def _tree(found: Any, depth: int = 0) -> Tree:
    require(depth <= MOST_TREE_DEPTH, f"arguments and results may nest {MOST_TREE_DEPTH} deep")
    match found:
        case {"dict": [*pairs]}:
            return {LITERAL.read(key, {}): _tree(each, depth + 1) for key, each in pairs}
        case {"list": [*items]}:
            return [_tree(each, depth + 1) for each in items]
        case {"tuple": [*items]}:
            return tuple(_tree(each, depth + 1) for each in items)
    require(found is None, f"{found!r:.40} is no structure")
    return None
