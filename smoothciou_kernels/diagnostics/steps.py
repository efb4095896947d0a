"""Times a real trainer's steps, with Ultralytics' criterion and with ours in turns."""

import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.torch_utils import unset_deterministic, unwrap_model

from .._adapters.verify import cut_off
from ..yolo import compat, make_criterion, patch
from ..yolo.criterion.criterion import set_criterion
from ..yolo.criterion.live import check_labels
from ..yolo.options import LossSettings
from ..yolo.training.resume import Job
from ..yolo.training.trainer import SafeTrainer
from .memory import memory_used
from .timing import device_name

# Nothing is saved or validated, and the steps are like those after the warm-up.
FIXED = {"save": False, "plots": False, "val": False, "warmup_epochs": 0, "verbose": False}
_NAMES = ("stock", "ours")
_SAMPLE_BATCHES = 2
_ENDLESS = 10**6  # epochs


@dataclass
class Costs:
    """What training costs with one criterion. Times are in seconds."""

    turns: list[float] = field(default_factory=list)  # the mean step of each turn, with its waiting
    waits: list[float] = field(default_factory=list)  # the mean wait for the loader in each turn
    criterion: float = 0  # the median of its forward and backward passes
    peak_bytes: int = 0  # if the device counts it


@dataclass
class Timings:
    stock: Costs
    ours: Costs
    loader_pace: float | None  # the workers' time for a batch when nothing else runs, if there are workers
    conditions: str
    device: torch.device


class _Finished(Exception):
    """Carries a result out of Ultralytics' code, such as the Timings before the trainer validates or saves."""


def time_steps(model: Any, options: dict[str, Any], arguments: dict[str, Any], steps: int | None) -> Timings:
    """Trains an `ultralytics.YOLO` with these training arguments. `options` are those of `patch`."""
    base = patch(model, **options).task_map[model.task]["trainer"]
    members = {"job": Job(LossSettings(**options), None, None), "options": options, "steps": steps}
    trainer = type("TimingTrainer", (_TimingTrainer, base), members)
    try:
        with tempfile.TemporaryDirectory() as folder, compat.only_warnings():
            type(model).train(model, trainer=trainer, project=folder, **arguments, **FIXED)
    except _Finished as finished:
        return finished.args[0]
    finally:
        unset_deterministic()
    raise RuntimeError("the trainer stopped before the steps were timed")


