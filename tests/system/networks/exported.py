"""Models as PyTorch exports them. With random weights, they need no network."""

import warnings

import torch
import transformers as hf

from . import FOLDER

MINILM_SIZES = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}
# For each: its class, its published weights, and the configuration that those have.
NETWORKS = {
    "minilm": (hf.BertModel, "sentence-transformers/all-MiniLM-L6-v2", MINILM_SIZES),
    "bert": (hf.BertModel, "google-bert/bert-base-uncased", {}),
    "resnet50": (hf.ResNetForImageClassification, "microsoft/resnet-50", {"num_labels": 1000}),
    "vit": (hf.ViTForImageClassification, "google/vit-base-patch16-224", {"num_labels": 1000}),
    "distilgpt2": (hf.GPT2LMHeadModel, "distilbert/distilgpt2", {"n_layer": 6}),
}


class Network(torch.nn.Module):
    """Positional inputs, and the first output alone."""

    def __init__(self, name, published):
        super().__init__()
        kind, repository, sizes = NETWORKS[name]
        torch.manual_seed(0)
        self.names = list(sample(name, 1))
        self.inner = (
            kind.from_pretrained(repository) if published else kind(kind.config_class(**sizes))
        )
        self.inner.config.use_cache = False
        if not published:
            self.vary_constants()
        self.eval().requires_grad_(False)

    def vary_constants(self):
        """New biases and norms are all 0 or all 1, which hides faults and gets folded away."""
        for name, tensor in self.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
            if name.endswith("layer.2.normalization.weight"):
                tensor *= 0.25  # or ResNet's activations would double with every block

    def forward(self, *inputs):
        return self.inner(**dict(zip(self.names, inputs)))[0]


def sample(name, batch, length=128, dtype=torch.float32):
    """Seeded inputs by name. Every second sentence ends in padding."""
    random = torch.Generator().manual_seed(batch)
    if name in ("resnet50", "vit"):
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=random).to(dtype)}
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length * 3 // 4 :] = 0
    tokens = torch.randint(1000, 30000, (batch, length), generator=random)
    return {"input_ids": tokens, "attention_mask": mask}


def folding_would_round(network, dtype):
    """The exporter folds batch norms in the weights' type, which in f16 gives another network."""
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    return dtype.itemsize == 2 and bool(norms)


def export(name, published=False, dtype=torch.float32, exporter="dynamo"):
    """The path of the model's ONNX file, whose batch and length are symbolic."""
    weights = "published" if published else "random"
    path = FOLDER / f"{name}-{weights}-f{dtype.itemsize * 8}-{exporter}" / "model.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    network, inputs = Network(name, published).to(dtype), sample(name, 2, 16, dtype)
    axes = {
        key: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for key, x in inputs.items()
    }
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        options["optimize"] = not folding_would_round(network, dtype)
    else:
        options = {"dynamic_axes": axes, "dynamo": False, "opset_version": 17}
    unfinished = path.with_name("unfinished.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            unfinished,
            input_names=list(inputs),
            output_names=["result"],
            **options,
        )
    return unfinished.rename(path)
