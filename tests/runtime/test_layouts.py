"""Inputs and weights that are not dense are read where they lie."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlower
from fxlower.adapter import compiled as compilation
from fxlower.adapter import layouts
from tests.support import Compiled

HUGE = 2**36
"""Rows of which no copy would fit in memory."""


@pytest.mark.parametrize("dynamic", [False, True])
def test_part_of_an_expanded_input(executor, dynamic):
    row = torch.randn(1, 1024)
    result = Compiled(lambda x: x[:2] + 1, executor, dynamic=dynamic)(row.expand(HUGE, -1))
    torch.testing.assert_close(result, row.expand(2, -1) + 1)


@pytest.mark.parametrize("route", ["compile", "lower"])
@torch.no_grad()
def test_an_embedding_over_a_strided_table(executor, route):
    table, ids = nn.Embedding(1, 1), torch.tensor([[5, HUGE - 1]])
    table.weight = nn.Parameter(torch.randn(1, 16)[:, ::2].expand(HUGE, -1))
    if route == "compile":
        result = Compiled(table, executor)(ids)
    else:
        (result,) = fxlower.lower(torch.export.export(table, (ids,)), executor=executor)(ids)
    torch.testing.assert_close(result, table(ids))


LAYOUTS = {
    "rows with gaps": lambda *shape: torch.randn(*shape[:-1], shape[-1] + 7)[..., 7:],
    "every third": lambda *shape: torch.randn(*shape[:-1], shape[-1] * 3)[..., ::3],
    "permuted with gaps": lambda *shape: torch.randn(*shape[:-2], shape[-1], shape[-2] + 5).mT[..., 5:, :],
    "stretched": lambda *shape: torch.randn(*shape[:-1], 1).expand(shape),
    "windows": lambda *shape: torch.randn(sum(shape)).as_strided(shape, [1] * len(shape)),
}
KERNELS = {
    "linear": (F.linear, (19, 40), (33, 40)),
    "one row": (F.linear, (1, 40), (33, 40)),
    "bfloat16": (lambda a, b: (a @ b).float(), (19, 40), (40, 33)),
    "winograd": (lambda x, w: F.conv2d(x, w / 16, padding=1).contiguous(), (1, 32, 8, 9), (32, 32, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=4).contiguous(), (2, 4, 9, 20), (4, 1, 3, 3)),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv).contiguous(), *[(1, 2, 9, 8)] * 3),
    "rows": (lambda x: (x.softmax(-1), x.sum(0), x.flatten().cumsum(0)), (19, 40)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_read_strides(kernel, layout, executor):
    fn, *shapes = KERNELS[kernel]
    args, tolerance = [LAYOUTS[layout](*shape) for shape in shapes], 1e-4
    if kernel == "bfloat16":
        storages = (torch.tensor([]).set_(x.untyped_storage()).bfloat16() for x in args)
        args = [
            each.as_strided(x.shape, x.stride(), x.storage_offset()) for each, x in zip(storages, args, strict=True)
        ]
        tolerance = 2**-7
    dense = [x.contiguous() for x in args]  # Eager's own attention misreads windows.
    torch.testing.assert_close(Compiled(fn, executor)(*args), fn(*dense), rtol=tolerance, atol=1e-4)


def test_a_program_compiles_for_a_few_layouts_and_copies_the_rest(monkeypatch):
    monkeypatch.setattr(layouts, "_MOST_LAYOUTS", 3)
    built, reading_strides = [], layouts.reading_strides
    monkeypatch.setattr(compilation, "reading_strides", lambda *args: built.append(args[2]) or reading_strides(*args))
    program = fxlower.lower(torch.export.export(nn.ReLU(), (torch.randn(200, 100),)))
    for make in [*LAYOUTS.values()] * 2:
        x = make(200, 100)
        torch.testing.assert_close(program(x), (x.relu(),))
    assert len(built) == 3
