"""Short pieces of ordinary NumPy, one to a line. The last statement of each is its result.

x and y are f32 matrices, v is a row and w a longer f64 vector; i is i32 and u is u8, in x's shape;
k holds indices of x's rows, and t is a Python float.
"""

import ast
import math

import numpy as np

VIEWS = """
x[0]
x[-1, -2]
x[1:, ::2]
x[::-1, 3:0:-2]
x[..., None, 1]
x[5:100], x[-100:2], x[3:1]
x[: len(x) // 2], x[len(x) // 2 :]
x.T, x.transpose(1, 0), x.mT, np.swapaxes(x, 0, 1)
x.reshape(-1), x.reshape(x.shape[1], -1), x.ravel(), x.flatten()
x.T.reshape(-1), x.T.ravel(), x.reshape(-1, order="F")
np.moveaxis(x[None], 0, -1), np.expand_dims(x, 1), np.squeeze(x[:, None], 1)
np.flip(x), np.fliplr(x), np.rot90(x)
np.broadcast_to(v, x.shape), np.atleast_3d(x)
np.split(x, [1, 3]), np.array_split(w, 3), np.unstack(x[:2])
np.lib.stride_tricks.sliding_window_view(w, 4)[::3]
np.lib.stride_tricks.sliding_window_view(x, (2, 3)).mean((-1, -2))
np.lib.stride_tricks.as_strided(w, (len(w) // 2 - 1, 3), (2 * w.strides[0], 8))
x.diagonal(1), np.trace(x), np.diag(v), np.diag(v, -1), np.diag(x, -1)
x, np.asarray(x), np.array(x), x.astype("f4", copy=False), x.copy()
a, b = x[:2]; a * b
x.shape, x.ndim, x.size, len(x), x.dtype, x.nbytes
"""

INDEXING = """
x[k], x[:, k % 2], x[k, k % 3], x[k[:, None], [0, 2]]
x[[0, -1]], x[None, k, ..., 1], x[None][0, :, k % 2]
x[x > 0], x[x[:, 0] > 0], x[:, v > 0], x[True]
x[i > 0].mean() + x[i > 0].size
np.nonzero(x > 0), np.argwhere(i > 3), np.flatnonzero(u & 1), np.where(v > 0)
np.take(x, k), x.take(k, 0), np.take(v, i, mode="wrap"), np.take(v, i, mode="clip")
np.take_along_axis(x, np.argsort(y, 1), 1)
x[np.arange(len(x)), x.argmax(1)]
np.arange(256, dtype="u1")[::-1][u], TABLE[u]
np.unravel_index(x.argmax(), x.shape)
w[: k[0]], np.compress(v > 0, x, 1), np.extract(x > 0, y)
np.choose(u % 3, [x, y, 2]), np.select([x > 1, x < 0], [x, y], 7)
x[np.ix_(k, k % 2)]
"""

WRITING = """
x += y; x
z = x; z *= 2; x
x[0] = 1; x[1:, 1] = y[:-1, 0]; x[-1, -1] += 3
x[::2, ::-2] = y[::2, ::2]
x[1:] = x[:-1]
x[1:] += x[:-1]
row = x[1]; x += 1; row * 2
row = x[1].copy(); x += 1; row
x.T[0] = 5; x.reshape(-1)[::3] = 0
s = x[0, 0]; x[0, 0] = 9; s += 1; s
x[x < 0] = 0
x[x < 0] *= -2
x[i > 0] = y[i > 0]
x[:, v > 0] = 3; x[x[:, 0] > 0] = v
x[k] = 1; x[k, 0] += 2
u += 200; u //= 3; i[...] = x * 10
np.add(x, y, out=x); np.sqrt(x, out=y, where=x > 0)
np.multiply(x, 2, x); x.sum(0, out=v); np.clip(y, 0, 1, out=y)
np.add.at(x, k, 1); np.maximum.at(v, k % 2, w[: len(k)].astype("f4")); np.subtract.at(i, (k, 0), 2)
z = np.zeros(x.shape); z[1:-1] = x[1:-1]; z
z = np.zeros((3, 2), "f4"); row = z[1]; row += x[0, :2]; z[0] = 1; z, row
z = np.empty_like(x); z[:] = y; z.fill(t); z
z = np.ones(4); z[0] = 5; z *= 2; z + w[:4]
z = np.linspace(0, 1, 4); z += w[:4]; z
z = x * 2; view = z[1:]; view += 1; z, view
x.sort(); np.copyto(y, v, where=x > 0); np.fill_diagonal(i, 7)
np.putmask(x, x > 0, y); np.put(y, k, 1)
np.put_along_axis(x, x.argmax(1)[:, None], 0, 1)
z = x + 1j * y; z.real += 1; z[0] = 2j; z
"""

