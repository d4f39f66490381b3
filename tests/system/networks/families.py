"""python -m networks.families NAME FOLDER has Optimum export a small decoder of that family, with
random weights."""

import sys
import tempfile

import torch
import transformers as hf
from optimum.exporters.onnx import main_export

SIZES = {
    "vocab_size": 160,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
OWN_SIZES = {
    "gemma": {"num_key_value_heads": 1, "head_dim": 32},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 24},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "qwen2": {"num_key_value_heads": 2},
}

if __name__ == "__main__":
    family, folder = sys.argv[1:]
    torch.manual_seed(0)
    configuration = hf.AutoConfig.for_model(family, **SIZES, **OWN_SIZES.get(family, {}))
    with tempfile.TemporaryDirectory() as weights:
        hf.AutoModelForCausalLM.from_config(configuration).save_pretrained(weights)
        main_export(weights, folder, task="text-generation-with-past", do_validation=False)
