"""The 4-bit formats: their sizes, their errors and their bytes."""

import numpy as np
import pytest

from fxlower import ops
from fxlower.ops.weight_formats import FORMATS, INT4_64, INT4_128

every_format = pytest.mark.parametrize("form", FORMATS, ids=str)


def decoded(form, blocks):
    depth = blocks.shape[1] // form.block_bytes * form.block
    return ops.run(ops.Int4Matmul(form), np.eye(depth, dtype=np.int8), blocks)[0].T


@pytest.mark.parametrize(("form", "bits"), [(INT4_128, 4.25), (INT4_64, 4.5)], ids=str)
def test_the_size_and_the_error_of_normal_weights(form, bits):
    rows = np.random.default_rng(0).normal(0, 30, (200, 256)).clip(-127, 127).astype(np.float32)
    (blocks,) = ops.run(ops.Compress(form), rows)
    assert 8 * blocks.size == bits * rows.size
    assert np.square(decoded(form, blocks) - rows).mean() < 0.006 * np.square(rows).mean()


@every_format
def test_no_range_of_a_group_wraps_around(form):
    ends = np.array([(low, high) for low in range(-127, 128, 2) for high in range(low, 128, 2)])
    rows = np.tile(np.linspace(*ends.T, 32, axis=1, dtype=np.float32), 4)
    assert np.abs(decoded(form, *ops.run(ops.Compress(form), rows)) - rows).max() <= 16


@pytest.mark.parametrize(
    ("form", "last_bytes", "steps", "lowest"),
    [
        (INT4_64, [2, 100, 16, 8], [2, 16], [-28, -120]),
        (INT4_128, [0, 0x72, 0x7F, 0xF8], [1, 3, 16, 9], [-4, -22, -120, -103]),
    ],
    ids=["int4_64", "int4_128"],
)
def test_the_bytes_mean_what_files_rely_on(form, last_bytes, steps, lowest):
    pairs, codes = np.arange(16) + 16 * np.arange(16)[::-1], np.r_[0:16, 15:-1:-1]
    blocks = np.array([[*np.tile(pairs, form.groups), *last_bytes]], np.uint8)
    np.testing.assert_array_equal(decoded(form, blocks).reshape(-1, 32), np.outer(steps, codes) + np.c_[lowest])
