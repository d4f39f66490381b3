"""Models with their published weights, from Hugging Face, with no need of PyTorch."""

import os

import numpy as np
import onnx
import tokenizers
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from . import FOLDER

MINILM = "Xenova/all-MiniLM-L6-v2"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RESNET = "timm/resnet50.a1_in1k"


def minilm():
    return hf_hub_download(MINILM, "onnx/model.onnx")


def minilm_inputs(sentences):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    encodings = tokenizer.compile().encode_batch(sentences, padding=tokenizers.Padding())
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
        for name, field in fields.items()
    }


class ResNet:
    """Spells the network out round its weights, as an exporter that folds nothing would."""

    def __init__(self, weights):
        self.weights, self.nodes = weights, []

    def op(self, kind, *operands, **attributes):
        result = f"{kind}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, operands, [result], **attributes))
        return result

    def convolve(self, x, convolution, norm, stride=1):
        pad = self.weights[f"{convolution}.weight"].shape[-1] // 2
        x = self.op("Conv", x, f"{convolution}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = "weight", "bias", "running_mean", "running_var"
        return self.op("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    def bottleneck(self, x, name, stride):
        y = self.op("Relu", self.convolve(x, f"{name}.conv1", f"{name}.bn1"))
        y = self.op("Relu", self.convolve(y, f"{name}.conv2", f"{name}.bn2", stride))
        y = self.convolve(y, f"{name}.conv3", f"{name}.bn3")
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.op("Relu", self.op("Add", y, x))

    def model(self):
        x = self.op("Relu", self.convolve("pixels", "conv1", "bn1", 2))
        x = self.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, blocks in enumerate([3, 4, 6, 3], 1):
            for block in range(blocks):
                x = self.bottleneck(x, f"layer{stage}.{block}", 1 if block or stage == 1 else 2)
        x = self.op("Flatten", self.op("GlobalAveragePool", x))
        self.nodes.append(
            helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1)
        )
        graph = helper.make_graph(
            self.nodes,
            "resnet50",
            [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def resnet50():
    path = FOLDER / "resnet50.onnx"
    FOLDER.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_stem(f"resnet50-{os.getpid()}")  # other processes may be reading `path`
    onnx.save(ResNet(load_file(hf_hub_download(RESNET, "model.safetensors"))).model(), unfinished)
    return unfinished.replace(path)
