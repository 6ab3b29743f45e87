"""Seeded programs of views and in-place writes, and inputs for them with offsets, gaps, overlaps and zero strides.

All values are small whole numbers, so every correct answer is exact, but for a division in a view's gradient.
"""

import contextlib
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

INPUTS = [
    "{b}[:n, :m].clone()",
    "{b}.view(-1)[k : k + n * m].view(n, m)",
    "{b}.view(-1)[k : k + n * m].view(n, m)",
    "{b}.view(-1)[k : k + n * m].view(m, n).t()",
    "{b}[k : k + n, 1 : 1 + m]",
    "{b}[k : k + n, : 2 * m : 2]",
    "{b}[k : k + m, 2 : 2 + n].t()",
    "{b}[k, :m].expand(n, m)",
    "{b}[:n, k : k + 1].expand(n, m)",
    "{b}.view(-1)[k : k + n + m - 1].unfold(0, m, 1)",
]
"""Each is n x m, and lies at an offset `k` that varies."""

VIEWS = [
    "{x}[1:]", "{x}[:-1]", "{x}[..., ::2]", "{x}[..., {x}.shape[-1] // 2 :]", "{x}[: {x}.shape[0] // 2]", "{x}[0]",
    "{x}[..., -1]", "{x}.transpose(0, -1)", "{x}.transpose(0, -1)", "{x}.unsqueeze(1)", "{x}.view(-1)",
    "{x}.reshape(-1)", "{x}.flatten()[1:]", "{x}.diagonal()", "{x}.diagonal(1)", "{x}.split([1, {x}.shape[0] - 1])[1]",
    "{x}.chunk(2, -1)[0]", "{x}.narrow(-1, 1, 2)", "{x}.detach()", "{x}.contiguous()", "{x}.expand(2, *{x}.shape)",
    "{x}.unfold(-1, 2, 2)", "{x}.unfold(0, 2, 1)", "{x}.view_as({x})", "{x}.to(torch.float32)",
    "F.dropout({x}, 0.5, False)", "{x}.as_strided([2, 2], [2, 1])", "{x}.as_strided([3], [1], 1)",
    "torch.ops.aten._unsafe_view({x}, [-1])",
]  # fmt: skip
VALUES = [
    "{x} + 1", "{x} * 2", "{x}.clone()", "{x} + {y}", "{x} - {y}.sum()", "{x}.sum(0)", "{x}.flip(-1)",
    "torch.cat([{x}, {y}])", "torch.where({x} > 5, {x}, {y})", "torch.zeros_like({x})", "{x}[torch.tensor([1, 0])]",
]  # fmt: skip
WRITES = [
    "{x}.add_(1)", "{x}.mul_(2)", "{x} += {y}.clone()", "{x}.copy_({y}.clone())", "{x}.zero_()", "{x}.fill_(7)",
    "{x}[0] = 3", "{x}[..., 1:] = {x}[..., :-1] * 2", "{x}[{x}.shape[0] // 2 :] -= 1", "{x}.masked_fill_({y} > 9, 4)",
    "{x}[torch.tensor([1])] = -2", "{x}.index_add_(0, torch.tensor([0, 0]), {y}[:2].clone())", "{x}.clamp_(0, 20)",
    "torch.add({y}.clone(), 1, out={x})", "F.relu({x}, inplace=True)", "{x}.cumsum_(-1)", "{x}.tril_()",
    "{x}.scatter_(0, torch.zeros_like({x}[:1], dtype=torch.long), 5)",
]  # fmt: skip
"""Operands are cloned where torch leaves open what an overlap with the destination means."""

MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "training": contextlib.nullcontext}


@dataclass
class Call:
    inputs: list[str]
    sizes: dict[str, int]

    def make(self, is_training):
        """The leaves, the bases of the inputs, and the inputs."""
        leaves = [(torch.arange(192.0) * step % 23).view(12, 16).requires_grad_(is_training) for step in (3, 5, 7)]
        bases = [leaf.clone() for leaf in leaves]
        names = {f"b{n}": base for n, base in enumerate(bases)} | self.sizes
        return leaves, bases, [eval(text, names) for text in self.inputs]


@dataclass
class Program:
    source: str
    calls: list[Call]
    mode: str
    dynamic: bool | None

    def function(self):
        names = {"torch": torch, "F": F}
        exec(self.source, names)
        return names["program"]

    def __str__(self):
        return "\n".join([self.source, *map(str, self.calls), f"{self.mode}, dynamic={self.dynamic}"])


def generate(seed):
    rng = random.Random(seed)
    mode, kinds = rng.choice(["no_grad", *MODES]), rng.choices(INPUTS, k=rng.randint(1, 3))
    sizes = {"n": rng.randint(3, 6), "m": rng.randint(3, 6)}
    calls = []
    for _ in range(3):
        bases = [rng.randrange(2) if rng.random() < 0.2 else at for at in range(len(kinds))]
        inputs = [kind.format(b=f"b{base}") for kind, base in zip(kinds, bases, strict=True)]
        calls.append(Call(inputs, sizes | {"k": rng.randrange(6)}))
        sizes = sizes if rng.random() < 0.4 else {"n": rng.randint(2, 6), "m": rng.randint(2, 6)}

    names, lines = [f"x{at}" for at in range(len(kinds))], []
    header = f"def program({', '.join(names)}):"

    def program(body, results):
        source = "\n    ".join([header, *body, f"return {', '.join(results)},"])
        return Program(source, calls, mode, dynamic)

    dynamic, length = rng.choice([None, None, True]), rng.randint(2, 8)
    while len(lines) < length:
        (family,) = rng.choices([VIEWS, VALUES, WRITES], [4, 2, 3])
        line = rng.choice(family).format(x=rng.choice(names[-3:] + names), y=rng.choice(names))
        new = [] if family is WRITES else [f"v{len(lines)}"]
        line = f"{new[0]} = {line}" if new else line
        if is_well_defined(program([*lines, line], names + new), calls[0]):
            lines, names = [*lines, line], names + new
    return program(lines, rng.sample(names, min(len(names), rng.randint(1, 4))))


def is_well_defined(program, call):
    """Whether eager runs it, and neither resizes an `out` nor writes one element twice in one op."""
    try:
        with _SingleWrites():
            observe(program, program.function(), call)
    except (RuntimeError, IndexError, ValueError, UserWarning):
        return False
    return True


class _SingleWrites(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            x = kwargs.get("out", args[0])
            places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
            if places.unique().numel() < x.numel() or x.shape != args[0].shape:
                raise ValueError("torch leaves the result open")
        return op(*args, **kwargs)


def observe(program, function, call):
    """All that the caller can see."""
    is_training = program.mode == "training"
    with MODES[program.mode]():
        leaves, bases, inputs = call.make(is_training)
        results = function(*inputs)
    tensors = [*bases, *inputs, *results]
    filled = [x for x in tensors if x.numel()]
    storages = [x.untyped_storage().data_ptr() for x in filled]
    seen = {
        "values": [x.tolist() for x in tensors],
        "shapes": [x.shape for x in tensors],
        "strides": [[stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in filled],
        "aliasing": [storages.index(each) for each in storages],
        "offsets": [
            x.storage_offset() - filled[storages.index(s)].storage_offset()
            for x, s in zip(filled, storages, strict=True)
        ],
    }
    if is_training:
        weighted = ((x * (torch.arange(x.numel()) % 5 + 1).view(x.shape)).sum() for x in (*bases, *results))
        seen["gradients"] = [grad.round(decimals=2).tolist() for grad in torch.autograd.grad(sum(weighted), leaves)]
    return seen