TYPES = """
u / 255.0, u / 255, u // 7, u * 2, u + 1.5, -u, u - 200, u * t
u.sum(), u.mean(), u.prod(0), u.cumsum(), u.max(), u.std(), (u > 9).sum(), (u > 9).mean()
i / 2, i // -3, i % -3, i**2, i << 3, i >> 1, abs(i), ~i, divmod(i, 4)
x + i, x + u, x + w[0], i + u, x * np.float64(2), x * np.float32(t), x + True
x.astype("i8"), x.astype(int), (x * 200).astype("u1"), i.astype("?"), x.astype("f2")
u > 300, u == -1, i < 2**40, 300 > u, k.astype("u8") > -k
h = x.astype("f2"); h * 1000 * 100 / 1000, (h + 2048) - 2048, h.mean(), h @ h.T
np.sqrt(u), np.exp(i), np.sin(x > 0), (x > 0) + (y > 0), (x > 0) ** 2
x * t, x * (t / 3 + 1), x * math.sqrt(t), x * np.exp(-t), x / len(x), x * max(t, 0.1)
x * 2 if t > 0.4 else x * 3
t * 2, np.float32(t) * x, np.uint8(abs(x) * 9), np.float64(x.max()), int(t * 10) + i
isinstance(x, np.ndarray), np.isscalar(t), np.isscalar(x.sum()), np.iscomplexobj(x), np.ndim(x)
np.where(x > 0, x, 0), np.where(i, u, 200), np.where(x > 0, 1, 0.5), np.where(x > 0, t, y)
np.clip(x, -1, 1), u.clip(10, 300), np.clip(i, 0.5, None), x.clip(max=y)
np.round(x, 1), x.round(), np.round(i * 7, -1), np.floor(i), np.fix(x)
np.array([x.min(), 1, t]), np.full(x.shape, t), np.full_like(u, 3), np.result_type(x, t)
z = x + 1j * y; z * z, z / (z + 2), abs(z), np.angle(z), z.conj().T, np.exp(z), np.sqrt(z), z**3
z = x + 1j * y; z.sum(0), z.mean(), z @ z.T, z.var(), np.linalg.norm(z), z == 1, z[k]
"""

