"""The options that users pass."""

import dataclasses
from collections.abc import Mapping
from typing import Any

EXECUTORS = ("auto", "numpy", "onnx", "native")
PRECISIONS = ("exact", "bfloat16", "int8", "int4")
_CHOICES = {"executor": EXECUTORS, "precision": PRECISIONS}


@dataclasses.dataclass(frozen=True)
class Options:
    executor: str = "auto"
    fallback: bool = True
    freeze: bool = False
    verify: bool = False
    precision: str = "exact"
    keep_exact: tuple[str, ...] = ()

    @property
    def is_exact(self) -> bool:
        return self.precision == "exact"

    @staticmethod
    def parse(given: Mapping[str, object] | None) -> "Options":
        return Options(**{name: _checked(name, value) for name, value in (given or {}).items()})


def _checked(name: str, value: object) -> Any:
    names = [field.name for field in dataclasses.fields(Options)]
    if name not in names:
        raise ValueError(f"unknown fxlower option {name!r}: use one of {', '.join(names)}")
    if name == "keep_exact":
        if not (isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)):
            raise ValueError(f"keep_exact={value!r} is not valid: use a list of module paths, such as ['lm_head']")
        return tuple(value)
    valid = _CHOICES.get(name, (True, False))
    if not (isinstance(value, str | bool) and value in valid):
        raise ValueError(f"{name}={value!r} is not valid: use one of {', '.join(map(repr, valid))}")
    return value
