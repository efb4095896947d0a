"""Compiles every kind and every format for one target. A compiler may abort, so this is a process of its own."""

import sys
from functools import partial

import torch

from bench import machine_code
from smoothciou_kernels import box_loss, box_loss_and_grad
from smoothciou_kernels.core.backends import verify
from smoothciou_kernels.core.options import UPRIGHT_FORMATS

from ..codegen.random_formulas import random_formula
from ..helpers import FORMULAS
from ..rigs.cuda import compile_for


def main(target):
    boxes = torch.rand(9000, 4, device="cuda")

    def check(name, work, launches):
        print(name, flush=True)
        kernels = compile_for(target, work)
        assert [machine_code.spilled_bytes(kernel) for kernel in kernels] == [0] * launches

    def with_everything():
        pred, other = (boxes.to(dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float16))
        extras = {"weight": boxes[:, 0], "mask": boxes[:, 0] > 0, "lambda_dist": torch.tensor(3, device="cuda")}
        box_loss(pred, other, box_format="xyxy", backend="triton", **extras).backward()

    both = partial(box_loss_and_grad, boxes[:9], boxes[:9], backend="triton")
    for turn, (name, formula) in enumerate(FORMULAS.items()):
        # To save time, the other targets take the formats in turns.
        for box_format in UPRIGHT_FORMATS if target == "sm_90" else [UPRIGHT_FORMATS[turn % len(UPRIGHT_FORMATS)]]:
            check(f"{name} {box_format}", partial(both, box_format=box_format, **formula), 1)
    check(
        "SmoothCIoULoss()",
        lambda: box_loss(boxes[:9].clone().requires_grad_(), boxes[:9], box_format="cxcywh").backward(),
        2,
    )
    turned = partial(box_loss_and_grad, *torch.rand(2, 9, 5, device="cuda"), box_format="cxcywh_rad", backend="triton")
    for kind in ("smooth_ciou", "0.25*inner_siou+0.25*probiou+0.25*gwd+0.25*kld"):
        check(f"{kind} cxcywh_rad", partial(turned, kind=kind), 1)
    check("everything", with_everything, 3)
    check("float64", partial(box_loss_and_grad, boxes[:9].double(), boxes[:9], box_format="xywh", kind="ciou"), 1)
    if target == "sm_120":
        verify.attempt = lambda *_: None  # nothing runs here
        chain = lambda pair: pair.dx1.abs() + pair.dx2.abs() + pair.dy1.abs() + pair.dy2.abs()  # noqa: E731
        for kind in (chain, *map(random_formula, range(5))):
            assert compile_for(
                target, partial(box_loss, boxes, boxes, box_format="cxcywh", kind=kind, backend="triton")
            )
            assert compile_for(target, partial(both, box_format="cxcywh", kind=kind))
    print("all compiled")


if __name__ == "__main__":
    main(sys.argv[1])
