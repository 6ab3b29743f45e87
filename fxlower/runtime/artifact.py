"""A compiled graph as plain data. Compiling makes one, and running only loads one.

Values live in numbered slots: first the graph's inputs, and then the results of its steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

from fxlower.runtime.dtypes import DType
from fxlower.runtime.errors import Failure
from fxlower.runtime.formulas import Formula, SymbolValues


class Executable(Protocol):
    def __call__(self, sizes: SymbolValues, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        """Run on dense row-major memory, given by address; an empty tensor's address may be 0.

        It adds the count of each `nonzero` among its nodes to the sizes.
        Safe to call from several threads at once. Raises only what a `check` node says, or MemoryError.
        """


class Request(NamedTuple):
    """What one call of an `Executable` takes."""

    sizes: SymbolValues
    inputs: Sequence[int]
    outputs: Sequence[int]


@runtime_checkable
class Batching(Protocol):
    """An executable that can serve several requests at once."""

    def together(self, requests: Sequence[Request], threads: int) -> list[Exception | None]:
        """For each request, what a call of its own would have raised."""


class Code(Protocol):
    """What an executor makes of a run."""

    is_plain_data: ClassVar[bool]
    """Whether it holds no weight and no address, so that the disk cache may keep it."""

    def load(self) -> Executable: ...


class Allocation(NamedTuple):
    dtype: DType
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]


class SizeCondition(NamedTuple):
    left: Formula
    relation: str
    right: Formula
    failure: Failure


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    """The name as a profiler shows it."""
    module: str = ""
    op: str = ""
    """The op that, with `module`, says where its main work comes from."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    spent: tuple[int, ...] = ()
    """The slots that no later step reads."""
    binds: tuple[tuple[str, int, int], ...] = ()
    """Symbols that get their values from its results: each name, result and axis."""


@dataclass(frozen=True)
class CheckSizes(Step):
    conditions: tuple[SizeCondition, ...]


class Promise(NamedTuple):
    """The type that a foreign call declared for a result."""

    operand: int
    dtype: DType
    shape: tuple[Formula, ...]
    origin: str


@dataclass(frozen=True)
class RunCode(Step):
    code: Code
    has_own_threads: bool
    allocations: tuple[Allocation, ...]
    updated: tuple[int, ...]
    """The operands that it writes in place. They are its last results, after those that are allocated."""
    steady: frozenset[int]
    """The operands that are known to be dense, and that rarely move: the weights."""
    promises: tuple[Promise, ...]
    bound: int
    """How many of its last operands are the plan's bound inputs."""


@dataclass(frozen=True)
class CallForeign(Step):
    """Work that stays in PyTorch. The function is not part of the artifact."""

    function: int
    integers: tuple[Formula, ...]
    tensors: tuple[int, ...]
    """The operands that are not opaque."""


@dataclass(frozen=True)
class ReadItem(Step):
    symbol: str


@dataclass(frozen=True)
class FindNonzero(Step):
    pass


@dataclass(frozen=True)
class Branch(Step):
    then: Plan
    otherwise: Plan


@dataclass(frozen=True)
class Repeat(Step):
    body: Plan
    condition: Plan | None
    count: Formula | None


@dataclass(frozen=True)
class OnFailure(Step):
    """A step whose result is a function that runs `undo` on its operands. That is called if a later step raises."""

    undo: Plan


@dataclass(frozen=True)
class Plan:
    inputs: int
    slots: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    bound: int = 0
    """How many of its last inputs are given once, when it is loaded."""


class Derivation(NamedTuple):
    """Some arrays that follow from a few frozen weights, such as one layer's packed weight and its scales."""

    recipe: str
    """A digest of how they are computed."""
    inputs: tuple[int, ...]
    """The graph's inputs that it reads."""
    outputs: tuple[int, ...]
    """Where the results go among the plan's bound inputs."""
    types: tuple[tuple[DType, tuple[int, ...]], ...]
    """The results' dtypes and shapes."""


class Preparation(NamedTuple):
    """Computes a plan's bound inputs."""

    derivations: tuple[Derivation, ...]
    recipes: dict[str, Plan]


class SymbolSource(NamedTuple):
    """symbol = (size - offset) // scale, for an argument's size along an axis, its element count, or its value."""

    symbol: str
    argument: int
    axis: int | Literal["elements", "value"]
    offset: int
    scale: int


class ExpectedTensor(NamedTuple):
    argument: int
    name: str
    dtype: DType
    rank: int | None
    shapes: tuple[tuple[Formula, ...], ...]
    """The shapes as declared and as refined. Without a rank, each is just the element count."""
    declared: str
    refined: str
    symbols: tuple[str, ...]
    """The symbols that are worth showing in an error."""


class ExpectedValue(NamedTuple):
    argument: int
    name: str
    size: Formula | None
    constant: Any


class SpannedInput(NamedTuple):
    """All the memory that an argument spans, as one more input of the graph, and the symbols that it binds."""

    argument: int
    length: str
    strides: tuple[tuple[int, str], ...]


class Result(NamedTuple):
    kind: Literal["tensor", "number", "size", "constant"]
    payload: Any
    """The position among the graph's outputs, the size, or the constant."""


class WriteBack(NamedTuple):
    """After the graph has run, an argument gets the value of an output."""

    argument: int
    output: int
    shares_memory: bool = False
    """Whether the argument takes the output's memory, as by `set_`, and not a copy."""


@dataclass(frozen=True)
class Signature:
    """How the caller's arguments become the graph's inputs and symbols, and its outputs the caller's results."""

    inputs: tuple[int, ...]
    """The argument behind each input."""
    orders: tuple[tuple[int, tuple[int, ...]], ...]
    """Inputs that enter permuted."""
    numbers: tuple[tuple[int, DType], ...]
    """Inputs that are given as Python numbers."""
    spanned: tuple[SpannedInput, ...]
    sources: tuple[SymbolSource, ...]
    tensors: tuple[ExpectedTensor, ...]
    values: tuple[ExpectedValue, ...]
    given: int
    """How many of the first arguments the caller gives. The others are a program's own, and rarely change."""
    results: tuple[Result, ...]
    write_backs: tuple[WriteBack, ...]
    updates: tuple[tuple[int, int], ...]
    """Each input that the plan writes in place, and the output that is that input afterwards, or a dense copy of it."""


@dataclass(frozen=True)
class Artifact:
    signature: Signature
    plan: Plan
    preparation: Preparation | None
    copied: tuple[str, ...]
    """The names of the arguments that each call writes whole."""

    @property
    def is_plain_data(self) -> bool:
        """Whether the disk cache may keep it."""
        return all(step.code.is_plain_data for step in self.walk() if isinstance(step, RunCode))

    def walk(self) -> Iterator[Step]:
        plans = [self.plan, *(self.preparation.recipes.values() if self.preparation else ())]
        while plans:
            for step in plans.pop().steps:
                yield step
                plans += [each for each in vars(step).values() if isinstance(each, Plan)]
