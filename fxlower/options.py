"""The options that users pass."""

import dataclasses
from collections.abc import Mapping

EXECUTORS = ("auto", "numpy", "onnx", "native")


@dataclasses.dataclass(frozen=True)
class Options:
    executor: str = "auto"
    fallback: bool = True
    freeze: bool = False
    verify: bool = False

    @staticmethod
    def parse(given: Mapping[str, object] | None) -> "Options":
        valid = {
            field.name: EXECUTORS if field.name == "executor" else (True, False)
            for field in dataclasses.fields(Options)
        }
        for name, value in (given or {}).items():
            if name not in valid:
                raise ValueError(f"unknown fxlower option {name!r}: use one of {', '.join(valid)}")
            if not (isinstance(value, str | bool) and value in valid[name]):
                raise ValueError(f"{name}={value!r} is not valid: use one of {', '.join(map(repr, valid[name]))}")
        return Options(**given or {})  # type: ignore[arg-type]
