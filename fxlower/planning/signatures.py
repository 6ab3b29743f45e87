"""States how a graph meets its caller, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from fxlower.ir import Dim, DType, Sizes, TensorType, dims
from fxlower.ir.interface import Argument, Caller, Interface, Role
from fxlower.runtime.artifact import ExpectedTensor, ExpectedValue, Result, Signature, SpannedInput, SymbolSource

_Place = tuple[int, int | Literal["elements", "value"]]


def signature_of(
    interface: Interface, sizes: Sizes, spanned: Sequence[SpannedInput], updated: Mapping[int, int]
) -> Signature:
    """`updated` has the outputs that are written in place, each with the input whose memory it is."""
    arguments = list(enumerate(interface.arguments))
    entering = [(at, each) for at, each in arguments if each.type is not None]
    checked = [] if interface.caller is Caller.DYNAMO else arguments
    solved = dims.solve_for_symbols(place for at, each in arguments for place in _places(at, each))
    return Signature(
        inputs=tuple(at for at, _ in entering),
        orders=tuple((slot, each.memory_order) for slot, (_, each) in enumerate(entering) if each.memory_order),
        numbers=tuple(
            (slot, each.type.dtype) for slot, (_, each) in enumerate(entering) if each.type and each.is_number
        ),
        spanned=tuple(spanned),
        sources=tuple(SymbolSource(name, *place, offset, scale) for name, (place, offset, scale) in solved.items()),
        tensors=tuple(
            _expected(at, each.name, each.type, sizes)
            for at, each in checked
            if each.type is not None and each.type.dtype is not DType.OPAQUE and not each.is_number
        ),
        values=tuple(
            ExpectedValue(at, each.name, None if each.dim is None else dims.formula(each.dim), each.constant)
            for at, each in checked
            if each.type is None
        ),
        given=len(interface.positions(Role.INPUT) if interface.caller is Caller.USER else arguments),
        results=tuple(
            Result("size", dims.formula(each.payload)) if each.kind == "size" else each for each in interface.results
        ),
        write_backs=tuple(each for each in interface.write_backs if each.output not in updated),
        updates=tuple((updated[output], output) for _, output, _ in interface.write_backs if output in updated),
    )


def _places(at: int, argument: Argument) -> Iterator[tuple[Dim, _Place]]:
    """The argument's symbolic sizes, and where each is read."""
    if argument.dim is not None:
        yield argument.dim, (at, "value")
    elif argument.type is not None and not argument.type.ranked:
        yield argument.type.numel, (at, "elements")
    elif argument.type is not None and not argument.type.is_static:
        yield from ((dim, (at, axis)) for axis, dim in enumerate(argument.type.shape))


def _expected(at: int, name: str, declared: TensorType, sizes: Sizes) -> ExpectedTensor:
    refined = declared.simplified(sizes)
    shapes = tuple(dims.formulas(shape) for shape in dict.fromkeys([declared.shape, refined.shape]))
    symbols = tuple(sorted(each for each in dims.symbols(*refined.shape) if each.isidentifier()))
    rank = declared.rank if declared.ranked else None
    return ExpectedTensor(at, name, declared.dtype, rank, shapes, str(declared), str(refined), symbols)
