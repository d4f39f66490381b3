"""Models that keep a cache, as torch.onnx.export gives them with Optimum's ports."""

import warnings

import torch
import transformers as hf


def cache_of(tensors):
    cache = hf.DynamicCache()
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2])):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def flat(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def names_of(stem, count, part=""):
    return [f"{stem}.{i // 2}.{part}{('key', 'value')[i % 2]}" for i in range(count)]


class Function(torch.nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(path, network, function, inputs, outputs, dynamo=False):
    """`inputs` has, for each name, an example and the names of its free axes."""
    examples, axes = zip(*inputs.values())
    if dynamo:
        options = {"dynamic_shapes": (axes,), "verbose": False}
    else:
        options = {"dynamic_axes": dict(zip(inputs, axes)), "opset_version": 17}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        module, names = Function(network, function).eval(), list(inputs)
        torch.onnx.export(
            module,
            examples,
            path,
            input_names=names,
            output_names=outputs,
            dynamo=dynamo,
            **options,
        )
    return path


def ports_of(cache, stem, part, symbol):
    tensors = flat(cache)
    return {n: (x, {2: symbol}) for n, x in zip(names_of(stem, len(tensors), part), tensors)}


def export_decoder(network, path, dynamo=False):
    def step(ids, mask, positions, *pasts):
        cache = cache_of(pasts)
        result = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *flat(cache)

    ids, cache = torch.ones(1, 5, dtype=torch.int64), hf.DynamicCache()
    with torch.no_grad():
        network(ids, past_key_values=cache)
    inputs = {
        "input_ids": (ids[:, :3].clone(), {1: "new"}),
        "attention_mask": (torch.ones(1, 8, dtype=torch.int64), {1: "total"}),
        "position_ids": (torch.arange(5, 8)[None], {1: "new"}),
    } | ports_of(cache, "past_key_values", "", "past")
    return export(
        path, network, step, inputs, ["logits", *names_of("present", len(inputs) - 3)], dynamo
    )


def export_translator(network, source, folder):
    """An encoder that gives cross-attention's keys and values, and a decoder that keeps them."""
    ids = torch.ones(1, 5, dtype=torch.int64)

    def read(source):
        cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
        network(source, decoder_input_ids=ids, past_key_values=cache)
        return cache

    def step(ids, *pasts):
        own, crossed = cache_of(pasts[:count]), cache_of(pasts[count:])
        encoded = torch.zeros(1, pasts[-1].shape[2], network.config.d_model)
        cache = hf.EncoderDecoderCache(own, crossed)
        result = network(encoder_outputs=(encoded,), decoder_input_ids=ids, past_key_values=cache)
        return result.logits, *flat(own), *(x.clone() for x in pasts[count:])

    with torch.no_grad():
        cache = read(source)
    own = ports_of(cache.self_attention_cache, "past_key_values", "decoder.", "past")
    crossed = ports_of(cache.cross_attention_cache, "past_key_values", "encoder.", "source")
    count, free = len(own), {1: "source"} if source.ndim == 2 else {}
    presents = [name.replace("past_key_values", "present") for name in own | crossed]
    encoder = export(
        folder / "encoder.onnx",
        network,
        lambda source: flat(read(source).cross_attention_cache),
        {"source": (source, free)},
        list(crossed),
    )
    inputs = {"input_ids": (ids[:, :3], {1: "new"})} | own | crossed
    return encoder, export(folder / "decoder.onnx", network, step, inputs, ["logits", *presents])


@torch.no_grad()
def greedy(network, prompt, count, source=None):
    """The reference: the tokens that PyTorch picks."""
    key, given = "input_ids", {}
    if source is not None:
        key, given = "decoder_input_ids", {"encoder_outputs": network.get_encoder()(source)}
    tokens, cache = [], None
    for _ in range(count):
        ids = torch.tensor([tokens[-1:] or prompt])
        result = network(**given | {key: ids}, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        tokens.append(int(result.logits[0, -1].argmax()))
    return tokens
