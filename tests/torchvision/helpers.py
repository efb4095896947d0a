import torch
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator


def tiny(name):
    """ "fcos", or the name of a RetinaNet's own box loss."""
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    options = {"min_size": 64, "max_size": 96, "score_thresh": 0.0, "detections_per_img": 5}
    if name == "fcos":
        return FCOS(backbone, 3, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), **options)
    model = RetinaNet(backbone, 3, anchor_generator=AnchorGenerator(((16, 24),), ((0.5, 1.0),)), **options)
    model.head.regression_head._loss_type = name
    return model


def uncollapsed(fcos):
    """A new FCOS predicts many sides of 0."""
    torch.nn.init.constant_(fcos.head.regression_head.bbox_reg.bias, 2.0)
    return fcos


def batch(counts=(3, 0, 12), seed=0, dtype=torch.float32):
    """Images 64 high and 96 wide, and their targets."""
    generator, targets = torch.Generator().manual_seed(seed), []
    for count in counts:
        corner, size = 27 * torch.rand(2, count, 2, generator=generator, dtype=dtype)
        targets.append({"boxes": torch.cat((corner, corner + size + 9), 1), "labels": torch.arange(count) % 3})
    return list(torch.rand(len(counts), 3, 64, 96, generator=generator, dtype=dtype)), targets
