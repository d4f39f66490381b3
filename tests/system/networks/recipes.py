"""python -m networks.recipes NAME FOLDER has PyTorch export one of these as model.onnx."""

import sys
from pathlib import Path

import torch
import transformers as hf
from torchvision.models.detection import FasterRCNN, faster_rcnn, rpn
from torchvision.ops import MultiScaleRoIAlign


def detector(path):
    """A small Faster R-CNN with random weights, and all its post-processing."""
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    network = FasterRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32),), ((0.5, 2.0),)),
        rpn_pre_nms_top_n_test=40,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(8 * 3 * 3, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=10,
    ).eval()
    pictures = [torch.rand(3, 64, 64)]
    torch.onnx.export(
        network, (pictures,), path, input_names=["picture"], dynamo=False, opset_version=17
    )


def wav2vec2(path):
    """With the mask, which Optimum leaves out."""
    network = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    mask = (torch.arange(8000) < torch.tensor([[8000], [5000]])).long()
    axes = {name: {0: "batch", 1: "samples"} for name in ("input_values", "attention_mask")}
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(network, (torch.randn(2, 8000), mask), path, dynamo=False, **options)


class WithPast(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, mask, past):
        cache = hf.DynamicCache(zip(past[::2], past[1::2]))
        logits = self.network(ids, mask, past_key_values=cache).logits
        return logits, [x for layer in cache.layers for x in (layer.keys, layer.values)]


def smollm2(path):
    """At opset 23, which has Attention, RotaryEmbedding and RMSNormalization."""
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    network = hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    sizes = network.config
    parts = [f"{i}.{x}" for i in range(sizes.num_hidden_layers) for x in ("key", "value")]
    past = [torch.randn(2, sizes.num_key_value_heads, 5, sizes.head_dim) for _ in parts]
    torch.onnx.export(
        WithPast(network).eval(),
        (torch.ones(2, 3).long(), torch.ones(2, 8).long(), past),
        path,
        input_names=["input_ids", "attention_mask", *(f"past_key_values.{x}" for x in parts)],
        output_names=["logits", *(f"present.{x}" for x in parts)],
        dynamic_shapes=(
            {0: "batch", 1: "new"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"}] * len(parts),
        ),
        opset_version=23,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    globals()[sys.argv[1]](Path(sys.argv[2], "model.onnx"))
