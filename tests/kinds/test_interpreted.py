"""Every kind under Triton's interpreter, in one process, since it must be chosen before Triton is imported."""

import pytest

from ..helpers import run_python

PROGRAM = """
import torch
from smoothciou_kernels import box_loss_and_grad
from smoothciou_kernels.kinds.definition import FORMULAS


def compare(kind, **settings):
    options = {"box_format": "cxcywh", "kind": kind, "reduction": "none", **settings}
    results = [box_loss_and_grad(pred, target, backend=name, **options) for name in ("triton", "reference")]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, msg=lambda text: f"{kind}: {text}")


def switching(pair, low=0.2, high=0.7):
    near = ((low < high) & (pair.iou > low)) | ~(high <= 1) | ((low == 0) & (high > 0.5))
    return torch.where(near, 1 - pair.iou, (high > low) * pair.dx.abs() + (low + high).sqrt().atan())


torch.manual_seed(0)
pred, target = torch.rand(2, 9, 4).add(0.5)
for kind, choices in FORMULAS.values():
    compare(kind.name, **dict.fromkeys(kind.filled, 0.9), **dict(zip(kind.choices, choices)))
compare("focaler_ciou", low=torch.tensor(0.1), high=0.6)
compare(switching)
pred, target = torch.rand(2, 9, 5).add(0.5)
compare("0.5*inner_ciou+0.5*probiou", box_format="cxcywh_rad")
print("compared", len(FORMULAS))
"""


@pytest.mark.slow
def test_every_kind_gives_the_references_result():
    pytest.importorskip("triton", minversion="3.3")
    assert "compared" in run_python("-c", PROGRAM, env={"TRITON_INTERPRET": "1"})
