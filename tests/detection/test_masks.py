"""The mask loss and the semantic term on plain tensors, against whole masks in float64."""

import pytest
import torch
from torch.nn import functional

from bench import scenes
from smoothciou_kernels.detection import Assigner, Assignment, Labels, Masks, assign, mask_loss, semantic_loss

from ..routes import only_routes
from .helpers import assert_close_to_largest, assert_same_results, in_pixels

two_forms = only_routes("native", "triton-gpu")
SIZE = (64, 96)
# The images' labels are mixed, and the last image has none.
LABELS = in_pixels(
    SIZE,
    (1, 0, 0, 0, 96, 64),  # fills the image
    (0, 0, 12, 8, 52, 44),  # its edges lie on pixels
    (1, 0, 40, 20, 44, 24),  # one pixel of the mask
    (0, 0, 70.3, 30.1, 110, 80),  # reaches out of the image
    (-1, 0, 0, 0, 0, 0),  # padding
    (0, 0, 21, 50, 23, 60),  # between two columns, so its crop is empty
    (0, 0, 30, 10, 80, 50),  # has no positive
)
POSITIVES = (2, 19, 1, 3, 0, 1, 0)  # more than an object has programs


def assignment_of(labels, positives, head):
    images, _, anchors = head.box_logits.shape
    label, free = torch.full((images, anchors), -1, dtype=torch.int32), torch.randperm(anchors).tolist()
    for row, count in enumerate(positives):
        label[int(labels.image[row]), [free.pop() for _ in range(count)]] = row
    return Assignment(label.to(head.box_logits.device), torch.ones(images, anchors, device=head.box_logits.device))


def masks_for(head, labels, overlap=True, count=32, ratio=4):
    outputs, _ = scenes.with_masks(head, labels._replace(image=labels.image.clamp(min=0)), prototypes=count)
    shape = (len(head.box_logits) if overlap else len(labels.box), *(side // ratio for side in head.image_size))
    return Masks(*outputs.values(), torch.randint(5 if overlap else 2, shape).byte(), overlap)


def on_whole_masks(labels, assignment, masks, image_size):
    """The loss and its gradients, as Ultralytics defines them."""
    coefficients, prototypes = leaves = [part.detach().cpu().double().requires_grad_() for part in masks[:2]]
    (height, width), extent = masks.truth.shape[1:], torch.tensor(image_size[::-1] * 2)
    prototypes = functional.interpolate(prototypes, (height, width), mode="bilinear")
    centre, size = (labels.box * extent).chunk(2, 1)
    corners, losses = torch.cat((centre - size / 2, centre + size / 2), 1) / extent, []
    for image, anchor in (assignment.label >= 0).nonzero().tolist():
        row = int(assignment.label[image, anchor])
        place = (labels.image[: row + 1] == image).sum()
        wanted = masks.truth[image].long() == place if masks.overlap else masks.truth[row]
        logits = torch.tensordot(coefficients[image, :, anchor], prototypes[image], 1)
        bce = functional.binary_cross_entropy_with_logits(logits, wanted.double(), reduction="none")
        (x1, y1, x2, y2), x, y = corners[row], torch.arange(width), torch.arange(height)[:, None]
        inside = (x >= x1 * width) & (x < x2 * width) & (y >= y1 * height) & (y < y2 * height)
        losses.append((bce * inside).mean() / ((x2 - x1) * (y2 - y1)))
    loss = torch.stack(losses).mean()
    return loss, *torch.autograd.grad(loss, leaves)


def results(head, labels, assignment, masks, backend, scale=1.0):
    loss = mask_loss(head, labels, assignment, masks, gain=4.0, backend=backend)
    return loss / 4, *(grad.double() / (4 * scale) for grad in torch.autograd.grad(loss * scale, masks[:2]))


@two_forms
@pytest.mark.parametrize(
    ("overlap", "count", "ratio"), [(True, 32, 4), (False, 32, 4), (True, 5, 1), (False, 5, 3), (True, 40, 8)]
)
def test_the_loss_is_that_of_whole_masks(route, overlap, count, ratio):
    head = scenes.untrained_head(3, 1, SIZE, device=route.device)
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS, overlap, count, ratio)
    expected = on_whole_masks(LABELS, assignment, masks, SIZE)
    assert_same_results(results(head, LABELS, assignment, masks, route.backend), expected)


@two_forms
@pytest.mark.parametrize(("count", "ratio"), [(32, 4), (5, 2)])
def test_the_prototypes_may_be_channels_last(route, count, ratio):
    head = scenes.untrained_head(3, 1, SIZE, device=route.device)
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS, True, count, ratio)
    masks = masks._replace(prototypes=masks.prototypes.contiguous(memory_format=torch.channels_last))
    expected = on_whole_masks(LABELS, assignment, masks, SIZE)
    assert_same_results(results(head, LABELS, assignment, masks, route.backend), expected)


