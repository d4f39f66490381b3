"""Each operator as a user of PyTorch would write it."""

import torch
import torch.nn.functional as F

from sweep.twin import BY_NAME, SHARED, twin_of

TYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


def convolution(*by_rank):
    def convolve(x, weights, bias, strides, dilations, pads, group):
        window = {"stride": strides, "dilation": dilations, "padding": pads[: len(strides)]}
        return by_rank[x.ndim - 3](x, weights, bias, groups=group, **window)

    return convolve


def pad(x, pads, mode):
    mode = {"edge": "replicate"}.get(mode, mode)
    return F.pad(x, [pads[3], pads[7], pads[2], pads[6]], mode)


def resize(x, _region, scales, sizes=None, *, mode, **_):
    size = {"size": sizes[2:]} if sizes else {"scale_factor": scales[2:]}
    return F.interpolate(x, mode=mode if mode == "nearest" else f"bi{mode}", **size)


def attention(q, k, v, mask=None, is_causal=0):
    shares = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, 0, bool(is_causal), enable_gqa=shares)


def attention_by_heads(q, k, v, mask=None, is_causal=0):
    """In f64 all the scores reach memory."""
    results, sharing = [], q.shape[1] // k.shape[1]
    for i in range(q.shape[1]):
        j, own = [i // sharing], None if mask is None else mask[:, [i]]
        results.append(attention(q[:, [i]], k[:, j], v[:, j], own, is_causal))
    return torch.cat(results, 1)


def top(x, k):
    return x.sort(descending=True, stable=True)[0] if k[0] == x.shape[-1] else x.topk(k[0])[0]


def fourier(x, onesided=0):
    y = torch.fft.rfft(x[..., 0]) if onesided else torch.fft.fft(torch.view_as_complex(x))
    return torch.view_as_real(y)


@torch.compiler.disable
def lstm(x, weights, recurrent, bias, hidden_size):
    """The module is kept with its weights, whose gates ONNX has in another order."""
    if not hasattr(weights, "module"):
        weights.module = torch.nn.LSTM(x.shape[2], hidden_size).to(x)
        given = weights[0], recurrent[0], *bias[0].chunk(2)
        for own, gates in zip(weights.module.parameters(), given):
            own.copy_(gates.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1))
    return weights.module(x)[0][:, None]


def reducing(function):
    return lambda x, axes, keepdims=1: function(x, dim=axes, keepdim=bool(keepdims))


TABLE = (
    SHARED
    | {op: getattr(torch, op.lower()) for op in [*BY_NAME, "Erf", "Sigmoid"]}
    | {
        op: getattr(F, op.lower())
        for op in ["Relu", "Gelu", "HardSwish", "Mish", "Softplus", "Elu"]
    }
    | {
        "Cast": lambda x, to: x.to(TYPES[to]),
        "Transpose": lambda x, perm: x.permute(perm),
        "Concat": lambda *parts, axis: torch.cat(parts, axis),
        "Pad": pad,
        "DepthToSpace": lambda x, blocksize, mode: F.pixel_shuffle(x, blocksize),
        "Gather": lambda x, at, axis=0: x.index_select(axis, at) if axis else F.embedding(at, x),
        "GatherElements": lambda x, at, axis: x.gather(axis, at),
        "ScatterElements": lambda x, at, updates, reduction: x.scatter_add(0, at, updates),
        "ScatterND": lambda x, at, updates, reduction: x.index_add(0, at[:, 0], updates),
        "TopK": top,
        "NonZero": lambda x: x.nonzero().T,
        "DFT": fourier,
        "LSTM": lstm,
        "Trilu": lambda x, upper: x.triu() if upper else x.tril(),
        "ReduceSum": reducing(torch.sum),
        "ReduceMean": reducing(torch.mean),
        "ReduceMax": reducing(torch.amax),
        "ReduceL2": reducing(torch.linalg.vector_norm),
        "ReduceLogSumExp": reducing(torch.logsumexp),
        "ArgMax": lambda x, axis: x.argmax(axis, True),
        "ArgMin": lambda x, axis: x.argmin(axis, True),
        "CumSum": torch.cumsum,
        "Softmax": lambda x, axis=-1: x.softmax(axis),
        "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
        "LayerNormalization": lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
        "GroupNormalization": lambda x, *affine, num_groups: F.group_norm(x, num_groups, *affine),
        "BatchNormalization": lambda x, gain, bias, *moments: F.batch_norm(x, *moments, gain, bias),
        "Gemm": lambda x, weights, bias, **_: F.linear(x, weights, bias),
        "Attention": attention,
        "Conv": convolution(F.conv1d, F.conv2d, F.conv3d),
        "ConvTranspose": convolution(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        "MaxPool": lambda x, kernel_shape, strides, pads: F.max_pool2d(
            x, kernel_shape, strides, pads[:2]
        ),
        "AveragePool": lambda x, kernel_shape, strides, pads: F.avg_pool2d(
            x, kernel_shape, strides, pads[:2], count_include_pad=False
        ),
        "Resize": resize,
    }
)
EXACT = TABLE | {
    "Cast": lambda x, to: x.double() if TYPES[to].is_floating_point else x.to(TYPES[to]),
    "Attention": attention_by_heads,
}


def function_of(sketch, table=TABLE):
    """Its outputs are dense, as ours are."""
    twin = twin_of(sketch, table)
    return lambda *arguments: [y.contiguous() for y in twin(*arguments)]


def draw(port, device):
    dtype = TYPES[port.dtype]
    if not dtype.is_floating_point:
        return torch.randint(*port.bounds, port.shape, device=device).to(dtype)
    x = torch.empty(port.shape, dtype=dtype, device=device)
    return x.uniform_(*port.bounds) if port.bounds else x.normal_(0, port.scale)


def arguments_of(sketch, device):
    """Filters have the layout of the pictures, which saves cuDNN a copy."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if sketch.channels_last else {}
    weights = [draw(port, device) for port in sketch.constants]
    return [draw(port, device) for port in sketch.inputs] + [
        w.contiguous(memory_format=formats.get(w.ndim, torch.contiguous_format)) for w in weights
    ]
