"""Caches that can be exported. transformers' own count their tokens in Python, which export would bake in.

Here the position is an argument of each call. Going back is then passing a smaller one, and attention reads just the
rows up to it.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import cache_utils

import fxlower
from fxlower.tasks.conversion.recipe import ConversionError

EXAMPLE_CAPACITY = 160
_KINDS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_RECURRENT = "conv_states", "recurrent_states", "compression_tails"


class _Rows(NamedTuple):
    """Keys or values, as [1, heads, capacity, features]. Those in int8 have a scale for each row."""

    stored: torch.Tensor
    scales: torch.Tensor | None

    def write(self, position: int, new: torch.Tensor) -> None:
        places = torch.arange(new.shape[2]) + position
        if self.scales is not None:
            scales = new.abs().amax(3, keepdim=True).clamp(min=torch.finfo().eps) / torch.iinfo(self.stored.dtype).max
            self.scales.index_copy_(2, places, scales)
            new = (new / scales).round()
        self.stored.index_copy_(2, places, new.to(self.stored.dtype))

    def read(self, first: int, length: int) -> torch.Tensor:
        rows = self.stored.narrow(2, first, length).float()
        return rows if self.scales is None else rows * self.scales.narrow(2, first, length)


class _AtPosition:
    """Mixed into a layer of transformers' cache, whose keys and values then have room for all positions."""

    rows: list[_Rows]
    compressed_states: dict[str, torch.Tensor]
    compression_tails: dict[str, torch.Tensor]
    position: int

    @property
    def _first(self) -> int:
        """The first row that the next token can see."""
        window = getattr(self, "sliding_window", None)
        return 0 if window is None else torch.sym_max(self.position - window + 1, 0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        length, first = self.get_mask_sizes(keys.shape[2])
        for rows, new in zip(self.rows, (keys, values), strict=True):
            rows.write(self.position, new)
        return tuple(rows.read(first, length) for rows in self.rows)

    def update_compressed_states(
        self, states: torch.Tensor, mask: Any, count: int, group: int, name: str, tail: torch.Tensor | None, groups: Any
    ) -> torch.Tensor:
        """Sparse attention keeps a row for each group of tokens, by which it chooses the keys.

        The tail has the last group's tokens so far. The model hides the spare rows, as it does in a static cache.
        """
        if tail is not None:
            self.compression_tails[name].copy_(tail)
        rows, end = self.compressed_states[name], self.position + count
        rows.index_copy_(1, torch.arange(states.shape[1]) + self.position // group, states.to(rows.dtype))
        return rows.narrow(1, 0, end if group == 1 else end // group + 2).to(states.dtype)

    def get_mask_sizes(self, count: int) -> tuple[int, int]:
        return self.position + count - self._first, self._first

    def get_seq_length(self) -> int:
        return self.position


class _Layer(nn.Module):
    """The buffers for one layer, shaped like those in a cache that the model has just used."""

    def __init__(self, used: Any, dtype: torch.dtype, size: str, capacity: int) -> None:
        super().__init__()
        if type(used) not in _KINDS:
            raise ConversionError(f"its cache has a layer of a kind that is not supported, {type(used).__name__}")
        self.used: Any = copy.copy(used)
        self.attended = [name for name in ("keys", "values") if getattr(used, name, None) is not None]
        for name in self.attended:
            batch, heads, _, features = getattr(used, name).shape
            zeros = fxlower.resizable(torch.zeros(batch, heads, capacity, features, dtype=dtype), **{size: 2})
            scales = fxlower.resizable(torch.zeros(batch, heads, capacity, 1), **{size: 2})
            self.register_buffer(name, zeros)
            self.register_buffer(f"{name}_scales", None if dtype.is_floating_point else scales)
            setattr(self.used, name, None)
        self.compressed = list(getattr(used, "compressed_states", ()))
        for name in self.compressed:
            shape = 1, capacity, *used.compressed_states[name].shape[2:]
            zeros = torch.zeros(shape, dtype=torch.promote_types(dtype, torch.float16))
            self.register_buffer(name, fxlower.resizable(zeros, **{size: 1}))
        self.recurrent = [
            (kind, at) for kind in _RECURRENT for at, x in getattr(used, kind, {}).items() if x is not None
        ]
        for kind, at in self.recurrent:  # Zeros serve as the state before the first token.
            self.register_buffer(f"{kind}{at}", torch.zeros(getattr(used, kind)[at].shape))

    def at(self, position: int) -> Any:
        """The layer as transformers wants it."""
        layer: Any = object.__new__(type("Layer", (_AtPosition, type(self.used)), {}))
        vars(layer).update(vars(self.used), position=position, cumulative_length_linear=torch.full((), position))
        vars(layer).update({name: getattr(self, name) for name in self.attended})
        layer.rows = [_Rows(getattr(self, name), getattr(self, f"{name}_scales")) for name in self.attended]
        layer.compressed_states = {name: getattr(self, name) for name in self.compressed}
        for kind in dict(self.recurrent):
            setattr(layer, kind, {at: getattr(self, f"{kind}{at}", None) for at in getattr(self.used, kind)})
        return layer


class Cache(nn.Module):
    def __init__(self, used: Any, dtype: torch.dtype, size: str = "capacity", capacity: int = EXAMPLE_CAPACITY) -> None:
        """`used` is what the model returned for a few tokens. Keys and values are held in the `dtype`."""
        super().__init__()
        if type(used) is not cache_utils.DynamicCache:
            raise ConversionError(
                f"it keeps its state in a {type(used).__name__}, and not in transformers' usual cache"
            )
        self.layers: Any = nn.ModuleList(_Layer(each, dtype, size, capacity) for each in used.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(each.recurrent for each in self.layers)

    @property
    def window(self) -> int:
        """The longest that any layer's attention is limited to, or 0."""
        return max(getattr(each.used, "sliding_window", 0) for each in self.layers)

    def at(self, position: int) -> Any:
        """A cache for transformers, which has read that many tokens."""
        cache = cache_utils.DynamicCache()
        cache.layers, cache.layer_class_to_replicate = [each.at(position) for each in self.layers], None
        return cache
