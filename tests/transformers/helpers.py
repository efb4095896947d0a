import torch
import transformers

CLASSES = 3
QUERIES = 10
NAMES = ("detr", "yolos", "conditional_detr", "deformable_detr", "rt_detr", "rt_detr_v2")
NAMES += ("table-transformer", "dab-detr", "lw_detr", "rf_detr", "d_fine", "deimv2")


def tiny(name, **changes):
    """Its weights are large enough to tell its queries apart, so that rounding decides no match."""
    torch.manual_seed(0)
    stages = {"embedding_size": 8, "hidden_sizes": [8, 8, 8], "depths": [1, 1, 1], "layer_type": "basic"}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 3, "num_queries": QUERIES, "dropout": 0.0}
    sizes |= {
        f"{part}_{size}": n for part in ("encoder", "decoder") for size, n in (("ffn_dim", 16), ("attention_heads", 2))
    }
    sizes |= {"auxiliary_loss": True, "backbone_config": transformers.ResNetConfig(**stages, out_indices=[2, 3])}
    if name == "yolos":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        sizes |= {"image_size": [64, 96], "num_detection_tokens": QUERIES, "use_mid_position_embeddings": False}
    elif name == "dab-detr":
        sizes["hidden_size"] = sizes.pop("d_model")
    elif name in ("lw_detr", "rf_detr"):
        vit = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_windows": 1, "patch_size": 16}
        vit |= {"image_size": 64, "out_indices": [1]}
        vit_class = transformers.LwDetrViTConfig if name == "lw_detr" else transformers.RfDetrDinov2Config
        sizes = {"d_model": 32, "decoder_ffn_dim": 16, "num_queries": QUERIES, "group_detr": 3, "dropout": 0.0}
        sizes |= {"backbone_config": vit_class(**vit), "c2f_num_blocks": 1, "decoder_cross_attention_heads": 2}
        sizes |= {"projector_scale_factors": [1.0]} if name == "lw_detr" else {}
    elif name in ("rt_detr", "rt_detr_v2", "d_fine", "deimv2"):
        sizes |= {"encoder_hidden_dim": 32, "encoder_in_channels": [8, 8], "decoder_in_channels": [32, 32]}
        sizes |= {"feat_strides": [8, 16], "num_feature_levels": 2, "encode_proj_layers": [1], "num_denoising": 30}
        sizes |= {"decoder_n_levels": 2} if name == "rt_detr_v2" else {}
    config = transformers.AutoConfig.for_model(name, **{"num_labels": CLASSES} | sizes | changes)
    model = transformers.AutoModelForObjectDetection.from_config(config).train()
    with torch.no_grad():
        for weights in model.parameters():
            weights.add_(torch.randn_like(weights), alpha=0.1)
    return model


def batch(counts=(3, 0, 14, 1), seed=0):
    """By default with an empty image, and one with more objects than queries. Images are 64 high and 96 wide."""
    generator = torch.Generator().manual_seed(seed)
    labels = [
        {
            "class_labels": torch.randint(CLASSES, (count,), generator=generator),
            "boxes": 0.1 + torch.rand(count, 4, generator=generator) * torch.tensor([0.8, 0.8, 0.3, 0.3]),
        }
        for count in counts
    ]
    return {"pixel_values": torch.randn(len(counts), 3, 64, 96, generator=generator), "labels": labels}


def run(model, inputs):
    torch.manual_seed(1)  # RT-DETR draws noise
    return model(**inputs)