class _TimingTrainer(SafeTrainer):
    """Both criteria train the same network from the same loader, so that nothing else differs between them."""

    epochs: int
    _batch_size: int
    _script: Iterator[None]

    def train(self) -> Any:
        if self.world_size > 1:
            raise ValueError("bench times one GPU: give device= one of them, and batch= its share of the batch")
        return super().train()

    def run_callbacks(self, event: str) -> None:
        """Skips Ultralytics' own callbacks, which would log a run to the user's experiment trackers."""
        if event == "on_train_start":
            self._start()
        elif event == "on_train_epoch_start":
            if self.batch_size != self._batch_size:
                raise ValueError(
                    f"batch={self._batch_size} ran out of memory with the {self._in_use} criterion: lower it"
                )
            self._ended = self._now()
        elif event == "on_train_batch_start":
            self._began = time.perf_counter()
        elif event == "on_train_batch_end":
            self._times = self._now() - self._ended, self._began - self._ended
            if self._is_full:  # an epoch's last batch may be short
                next(self._script)
            self._ended = self._now()

    def _now(self) -> float:
        # The trainer reads each step's losses for its progress bar, so this adds no wait of its own.
        if self.device.type == "mps":
            torch.mps.synchronize()
        else:
            getattr(torch, self.device.type).synchronize(self.device)
        return time.perf_counter()

    def _start(self) -> None:
        network = unwrap_model(self.model)
        self._criteria = {"stock": network.init_criterion(), "ours": make_criterion(network, **self.options)}
        self._criteria["ours"].set_epoch(0, self.epochs)
        self._batch_size = self.batch_size
        self._samples: list[dict[str, Any]] = []
        self._crowded: dict[str, Any] = {"cls": ()}
        # `epochs` was needed to choose the optimizer. From now on training must not end, and mosaic must not stop.
        self.args.close_mosaic = _ENDLESS * (self.epochs <= self.args.close_mosaic)
        self.epochs = _ENDLESS
        self._script = self._measure()
        next(self._script)

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        if self._in_use == "ours":
            check_labels(batch, self.data["nc"])  # as a patched trainer does
        self._is_full = len(batch["img"]) == self.train_loader.batch_size
        if self._is_full:
            self._samples = [*self._samples, dict(batch)][-_SAMPLE_BATCHES:]
            self._crowded = max(self._samples[-1], self._crowded, key=lambda sample: len(sample["cls"]))
        return super().preprocess_batch(batch)

    def _use(self, name: str) -> None:
        self._in_use = name
        set_criterion(unwrap_model(self.model), self._criteria[name])

    def _measure(self) -> Iterator[None]:
        """Each `yield` lets the trainer take one step."""
        on_cpu = self.device.type == "cpu"
        # A turn holds whole rounds of gradient accumulation, so that both criteria get as many optimizer steps.
        length = self.accumulate * (1 if on_cpu else math.ceil(4 / self.accumulate))
        rounds = max(math.ceil((self.steps or (12 if on_cpu else 96)) / length), 2)
        for name in _NAMES:  # kernels compile, and the optimizer makes its state
            self._use(name)
            yield from itertools.repeat(None, math.ceil(length / 2) if on_cpu else 2 * length)
        pace, costs = self._loader_pace(), {name: Costs() for name in _NAMES}
        for number in range(rounds):
            for name in _NAMES[:: -1 if number % 2 else 1]:
                self._use(name)
                step = wait = 0.0
                for _ in range(length):
                    yield
                    step, wait = step + self._times[0], wait + self._times[1]
                costs[name].turns.append(step / length)
                costs[name].waits.append(wait / length)
        self._measure_on_the_same_batches(costs, repeats=2 if on_cpu else 10)
        compat.close_loader(self.train_loader)
        raise _Finished(Timings(costs["stock"], costs["ours"], pace, self._conditions(rounds * length), self.device))

    def _conditions(self, steps: int) -> str:
        return (
            f"{Path(self.args.model).name} on {device_name(self.device)}\n"
            f"batch {self.train_loader.batch_size}, {self.args.imgsz} px, "
            f"{'AMP' if self.amp else 'float32'}, {self.train_loader.num_workers} loader workers, "
            f"{steps} steps of each\n"
            f"ours: {self._criteria['ours'].description}"
        )

    def _loader_pace(self) -> float | None:
        """Measured alone, because batches pile up during the slower criterion's turn, and would hide a slow loader."""
        workers = self.train_loader.num_workers
        if not workers:
            return None
        batches = itertools.chain.from_iterable(itertools.repeat(self.train_loader))
        piled_up, counted = workers * self.train_loader.prefetch_factor, 4 * max(workers, 4)
        arrivals = [time.perf_counter() for _ in itertools.islice(batches, piled_up + workers + counted)]
        return (arrivals[-1] - arrivals[-1 - counted]) / counted

    def _autocast(self) -> torch.autocast:
        dtype = torch.bfloat16 if self.args.amp == "bf16" or self.device.type == "cpu" else torch.float16
        return torch.autocast(self.device.type, dtype, enabled=self.amp)

    def _loss(self, batch: dict[str, Any]) -> Tensor:
        with self._autocast():
            if self.args.compile:
                return unwrap_model(self.model).loss(batch, self.model(batch["img"]))[0].sum()
            return self.model(batch)[0].sum()

    def _measure_on_the_same_batches(self, costs: dict[str, Costs], repeats: int) -> None:
        """The criterion's time and the step's memory depend on the objects, and timing a part takes extra syncs."""
        crowded = super().preprocess_batch(dict(self._crowded))
        times: dict[str, list[float]] = {name: [] for name in _NAMES}
        for sample in self._samples:
            batch = super().preprocess_batch(dict(sample))
            copies: dict[int, Tensor] = {}
            inputs = cut_off(self._criterion_inputs(batch), copies)
            leaves = [values for values in copies.values() if values.requires_grad]
            for name in _NAMES * repeats:
                began = self._now()
                with self._autocast():
                    losses = self._criteria[name](*inputs[0], **inputs[1])
                    loss = sum(losses.values()) if isinstance(losses, dict) else losses[0].sum()
                torch.autograd.grad(self.scaler.scale(loss), leaves, allow_unused=True)
                times[name].append(self._now() - began)
        del batch, copies, inputs, leaves, losses, loss  # they would count as the step's memory
        for name in _NAMES:
            self._use(name)
            self.optimizer.zero_grad()
            with memory_used(self.device) as used:
                self.scaler.scale(self._loss(crowded)).backward()
            costs[name].criterion, costs[name].peak_bytes = statistics.median(times[name]), used.held + used.peak

    def _criterion_inputs(self, batch: dict[str, Any]) -> Any:
        """The positional and keyword arguments that the network passes to its criterion."""

        def capture(*given: Any, **named: Any) -> None:
            raise _Finished(given, named)

        set_criterion(unwrap_model(self.model), capture)
        try:
            self._loss(batch)
        except _Finished as finished:
            return finished.args
