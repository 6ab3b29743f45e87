"""Philox4x32-10, the counter-based generator of Salmon and others (SC 2011), in integer core ops."""

from fxlower.ops.tensor import Tensor

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 0xFFFFFFFF


def philox(key: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The 128 random bits for a 64-bit key and the two halves of a 128-bit counter, with the low half first.

    All are i64, and broadcast. Each word has an i64 of its own on the way, so that one product gives both its halves.
    """
    keys, (a, b), (c, d) = _words(key), _words(low), _words(high)
    for _ in range(_ROUNDS):
        (left_low, left_high), (right_low, right_high) = _words(a * _MULTIPLIERS[0]), _words(c * _MULTIPLIERS[1])
        a, b, c, d = right_high ^ b ^ keys[0], right_low, left_high ^ d ^ keys[1], left_low
        keys = [(each + step) & _WORD for each, step in zip(keys, _KEY_STEPS, strict=True)]
    return a | b.map("shift_left", 32), c | d.map("shift_left", 32)


def _words(x: Tensor) -> list[Tensor]:
    return [x & _WORD, x.map("shift_right", 32) & _WORD]
