"""Between lowered complex values and PyTorch's complex tensors, which are opaque to the core. Both ways are views."""

import torch

from fxlower.frontend.lowering import Context
from fxlower.frontend.rules.calls import emit_call
from fxlower.frontend.rules.complexes import Complex
from fxlower.frontend.rules.declarations import Declarations
from fxlower.ir import OPAQUE, Dim, dims
from fxlower.ops import Materialize, Tensor


def unpack(ctx: Context, declarations: Declarations, opaque: Tensor, example: torch.Tensor) -> Complex:
    """The parts of a complex tensor that the caller or PyTorch made."""
    new_sizes: list[Dim] = []

    def new_size(axis: int) -> Dim:
        new_sizes.append(ctx.sizes.fresh())
        return new_sizes[-1]

    part = declarations.part_type_of(example, new_size)
    types, symbols = [part.with_shape((*part.shape, 2))], dims.symbols(*new_sizes)
    (pairs,) = emit_call(ctx, "view_as_real", _as_pairs, [opaque], {}, types, None, symbols, is_view=True)
    return Complex.from_pairs(pairs)


def pack(ctx: Context, z: Complex) -> Tensor:
    """A contiguous complex tensor of PyTorch's."""
    pairs = z.pairs()
    return viewed_as_complex(ctx, pairs.apply(Materialize(pairs.shape, dims.dense_strides(pairs.shape))))


def viewed_as_complex(ctx: Context, pairs: Tensor) -> Tensor:
    """A complex tensor of PyTorch's, in the memory of pairs that have been laid out."""
    return emit_call(ctx, "view_as_complex", _as_complex, [pairs], {}, [OPAQUE], None, is_view=True)[0]


def _as_pairs(z: torch.Tensor) -> list[torch.Tensor]:
    return [torch.view_as_real(z.resolve_conj().resolve_neg())]


def _as_complex(pairs: torch.Tensor) -> list[torch.Tensor]:
    return [torch.view_as_complex(pairs).detach()]  # Autograd forbids writes to a result that it knows for a view.
