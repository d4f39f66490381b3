"""The suite in PyTorch, eager and compiled. The same functions in f64 judge every result."""

import torch
import torch._inductor.config
import torch.nn.functional as F

from timing import batch_time

# Compilations are warmed side by side, where Inductor's own timings of its kernels would be noise.
# Not keeping its choices makes it choose again on the quiet device.
torch._inductor.config.autotune_local_cache = False

MODES = {"compiled": None, "autotuned": "max-autotune-no-cudagraphs"}


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (v.sqrt() + 1e-8), m, v


def planes(pixels):
    return pixels.permute(0, 3, 1, 2)


def pixels(planes):
    return planes.permute(0, 2, 3, 1)


def preprocess(size):
    def function(frames, mean, deviation):
        small = F.interpolate(planes(frames).to(mean.dtype), size=size, mode="bilinear")
        normal = (small / 255 - mean) / deviation
        return (normal if mean.dtype == torch.float64 else normal.half()).contiguous()

    return function


FUNCTIONS = {
    "fill": lambda x: torch.full_like(x, 1.5),
    "chain": lambda a, b, c, d: torch.tanh((a + b) * c - d),
    "bias_gelu": lambda x, bias: F.gelu(x + bias),
    "adam": adam,
    "add_layernorm": lambda x, r, gain, bias: F.layer_norm(x + r, gain.shape, gain, bias),
    "masked_softmax": lambda x, mask: (x * 0.125 + mask).softmax(-1),
    "column_sum": lambda a, b: (a * b).sum(0),
    "transpose_add": lambda a, b: (a.t() + b).contiguous(),
    "depthwise": lambda x, w, b: pixels(F.relu6(F.conv2d(planes(x), w, b, 1, 1, 1, w.shape[0]))),
    "matmul_f16": lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
    "matmul_f32": lambda a, b: a @ b,
    "conv_block": lambda x, r, w, b: pixels(F.relu(F.conv2d(planes(x), w, b, 1, 1) + planes(r))),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
}


def function_of(row):
    if row.graph == "preprocess":
        return preprocess((row.numbers.get(640, 640),) * 2)
    return FUNCTIONS[row.graph]


def arguments_of(row):
    arguments = []
    for operand in row.inputs + row.constants:
        block = torch.from_numpy(operand.block).cuda()
        tensor = block.repeat(-(-operand.count // len(block)))[: operand.count].clone()
        tensor = tensor.view(operand.shape)
        if operand.name == "weight" and tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        arguments.append(tensor)
    return arguments


def flat(results):
    return [tensor.flatten() for tensor in (results if isinstance(results, tuple) else [results])]


def time(call):
    return batch_time(call, torch.cuda.synchronize)


class Truth:
    """A row's results in f64, kept on the device."""

    def __init__(self, row):
        torch.cuda.empty_cache()
        arguments = [a.double() if a.is_floating_point() else a for a in arguments_of(row)]
        self.results = flat(function_of(row)(*arguments))

    def compare(self, output, start, piece):
        """The squared error, the squared size and the worst error of a run of one output."""
        truth = self.results[output][start : start + len(piece)]
        error = torch.as_tensor(piece).cuda().double() - truth
        worst = (error.abs() / (truth.abs() + truth.abs().mean())).max()
        return error.square().sum().item(), truth.square().sum().item(), worst.item()


def eager(row):
    function, arguments = function_of(row), arguments_of(row)
    return flat(function(*arguments)), lambda: time(lambda: function(*arguments))


def compiled(name, row):
    torch._dynamo.reset()
    function = torch.compile(function_of(row), dynamic=False, mode=MODES[name])
    arguments = arguments_of(row)
    return flat(function(*arguments)), lambda: time(lambda: function(*arguments))


def copy_rate():
    """Bytes read and written per microsecond."""
    source = torch.randn(2**28, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / time(lambda: destination.copy_(source))


def pinned_rates(size):
    """Bytes per microsecond, up and down."""
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    up = time(lambda: device.copy_(host, non_blocking=True))
    return size / up, size / time(lambda: host.copy_(device, non_blocking=True))
