"""The suite in NumPy, the peer on a CPU. f16 is widened first, which is NumPy's quicker way."""

import numpy as np

from timing import batch_time


def gelu(x):
    """NumPy has no erf; this is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7."""
    size = np.abs(x)
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * size)
    series = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    return np.maximum(x, 0) - 0.5 * size * series * np.exp(-0.5 * x * x)


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (np.sqrt(v) + 1e-8), m, v


def add_layernorm(x, residual, gain, bias):
    centred = x + residual
    centred -= centred.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5) * gain + bias


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def resized(x, axis, size):
    length = x.shape[axis]
    places = np.clip((np.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
    low = np.minimum(places.astype(int), length - 2)
    weight = (places - low).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return x.take(low, axis) * (1 - weight) + x.take(low + 1, axis) * weight


def preprocess(size):
    def function(frames, mean, deviation):
        planes = frames.transpose(0, 3, 1, 2).astype(mean.dtype, order="C")
        return (resized(resized(planes, 2, size), 3, size) / 255 - mean) / deviation

    return function


def taps(x):
    """The nine shifts of a padded picture."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return [(i, j, padded[:, i : i + x.shape[1], j : j + x.shape[2]]) for i, j in np.ndindex(3, 3)]


def depthwise(x, weight, bias):
    return np.clip(sum((shift * weight[:, 0, i, j] for i, j, shift in taps(x)), bias), 0, 6)


def conv_block(x, residual, weight, bias):
    products = (np.tensordot(shift, weight[:, :, i, j], (3, 1)) for i, j, shift in taps(x))
    return np.maximum(sum(products, bias) + residual, 0)


FUNCTIONS = {
    "fill": lambda x: np.full_like(x, 1.5),
    "chain": lambda a, b, c, d: np.tanh((a + b) * c - d),
    "bias_gelu": lambda x, bias: gelu(x + bias),
    "adam": adam,
    "add_layernorm": add_layernorm,
    "masked_softmax": lambda x, mask: softmax(x * 0.125 + mask),
    "column_sum": lambda a, b: (a * b).sum(0),
    "transpose_add": lambda a, b: np.add(a.T, b, order="C"),
    "depthwise": depthwise,
    "matmul_f16": lambda x, weight, bias: gelu(x @ weight.T + bias),
    "matmul_f32": np.matmul,
    "conv_block": conv_block,
    "attention": lambda q, k, v: softmax(q @ k.swapaxes(2, 3) * 0.125) @ v,
}


def run(row, arrays, working_type):
    size = row.numbers.get(640, 640)
    function = preprocess(size) if row.graph == "preprocess" else FUNCTIONS[row.graph]
    results = function(
        *(a if a.dtype == np.uint8 else a.astype(working_type, copy=False) for a in arrays)
    )
    return [array.ravel() for array in (results if isinstance(results, tuple) else [results])]


def arrays_of(row):
    return [operand.array() for operand in row.inputs + row.constants]


class Truth:
    """A row's results in f64."""

    def __init__(self, row):
        self.results = run(row, arrays_of(row), np.float64)

    def compare(self, output, start, piece):
        """The squared error, the squared size and the worst error of a run of one output."""
        truth = self.results[output][start : start + len(piece)]
        error = piece - truth
        worst = (np.abs(error) / (np.abs(truth) + np.abs(truth).mean())).max()
        return float(error @ error), float(truth @ truth), float(worst)


def plain(row):
    arrays = arrays_of(row)
    stored = np.float32 if arrays[0].dtype == np.float32 else np.float16

    def call():
        return [result.astype(stored, copy=False) for result in run(row, arrays, np.float32)]

    return call(), lambda: batch_time(call)
