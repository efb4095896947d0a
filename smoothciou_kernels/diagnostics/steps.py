"""Times a real trainer's steps, with Ultralytics' criterion and with ours in turns."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.torch_utils import unwrap_model

from ..yolo.criterion.criterion import make_criterion
from ..yolo.criterion.live import check_labels
from ..yolo.training.contrast import with_contrast
from .memory import cpu_peak_bytes, cpu_profiler

ARMS = ("stock", "ours")
_SAMPLE_BATCHES = 2
_ENDLESS = 10**6  # epochs


@dataclass
class Arm:
    """Times are in seconds."""

    turns: list[float] = field(default_factory=list)  # each one's mean step, waiting included
    waits: list[float] = field(default_factory=list)  # and its mean wait for the loader
    criterion: list[float] = field(default_factory=list)
    peak_bytes: int | None = None


@dataclass
class Timings:
    arms: dict[str, Arm]
    steps: int  # of each arm
    loader_pace: float | None  # the workers' time for a batch when nothing else runs, if there are workers
    loss: str
    device: torch.device
    batch: int
    imgsz: int
    workers: int
    amp: bool


class Finished(Exception):
    """Leaves the trainer's loop before it validates or saves."""


def _detached(outputs: Any, leaves: list[Tensor]) -> Any:
    """A head's nested outputs, cut from the network. `leaves` collects those that take a gradient."""
    if isinstance(outputs, dict):
        return {name: _detached(part, leaves) for name, part in outputs.items()}
    if isinstance(outputs, list | tuple):
        return type(outputs)(_detached(part, leaves) for part in outputs)
    if isinstance(outputs, Tensor) and outputs.requires_grad:
        leaves.append(outputs.detach().requires_grad_())
        return leaves[-1]
    return outputs


class TimingMixin:
    """Goes in front of an Ultralytics trainer, and raises Finished with the Timings.

    Both criteria train the one network from the one loader, so that they differ in nothing else.
    """

    options: dict[str, Any]
    steps: int | None
    # The trainer's own attributes.
    accumulate: int
    amp: bool
    args: Any
    batch_size: int
    data: dict[str, Any]
    device: torch.device
    epochs: int
    model: Any
    optimizer: Any
    scaler: Any
    train_loader: Any
    world_size: int

    @property
    def _stock(self) -> Any:
        return super()

    def train(self) -> Any:
        if self.world_size > 1:
            raise ValueError("bench times one GPU: give device= one of them, and batch= its share of the batch")
        return self._stock.train()

    def build_dataset(self, *args: Any, **kwargs: Any) -> Any:
        dataset = self._stock.build_dataset(*args, **kwargs)
        return dataset if self.options.get("contrast_below") is None else with_contrast(dataset)

    def run_callbacks(self, event: str) -> None:
        """Calls none of Ultralytics' own, which would log a run to the user's experiment trackers."""
        if event == "on_train_start":
            self._start()
        elif event == "on_train_epoch_start":
            if self.batch_size != self._batch_size:
                raise ValueError(f"batch={self._batch_size} ran out of memory with the {self._arm} criterion: lower it")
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
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(*[self.device] * (self.device.type != "mps"))
        return time.perf_counter()

    def _start(self) -> None:
        network = unwrap_model(self.model)
        self._criteria = {"stock": network.init_criterion(), "ours": make_criterion(network, **self.options)}
        self._criteria["ours"].set_epoch(0, self.epochs)
        self._batch_size = self.batch_size
        self._samples: list[dict[str, Any]] = []
        self._crowded: dict[str, Any] = {"cls": ()}
        # The epochs have chosen the optimizer. Now they must not run out, and mosaic must stay as it began.
        self.args.close_mosaic = _ENDLESS * (self.epochs <= self.args.close_mosaic)
        self.epochs = _ENDLESS
        self._script = self._measure()
        next(self._script)

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        if self._arm == "ours":
            check_labels(batch, self.data["nc"])  # as a patched trainer does
        self._is_full = len(batch["img"]) == self.train_loader.batch_size
        if self._is_full:
            self._samples = [*self._samples, dict(batch)][-_SAMPLE_BATCHES:]
            self._crowded = max(self._samples[-1], self._crowded, key=lambda sample: len(sample["cls"]))
        return self._stock.preprocess_batch(batch)

    def _use(self, arm: str) -> None:
        self._arm = arm
        unwrap_model(self.model).criterion = self._criteria[arm]

    def _measure(self) -> Iterator[None]:
        """Each `yield` lets the trainer take one step."""
        on_cpu = self.device.type == "cpu"
        # A turn holds whole rounds of gradient accumulation, or one arm would get more of the optimizer's steps.
        length = self.accumulate * (1 if on_cpu else math.ceil(4 / self.accumulate))
        rounds = max(math.ceil((self.steps or (12 if on_cpu else 96)) / length), 2)
        for arm in ARMS:  # kernels compile, and the optimizer makes its state
            self._use(arm)
            yield from itertools.repeat(None, math.ceil(length / 2) if on_cpu else 2 * length)
        pace = self._loader_pace()
        arms = {name: Arm() for name in ARMS}
        for number in range(rounds):
            for arm in ARMS[:: -1 if number % 2 else 1]:
                self._use(arm)
                step = wait = 0.0
                for _ in range(length):
                    yield
                    step, wait = step + self._times[0], wait + self._times[1]
                arms[arm].turns.append(step / length)
                arms[arm].waits.append(wait / length)
        self._measure_on_the_same_batches(arms, repeats=2 if on_cpu else 10)
        conditions = self.device, self.train_loader.batch_size, self.args.imgsz, self.train_loader.num_workers, self.amp
        if hasattr(self.train_loader, "close"):  # in 8.3 the workers stop when the loader is collected
            self.train_loader.close()
        raise Finished(Timings(arms, rounds * length, pace, self._criteria["ours"].description, *conditions))

    def _loader_pace(self) -> float | None:
        """In turns, the quicker arm eats the batches that piled up in the slower one's, which hides the loader."""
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

    def _measure_on_the_same_batches(self, arms: dict[str, Arm], repeats: int) -> None:
        """The criterion's time and the step's memory depend on the objects, and timing a part takes extra syncs."""
        crowded = self._stock.preprocess_batch(dict(self._crowded))
        for name, arm in arms.items():
            self._use(name)
            self.optimizer.zero_grad()
            arm.peak_bytes = self._peak_bytes(crowded)
        for sample in self._samples:
            batch = self._stock.preprocess_batch(dict(sample))
            outputs, leaves = self._head_outputs(batch)
            for _, (name, arm) in itertools.product(range(repeats), arms.items()):
                began = self._now()
                with self._autocast():
                    loss = self._criteria[name](outputs, batch)[0].sum()
                torch.autograd.grad(self.scaler.scale(loss), leaves, allow_unused=True)
                arm.criterion.append(self._now() - began)

    def _head_outputs(self, batch: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        leaves: list[Tensor] = []
        found = []

        def capture(outputs: Any, _batch: Any) -> tuple[Tensor]:
            found.append(_detached(outputs, leaves))
            return (torch.zeros(()),)

        unwrap_model(self.model).criterion = capture
        self._loss(batch)
        return found[0], leaves

    def _peak_bytes(self, batch: dict[str, Any]) -> int | None:
        def step() -> None:
            self.scaler.scale(self._loss(batch)).backward()

        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            step()
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type != "cpu":
            return None
        with cpu_profiler() as profiler:
            step()
        return cpu_peak_bytes(profiler)
