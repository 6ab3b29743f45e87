"""When tracing cannot tell two Python values apart, other than by looking inside them."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch._guards import Guard

_SCALARS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_GUARDS_ON_FORMS = {
    "TYPE_MATCH", "TENSOR_MATCH", "CLOSURE_MATCH", "DUPLICATE_INPUT", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT",
    "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS", "EMPTY_NN_MODULE_HOOKS_DICT",
}  # fmt: skip


def is_literal(x: object) -> bool:
    if type(x) in (tuple, list, set, frozenset, torch.Size):
        return all(map(is_literal, x))  # type: ignore[call-overload]
    return type(x) in _SCALARS


def are_equal(x: object, y: object) -> bool:
    """Their text tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    return x is y or (is_literal(x) and is_literal(y) and repr(x) == repr(y))


def _are_all_equal(xs: Iterable[object], ys: Iterable[object]) -> bool:
    xs, ys = list(xs), list(ys)
    return len(xs) == len(ys) and all(map(are_equal, xs, ys))


def are_alike(x: Any, y: Any, guards: Iterable[Guard]) -> bool:
    """Whether `y`, of the same type, has the form of `x` and passes its guards, other than that on a tensor's layout.

    What is read from either has a source of its own.
    """
    if is_literal(x):
        return are_equal(x, y)
    for guard in guards:
        if guard.create_fn_name() not in _GUARDS_ON_FORMS:
            return False
        attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
        if attribute and guard.create_fn_name() == "HASATTR" and hasattr(x, attribute) != hasattr(y, attribute):
            return False
    if isinstance(x, tuple | list):
        return len(x) == len(y)
    if isinstance(x, Mapping):
        return _are_all_equal(x, y)
    if isinstance(x, types.MethodType):
        return are_equal(x.__func__, y.__func__)
    if isinstance(x, types.FunctionType):
        return _are_all_equal(_definition(x), _definition(y))
    if isinstance(x, torch.nn.Module):
        return set(vars(x)) == set(vars(y))
    return isinstance(x, types.CellType) or (hasattr(x, "__dict__") and _are_all_equal(_fields(x), _fields(y)))


def _definition(function: types.FunctionType) -> list[object]:
    """Dynamo does not guard constant defaults."""
    keywords = function.__kwdefaults__ or {}
    return [function.__code__, function.__globals__, *(function.__defaults__ or ()), *keywords, *keywords.values()]


def _fields(x: object) -> list[object]:
    """Dynamo takes some objects for constants, and then reads their fields without a source."""
    fields = ((name, value) for name, value in vars(x).items() if not name.startswith("_dynamo"))  # Its own marks.
    return [(name, value) if is_literal(value) else name for name, value in fields]
