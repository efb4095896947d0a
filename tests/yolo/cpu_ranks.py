"""A trainer that takes Ultralytics' multi-GPU launch with two CPU ranks."""

import os
from datetime import timedelta
from functools import partialmethod
from unittest import mock

import torch
import torch.distributed as dist
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import RANK


class TwoCpuRanks(DetectionTrainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.world_size, self.ddp = 2, RANK == -1

    def _setup_ddp(self):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", timeout=timedelta(seconds=120))
        wrapper, reduce = torch.nn.parallel.DistributedDataParallel, dist.reduce
        construct = partialmethod(
            lambda self, module, made=wrapper.__init__, **options: made(self, module, **options | {"device_ids": None})
        )
        mock.patch.object(wrapper, "__init__", construct).start()
        mock.patch.object(
            dist, "reduce", lambda tensor, dst, op: reduce(tensor.div_(2), dst)
        ).start()  # gloo has no AVG

    def final_eval(self):
        """Ultralytics' own moves the model to a GPU. This records what the rank trained with instead."""
        criterion = self.model.module.criterion
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters())
        torch.save(
            (criterion.description, criterion.live.calls, criterion.gain, weights),
            self.save_dir / f"rank{RANK}.pt",
        )