@two_forms
def test_a_separate_mask_may_be_soft(route):
    head = scenes.untrained_head(3, 1, SIZE, device=route.device)
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS, overlap=False)
    masks = masks._replace(truth=torch.rand(masks.truth.shape))
    expected = on_whole_masks(LABELS, assignment, masks, SIZE)
    assert_same_results(results(head, LABELS, assignment, masks, route.backend), expected)


@two_forms
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_an_image_may_have_over_255_objects(route, dtype):
    """In bytes, the 258th object has no pixel, and must not be taken for the second."""
    head, labels = scenes.untrained_head(1, 1, SIZE, device=route.device), scenes.random_labels(1, 258, 1)
    labels = labels._replace(box=labels.box.clamp(min=0.3))
    assignment, masks = assignment_of(labels, [0, 1, *[0] * 255, 2], head), masks_for(head, labels)
    masks = masks._replace(truth=torch.tensor([2, 258, 0])[torch.randint(3, masks.truth.shape)].to(dtype))
    expected = on_whole_masks(labels, assignment, masks, SIZE)
    assert_same_results(results(head, labels, assignment, masks, route.backend), expected)


@two_forms
def test_half_precision_gradients_are_rounded_once_after_the_loss_scale(route):
    head = scenes.untrained_head(3, 1, SIZE, dtype=torch.float16, device=route.device)
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS)
    with torch.autocast(route.device):
        found = results(head, LABELS, assignment, masks, route.backend, scale=1024.0)
    loss, *grads = on_whole_masks(LABELS, assignment, masks, SIZE)
    assert_close_to_largest(found[0], loss)
    for ours, theirs in zip(found[1:], grads, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=2**-11, atol=1e-6 * theirs.abs().max().item())


@two_forms
@pytest.mark.parametrize("labels", [LABELS, in_pixels(SIZE)], ids=["no positives", "no objects"])
def test_without_positives_both_outputs_stay_in_the_graph(route, labels):
    head = scenes.untrained_head(3, 1, SIZE, device=route.device)
    found = results(head, labels, assignment_of(labels, (), head), masks_for(head, labels, False), route.backend)
    assert not any(values.any() for values in found)


@two_forms
def test_a_bad_label_reads_nothing_out_of_bounds(route):
    head = scenes.untrained_head(2, 1, SIZE, bins=1, device=route.device)
    good = in_pixels(SIZE, (0, 0, 12, 8, 52, 44))
    image, box = torch.tensor([0, 7, torch.nan, 1]), torch.cat((good.box.repeat(3, 1), torch.full((1, 4), torch.nan)))
    found = []
    for labels in (Labels(image, torch.zeros(4), box), good):
        masks = masks_for(head, good)._replace(truth=torch.ones(2, 16, 24).byte())
        assignment = assign(head, labels, Assigner(overlap=masks), backend=route.backend)
        assert assignment.weight.isnan().all() == (labels is not good)
        found.append(results(head, labels, assignment, masks, route.backend))
    assert_same_results(*found)


def test_the_order_of_the_programs_changes_no_bit(emulator):
    head, found = scenes.untrained_head(3, 1, SIZE, device="cuda"), []
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS)
    for emulator.settings.order in ("forward", "random"):
        found.append(results(head, LABELS, assignment, masks, "triton"))
    assert all(map(torch.equal, *found))


@only_routes("triton-gpu")
def test_a_cuda_graph_can_capture_it(route):
    head, labels = scenes.untrained_head(3, 1, SIZE, device="cuda"), Labels(*(part.cuda() for part in LABELS))
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS)
    on_gpu, graph = masks._replace(truth=torch.zeros_like(masks.truth).cuda()), torch.cuda.CUDAGraph()
    results(head, labels, assignment, on_gpu, "triton")
    with torch.cuda.graph(graph):
        found = results(head, labels, assignment, on_gpu, "triton")
    on_gpu.truth.copy_(masks.truth)
    graph.replay()
    assert_same_results(found, on_whole_masks(LABELS, assignment, masks, SIZE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overlap": False}, r"overlap=False .* \(7, height, width\)"),
        ({"prototypes": torch.zeros(3, 31, 16, 24)}, r"prototypes must have shape \(3, 32, rows, columns\)"),
        ({"coefficients": torch.zeros(3, 126, 32)}, r"coefficients must have shape \(3, prototypes, 126\)"),
        ({"truth": torch.zeros(3, 16, 24, requires_grad=True)}, "no gradient for the true masks"),
    ],
)
def test_bad_masks_are_named(change, message):
    head = scenes.untrained_head(3, 1, SIZE)
    with pytest.raises(ValueError, match=message):
        mask_loss(head, LABELS, assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS)._replace(**change))


