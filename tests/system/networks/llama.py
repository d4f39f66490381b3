"""Decoders of the Llama family at any sizes, node for node in the manner of torch.onnx.export and
with Optimum's ports, but written with no need of PyTorch."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32  # weights of four bits that share a scale
LAST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    shared_heads: int
    hidden: int
    words: int
    tied: bool = True
    theta: float = 10_000
    epsilon: float = 1e-5

    @property
    def depth(self):
        return self.width // self.heads


SIZES = {
    "tiny": Sizes(2, 64, 4, 2, 96, 128),
    "135m": Sizes(30, 576, 9, 3, 1536, 49_152, theta=100_000),
    "1b": Sizes(16, 2048, 32, 8, 8192, 128_256, theta=500_000),
    "8b": Sizes(32, 4096, 32, 8, 14_336, 128_256, tied=False, theta=500_000),
}


class RandomWeights:
    """Windows on one repeating run of numbers, so that gigabytes cost no more than their writing.
    No two are alike, since a daemon would share them. A name always gives the same."""

    PERIOD = 1_000_003

    def __init__(self, sizes, dtype):
        self.width, self.dtype, self.starts, self.runs = sizes.width, dtype, {}, {}

    def window(self, kind, draw, name, shape):
        start = self.starts.setdefault(name, 64 * len(self.starts))
        end = start + np.prod(shape)
        if len(self.runs.get(kind, ())) < end:
            period = draw(np.random.default_rng(0), self.PERIOD)
            self.runs[kind] = np.tile(period, end // self.PERIOD + 2)
        return self.runs[kind][start:end].reshape(shape)

    def normal(self, generator, count):
        return (generator.standard_normal(count, "f4") * self.width**-0.5).astype(self.dtype)

    def real(self, name, *shape):
        if len(shape) == 1:
            return 1 + self.window("real", self.normal, name, shape)
        if "embed" in name:
            return self.window("real", self.normal, name, shape)
        return self.window("real", self.normal, name, shape[::-1]).T

    def quantised(self, name, rows, columns):
        shape = rows, columns // BLOCK, BLOCK // 2
        codes = self.window("codes", lambda g, count: g.integers(0, 256, count, "u1"), name, shape)
        return codes, self.window("scales", lambda *a: self.normal(*a) / 5, name, shape[:2])


class GivenWeights:
    """Arrays with the names and shapes of Hugging Face's checkpoints."""

    def __init__(self, arrays, dtype):
        self.arrays, self.dtype = arrays, dtype

    def real(self, name, *shape):
        if name == "lm_head.weight" and name not in self.arrays:
            name = "model.embed_tokens.weight"
        assert self.arrays[name].shape == shape
        return self.arrays[name].astype(self.dtype)

    def quantised(self, name, rows, columns):
        blocks = self.real(name, rows, columns).astype("f4").reshape(rows, -1, BLOCK)
        scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -8
        codes = np.clip(np.rint(blocks / np.where(scales, scales, 1)) + 8, 0, 15).astype("u1")
        return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0].astype(self.dtype)


