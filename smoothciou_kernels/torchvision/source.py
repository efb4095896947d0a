"""What the scanner knows of torchvision's source. A build from source has no record of its files to trust."""

from .._adapters.scanner import Library, Place, Scan, reached

# The same from 0.21 to 0.29, but for the focal loss.
_DIGESTS = {
    *("XvbnBxGMcNoBKvLb", "GMADFZ4pAlInLjCR"),  # compute_loss of FCOS and of its head
    *("LYbwPLXzHYYf5ign", "2_PIONGFD0lQy-p7", "tZDBGD0X91U0w8f3"),  # that of RetinaNet's two heads, and _sum
    *("45CfVRiCATpn8660", "uIG0I9Xu-dVwRxAi"),  # sigmoid_focal_loss
    *("mC9qdgRmEbyOSIMh", "ohnbm59JzS2Ifs1K", "IoiUmwNazVKdEJTX", "VtdtLcuGTREQ6Sqb"),  # _box_loss, and the IoU losses
    *("rXgxGSs5uK22hp53", "prj-dqljVye37ACB", "egtTJPQlmUcmUlc1", "WlqL78aFk-2z2sar"),  # their helpers
}
TORCHVISION = Library("torchvision", _DIGESTS)


def scan(place: Place) -> Scan:
    """Of this method, and of all that it calls."""
    return Scan(TORCHVISION, reached(TORCHVISION, [place]))
