"""Seeded inputs in the layouts of the original repositories, and the settings under which their results are stored."""

import numpy as np
import torch

from ..rigs.builds import ROOT

FILE = ROOT / "tests" / "data" / "detr_originals.npz"
CLASSES, QUERIES, LAYERS, GROUPS = 3, 8, 3, 2
RT_DETR = {"weight_dict": {"loss_vfl": 1, "loss_bbox": 5, "loss_giou": 2}, "losses": ["vfl", "boxes"], "alpha": 0.75}
D_FINE = RT_DETR | {"losses": ["vfl", "boxes", "local"]}
D_FINE["weight_dict"] = RT_DETR["weight_dict"] | {"loss_fgl": 0.15, "loss_ddf": 1.5}
DEIM = D_FINE | {
    "weight_dict": D_FINE["weight_dict"] | {"loss_mal": 1},
    "losses": ["mal", "boxes", "local"],
    "gamma": 1.5,
}
# Each loss config that they ship: the criterion's class, its settings, and the decoder whose outputs it gets.
SHIPPED = {
    "D-FINE": ("DFINECriterion", D_FINE, "d_fine"),
    "DEIM": ("DEIMCriterion", DEIM, "d_fine"),
    "DEIM's D-FINE": ("DEIMCriterion", D_FINE, "d_fine"),
    "DEIM's RT-DETRv2": ("DEIMCriterion", RT_DETR | {"use_uni_set": False}, "deim_v2"),
    "DEIM on RT-DETRv2": ("DEIMCriterion", DEIM | {"losses": ["mal", "boxes"], "use_uni_set": False}, "deim_v2"),
    "RT-DETRv2": ("RTDETRCriterionv2", RT_DETR, "v2"),
    "RT-DETR": ("RTDETRCriterion", RT_DETR, "v1"),
    "RT-DETR, first code": ("SetCriterion", RT_DETR, "v1"),
}
BATCHES = {"usual": (3, 0, 2), "empty": (0, 0), "crowded": (10, 1)}
RANKS = ((3, 2), (0, 1))
# By name: a shipped config, the number of objects in each image, other settings, and a twist of the outputs.
CASES = {f"{config}: {name}": (config, counts, {}, None) for config in SHIPPED for name, counts in BATCHES.items()}
CASES |= {
    f"{config}: {twist or next(iter(changes))}": (config, BATCHES["usual"], changes, twist)
    for config, changes, twist in [
        ("D-FINE", {"boxes_weight_format": "giou"}, None),
        ("D-FINE", {"weight_dict": {"loss_vfl": 3, "loss_ddf": 2}}, None),
        ("D-FINE", {}, "equal layers"),
        ("D-FINE", {}, "a NaN score"),
        ("D-FINE", {}, "agnostic"),
        ("D-FINE", {}, "inverted boxes"),
        ("DEIM", {}, "equal layers"),
        ("DEIM", {"mal_alpha": 0.4, "boxes_weight_format": "iou"}, None),
        ("DEIM on RT-DETRv2", {"use_uni_set": True}, None),
        ("RT-DETRv2", {"share_matched_indices": True}, None),
        ("RT-DETRv2", {}, "agnostic"),
        ("RT-DETR, first code", {"losses": ["bce", "boxes"], "weight_dict": {"loss_bce": 2, "loss_bbox": 1}}, None),
    ]
}
CASES["D-FINE: empty"] = "D-FINE", BATCHES["empty"], {}, "no queries"


def inputs(decoder, counts, twist=None, device="cpu"):
    """The outputs, the targets, and the outputs that take a gradient. numpy's old generator never changes."""
    chance, leaves, images = np.random.RandomState(sum(counts)), [], len(counts)

    def uniform(low, high, *shape):
        return torch.tensor(chance.uniform(low, high, shape), dtype=torch.float32).to(device)

    def leaf(values):
        leaves.append(values.requires_grad_())
        return values

    def layers(count, queries, has_bins):
        """As in a real model, they are alike, and so they share some of their matches."""
        logits, boxes, found = uniform(-4, 1, images, queries, CLASSES), uniform(0.2, 0.6, images, queries, 4), []
        for _ in range(count):
            moved = boxes + uniform(-0.03, 0.03, images, queries, 4)
            moved[..., 2] *= -0.1 if twist == "inverted boxes" else 1
            found.append({"pred_logits": leaf(logits + uniform(-0.2, 0.2, *logits.shape)), "pred_boxes": leaf(moved)})
        for layer in found[:LAYERS] if has_bins else ():
            sides = uniform(-4, 4, images, queries, 132) * (twist != "equal layers")
            layer |= {"pred_corners": leaf(sides), "ref_points": uniform(0.05, 0.6, images, queries, 4)}
        return found

    def taught(students, teacher):
        both = (
            {"teacher_corners": teacher["pred_corners"], "teacher_logits": teacher["pred_logits"]} if has_bins else {}
        )
        return [layer | both for layer in students]

    targets = [
        {"labels": uniform(0, CLASSES, n).long() * (twist != "agnostic"), "boxes": uniform(0.2, 0.6, n, 4)}
        for n in counts
    ]
    has_bins = decoder == "d_fine"
    *earlier, last, pre, encoder = layers(LAYERS + 2, QUERIES, has_bins)
    outputs = last | {"aux_outputs": taught(earlier, last) + [encoder] * (decoder == "v1")}
    if twist == "agnostic":
        encoder["pred_logits"] = leaf(uniform(-4, 1, images, QUERIES, 1))
    if twist == "a NaN score":
        pre["pred_logits"].data[0, 0] = torch.nan
    if decoder != "v1":
        outputs |= {"enc_aux_outputs": [encoder], "enc_meta": {"class_agnostic": twist == "agnostic"}}
    if has_bins:
        outputs |= {"pre_outputs": pre, "up": uniform(0.5, 0.5, 1), "reg_scale": uniform(4, 4, 1)}
    # For a batch without objects, D-FINE's decoder makes no denoising query, RT-DETRv2's two, and the others no layer.
    if (group := 2 * max(counts) or (decoder == "v2")) or twist == "no queries":
        positives = [(group * torch.arange(GROUPS)[:, None] + torch.arange(n)).flatten().to(device) for n in counts]
        *denoised, pre = layers(LAYERS + 1, GROUPS * group, has_bins)
        outputs["dn_aux_outputs" if decoder in ("v1", "v2") else "dn_outputs"] = taught(denoised, denoised[-1])
        outputs |= {
            "dn_meta": {"dn_positive_idx": positives, "dn_num_group": GROUPS}
            if group
            else {"dn_positive_idx": None, "dn_num_group": 0}
        } | ({"dn_pre_outputs": pre} if has_bins else {})
    return outputs, targets, leaves


def results(criterion, config, counts, twist=None, device="cpu"):
    """The keys, the losses, and the gradients. To keep the file small, each query's gradient is one weighted sum."""
    outputs, targets, leaves = inputs(SHIPPED[config][2], counts, twist, device)
    losses = criterion(outputs, targets)
    grads = torch.autograd.grad(sum(losses.values()), leaves, materialize_grads=True)
    sums = [grad.detach().cpu() @ torch.arange(grad.shape[2]).cos() for grad in grads]
    values = torch.stack([*losses.values()]).detach().cpu().numpy()
    return {"keys": np.array(" ".join(losses).encode()), "losses": values, "gradients": torch.cat(sums, 1).numpy()}
