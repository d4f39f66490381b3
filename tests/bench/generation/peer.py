"""The same decoder in PyTorch, on the export's own weights, with a static cache. Its layer and its
two ends go through torch.compile, and a whole step is replayed as one CUDA graph."""

from functools import cache

import numpy as np
import onnx
import torch
from torch.nn import functional

from networks import llama


def read_weights(path, device):
    """By their names in a checkpoint, and with its shapes."""
    data, arrays = np.memmap(path.with_suffix(".onnx_data"), mode="c"), {}
    for tensor in onnx.load(path, load_external_data=False).graph.initializer:
        offset = next(int(each.value) for each in tensor.external_data if each.key == "offset")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        array = np.ndarray(tuple(tensor.dims), dtype, data, offset)
        arrays[tensor.name] = torch.from_numpy(array).to(device)
    weights = {}
    for name, array in arrays.items():
        if name.endswith("_Q4"):
            scales = arrays[f"{name[:-3]}_scales"]
            codes = torch.stack([array & 15, array >> 4], -1).view(*scales.shape, llama.BLOCK)
            weights[name[:-3]] = ((codes.to(scales.dtype) - 8) * scales[..., None]).flatten(1)
        elif not name.endswith("_scales"):
            weights[name] = array if "embed" in name else array.t().contiguous()
    return weights


def norm(x, gain, epsilon):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def rotate(x, cosines, sines):
    low, high = x.chunk(2, -1)
    return x * cosines + torch.cat([-high, low], -1) * sines


def enter(tokens, positions, table, rates, capacity):
    angles = (positions[:, None] * rates).repeat(1, 2)
    mask = torch.arange(capacity, device=tokens.device) <= positions[:, None]
    x = table[tokens][None]
    return x, torch.zeros_like(x), (angles.cos().to(x.dtype), angles.sin().to(x.dtype)), mask


def layer(x, rest, weights, keys, values, positions, turns, mask, epsilon):
    """The next layer adds the residual, so that it fuses with the norm. A prompt has no mask."""
    first, q, k, v, o, second, gate, up, down = weights
    x = x + rest
    y = norm(x, first, epsilon)
    q, k, v = (functional.linear(y, w).unflatten(2, (-1, keys.shape[3])) for w in (q, k, v))
    q, k, v = (
        rotate(q.transpose(1, 2), *turns),
        rotate(k.transpose(1, 2), *turns),
        v.transpose(1, 2),
    )
    keys[:, :, positions], values[:, :, positions] = k, v
    if mask is None:
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    else:
        y = functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
    x = x + functional.linear(y.transpose(1, 2).flatten(2), o)
    y = norm(x, second, epsilon)
    y = functional.silu(functional.linear(y, gate)) * functional.linear(y, up)
    return x, functional.linear(y, down)


def leave(x, rest, gain, head, epsilon):
    logits = functional.linear(norm(x[0, -1] + rest[0, -1], gain, epsilon), head)
    return logits, logits.argmax()


class PyTorch:
    PARTS = (
        "input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj "
        "post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj"
    )

    def __init__(self, path, sizes, capacity, compiled_lengths):
        """Jobs of other lengths run eagerly."""
        torch.set_grad_enabled(False)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.sizes, self.capacity, self.compiled_lengths = sizes, capacity, compiled_lengths
        weights = read_weights(path, self.device)
        self.table, self.gain = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self.head = weights.get("lm_head.weight", self.table)
        shape = 1, sizes.shared_heads, capacity, sizes.depth
        self.layers = [
            (
                [weights[f"model.layers.{i}.{part}.weight"] for part in self.PARTS.split()],
                *(self.table.new_zeros(shape) for _ in range(2)),
            )
            for i in range(sizes.layers)
        ]
        self.rates = sizes.theta ** -(torch.arange(0, sizes.depth, 2) / sizes.depth).to(self.device)
        self.runner = cache(self.make_runner)

    def forward(self, functions, given):
        (start, middle, end), (tokens, positions) = functions, given
        x, rest, turns, mask = start(tokens, positions, self.table, self.rates, self.capacity)
        common = positions, turns, mask if len(tokens) == 1 else None, self.sizes.epsilon
        for each in self.layers:
            x, rest = middle(x, rest, *each, *common)
        return end(x, rest, self.gain, self.head, self.sizes.epsilon)

    def make_runner(self, length):
        """A function of the tokens and their positions, on the host."""
        functions = enter, layer, leave
        if length in self.compiled_lengths:
            functions = [torch.compile(f, dynamic=False, fullgraph=True) for f in functions]
        if length not in self.compiled_lengths or self.device == "cpu":
            return lambda given: self.forward(functions, torch.tensor(given).to(self.device))
        staged, graph = torch.zeros(2, length, dtype=torch.int64).pin_memory(), None
        array = staged.numpy()

        def run(given):
            nonlocal graph
            array[:] = given
            if not graph:
                for _ in range(2):
                    self.forward(functions, staged.cuda())
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    run.results = self.forward(functions, staged.to("cuda", non_blocking=True))
            graph.replay()
            return run.results

        return run

    def begin(self, tokens):
        self.length = len(tokens)
        self.logits, token = self.runner(self.length)(np.stack([tokens, np.arange(self.length)]))
        return token.item()

    def step(self, token):
        self.logits, token = self.runner(1)([[token], [self.length]])
        self.length += 1
        return token.item()

    def last_logits(self):
        return self.logits.float().cpu().numpy()
