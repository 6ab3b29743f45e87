"""Which memory a strided tensor covers."""

from collections.abc import Sequence

import numpy as np
import torch

from fxlower.frontend import torch_private
from fxlower.runtime.arrays import extent


def bytes_spanned(x: torch.Tensor) -> int:
    return x.nbytes if x.is_contiguous() else x.itemsize * extent(x.shape, x.stride())


def overlapping_pair(tensors: Sequence[torch.Tensor], written: list[int]) -> tuple[int, int] | None:
    """One of the `written` tensors, and another whose range of addresses meets its own."""
    starts = np.fromiter(map(torch_private.address_of, tensors), np.int64, len(tensors))
    stops = starts + np.fromiter(map(bytes_spanned, tensors), np.int64, len(tensors))
    meets = np.maximum(starts[written, None], starts) < np.minimum(stops[written, None], stops)
    meets[range(len(written)), written] = False
    if not meets.any():
        return None
    first, second = np.argwhere(meets)[0]
    return written[first], int(second)
