"""The one training among the quick tests. The others are marked slow."""

import pytest

from .helpers import TINY, interrupt, logged, tilted

pytest.importorskip("ultralytics")
from ultralytics import YOLO

from smoothciou_kernels import kinds
from smoothciou_kernels.yolo import patch


def test_a_run_trains_stops_and_resumes_with_its_own_loss(arguments, tmp_path, uses):
    ranking = kinds.ranks(lambda pair, beta=0.1: tilted(pair, beta))
    last = interrupt(patch(YOLO(TINY), lambda_dist=(5, 2), assign_with=ranking), **arguments)
    model = patch(YOLO(last), assign_with=ranking)
    model.train(resume=True)
    criterion = model.trainer.fused_criterion
    assert criterion.fused and (criterion.assigner.beta, criterion.assign_with_beta) == (6, 0.1)
    assert [options["lambda_dist"] for training, options in uses if training] == [5, 5, 2, 2]
    assert logged(tmp_path / "run", "epoch") == [1, 2] and YOLO(last).ckpt["smoothciou"]["resumed_at"] == [1]
