"""The definition of `topk`."""

import numpy as np

from fxlower.runtime.dtypes import Array, DType

_PLACE_BITS = 32
_PLACE_MASK = 2**_PLACE_BITS - 1


def top_indices(x: Array, axis: int, count: int, largest: bool) -> Array:
    """The indices of the first elements in a stable sort, where NaN is the largest."""
    first = (slice(None),) * axis + (slice(count),)
    ranks = _ranks(x)
    ranks = ~ranks if largest else ranks
    if ranks.itemsize > 4 or not 0 < x.shape[axis] <= _PLACE_MASK:
        return np.asarray(ranks.argsort(axis, "stable")[first])
    # With its place in its low bits no key ties, so numpy's unstable and much faster selection will do.
    keys = ranks.astype(np.int64) << _PLACE_BITS
    keys |= np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    if 0 < count < x.shape[axis] // 2:
        keys.partition(count - 1, axis)
        keys = keys[first]
    keys.sort(axis)
    return np.asarray(keys[first] & _PLACE_MASK)


def _ranks(x: Array) -> Array:
    """Integers in the elements' order: the zeros are equal, and so are the NaNs, which come last."""
    if not DType.of(x).is_float:
        return x
    bits: Array = (x + x.dtype.type(0)).view(f"i{x.itemsize}")
    highest = np.iinfo(bits.dtype).max
    bits ^= (bits >> (8 * x.itemsize - 1)) & highest
    bits[np.isnan(x)] = highest
    return bits
