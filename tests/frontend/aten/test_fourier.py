"""Fourier transforms, of each kind of length."""

import itertools

import pytest
import torch
from torch import fft, nn
from torch.testing import assert_close

from tests.entries import ENTRIES, through
from tests.support import EXECUTORS, Compiled


def assert_as_accurate_as_eager(run, fn, x):
    """An element's error scales with the whole signal, so errors are measured over that."""
    exact = fn(x.to(torch.promote_types(x.dtype, torch.float64)))
    for got, eager, want in zip(run(x), fn(x), exact, strict=True):
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        assert (got - want).norm() <= 3 * (eager - want).norm() + 2 * torch.finfo(x.dtype).eps * want.norm()


def transforms(x):
    z = torch.complex(x, x.flip(-1))
    return torch.view_as_real(fft.rfft(x)), fft.ifft(z, norm="ortho").imag, fft.irfft(z, x.shape[-1])


@pytest.mark.parametrize("length", [1, 2, 15, 131, 400, 2 * 3 * 127, 3**7, 100_003])
def test_fixed_lengths(length, executor):
    assert_as_accurate_as_eager(Compiled(transforms, executor), transforms, torch.randn(2, length))


@pytest.mark.parametrize("length", [90, 131])
def test_float64(length, executor):
    x = torch.randn(2, length, dtype=torch.float64)
    assert_close(Compiled(transforms, executor)(x), transforms(x), rtol=0, atol=1e-13)


def test_one_saved_program_takes_any_length(executor):
    def fn(x):
        return [fft.fft2(x).real]

    run = through("saved", fn, torch.randn(3, 10), executor=executor)
    for shape in ((2, 2), (3, 97), (64, 500), (2, 100_003)):
        assert_as_accurate_as_eager(run, fn, torch.randn(shape))


def test_one_compilation_takes_any_length(executor):
    compiled = Compiled(transforms, executor, dynamic=True)
    for length in (12, 97, 5000):
        assert_as_accurate_as_eager(compiled, transforms, torch.randn(3, length))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("length", [400, 262])
def test_the_first_and_last_frequencies_of_a_real_signal_are_real(length, executor):
    x = torch.randn(50, length)
    assert_close(Compiled(lambda x: fft.rfft(x).angle(), executor)(x)[:, [0, -1]], fft.rfft(x).angle()[:, [0, -1]])


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.rand(80, 201) / 50)

    def forward(self, audio):
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


@torch.no_grad()
@pytest.mark.parametrize(("entry", "executor"), list(zip(ENTRIES, itertools.cycle(reversed(EXECUTORS)))))
def test_a_log_mel_front_end(entry, executor):
    model = LogMel()
    run = through(entry, model, torch.randn(16_000), executor=executor)
    for audio in (torch.randn(16_000), torch.randn(20_011)):
        assert_close(run(audio), model(audio))


@torch.no_grad()
def test_a_lower_precision_leaves_the_transform_exact():
    x = torch.randn(64, 1024)
    assert_as_accurate_as_eager(through("saved", transforms, x, dynamic=False, precision="int8"), transforms, x)


def filtered(audio, gains):
    window = torch.hann_window(64)
    spectrum = torch.stft(audio, 64, 16, window=window, return_complex=True)
    return torch.istft(spectrum * gains[:, None], 64, 16, window=window)


def test_a_saved_program_filters_audio_of_any_length():
    gains = torch.rand(33)
    run = through("saved", filtered, torch.randn(320), gains)
    for audio in (torch.randn(320), torch.randn(1001)):
        assert_close(run(audio, gains), filtered(audio, gains))


def test_gradients_of_a_filter():
    inputs, weights = (torch.randn(2, 320, requires_grad=True), torch.rand(33, requires_grad=True)), torch.randn(2, 320)
    got, want = (torch.autograd.grad(fn(*inputs), inputs, weights) for fn in (Compiled(filtered, "auto"), filtered))
    assert_close(got, want)


@pytest.mark.parametrize(("size", "hop"), [(32, 8), (25, 10), (9, 8), (32, 2)])
def test_overlapping_windows_add_up(size, hop, executor):
    def fn(windows):
        length = (windows.shape[1] - 1) * hop + size + 3
        return torch.ops.aten.unfold_backward(windows, [2, length, 3], 1, size, hop)

    compiled = Compiled(fn, executor)
    for count in (1, 5, 12):
        assert_close(compiled(windows := torch.randn(2, count, 3, size)), fn(windows))
