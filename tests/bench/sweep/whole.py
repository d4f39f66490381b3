"""Ten whole networks that the suite lacks, with random weights, in f16."""

import random

# For each: torchvision's name for it, its pictures' side, and the batches that a seed picks from.
VISION = {
    "mobilenet_v3_large": (224, (1, 2, 4)),
    "efficientnet_b0": (224, (8, 16, 32)),
    "convnext_tiny": (224, (8, 16, 32)),
    "resnext50_32x4d": (224, (8, 16, 32)),
    "densenet121": (224, (4, 8, 16)),
    "vit_b_16": (224, (4, 8, 16)),
}
# For each: its class in transformers, and how it differs from the usual configuration.
SMALL_LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
TEXT = {
    "bert": ("BertModel", {}),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 6}),
    "t5_encoder": ("T5EncoderModel", {}),
    "llama": ("LlamaForCausalLM", SMALL_LLAMA),
}
NETWORKS = [f"network.{name}" for name in VISION | TEXT]


def build(row, seed, shrink, widen):
    """The network and its one input, on the host."""
    import torch

    dtype = torch.float if widen else torch.half
    name, choices = row.removeprefix("network."), random.Random(f"{row} {seed}")
    if name in VISION:
        import torchvision

        side, batches = VISION[name]
        network = torchvision.models.get_model(name)
        x = torch.randn(max(choices.choice(batches) // shrink, 1), 3, side, side)
        settle(network, torch.randn(2, 3, side, side))
        return network.eval().to(dtype), x.to(dtype)

    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, kind, sizes):
            super().__init__()
            self.inner = kind(kind.config_class(**sizes, use_cache=False))

        def forward(self, tokens):
            return self.inner(input_ids=tokens)[0]

    kind, sizes = TEXT[name]
    shape = max(choices.choice([4, 8, 16]) // shrink, 1), choices.choice([128, 200, 384, 512])
    network = FirstOutput(getattr(transformers, kind), sizes)
    return network.eval().to(dtype), torch.randint(1000, 30000, shape)


def settle(network, pictures):
    """Gives a new network the scales of a trained one, which neither vanish nor overflow in f16."""
    import torch

    for parameter in network.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.02)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    network.eval()
    for norm in norms:
        norm.train().momentum = 1
        norm.weight *= 0.5
        norm.bias += 0.5
    if norms:
        network(pictures)
