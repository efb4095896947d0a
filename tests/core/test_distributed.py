import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from smoothciou_kernels import box_loss


def setting():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 4), torch.randn(2, 10, 8), torch.rand(2, 10, 4) + 3, torch.arange(20).view(2, 10) < 6


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    layer, features, target, mask = setting()
    model, grads = torch.nn.parallel.DistributedDataParallel(layer), []
    positives = mask[rank].sum()
    dist.all_reduce(positives)
    for indexed in (False, True):
        model.zero_grad()
        rows = mask[rank] if indexed else slice(None)
        pred, options = (
            model(features[rank]) + 4,
            {"mask": None if indexed else mask[rank], "avg_factor": positives / 2},
        )
        box_loss(pred[rows], target[rank][rows], box_format="cxcywh", backend="native", **options).backward()
        grads.append(layer.weight.grad.clone())
    torch.save(grads, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_one_without_positives_give_one_process_gradient(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    layer, features, target, mask = setting()
    box_loss((layer(features) + 4)[mask], target[mask], box_format="cxcywh", backend="reference").backward()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [layer.weight.grad] * 2)