class Writer:
    """`w.Add(x, y)` adds a node. An operand that is no name becomes a Constant."""

    def __init__(self, data):
        self.data, self.nodes, self.initializers = data, [], []

    def __getattr__(self, kind):
        def add(*operands, name=None, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            name = name or f"{kind}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(kind, names, [name], **attributes))
            return name

        return add

    def constant(self, value):
        return self.Constant(value=numpy_helper.from_array(np.asarray(value)))

    def weight(self, name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location="EXTERNAL")
        offset = self.data.seek(-self.data.tell() % 4096, 1)
        place = {"location": Path(self.data.name).name, "offset": offset, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(np.ascontiguousarray(array).reshape(-1).view("u1"))
        self.initializers.append(tensor)
        return name

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis, axis=0)

    def shape(self, *sizes):
        return self.Concat(
            *[self.Unsqueeze(n, [0]) if isinstance(n, str) else [n] for n in sizes], axis=0
        )


class Decoder:
    def __init__(self, writer, sizes, weights, bits):
        self.w, self.sizes, self.weights, self.bits = writer, sizes, weights, bits
        self.real = np.dtype(weights.dtype).type
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(weights.dtype))

    def linear(self, x, layer, rows, columns):
        w, name = self.w, f"{layer}.weight"
        if not self.bits:
            return w.MatMul(x, w.weight(name, self.weights.real(name, rows, columns).T))
        codes, scales = self.weights.quantised(name, rows, columns)
        blocks = w.weight(f"{name}_Q4", codes), w.weight(f"{name}_scales", scales)
        settings = {"K": columns, "N": rows, "bits": 4, "block_size": BLOCK}
        return w.MatMulNBits(x, *blocks, domain="com.microsoft", **settings)

    def norm(self, x, layer):
        w, name = self.w, f"{layer}.weight"
        x = w.Cast(x, to=TensorProto.FLOAT)
        mean = w.ReduceMean(w.Pow(x, np.float32(2)), axes=[-1])
        scale = w.Div(np.float32(1), w.Sqrt(w.Add(mean, np.float32(self.sizes.epsilon))))
        gain = w.weight(name, self.weights.real(name, self.sizes.width))
        return w.Mul(gain, w.Cast(w.Mul(x, scale), to=self.kind))

    def turns(self):
        """The cosines and sines of the positions."""
        w, depth = self.w, self.sizes.depth
        rates = (self.sizes.theta ** -(np.arange(0, depth, 2) / depth)).astype("f4")
        rates = w.Expand(rates[None, :, None], w.shape(w.size("position_ids", 0), 1, 1))
        positions = w.Cast(w.Unsqueeze("position_ids", [1]), to=TensorProto.FLOAT)
        angles = w.Transpose(w.MatMul(rates, positions), perm=[0, 2, 1])
        angles = w.Concat(angles, angles, axis=-1)
        return [w.Unsqueeze(w.Cast(f(angles), to=self.kind), [1]) for f in (w.Cos, w.Sin)]

    def rotate(self, x, cosines, sines):
        w = self.w
        half = w.Unsqueeze(w.Div(w.size(x, 3), 2), [0])
        low, high = w.Slice(x, [0], half, [3], [1]), w.Slice(x, half, [LAST], [3], [1])
        return w.Add(w.Mul(x, cosines), w.Mul(w.Concat(w.Neg(high), low, axis=-1), sines))

    def mask(self):
        """What is added to the scores."""
        w = self.w
        past = w.size("past_key_values.0.key", 2)
        total = w.Add(past, w.size("input_ids", 1))
        queries = w.Unsqueeze(w.Range(past, total, 1), [0, 1, 3])
        is_earlier = w.LessOrEqual(w.Unsqueeze(w.Range(0, total, 1), [0, 1, 2]), queries)
        is_given = w.Unsqueeze(w.Cast("attention_mask", to=TensorProto.BOOL), [1, 2])
        lowest = ml_dtypes.finfo(self.real).min
        return w.Where(w.And(is_earlier, is_given), self.real(0), self.real(lowest))

    def repeat(self, x):
        w, sizes = self.w, self.sizes
        if sizes.heads == sizes.shared_heads:
            return x
        batch, heads, length, depth = (w.size(x, axis) for axis in range(4))
        times = sizes.heads // sizes.shared_heads
        x = w.Expand(w.Unsqueeze(x, [2]), w.shape(batch, heads, times, length, depth))
        return w.Reshape(x, w.shape(batch, w.Mul(heads, times), length, depth))

    def attend(self, x, layer, turns, mask):
        w, sizes, name = self.w, self.sizes, f"model.layers.{layer}.self_attn"
        batch, length = w.size(x, 0), w.size(x, 1)

        def heads(part, count):
            y = self.linear(x, f"{name}.{part}_proj", count * sizes.depth, sizes.width)
            y = w.Reshape(y, w.shape(batch, length, -1, sizes.depth))
            return w.Transpose(y, perm=[0, 2, 1, 3])

        def remember(part, new):
            port = f"{layer}.{part}"
            return w.Concat(f"past_key_values.{port}", new, axis=-2, name=f"present.{port}")

        q = self.rotate(heads("q", sizes.heads), *turns)
        k = self.repeat(remember("key", self.rotate(heads("k", sizes.shared_heads), *turns)))
        v = self.repeat(remember("value", heads("v", sizes.shared_heads)))
        root = self.real(sizes.depth**-0.25)
        scores = w.MatMul(w.Mul(q, root), w.Mul(w.Transpose(k, perm=[0, 1, 3, 2]), root))
        y = w.MatMul(w.Softmax(w.Add(scores, mask), axis=-1), v)
        y = w.Reshape(w.Transpose(y, perm=[0, 2, 1, 3]), w.shape(batch, length, -1))
        return self.linear(y, f"{name}.o_proj", sizes.width, sizes.width)

    def feed(self, x, name):
        w, shape = self.w, (self.sizes.hidden, self.sizes.width)
        gate = self.linear(x, f"{name}.gate_proj", *shape)
        y = w.Mul(w.Mul(gate, w.Sigmoid(gate)), self.linear(x, f"{name}.up_proj", *shape))
        return self.linear(y, f"{name}.down_proj", *shape[::-1])

    def write(self, last_only):
        w, sizes, name = self.w, self.sizes, "model.embed_tokens.weight"
        table = w.weight(name, self.weights.real(name, sizes.words, sizes.width))
        x, turns, mask = w.Gather(table, "input_ids"), self.turns(), self.mask()
        for layer in range(sizes.layers):
            name = f"model.layers.{layer}"
            x = w.Add(x, self.attend(self.norm(x, f"{name}.input_layernorm"), layer, turns, mask))
            x = w.Add(x, self.feed(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))
        x = self.norm(x, "model.norm")
        if last_only:
            x = w.Slice(x, [-1], [LAST], [1], [1])
        if sizes.tied and not self.bits:
            x = w.MatMul(x, w.Transpose(table, perm=[1, 0]))
        else:
            x = self.linear(x, "lm_head", sizes.words, sizes.width)
        w.Identity(x, name="logits")

    def model(self):
        port, sizes = helper.make_tensor_value_info, self.sizes
        new, past = "sequence_length", "past_sequence_length"
        lengths = {"input_ids": new, "attention_mask": f"{past} + {new}", "position_ids": new}
        inputs = [port(name, TensorProto.INT64, ["batch_size", n]) for name, n in lengths.items()]
        parts = [f"{layer}.{part}" for layer in range(sizes.layers) for part in ("key", "value")]
        cache = ["batch_size", sizes.shared_heads, past, sizes.depth]
        inputs += [port(f"past_key_values.{part}", self.kind, cache) for part in parts]
        names = ["logits", *(f"present.{part}" for part in parts)]
        outputs = [port(name, self.kind, None) for name in names]
        graph = helper.make_graph(self.w.nodes, "llama", inputs, outputs, self.w.initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def export(folder, sizes, dtype="f4", bits=None, weights=None, last_only=False):
    """Writes model.onnx and its weights, which are random unless given, and returns its path.

    With `bits=4`, the matrices are MatMulNBits. With `last_only`, only a sequence's last token gets
    logits, as when generating."""
    path = Path(folder) / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".onnx_data").open("wb") as data:
        decoder = Decoder(Writer(data), sizes, weights or RandomWeights(sizes, dtype), bits)
        decoder.write(last_only)
    path.write_bytes(decoder.model().SerializeToString())
    return path


def export_published(folder, repository=SMOLLM2, dtype="f4", **options):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    keys = (
        "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size "
        "vocab_size tie_word_embeddings rope_theta rms_norm_eps"
    )
    weights = GivenWeights(load_file(hf_hub_download(repository, "model.safetensors")), dtype)
    return export(folder, Sizes(*map(config.get, keys.split())), weights=weights, **options)


def inputs(tokens, past=0):
    """What a job with a state gives, for one sequence's next tokens."""
    total = past + len(tokens)
    return {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    }


def pasts(sizes, length=0, dtype="f4"):
    """What a job without a state gives as well: zeros."""
    zeros = np.zeros((1, sizes.shared_heads, length, sizes.depth), dtype)
    parts = [f"{layer}.{part}" for layer in range(sizes.layers) for part in ("key", "value")]
    return {f"past_key_values.{part}": zeros for part in parts}
