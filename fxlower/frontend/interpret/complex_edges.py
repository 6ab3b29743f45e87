"""How complex values cross an edge: as real tensors with a last axis of 2.

PyTorch's own complex tensors are opaque to the core, and are views of such pairs.
"""

from typing import Any

import torch

from fxlower.frontend.lowering import Context
from fxlower.frontend.rules.calls import emit_call
from fxlower.frontend.rules.declarations import Declarations, example_of
from fxlower.frontend.torch_private import pytree
from fxlower.ir import OPAQUE, Dim, dims
from fxlower.ops import Complex, Materialize, Tensor


def as_pairs(lowered: Any) -> Any:
    """The operands or results of a higher-order op, whose lowering knows only real tensors."""
    return pytree.tree_map_only(Complex, Complex.pairs, lowered)


def has_complex_examples(body: object) -> bool:
    """Whether this is the body of a higher-order op, and was traced with a complex tensor in it."""
    nodes = body.graph.nodes if isinstance(body, torch.fx.GraphModule) else ()
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in map(example_of, nodes))


def unpack(ctx: Context, declarations: Declarations, opaque: Tensor, example: torch.Tensor) -> Complex:
    """The parts of a complex tensor that the caller or PyTorch made."""
    new_sizes: list[Dim] = []

    def new_size(axis: int) -> Dim:
        new_sizes.append(ctx.sizes.fresh())
        return new_sizes[-1]

    part = declarations.part_type_of(example, new_size)
    types, symbols = [part.with_shape((*part.shape, 2))], dims.symbols(*new_sizes)
    (pairs,) = emit_call(ctx, "view_as_real", _view_as_real, [opaque], {}, types, None, symbols, is_view=True)
    return Complex.from_pairs(pairs)


def pack(ctx: Context, z: Complex | Tensor) -> Tensor:
    """A contiguous complex tensor of PyTorch's. Any other tensor stays as it is."""
    if isinstance(z, Tensor):
        return z
    pairs = z.pairs()
    return viewed_as_complex(ctx, pairs.apply(Materialize(pairs.shape, dims.dense_strides(pairs.shape))))


def viewed_as_complex(ctx: Context, pairs: Tensor) -> Tensor:
    """A complex tensor of PyTorch's, in the memory of pairs that have been laid out."""
    return emit_call(ctx, "view_as_complex", _view_as_complex, [pairs], {}, [OPAQUE], None, is_view=True)[0]


def _view_as_real(z: torch.Tensor) -> list[torch.Tensor]:
    return [torch.view_as_real(z.resolve_conj().resolve_neg())]


def _view_as_complex(pairs: torch.Tensor) -> list[torch.Tensor]:
    return [torch.view_as_complex(pairs).detach()]  # Autograd forbids writes to a result that it knows for a view.
