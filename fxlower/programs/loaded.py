"""`fxlower.load`: a program from a file. With a warm cache it imports neither sympy nor the code generator."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fxlower.executors.choice import cache_target
from fxlower.options import Options
from fxlower.pipeline.cpython import unhindered
from fxlower.pipeline.progress import showing
from fxlower.programs.blueprint import Blueprint
from fxlower.programs.module import Code, Convert, Module
from fxlower.programs.packed import PackedWeights
from fxlower.programs.program import Program
from fxlower.programs.state import State
from fxlower.runtime import cache
from fxlower.runtime.arrays import Arrays, may_repeat_elements
from fxlower.runtime.dtypes import Array
from fxlower.runtime.function import Call, LoadedFunction
from fxlower.saved.container import ATTACHMENT, Contents, Draft, ProgramFileError, types_of
from fxlower.saved.opened import OpenedFile

if TYPE_CHECKING:
    from fxlower.ir import Graph
    from fxlower.ir.interface import Interface
    from fxlower.saved.model import SavedProgram

T = TypeVar("T")


class _LoadOptions(NamedTuple):
    executor: str
    threads: int | None
    verify_weights: bool | None


class LoadedModule(Module):
    """The functions of a saved file.

    They run on numpy arrays, and map their weights from the file or from the cache.
    """

    def __init__(self, file: OpenedFile, options: _LoadOptions) -> None:
        self._file, self._options, self.arrays = file, options, Arrays(options.threads)
        compiler, tensors = _Compiler(file, options.executor, self.arrays.threads()), file.contents.tensors
        self.sizes, blueprints = compiler.blueprints()
        may_store = options.verify_weights is not False
        packed = PackedWeights(file.contents, [*blueprints.values()], self.arrays.threads(), may_store=may_store)
        self.functions = {name: _LoadedCode(name, each, compiler, packed) for name, each in blueprints.items()}
        self.attachments = {
            name.removeprefix(ATTACHMENT): x.tobytes() for name, x in tensors.items() if name.startswith(ATTACHMENT)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._file.path, *_checksums(self._file.contents), *self._options)

    def fresh_state(self, sizes: Mapping[str, int]) -> State:
        self._file.require_unchanged()
        return super().fresh_state(sizes)

    def draft(self, more: Mapping[str, Array]) -> Draft:
        self._file.require_unchanged()
        if not more:
            return self._file.contents.draft()
        self._file.verify_once()
        return self._file.contents.draft().with_tensors(more)


class _Compiler(NamedTuple):
    """Finds a file's code in the cache, or else compiles it."""

    file: OpenedFile
    executor: str
    threads: int

    def blueprints(self) -> tuple[dict[str, int], dict[str, Blueprint]]:
        """The sizes that a session may choose, and the functions."""

        def compiled() -> tuple[dict[str, int], dict[str, Blueprint]]:
            program = self.decoded()
            return program.sizes, {name: self._compiled(program, name, False) for name in program.functions}

        return self._remembered("", compiled, lambda made: made[1].values())

    def batched(self, name: str) -> Blueprint:
        return self._remembered(
            f"batched {name}", lambda: self._compiled(self.decoded(), name, True), lambda one: [one]
        )

    def decoded(self) -> SavedProgram:
        from fxlower.saved.decode import decode

        self.file.require_unchanged()
        return decode(self.file.contents.text, types_of(self.file.contents.tensors))

    def _compiled(self, program: SavedProgram, name: str, is_batched: bool) -> Blueprint:
        from fxlower.programs.compiling import compile_saved

        return compile_saved(program, name, self.file.contents.tensors, *self[1:], is_batched=is_batched)

    def _remembered(self, part: str, make: Callable[[], T], blueprints: Callable[[T], Iterable[Blueprint]]) -> T:
        def shown() -> T:
            with showing("read"):
                return unhindered(make)

        if (key := _cache_key(self.file.contents, self.executor, part)) is None:
            return shown()
        return cache.remembered(key, shown, lambda made: all(each.artifact.is_plain_data for each in blueprints(made)))


class _LoadedCode(Code):
    def __init__(self, name: str, blueprint: Blueprint, compiler: _Compiler, packed: PackedWeights) -> None:
        self._name, self._compiler, self._packed, tensors = name, compiler, packed, compiler.file.contents.tensors
        self.convention, self.inputs, self._function = blueprint.convention, blueprint.inputs, self._loaded(blueprint)
        self.state = {name: each._replace(initial=tensors.get(each.initial)) for name, each in blueprint.state.items()}

    def _loaded(self, blueprint: Blueprint) -> LoadedFunction:
        return LoadedFunction(blueprint.artifact, Arrays(self._compiler.threads), weights=self._packed.of(blueprint))

    @functools.cached_property
    def _batched(self) -> LoadedFunction:
        """The function for many requests at once.

        Only the native executor gains from code of its own, and the others would copy the weights for it.
        """
        is_native = cache_target(self._compiler.executor) is not None
        return self._loaded(self._compiler.batched(self._name)) if is_native else self._function

    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        arrays, convert = self._entered(inputs)
        return convert(self._function([*arrays, *state]))

    def begin(self, inputs: list[Any], state: Sequence[Any]) -> tuple[Call, Convert]:
        arrays, convert = self._entered(inputs)
        return self._batched.begin([*arrays, *state]), convert

    def _entered(self, inputs: list[Any]) -> tuple[list[Any], Convert]:
        self._compiler.file.require_unchanged()
        torch, (names, tensors, written) = sys.modules.get("torch"), self.inputs
        if torch is None or not any(isinstance(inputs[at], torch.Tensor) for at in tensors):
            return self._checked(inputs), list
        from fxlower.adapter import exchange

        arrays = list(inputs)
        for at in tensors:
            arrays[at] = exchange.array_of(inputs[at], names[at], is_written=at in written)

        def convert(results: list[Any], outliving_their_arrays: object = inputs) -> list[Any]:
            return list(map(exchange.tensor_of_result, results))

        return self._checked(arrays), convert

    def _checked(self, inputs: list[Any]) -> list[Any]:
        names, tensors, written = self.inputs
        for at in tensors:
            if type(x := self.inputs.converted(at, inputs[at])) not in (np.ndarray, np.memmap):
                raise TypeError(f"input {names[at]!r} must be a tensor or a plain numpy array, not {type(x).__name__}")
            inputs[at] = np.asarray(x)
        for at in written:
            if not inputs[at].flags.writeable:
                raise ValueError(f"input {names[at]!r} is updated in place, so it must be writeable")
            if may_repeat_elements(inputs[at].shape, list(map(abs, inputs[at].strides))):
                raise ValueError(f"input {names[at]!r} is updated in place, so its elements cannot overlap")
            if any(np.shares_memory(inputs[at], inputs[other]) for other in tensors if other != at):
                raise ValueError(f"input {names[at]!r} is updated in place, so it cannot share memory with another")
        return inputs

    def compile_for_batches(self) -> object:
        return self._batched

    def source(self) -> tuple[Graph, Interface]:
        return self._compiler.decoded().functions[self._name][:2]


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
        module = _module_of(OpenedFile(Path(path)), _LoadOptions(executor, threads, verify_weights))
    return Program(module, module.fresh_state(module.sizes))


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


def _cache_key(contents: Contents, executor: str, part: str = "") -> str | None:
    target = cache_target(executor)
    return target and cache.key(target, contents.checksum, part)
