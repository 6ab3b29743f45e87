"""Contenders by name: a peer, `aot_eager`, or `fxlower` with modifiers, as in `fxlower+onnx+freeze`."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import fxlower
from benchmarks.peers import NARROW_PEERS, PEERS, Runner, file_for_any_length, kept_files
from benchmarks.workloads import Workload

OPTION_MODIFIERS = {
    "native": {"executor": "native"},
    "onnx": {"executor": "onnx"},
    "numpy": {"executor": "numpy"},
    "freeze": {"freeze": True},
    **{name: {"precision": name} for name in ("bfloat16", "int8", "int4")},
}
MODIFIERS = [*OPTION_MODIFIERS, "dynamic", "lower", "calibrated", "in-place"]
BASES = [*PEERS, *NARROW_PEERS, "aot_eager"]


def validated(contender: str) -> str:
    base, *modifiers = contender.split("+")
    if contender in BASES or (base == "fxlower" and set(modifiers) <= set(MODIFIERS)):
        return contender
    raise ValueError(f"unknown contender {contender!r}")


def options_of(contender: str) -> dict[str, Any]:
    """fxlower's options for a contender. A fallback would time PyTorch under fxlower's name, so it is an error."""
    options: dict[str, Any] = {"fallback": False}
    for modifier in contender.split("+"):
        options |= OPTION_MODIFIERS.get(modifier, {})
    return options


def compiled(contender: str, function: Callable[..., Any], *, fallback: bool = False) -> Callable[..., Any]:
    """`function` under the contender's torch.compile backend, for suites whose shapes vary."""
    base, *modifiers = contender.split("+")
    if base == "eager":
        return function
    if base in ("onnxruntime", "openvino") or {"lower", "calibrated"} & set(modifiers):
        raise ValueError(f"this suite needs a torch.compile backend, and {contender} is not one")
    options = options_of(contender) | {"fallback": fallback} if base == "fxlower" else None
    return torch.compile(function, backend=base, options=options, dynamic=True if "dynamic" in modifiers else None)


def in_place(contender: str, model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the model that shares its weights, and is `compiled_in_place`."""
    shared = {id(each): each for each in (*model.parameters(), *model.buffers())}
    return compiled_in_place(contender, copy.deepcopy(model, shared))


def compiled_in_place(contender: str, model: torch.nn.Module) -> torch.nn.Module:
    """As a user compiles a model whose methods call it: by `fxlower.compile`, or else by `Module.compile`."""
    if contender.startswith("fxlower"):
        fxlower.compile(model, **options_of(contender))
    elif contender != "eager":
        model.compile(backend=contender, dynamic=True)
    return model


def for_any_length(contender: str, name: str, workload: Workload) -> Runner:
    """The workload as the contender runs it when its batch and length vary."""
    if contender in ("onnxruntime", "openvino"):
        return PEERS[contender](name, workload, file=file_for_any_length)
    return in_place(contender, workload.model)


def prepare(contender: str, name: str, workload: Workload) -> Runner:
    """The workload as the contender runs it. Compilation happens here or in the first call."""
    if peer := (PEERS | NARROW_PEERS).get(contender):
        return peer(name, workload)
    if "in-place" in contender.split("+"):
        return in_place(contender, workload.model)
    if "lower" in contender.split("+"):
        program = fxlower.lower(torch.export.export(workload.model, workload.args), **options_of(contender))
        return lambda *args: program(*args)[0]
    if "calibrated" in contender.split("+"):  # As the peer is: on the very input that is timed, and then saved.
        calls, path = [workload.args], kept_files() / f"{name}-{contender}.fxl"
        fxlower.lower(workload.model, examples=calls, calibration=calls, **options_of(contender)).save(path)
        return fxlower.load(path).run
    return compiled(contender, workload.model)
