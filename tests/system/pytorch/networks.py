"""Networks, made small and given random weights. Each returns a module and its arguments."""

from functools import partial

import torch

TEXT = {
    "vocab_size": 120,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}


def picture(side=32):
    return (torch.randn(2, 3, side, side),), {}


def from_torchvision(make, side=32):
    from torchvision import models

    return make(models), *picture(side)


def from_timm(name, side=32, **sizes):
    import timm

    return timm.create_model(name, num_classes=10, **sizes), *picture(side)


def from_timm_class(name, **sizes):
    from timm import models

    return getattr(models, name)(num_classes=10, **sizes), *picture()


def from_transformers(name, sizes, **more):
    import transformers

    kind = getattr(transformers, name)
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    given = {"input_ids": torch.randint(3, 100, (2, 9)), "attention_mask": mask}
    return kind(kind.config_class(**sizes, use_cache=False)), (), given | more


def resnet(models):
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)


def mobilenet(models):
    blocks = [[1, 8, 1, 1], [4, 16, 2, 2]]
    return models.MobileNetV2(10, 0.5, blocks)


def efficientnet(models):
    block = models.efficientnet.MBConvConfig
    return models.EfficientNet([block(1, 3, 1, 8, 8, 1), block(4, 5, 2, 8, 16, 2)], 0.2)


def shufflenet(models):
    return models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 32, 32], 10)


def densenet(models):
    return models.DenseNet(8, (2, 2), 16, num_classes=10)


def vision_transformer(models):
    return models.VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=10)


def swin(models):
    return models.SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10)


T5 = {"vocab_size": 120, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
NETWORKS = {
    f"torchvision-{make.__name__}": partial(from_torchvision, make)
    for make in (resnet, mobilenet, efficientnet, shufflenet, densenet, vision_transformer, swin)
} | {
    "timm-convnext": partial(from_timm, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "timm-deit": partial(from_timm, "deit_tiny_distilled_patch16_224", img_size=32, depth=2),
    "timm-mixer": partial(from_timm_class, "MlpMixer", img_size=32, num_blocks=2, embed_dim=32),
    "timm-poolformer": partial(from_timm_class, "MetaFormer", depths=(1, 1), dims=(8, 16)),
    "timm-nfnet": partial(from_timm, "test_nfnet"),
    "timm-byobnet": partial(from_timm, "test_byobnet"),
    "transformers-bert": partial(from_transformers, "BertModel", TEXT),
    "transformers-roberta": partial(from_transformers, "RobertaForSequenceClassification", TEXT),
    "transformers-mpnet": partial(from_transformers, "MPNetModel", TEXT),
    "transformers-gpt2": partial(from_transformers, "GPT2LMHeadModel", TEXT),
    "transformers-llama": partial(from_transformers, "LlamaForCausalLM", DECODER),
    "transformers-qwen3": partial(from_transformers, "Qwen3ForCausalLM", DECODER),
    "transformers-mixtral": partial(from_transformers, "MixtralForCausalLM", DECODER),
    "transformers-t5": partial(
        from_transformers, "T5Model", T5, decoder_input_ids=torch.arange(10).view(2, 5)
    ),
}


def enliven(network):
    """New layers often start as 0 or 1, which would hide what comes before them."""
    with torch.no_grad():
        for tensor in network.parameters():
            tensor += 0.05 * torch.randn_like(tensor)
    return network.eval()
