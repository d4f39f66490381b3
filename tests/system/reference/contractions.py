"""Matrix products, convolutions and attention."""

import math
from functools import partial

import numpy as np

from .pointwise import LIBRARY, where
from .reductions import per_channel, softmax
from .values import Value, contracted, epsilon, moved, reshaped, step
from .windows import patches, slides_of, sliding


def matmul(a, b):
    return contracted(np.matmul, a, b, a.shape[-1])


def transposed(x, *order):
    return moved(lambda data: data.transpose(*order), x)


def with_addend(product, addend, terms):
    """The addend may be the first term of the sum as well as the last."""
    if not addend:
        return product
    result = step(np.add, product, addend).as_type(product.dtype)
    if not result.is_float:
        return result
    return result.widened(addend.size * math.sqrt(terms) * epsilon(addend.working().dtype))


def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a = moved(lambda data: data.mT, a) if transA and a.rank > 1 else a
    b = moved(lambda data: data.mT, b) if transB else b
    product = step(np.multiply, matmul(a, b), alpha).as_type(a.dtype)
    return with_addend(product, c and step(np.multiply, c, beta), a.shape[-1])


def filtered(function, x, weights, bias, terms):
    product = contracted(function, x, weights, terms)
    # Whether padding is a zero that an infinite weight multiplies is left open.
    product = product.doubting(not np.isfinite(weights.data).all())
    return with_addend(product, bias and per_channel(bias, x), terms)


def conv(x, weights, bias=None, group=1, kernel_shape=None, **geometry):
    slides = sliding(x, weights.shape[2:], **geometry)
    steps, filters = [s.steps for s in slides], weights.shape[0]
    terms = math.prod(weights.shape[1:])

    def convolve(x, weights):
        columns = np.moveaxis(patches(x, slides), -1, 2)
        columns = columns.reshape(len(x), group, terms, math.prod(steps))
        rows = weights.reshape(group, filters // group, terms)
        return (rows @ columns).reshape(len(x), filters, *steps)

    return filtered(convolve, x, weights, bias, terms)


def conv_transpose(
    x,
    weights,
    bias=None,
    group=1,
    kernel_shape=None,
    auto_pad="NOTSET",
    output_padding=None,
    output_shape=None,
    **geometry,
):
    slides = slides_of(x, weights.shape[2:], **geometry)
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [s.length * s.stride for s in slides]
    for axis, s in enumerate(slides):
        full = (s.length - 1) * s.stride + s.span + (output_padding[axis] if output_padding else 0)
        if output_shape:
            padding = max(full - output_shape[axis], 0)
            s.before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
            s.after = full - output_shape[axis] - s.before
        s.steps, s.length = s.length, full - s.before - s.after  # as the convolution that it undoes
    sizes, (channels, filters) = [s.length for s in slides], weights.shape[:2]
    assert min(sizes) > 0
    targets = patches(np.arange(math.prod(sizes)).reshape(1, 1, *sizes), slides, -1).ravel()

    def scatter(x, weights):
        x = x.reshape(len(x), group, channels // group, math.prod(x.shape[2:]))
        weights = weights.reshape(group, channels // group, filters, math.prod(weights.shape[2:]))
        parts = np.einsum("ngcp,gcft->ptngf", x, weights)
        result = np.zeros((math.prod(sizes) + 1, len(x), group, filters))
        np.add.at(result, targets, parts.reshape(len(targets), *result.shape[1:]))
        return np.moveaxis(result[:-1], 0, -1).reshape(len(x), group * filters, *sizes)

    return filtered(scatter, x, weights, bias, channels // group * math.prod(weights.shape[2:]))


def split_heads(x, heads):
    return transposed(reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)), 0, 2, 1, 3)


def masked(scores, mask):
    if 1 < mask.shape[-1] < scores.shape[-1]:
        rest = np.full((*mask.shape[:-1], scores.shape[-1] - mask.shape[-1]), -np.inf)
        rest = Value.exactly(rest > 0 if mask.dtype == "bool" else rest, mask.dtype)
        mask = moved(lambda *parts: np.concatenate(parts, -1), mask, rest)
    if mask.dtype == "bool":
        mask = where(mask, Value.exactly(0, scores.dtype), Value.exactly(-np.inf, scores.dtype))
    return step(np.add, scores, mask)


def attention(
    q,
    k,
    v,
    mask=None,
    past_key=None,
    past_value=None,
    lengths=None,
    is_causal=0,
    left_window_size=-1,
    right_window_size=-1,
    q_num_heads=None,
    kv_num_heads=None,
    qk_matmul_output_mode=0,
    scale=None,
    softcap=0.0,
    softmax_precision=None,
):
    dtype, packed = q.dtype, q.rank == 3
    if packed:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    if past_key:
        k, v = (
            moved(lambda *p: np.concatenate(p, 2), *p) for p in [(past_key, k), (past_value, v)]
        )
    shared = partial(moved, partial(np.repeat, repeats=q.shape[1] // k.shape[1], axis=1))

    scores = matmul(q, transposed(shared(k), 0, 1, 3, 2))
    scores = step(np.multiply, scores, q.shape[3] ** -0.5 if scale is None else scale, ulps=3)
    stages = [scores.widened(scores.size * 1e-7).settled(dtype)]
    capped = step(lambda s: softcap * np.tanh(s / softcap), stages[0], ulps=LIBRARY)
    stages.append(capped.settled(dtype) if softcap else stages[0])
    bias = Value.exactly(np.zeros(scores.shape), dtype)
    if mask:
        bias = masked(bias, mask).as_type(dtype)
    queries, keys = np.ogrid[: q.shape[2], : k.shape[2]]
    counts = lengths.data.reshape(-1, 1, 1, 1) if lengths else k.shape[2]
    ahead = (
        keys - queries - (past_key.shape[2] if past_key else counts - q.shape[2] if lengths else 0)
    )
    right = 0 if is_causal else right_window_size
    seen = (keys < counts) & ((right < 0) | (ahead <= right))
    seen &= (left_window_size < 0) | (-ahead <= left_window_size)
    bias = where(Value.exactly(seen), bias, Value.exactly(-np.inf, dtype))
    hidden = bias.data == -np.inf
    scores = step(np.add, stages[1], bias) if mask or not seen.all() else stages[1]
    stages.append(scores.doubting(hidden & ~np.isfinite(stages[1].data)).settled(dtype))
    alive = Value.exactly(~hidden.all(-1, keepdims=True))
    weights = where(alive, softmax(stages[2]), Value.exactly(0, dtype)).as_type(dtype)
    weights = weights.widened(weights.size * epsilon(dtype)).doubting(np.isnan(weights.data))
    stages.append(weights.settled(dtype))

    y = matmul(stages[3], shared(v))
    if packed:
        y = reshaped(transposed(y, 0, 2, 1, 3), (len(y.data), y.shape[2], y.shape[1] * y.shape[3]))
    return y.as_type(dtype), k, v, stages[qk_matmul_output_mode].as_type(dtype)


OPERATORS = {
    "MatMul": matmul,
    "Gemm": gemm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Attention": attention,
}
