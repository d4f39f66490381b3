"""Eight whole programs in plain NumPy, with arguments at any scale, for tests and benchmark."""

import runpy

import numpy as np

import harness


def example(file, name):
    return runpy.run_path(str(harness.ROOT / "examples" / file))[name].__wrapped__


def image_pipeline(photo, gamma):
    """Grey, blurred, its edges found, and those laid over the photo."""
    colour = (photo.astype(np.float32) / 255) ** gamma
    grey = 0.299 * colour[..., 0] + 0.587 * colour[..., 1] + 0.114 * colour[..., 2]
    p = np.pad(grey, 2, mode="edge")
    p = (p[:-2] + 2 * p[1:-1] + p[2:]) / 4
    p = (p[:, :-2] + 2 * p[:, 1:-1] + p[:, 2:]) / 4
    edges = np.hypot(p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1])
    colour *= 1 - np.clip(4 * edges, 0, 1)[..., None]
    return np.round(np.sqrt(colour) * 255).astype(np.uint8)


def n_body(positions, velocities, masses, dt):
    apart = positions[None, :, :] - positions[:, None, :]
    squared = np.sum(apart**2, axis=-1) + 0.01
    pull = masses / (squared * np.sqrt(squared))
    velocities = velocities + dt * np.sum(apart * pull[:, :, None], axis=1)
    return positions + dt * velocities, velocities


def option_price(normals, spot, strike, rate, volatility):
    """An Asian call over a year, and the standard error."""
    paths, steps = normals.shape
    dt = 1 / steps
    returns = (rate - volatility**2 / 2) * dt + volatility * dt**0.5 * normals
    prices = spot * np.exp(np.cumsum(returns, axis=1))
    payoffs = np.maximum(prices.mean(axis=1) - strike, 0) * np.exp(-rate)
    return payoffs.mean(), payoffs.std() / np.sqrt(paths)


def spectrogram(signal, size=512, hop=128):
    frames = np.lib.stride_tricks.sliding_window_view(signal, size)[::hop]
    spectra = np.fft.rfft(frames * np.hanning(size).astype(np.float32))
    return 10 * np.log10(np.abs(spectra) ** 2 + 1e-2)


def group_sums(amounts, groups, count):
    histogram, _ = np.histogram(amounts, bins=64, range=(-4, 4))
    sums = np.bincount(groups, weights=amounts, minlength=count)
    sizes = np.bincount(groups, minlength=count)
    return histogram, sums, sums / np.maximum(sizes, 1)


def nearest_neighbours(queries, points, k):
    squared = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    nearest = np.argsort(squared, axis=1, kind="stable")[:, :k]
    return nearest, np.sqrt(np.take_along_axis(squared, nearest, axis=1))


def programs(scale):
    """Each name gives a function, and a maker of its arguments. The work grows with `scale`."""
    random, side = np.random.default_rng(0), scale**0.5

    def normal(*shape):
        return random.standard_normal([int(size) for size in shape], np.float32)

    def whole(high, *shape, dtype=np.float32):  # distances between these are exact
        return random.integers(0, high, [int(size) for size in shape]).astype(dtype)

    return {
        "image": (
            image_pipeline,
            lambda: (whole(256, 1080 * side, 1920 * side, 3, dtype="u1"), 2.2),
        ),
        "heat": (example("heat.py", "diffuse"), lambda: (normal(1024 * side, 1024 * side), 0.2)),
        "n-body": (n_body, lambda: (*normal(2, 1024 * side, 3), normal(1024 * side) ** 2, 0.01)),
        "k-means": (
            example("k_means.py", "improve"),
            lambda: (whole(99, 100_000 * scale, 8), whole(99, 16, 8)),
        ),
        "pricing": (option_price, lambda: (normal(50_000 * scale, 64), 100.0, 95.0, 0.03, 0.2)),
        "spectrogram": (spectrogram, lambda: (normal(2**20 * scale),)),
        "groups": (
            group_sums,
            lambda: (normal(2**21 * scale), whole(1000, 2**21 * scale, dtype="i4"), 1000),
        ),
        "neighbours": (
            nearest_neighbours,
            lambda: (whole(99, 256 * side, 32), whole(99, 8192 * side, 32), 8),
        ),
    }


def assert_agree(actual, expected):
    """A level of a picture may round the other way."""
    actual, expected = (each if isinstance(each, tuple) else (each,) for each in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        error = {"u": 1, "i": 0, "f": 1e-4 * np.abs(theirs).max()}[theirs.dtype.kind]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(np.asarray(ours, float), theirs, rtol=0, atol=error)
