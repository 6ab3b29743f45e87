"""`fxlower.load`: a program from a file. With a warm cache it imports neither sympy nor the code generator."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fxlower.executors.choice import cache_target
from fxlower.options import Options
from fxlower.pipeline.progress import showing
from fxlower.programs.blueprint import Blueprint
from fxlower.programs.module import Module
from fxlower.programs.program import Program
from fxlower.runtime import cache
from fxlower.runtime.arrays import Arrays, may_repeat_elements
from fxlower.runtime.function import LoadedFunction
from fxlower.runtime.preparation import Weights
from fxlower.saved.container import Contents, ProgramFileError
from fxlower.saved.opened import OpenedFile

if TYPE_CHECKING:
    from fxlower.ir import Graph
    from fxlower.ir.interface import Interface


class _LoadOptions(NamedTuple):
    executor: str
    threads: int | None
    verify_weights: bool | None


class LoadedModule(Module):
    """It runs on numpy arrays, and reads its weights from the mapped file."""

    def __init__(self, file: OpenedFile, options: _LoadOptions) -> None:
        self._file, self._options, self.arrays, tensors = file, options, Arrays(options.threads), file.contents.tensors
        blueprint = _blueprint(file.contents, options.executor, self.arrays.threads())
        self.convention, self.inputs = blueprint.convention, blueprint.inputs
        self.state = [each._replace(initial=tensors.get(each.initial)) for each in blueprint.state]
        weights = Weights({at: tensors[name] for at, name in blueprint.weights.items()})
        self._function = LoadedFunction(blueprint.artifact, self.arrays, weights=weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._file.path, *_checksums(self._file.contents), *self._options)

    def fresh_state(self) -> list[Any]:
        self._file.require_unchanged()
        return super().fresh_state()

    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        self._file.require_unchanged()
        torch, (names, tensors, written) = sys.modules.get("torch"), self.inputs
        if torch is None or not any(isinstance(inputs[at], torch.Tensor) for at in tensors):
            return self._call_on_arrays(inputs, state)
        from fxlower.adapter import exchange

        arrays = list(inputs)  # The tensors must outlive them.
        for at in tensors:
            arrays[at] = exchange.array_of(inputs[at], names[at], is_written=at in written)
        return list(map(exchange.tensor_of_result, self._call_on_arrays(arrays, state)))

    def _call_on_arrays(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        names, tensors, written = self.inputs
        for at in tensors:
            if type(inputs[at]) is not np.ndarray:
                if not isinstance(inputs[at], np.memmap | np.generic):
                    kind = type(inputs[at]).__name__
                    raise TypeError(f"input {names[at]!r} must be a tensor or a plain numpy array, not {kind}")
                inputs[at] = np.asarray(inputs[at])
        for at in written:
            if not inputs[at].flags.writeable:
                raise ValueError(f"input {names[at]!r} is updated in place, so it must be writeable")
            if may_repeat_elements(inputs[at].shape, list(map(abs, inputs[at].strides))):
                raise ValueError(f"input {names[at]!r} is updated in place, so its elements cannot overlap")
            if any(np.shares_memory(inputs[at], inputs[other]) for other in tensors if other != at):
                raise ValueError(f"input {names[at]!r} is updated in place, so it cannot share memory with another")
        return self._function([*inputs, *state])

    def contents(self) -> Contents:
        self._file.require_unchanged()
        return self._file.contents

    def source(self) -> tuple[Graph, Interface]:
        from fxlower.saved.decode import decode

        return decode(self.contents())[:2]


def load(
    path: str | os.PathLike[str],
    *,
    executor: str = "auto",
    threads: int | None = None,
    verify_weights: bool | None = None,
) -> Program:
    """Open a file that `Program.save` wrote. It needs neither the model's source nor PyTorch.

    `threads` is by default `OMP_NUM_THREADS`, or else the physical cores that the process may use. The weights are
    compared with their checksum the first time that a file is loaded; `verify_weights` makes that every time, or never.
    """
    Options.parse({"executor": executor})
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads={threads!r} is not valid: use a positive integer")
    with naming(path):
        return Program(_module_of(OpenedFile(Path(path)), _LoadOptions(executor, threads, verify_weights)))


def _module_of(file: OpenedFile, options: _LoadOptions) -> LoadedModule:
    if options.verify_weights is None:
        file.verify_once()
    elif options.verify_weights:
        file.contents.verify_tensors()
    return LoadedModule(file, options)


@functools.lru_cache(1)
def _reopened(path: Path, checksum: str, tensors_checksum: str, *options: Any) -> LoadedModule:
    """A pickled module. A pool sends it with every task, so the last one is kept."""
    with naming(path):
        file = OpenedFile(path)
        if _checksums(file.contents) != (checksum, tensors_checksum):
            raise ProgramFileError("it is no longer the file that the pickled program was loaded from")
        return _module_of(file, _LoadOptions(*options))


def _checksums(contents: Contents) -> tuple[str, str]:
    return contents.checksum, contents.tensors_checksum


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ProgramFileError as error:
        raise ProgramFileError(f"cannot load {path}: {error}") from error.__cause__


def is_cached(contents: Contents) -> bool:
    key = _cache_key(contents, "auto")
    return key is not None and cache.load(key) is not None


def _cache_key(contents: Contents, executor: str) -> str | None:
    target = cache_target(executor)
    return target and cache.key(target, contents.checksum)


def _blueprint(contents: Contents, executor: str, threads: int) -> Blueprint:
    def compiled() -> Blueprint:
        from fxlower.programs.compiling import compile_saved

        with showing("read"):
            return compile_saved(contents, executor, threads)

    key = _cache_key(contents, executor)
    return cache.remembered(key, compiled, lambda blueprint: blueprint.artifact.is_plain_data) if key else compiled()
