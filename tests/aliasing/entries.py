"""Generated programs of writes through each entry, with an index that is out of range in some calls."""

import copy
import random
import re

import torch

from tests.aliasing.programs import generate, is_well_defined
from tests.entries import through

FAILING = [
    "read = {x}[index]",
    "read = {x}[index + ({x}.sum() * 0).long()]",
    "{x}[index] = 9; read = {x} + 1",
    "{x}[index] += 1; read = {x} + 1",
]


def with_an_index(seed):
    """The seed's program, with a line somewhere that takes one."""
    with torch.enable_grad():
        program, rng = generate(seed), random.Random(-seed)
    header, *lines = program.source.split("\n")
    at = rng.randrange(len(lines))
    names = re.findall(r"x\d", header) + re.findall(r"(v\d) =", " ".join(lines[:at]))
    lines.insert(at, "    " + rng.choice(FAILING).format(x=rng.choice(names)))
    lines[-1] += " read"
    plain, indexed = copy.copy(program), copy.copy(program)
    plain.source = "\n".join([header.replace("):", ", index=torch.tensor([0])):"), *lines])
    indexed.source = "\n".join([header.replace("):", ", index):"), *lines])
    plain.mode = "no_grad"
    return plain, indexed.function()


def outcome(run, call, index):
    """The results or None, and the memory of the inputs."""
    _, bases, inputs = call.make(False)
    try:
        results = [each.tolist() for each in run(*inputs, torch.tensor([index]))]
    except IndexError:
        results = None
    return results, [each.tolist() for each in bases]


@torch.no_grad()
def failures_survived(seed, entry, executor):
    """How many calls failed, each leaving every input as eager does or as it was."""
    program, function = with_an_index(seed)
    call = program.calls[0]
    inputs = call.make(False)[2]
    is_shared = len({each.untyped_storage().data_ptr() for each in inputs}) < len(inputs)
    has_repeats = any("expand" in each or "unfold" in each for each in call.inputs)
    if not is_well_defined(program, call) or (entry == "saved" and (is_shared or has_repeats)):
        return 0
    torch.compiler.reset()
    try:
        run = through(entry, function, *inputs, torch.tensor([0]), dynamic=False, fallback=True, executor=executor)
    except ValueError as refusal:
        assert "cannot be lowered" in str(refusal)  # noqa: PT017  (most programs are accepted)
        return 0
    assert outcome(run, call, 0) == outcome(function, call, 0), program
    (got, left), (want, eagers) = outcome(run, call, 99), outcome(function, call, 99)
    assert got == want, program
    for ours, theirs, before in zip(left, eagers, call.make(False)[1], strict=True):
        assert ours in (theirs, before.tolist()), program
    return want is None
