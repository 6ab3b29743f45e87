"""A model through each entry that users call, with proof that fxlower ran it."""

import copy
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_map

import fxlower
from fxlower.dynamo.ledger import THREAD

ENTRIES = ["torch.compile", "fxlower.compile", "saved"]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def through(entry, model, *example, dynamic=True, fallback=False, **options):
    """A function of tensors. A saved program takes any size along each axis on which its model allows that."""
    model = model if isinstance(model, nn.Module) else Calls(model)
    if entry == "saved":
        executor = options.pop("executor", "auto")
        with tempfile.TemporaryDirectory() as folder:
            fxlower.lower(exported(model, *example, dynamic=dynamic), **options).save(path := Path(folder, "model.fxl"))
            return fxlower.load(path, executor=executor).run
    if entry == "fxlower.compile":
        compiled = fxlower.compile(copy.copy(model), dynamic=dynamic, fallback=fallback, **options)
    else:
        options |= {"fallback": fallback}
        compiled = torch.compile(model, backend="fxlower", dynamic=dynamic, options=options)

    def call(*args):
        before, result = THREAD.graphs_run, compiled(*args)
        assert THREAD.graphs_run > before or fallback, "fxlower did not run"
        return result

    return call


@torch.no_grad()
def exported(model, *example, dynamic=True):
    sizes = torch.export.ShapesCollection()
    for x in example:
        tree_map(lambda each: sizes.__setitem__(each, [torch.export.Dim.AUTO] * each.dim()), x)
    return torch.export.export(model, example, dynamic_shapes=sizes if dynamic else None)
