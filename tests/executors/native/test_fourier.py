"""The Fourier kernel, on each of its paths, against numpy's transforms in float64."""

import numpy as np
import pytest

from fxlower.executors.native.loader import executable
from fxlower.ir import DType, dims
from fxlower.ops import Fourier
from tests.executors.native.harness import kernels, random, results

LENGTHS = {
    "short": [1, 2, 3, 16, 60, 77, 143, 256],
    "long": [512, 514, 539, 1000, 13**3, 1 << 14],
    "convolved": [17, 34, 127, 131, 1009, 2 * 1009],
}


def every_kind(axis, is_transposed=False):
    def function(*parts):
        real, imag = (x.swap_axes(0, 2) if is_transposed else x for x in parts)
        forward, inverse, of_real, to_real = (
            Fourier(kind, axis, real.shape[axis]) for kind in ("forward", "inverse", "of_real", "to_real")
        )
        half = [x.slice(axis, 0, dims.floor_div(to_real.length, 2) + 1) for x in (real, imag)]
        return (
            real.apply(forward, imag),
            real.apply(inverse, imag),
            real.apply(of_real),
            half[0].apply(to_real, half[1]),
        )

    return function


def by_numpy(real, imag, axis):
    z = real.astype(np.float64) + 1j * imag
    spectra = np.fft.fft(z, axis=axis), np.fft.ifft(z, axis=axis, norm="forward"), np.fft.rfft(z.real, axis=axis)
    return [*(np.stack([x.real, x.imag], -1) for x in spectra), np.fft.irfft(z, z.shape[axis], axis, "forward")]


def assert_accurate(shape, axis, dtype=DType.F32, is_transposed=False, symbolic=True):
    parts = random(2, *shape, dtype=dtype)
    given = [np.ascontiguousarray(x.T if is_transposed else x) for x in parts]
    for found in results(every_kind(axis, is_transposed), given, symbolic):
        for got, want in zip(found, by_numpy(*parts, axis), strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=8 * np.finfo(dtype.numpy).eps * np.abs(want).max())


@pytest.mark.parametrize("kind", LENGTHS)
def test_rows(kind):
    for length in LENGTHS[kind]:
        assert_accurate((19 if length < 1000 else 3, length), 1)


@pytest.mark.parametrize(("axis", "is_transposed"), [(1, False), (2, True), (0, True)])
def test_vectors_run_across_signals_that_lie_apart(axis, is_transposed):
    for length in (30, 37, 600):
        assert_accurate(np.roll((length, 3, 21), axis), axis, is_transposed=is_transposed)


@pytest.mark.parametrize("length", [90, 131, 1200])
def test_float64(length):
    assert_accurate((2, length, 3), 1, DType.F64)


def test_known_sizes():
    assert_accurate((1, 400), 1, symbolic=False)


@pytest.mark.parametrize("length", [24, 37, 600])
def test_a_signal_does_not_reach_its_neighbours(length):
    clean = random(2, 5, length)
    spoilt = np.where(np.arange(5)[:, None] % 2, np.nan, clean)
    for before, after in zip(*(results(every_kind(1), list(x), True) for x in (clean, spoilt)), strict=True):
        for want, got in zip(before, after, strict=True):
            np.testing.assert_array_equal(got[::2], want[::2])


def test_a_window_is_applied_as_the_signals_are_read():
    def function(x, window):
        return (x * window).apply(Fourier("of_real", 1, x.shape[1]))

    assert kernels(function, random(5, 40), random(40)) == ["Fourier"]


def test_threads_share_a_bounded_scratch_memory():
    found = [executable.useful_threads(64, 1, [size, size]) for size in (0, 1 << 20, 1 << 30, 1 << 40)]
    assert found == [64, 64, 3, 1]


def test_signals_that_were_read_in_other_groups():
    x = random(2, 5, 3)
    (got,) = next(results(lambda x: x.swap_axes(0, 2).reshape([2, 5, 3]).apply(Fourier("of_real", 1, 5)), [x]))
    np.testing.assert_allclose(got, by_numpy(x.T.reshape(2, 5, 3), 0, 1)[2], atol=1e-5)