def test_another_heads_assignment_and_a_second_derivative_are_refused():
    head, other = scenes.untrained_head(3, 1, SIZE), scenes.untrained_head(3, 1, (64, 64))
    masks = masks_for(head, LABELS)
    with pytest.raises(ValueError, match="not of this head"):
        mask_loss(head, LABELS, assignment_of(LABELS, POSITIVES, other), masks)
    loss = mask_loss(head, LABELS, assignment_of(LABELS, POSITIVES, head), masks)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, masks.prototypes, create_graph=True)


@two_forms
def test_the_semantic_term_is_bce_and_dice(route):
    logits, classes = route.tensor(3 * torch.randn(2, 3, 23, 25), grad=True), torch.randint(-1, 2, (2, 23, 25))
    exact = logits.detach().cpu().double().requires_grad_()
    wanted, found = functional.one_hot(classes + 1, 4)[..., 1:].movedim(3, 1).double(), exact.sigmoid()
    dice = (2 * (found * wanted).sum((2, 3)) + 1) / ((found + wanted).sum((2, 3)) + 1)
    expected = functional.binary_cross_entropy(found, wanted) + 1 - dice.mean()
    loss = semantic_loss(logits, classes, gain=2.0, backend=route.backend)
    assert_same_results((loss, *torch.autograd.grad(loss, logits)), (expected, *torch.autograd.grad(expected, exact)))


@two_forms
@pytest.mark.parametrize("top_k", [3, 13])
def test_ranking_scales_each_axis_by_its_own_ratio(route, top_k):
    """Twice the columns, each repeated, leave the masks' IoU as it was, if the boxes' edges lie on pixels."""
    head, labels = scenes.untrained_head(2, 1, SIZE, bins=1, device=route.device), scenes.random_labels(2, 3, 1)
    head.box_logits.data.abs_().round_().add_(0.5)
    masks = masks_for(head, labels._replace(box=labels.box.clamp_(min=0.4)))
    wide = Masks(masks[0], masks.prototypes.repeat_interleave(2, 3), masks.truth.repeat_interleave(2, 2))
    found, expected = (assign(head, labels, Assigner(top_k, overlap=given)) for given in (wide, masks))
    assert_same_results(found, expected)
    assert_same_results(found, assign(head, labels, Assigner(top_k, overlap=masks), backend="reference"))


def test_large_objects_read_the_prototypes_in_place_and_few_times(emulator):
    head, labels = (
        scenes.untrained_head(1, 1, (512, 512), bins=1, device="cuda"),
        in_pixels((512, 512), (0, 0, 0, 0, 512, 512)),
    )
    head.box_logits.data.fill_(64)
    masks = masks_for(head, labels)
    masks = masks._replace(prototypes=masks.prototypes.contiguous(memory_format=torch.channels_last))

    def step():
        loss = mask_loss(head, labels, assign(head, labels, Assigner(overlap=masks)), masks)
        return loss.grad_fn.saved_tensors[1].data_ptr(), torch.autograd.grad(loss, masks.prototypes)[0]

    step()
    with emulator.meter() as launches:
        address, gradient = step()
    assert address == masks.prototypes.data_ptr() and gradient.stride() == masks.prototypes.stride()
    reads = {launch.name: launch.bytes_asked / masks.prototypes.nbytes for launch in launches}
    assert all(1 <= reads[name] < 4 for name in ("mask_iou_kernel", "crop_kernel", "tile_kernel")), reads


@two_forms
def test_saved_prototypes_may_come_back_in_another_layout(route):
    head = scenes.untrained_head(3, 1, SIZE, device=route.device)
    assignment, masks = assignment_of(LABELS, POSITIVES, head), masks_for(head, LABELS)
    masks = masks._replace(prototypes=masks.prototypes.contiguous(memory_format=torch.channels_last))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        found = results(head, LABELS, assignment, masks, route.backend)
    assert_same_results(found, on_whole_masks(LABELS, assignment, masks, SIZE))


def test_ranking_compiles_nothing_later_for_finer_masks_or_no_objects(emulator):
    head = scenes.untrained_head(3, 1, SIZE, bins=1, device="cuda")
    masks = masks_for(head, LABELS)
    assign(head, LABELS, Assigner(overlap=masks))
    compiled = len(emulator.kernels)
    for labels, ratio in ((LABELS, 1), (LABELS, 3), (in_pixels(SIZE), 4)):
        assign(head, labels, Assigner(overlap=masks_for(head, labels, ratio=ratio)))
    assert len(emulator.kernels) == compiled
