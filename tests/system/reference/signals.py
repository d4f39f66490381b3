"""Fourier transforms, windows and mel filters."""

import numpy as np

from .values import Value, epsilon, moved, step, working_type


def dft(x, length=None, axis=None, inverse=0, onesided=0):
    axis = (axis.data.item() if axis else -2) % x.rank
    given = x.shape[axis]
    n = length.data.item() if length else 2 * (given - 1) if inverse and onesided else given
    z = x.data[..., 0] + (1j * x.data[..., 1] if x.shape[-1] == 2 else 0)
    if inverse and onesided:
        data = np.fft.irfft(z, n, axis)[..., None]
    else:
        z = (np.fft.ifft if inverse else np.fft.fft)(z, n, axis)
        data = np.stack([z.real, z.imag], -1).take(range(n // 2 + 1 if onesided else n), axis)

    def total(part):
        return part.sum((axis, -1), keepdims=True) * (2 / n if inverse else 1)

    radius = total(x.radius + x.size * epsilon(working_type(x.dtype)) * (4 + np.log2(n)))
    unknown = total(x.unknown | ~np.isfinite(x.data)) > 0
    return Value.around(x.dtype, data, radius, np.broadcast_to(unknown, data.shape))


def stft(x, hop, window=None, length=None, onesided=1):
    n = length.data.item() if length else window.shape[0] if window else x.shape[1]
    places = np.arange(0, x.shape[1] - n + 1, hop.data.item())[:, None] + np.arange(n)
    frames = moved(lambda data: np.atleast_3d(data)[:, places], x)
    if window:
        frames = step(np.multiply, frames, moved(lambda data: data[:, None], window))
    return dft(frames.as_type(x.dtype), onesided=onesided)


def cosines(weights, size, output_datatype="f32", periodic=1):
    angles = 2 * np.pi * np.arange(size.data.item()) / np.float64(size.data.item() - 1 + periodic)
    data = sum(weight * np.cos(i * angles) for i, weight in enumerate(weights))
    return Value.exactly(data, output_datatype).widened(8 * epsilon(working_type(output_datatype)))


def hamming(size, alpha=0.54, beta=0.46, **options):
    return cosines([alpha, -beta], size, **options).widened(1e-7)


def mel_weights(*operands, output_datatype="f32"):
    bands, length, rate, low, high = (operand.data.item() for operand in operands)
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners, bins = (length + 1) * 700 * np.expm1(mels) // rate, np.arange(length // 2 + 1)
    weights = np.zeros((len(bins), bands))
    for band in range(bands):
        left, top, right = corners[band : band + 3]
        weights[:, band] = np.interp(
            bins, [min(left, top - 1), top, max(right, top + 1)], [0, 1, 0]
        )
    return Value.exactly(weights, output_datatype).widened(1e-15)


OPERATORS = {
    "DFT": dft,
    "STFT": stft,
    "HannWindow": lambda size, **options: cosines([0.5, -0.5], size, **options),
    "HammingWindow": hamming,
    "BlackmanWindow": lambda size, **options: cosines([0.42, -0.5, 0.08], size, **options),
    "MelWeightMatrix": mel_weights,
}
