"""What takes the place of the boxes' overlap in YOLO26's assigners: the IoU of masks, or keypoints' similarity."""

from typing import Any

import triton
import triton.language as tl

from .. import keypoints as pose
from ..keypoints.kernels import keypoint_layout, offset_of, similarity, visibility_of
from ..triton.geometry import anchor_points

OBJECT_SHARE = tl.constexpr(pose.OBJECT_SHARE)
BY_BOXES_ALONE: dict[str, Any] = {
    **dict.fromkeys(("shortlist", "tallies", "keypoints", "true_keypoints", "sigmas")),
    **dict.fromkeys(("keypoint_count", "COLUMNS", "TRUE_COLUMNS", "SHORTLIST"), 0),
    **dict.fromkeys(("keypoint_scale", "keypoint_shift"), 0.0),
}


def keypoint_arguments(keypoints: pose.Keypoints) -> dict[str, Any]:
    tensors = {"keypoints": keypoints.predicted, "true_keypoints": keypoints.truth, "sigmas": keypoints.sigmas}
    return tensors | keypoint_layout(keypoints)


@triton.jit
def task_overlap(
    overlap: tl.tensor,
    pairs: tl.tuple,
    box: tl.tuple,
    anchors: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shortlist: tl.tensor,
    tallies: tl.tensor,
    keypoints: tl.tensor,
    true_keypoints: tl.tensor,
    sigmas: tl.tensor,
    keypoint_count: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    STRIDES: tl.constexpr,
    SHORTLIST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRUE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What takes the place of the boxes' `overlap`, if there are masks or keypoints."""
    label, image, anchor, live = pairs
    label = (label + tl.zeros_like(anchor)).to(tl.int64)
    if tallies is not None:  # the IoU is 0 for an anchor that is not on the label's shortlist
        found = tl.full(anchor.shape, -1, tl.int32)
        for place in range(SHORTLIST):
            found = tl.where(tl.load(shortlist + label * SHORTLIST + place, live, -1) == anchor, place, found)
        tally, listed = tallies + 2 * (label * SHORTLIST + found), live & (found >= 0)
        overlap = 0.5 * (overlap + tl.load(tally, listed, 0) / tl.maximum(tl.load(tally + 1, listed, 0), 1))
    if keypoints is not None:
        x, y, _, per_stride = anchor_points(anchor, height, width, STRIDES)
        area = ((box[2] - box[0]) * per_stride) * ((box[3] - box[1]) * per_stride) * OBJECT_SHARE
        total, visible_count, point = tl.zeros_like(x), tl.zeros_like(x), 0
        while point < keypoint_count:
            output = keypoints + (image * keypoint_count + point) * COLUMNS * anchors + anchor
            true_point = true_keypoints + (label * keypoint_count + point) * TRUE_COLUMNS
            dx = offset_of(output, true_point, live, x + shift, scale, width * per_stride)
            dy = offset_of(output + anchors, true_point + 1, live, y + shift, scale, height * per_stride)
            visible = (visibility_of(true_point, live, TRUE_COLUMNS) > 0).to(tl.float32)
            total += similarity(dx, dy, tl.load(sigmas + point), area)[0] * visible
            visible_count += visible
            point += 1
        overlap = tl.where(visible_count > 0, total / visible_count, overlap)
    return overlap