FUNCTIONS = """
x.sum(0), x.mean(1, keepdims=True), x.max((0, 1)), np.min(x, initial=-9), np.ptp(x, 0)
x.var(), x.std(0, ddof=1), np.average(x, 1, v * v), np.sum(x, where=x > 0), x.mean(where=x > 0)
x.argmax(), x.argmin(0), np.argmax(x > 0, 1, keepdims=True), (x > 0).any(0), np.all(i)
np.count_nonzero(x > 0), np.add.reduce(x), np.logaddexp.reduce(x, 1), np.multiply.outer(v, w)
x.cumsum(1), np.maximum.accumulate(w), np.cumulative_sum(v, include_initial=True)
np.cumprod(x, 0)
z = np.where(x > 1, np.nan, x); np.nansum(z), np.nanmean(z, 0), np.nanmax(z), np.nan_to_num(z)
z = np.where(x > 1, np.nan, x); np.nanstd(z), np.nanmin(z, 1), np.sort(z), np.median(z, 0)
np.stack([x, y], -1), np.concatenate([x, i]), np.hstack([v, 1])
np.vstack([x, v]), np.dstack([x, y])
np.column_stack([v, v]), np.append(v, 3), np.tile(v, (2, 2)), np.block([[x, y], [y, x]])
np.repeat(x, 2, 0), np.repeat(v[:2], [1, 3]), np.repeat(k, k), np.kron(x, y[:2, :2])
np.pad(x, 1), np.pad(x, ((0, 2), (1, 0)), "edge"), np.pad(v, 9, "reflect"), np.pad(x, 2, "wrap")
np.pad(v, 9, "symmetric"), np.pad(x, (1, 2), constant_values=(t, 7)), np.pad(v, 2, "mean")
np.roll(x, 1, 0), np.roll(x, -2), np.roll(x, (1, -17), (0, 1))
np.diff(x), np.diff(w, 2), np.diff(u, axis=0, prepend=0), np.gradient(x), np.trapezoid(w)
np.sort(x), np.sort(u, None), np.argsort(i, 0, kind="stable"), np.argsort(-w)[:3]
np.median(x), np.median(i, 1), np.percentile(w, [10, 75]), np.quantile(x, 0.3, 0)
np.sort(np.partition(w, 3)[:3]), np.sort(np.argpartition(w, 3)[:3])
np.searchsorted(np.sort(w), x), np.digitize(x, [-1, 0, 1]), np.interp(x, [-1, 0, 2], w[:3])
np.bincount(k), np.bincount(u.ravel(), x.ravel(), 256), np.bincount(k, minlength=2)
np.histogram(x, 5, (-1, 1)), np.histogram(w), np.histogram(x, [-1, 0, 0.5], weights=y)
np.unique(i), np.unique(k, return_index=True, return_inverse=True, return_counts=True)
np.isin(i, k)
x @ y.T, x @ v, v @ v, x.dot(v), np.inner(x, y), np.outer(v, w), i @ i.T, np.vecdot(x, y)
np.tensordot(x, y, ([0], [0])), np.cross(x[:, :3], y[:, :3]), np.cov(x), np.corrcoef(x)
np.einsum("ij,kj->ik", x, y), np.einsum("ij,ij", x, y), np.einsum("...j,j,...k", x, v, y)
np.einsum("ii->i", x[:3, :3] + 0), np.einsum("ij->", i)
np.einsum("ij->ji", x), np.einsum("i,j", v, w)
np.linalg.norm(x), np.linalg.norm(x, axis=1), np.linalg.norm(v, 1), np.linalg.norm(v, np.inf)
np.convolve(w, v), np.convolve(w, v, "same"), np.correlate(v, w, "full"), np.polyval([1, 2, 3], x)
np.fft.fft(x), np.fft.rfft(w), np.fft.ifft(x, axis=0, norm="ortho"), np.fft.rfft(x, 8)
np.fft.irfft(np.fft.rfft(w) * 2), np.fft.fftshift(np.fft.fft2(x)), np.fft.irfft2(np.fft.rfft2(x))
np.fft.rfftfreq(len(w), t), np.fft.fftfreq(len(w)), np.hanning(len(w)) * w
np.arange(len(w)), np.arange(1, len(w), 3), np.arange(0, 2, t), np.linspace(0, t, len(w))
np.eye(len(x)), np.identity(len(v)), np.meshgrid(v, w), np.indices(x.shape)
np.triu(x), np.tril(x, -1)
np.isclose(x, y, atol=1), np.sinc(x), np.r_[v, 0, v], np.c_[v, v]
np.allclose(x, y), np.array_equal(x, x)
np.insert(v, 1, 5), np.delete(v, 1), np.resize(v, 9), np.vander(v, 3), np.unwrap(w * 3)
np.nanmedian(x), np.nanargmax(x), np.nancumsum(x), np.linalg.matrix_power(x[:3, :3], 3)
np.histogram2d(x.ravel(), y.ravel(), 3), np.lexsort([u[0], i[0] // 5]), np.union1d(k, [9])
np.maximum.reduce([x, y, x * y]), np.bitwise_xor.reduce(u), np.bitwise_and.reduce(i, (0, 1))
np.argsort(x)[:, :2], np.sort(x, 0)[:1], np.argsort(w)[::-1][:3], np.sort(u)[:, :0]
np.mgrid[: len(x), :3] + k[0], np.apply_along_axis(lambda row: row * 2, 1, x), round(x.sum(), 2)
np.sin(x * (1 + 1j)), np.cos(x + 1j), np.sinh(x + 1j), np.cosh(x + 1j), np.exp([t, x[0, 0]])
sum(row * n for n, row in enumerate(x))
{"a": x + 1, "b": [v.sum(), (None, "text")]}
"""

MISTAKES = """
x + w
x[100]
x[k + 100]
x[0, 0, 0]
x[v]
x[w > 0]
x.reshape(7, -1, 11)
x.sum(2)
x[:0].max()
x @ x[:2]
u + 300
u += 1.5
i /= 2
v += x
x[0] = w
-(x > 0)
x & y
i ** (i - 3)
np.bincount(k - 9)
np.concatenate([x, v])
np.broadcast_to(v, x.shape)[0] = 1
"""

TABLE = np.arange(256, dtype=np.float32) ** 2


def lines(*texts):
    return [line for text in texts for line in text.strip().splitlines()]


def function_of(line):
    *statements, last = ast.parse(line).body
    ending = ("return " if isinstance(last, ast.Expr) else "") + ast.unparse(last)
    body = "; ".join([*map(ast.unparse, statements), ending])
    names = {"np": np, "math": math, "TABLE": TABLE, "__name__": __name__}
    exec(f"def idiom(x, y, v, w, i, u, k, t): {body}", names)
    return names["idiom"]


def arguments(seed, rows, columns):
    random = np.random.default_rng(seed)
    x, y = (random.standard_normal((rows, columns), np.float32) for _ in "xy")
    v, w = random.standard_normal(columns, np.float32), random.standard_normal(2 * columns + 3)
    i, u = random.integers(-9, 10, x.shape, np.int32), random.integers(0, 256, x.shape, np.uint8)
    return x, y, v, w, i, u, random.integers(0, rows, rows + 1), random.uniform(0.2, 0.7)
