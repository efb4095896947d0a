"""One row for each criterion that we stand in for. It holds the rules; an adapter reads the numbers at each step."""

from typing import NamedTuple


class Family(NamedTuple):
    adapter: str = "detection"  # the package that takes it
    models: str = ""
    class_loss: str = ""  # one of `CLASS_LOSSES`, unless the criterion has a setting for it
    nan_cost: float = 3.4028234663852886e38  # replaces a matching cost that is not finite: float32's largest
    allows_nan_costs: bool = False  # if not, they raise an error
    allows_nan_boxes: bool = False  # they reach the loss
    denoises: bool = False  # it has RT-DETR's denoising queries, and scores the encoder's proposals
    has_groups: bool = False  # the queries form groups, and each is matched on its own
    has_bins: bool = False  # it has D-FINE's two terms for the distributions of a box's sides
    merges: bool = False  # the box terms may use the matches of all layers
    keys: tuple[str, ...] = ()  # of the further predictions in its dict, in the order of their terms
    shares: bool = False  # the auxiliary layers may use the last layer's matches
    clamps_sides: bool = False  # GIoU takes a negative width or height as 0
    zeroes_nan: bool = False  # a term that is NaN becomes 0
    reuses_sizes: bool = False  # the denoising queries' distillation is balanced by the other queries' counts
    drops_equal: bool = False  # a layer that equals its teacher has no distillation term


_PORT = Family("transformers", allows_nan_costs=True)
_RT_DETR_PORT = _PORT._replace(class_loss="varifocal", denoises=True)
_RT_DETR = Family("detr", "RT-DETR", keys=("aux_outputs", "dn_aux_outputs"))
_D_FINE = Family("detr", "D-FINE", nan_cost=1.0, allows_nan_costs=True, has_bins=True, merges=True)
_D_FINE = _D_FINE._replace(keys=("aux_outputs", "pre_outputs", "enc_aux_outputs", "dn_outputs", "dn_pre_outputs"))
_D_FINE = _D_FINE._replace(clamps_sides=True, zeroes_nan=True, reuses_sizes=True)
# By the name of the loss function or of the criterion's class.
FAMILIES = {
    "ForObjectDetectionLoss": _PORT._replace(models="DETR, YOLOS, Table Transformer", class_loss="softmax"),
    "DeformableDetrForObjectDetectionLoss": _PORT._replace(
        models="Conditional DETR, Deformable DETR, DAB-DETR", class_loss="focal"
    ),
    "LwDetrForObjectDetectionLoss": _PORT._replace(models="LW-DETR, RF-DETR", class_loss="iou_aware", has_groups=True),
    "RTDetrForObjectDetectionLoss": _RT_DETR_PORT._replace(models="RT-DETR, RT-DETRv2"),
    "DFineForObjectDetectionLoss": _RT_DETR_PORT._replace(models="D-FINE", has_bins=True),
    "Deimv2ForObjectDetectionLoss": _RT_DETR_PORT._replace(
        models="DEIMv2", class_loss="matchability_aware", has_bins=True, merges=True
    ),
    # Ultralytics recovers from a loss that is NaN.
    "RTDETRDetectionLoss": Family(
        "yolo", "Ultralytics' RT-DETR", nan_cost=0.0, allows_nan_costs=True, allows_nan_boxes=True
    ),
    "DFINECriterion": _D_FINE,
    "DEIMCriterion": _D_FINE._replace(models="DEIM", drops_equal=True),
    "SetCriterion": _RT_DETR,
    "RTDETRCriterion": _RT_DETR,
    "RTDETRCriterionv2": Family("detr", "RT-DETRv2", keys=(*_RT_DETR.keys, "enc_aux_outputs"), shares=True),
}


def refusal(thing: object, adapter: str) -> TypeError:
    """For something that `adapter` does not take. It says where to go instead."""

    def models(package: str) -> str:
        return ", ".join(dict.fromkeys(row.models for row in FAMILIES.values() if row.adapter == package))

    ways = {
        "transformers": f"transformers.patch(model) takes Hugging Face's ForObjectDetection classes of "
        f"{models('transformers')}. If your model wraps one, patch the inner model.",
        "detr": f"detr.patch(criterion) takes the criterion, not the model, in the authors' own {models('detr')}.",
        "yolo": f"yolo.patch(model) takes {models('yolo')}.",
        "detection": "detection.SetCriterion is the loss for any other DETR.",
    }
    package = type(thing).__module__.partition(".")[0]
    likely = {"transformers": "transformers", "ultralytics": "yolo"}.get(package, "detr")
    lines = "".join(f"\n- smoothciou_kernels.{ways[way]}" for way in sorted(ways, key=lambda way: way != likely))
    return TypeError(f"{adapter}.patch cannot patch {type(thing).__name__}, from {package}. Use one of these:{lines}")
