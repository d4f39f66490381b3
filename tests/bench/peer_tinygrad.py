"""The suite in tinygrad, on its OpenCL back end, replayed by its JIT and with no beam search."""

from tinygrad import Device, Tensor, TinyJit

from timing import batch_time

DEVICE = "CL"


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (v.sqrt() + 1e-8), m, v


def gelu(x):
    return (x.float() * ((x.float() * 0.5**0.5).erf() + 1) * 0.5).cast(x.dtype)


def conv(x, weight, bias, groups):
    planes = x.permute(0, 3, 1, 2).conv2d(weight, bias, groups=groups, padding=1)
    return planes.permute(0, 2, 3, 1)


def preprocess(size):
    def function(frames, mean, deviation):
        small = frames.permute(0, 3, 1, 2).float().interpolate((size, size), mode="linear")
        return ((small / 255 - mean) / deviation).half()

    return function


FUNCTIONS = {
    "fill": lambda x: x.full_like(1.5),
    "chain": lambda a, b, c, d: ((a + b) * c - d).tanh(),
    "bias_gelu": lambda x, bias: gelu(x + bias),
    "adam": adam,
    "add_layernorm": lambda x, r, gain, bias: (x + r).layernorm() * gain + bias,
    "masked_softmax": lambda x, mask: (x * 0.125 + mask).softmax(-1),
    "column_sum": lambda a, b: (a * b).sum(0),
    "transpose_add": lambda a, b: a.T + b,
    "depthwise": lambda x, weight, bias: conv(x, weight, bias, weight.shape[0]).relu6(),
    "matmul_f16": lambda x, weight, bias: gelu(x @ weight.T + bias),
    "matmul_f32": lambda a, b: a @ b,
    "conv_block": lambda x, r, weight, bias: (conv(x, weight, bias, 1) + r).relu(),
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v),
}


def jitted(row):
    size = row.numbers.get(640, 640)
    function = preprocess(size) if row.graph == "preprocess" else FUNCTIONS[row.graph]
    arguments = [Tensor(o.array(), device=DEVICE).realize() for o in row.inputs + row.constants]

    @TinyJit
    def call(*arguments):
        results = function(*arguments)
        results = [r.contiguous() for r in (results if isinstance(results, tuple) else [results])]
        Tensor.realize(*results)
        return results

    for _ in range(3):  # the JIT records on its second call
        results = call(*arguments)
    results = [result.numpy().ravel() for result in results]
    return results, lambda: batch_time(lambda: call(*arguments), Device[DEVICE].synchronize)
