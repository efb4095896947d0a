"""What a study consists of, and the training of its runs."""

import os
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import ultralytics
from filelock import FileLock, Timeout
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils import LOGGER
from ultralytics.utils.checks import check_version

from ..core import backends
from ..yolo import patch
from ..yolo.settings import LossSettings, read_versioned, write_versioned
from .dataset import load_split

FORMAT_VERSION = 1
OLDEST_ULTRALYTICS = "8.4.190"
_SET_FOR_EACH_RUN = ("seed", "name", "resume", "exist_ok", "save_dir", "mode", "cfg")
# These change the labels or the files that the report reads.
_UNSUPPORTED = {"single_cls": False, "classes": None, "save": True, "split": "val"}
# These do not change what is learned, so one study may be continued with others.
_MACHINERY = ("device", "workers", "cache", "plots", "verbose")


def name_of(loss: LossSettings) -> str:
    """The kind and the settings that are not the defaults. It names a folder too."""
    parts, default = [loss.kind], LossSettings()
    for name in ("lambda_dist", "eps_shape", "diagonal"):
        value = getattr(loss, name)
        if value != getattr(default, name):
            if loss.kind != "smooth_ciou":
                raise ValueError(f"{name} is a setting of smooth_ciou, and would not change {loss.kind}")
            ends = value if isinstance(value, tuple) else (value,)
            parts.append(f"{name}={'to'.join(str(end).removesuffix('.0') for end in ends)}")
    return ",".join(parts)


@dataclass(frozen=True)
class Run:
    loss: LossSettings
    seed: int
    folder: Path

    @property
    def checkpoint(self) -> Path:
        return self.folder / "weights" / "last.pt"

    def state(self) -> str:
        """ "new", "started" or "finished"."""
        try:
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=False)
        except FileNotFoundError:
            return "new"
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"{self.checkpoint} is damaged, as by a kill while it was written ({error}). Put best.pt in its "
                "place to go on from there, or delete the run's folder to train it again."
            ) from error
        return "started" if 0 <= saved["epoch"] < saved["train_args"]["epochs"] - 1 else "finished"


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


class Study:
    """Checks every setting and the data set on construction, before anything trains."""

    def __init__(self, project: Path, losses: list[LossSettings], seeds: int, arguments: dict[str, Any]) -> None:
        if not check_version(ultralytics.__version__, f">={OLDEST_ULTRALYTICS}"):
            raise ValueError(
                f"compare needs Ultralytics {OLDEST_ULTRALYTICS} or later: releases such as 8.3.253 give every seed "
                "the same batches, which would make the intervals too narrow"
            )
        self.project, self.names = project.resolve(), [name_of(loss) for loss in losses]
        if len(set(self.names)) < max(len(losses), 2):
            raise ValueError(f"a study needs two or more different losses, not {self.names}")
        if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
            raise ValueError(f"seeds must be the number of seeds, at least 1, not {seeds!r}")
        self.seeds, self.arguments = seeds, _checked(arguments)
        self.data = _checked_data(self.arguments["data"])
        for backend in {loss.backend for loss in losses} - {"auto"}:
            if not backends.backends()[backend].usable:
                raise ValueError(f"backend={backend} cannot run: {backends.backends()[backend].reasons}")
        # Seed by seed, so that an unfinished study is still balanced.
        self.runs = [
            Run(loss, seed, self.project / name / f"seed{seed}")
            for seed in range(seeds)
            for name, loss in zip(self.names, losses, strict=True)
        ]
        self._record()

    def _record(self) -> None:
        path = self.project / "study.json"
        training = {name: repr(value) for name, value in self.arguments.items() if name not in _MACHINERY}
        self.project.mkdir(parents=True, exist_ok=True)
        with FileLock(self.project / "study.lock"):
            has_runs = any(self.project.glob("*/seed*/weights/last.pt"))
            if path.exists() and (has_runs or any(map(_is_held, self.project.glob("*/seed*.lock")))):
                stored = read_versioned(path, FORMAT_VERSION)["training"]
                changed = sorted(name for name in {*stored, *training} if stored.get(name) != training.get(name))
                if changed:
                    before = ", ".join(f"{name}={stored.get(name, 'its default')}" for name in changed)
                    raise ValueError(f"{self.project} holds runs with {before}. Repeat that, or name another project.")
            write_versioned(path, FORMAT_VERSION, {"training": training})

    def train(self) -> None:
        """Runs that another process is training are passed over at first, and waited for in the end."""
        for timeout in (0, -1):
            for number, run in enumerate(self.runs, 1):
                run.folder.parent.mkdir(exist_ok=True)
                try:
                    with FileLock(run.folder.with_suffix(".lock"), timeout=timeout):
                        state = run.state()
                        if timeout == 0 or state != "finished":
                            doing = {"new": "training", "started": "resuming", "finished": "already finished"}[state]
                            LOGGER.info(
                                f"smoothciou: run {number} of {len(self.runs)}, {run.loss}, seed {run.seed}: {doing}"
                            )
                        if state != "finished":
                            self._train(run, resume=state == "started")
                except Timeout:
                    LOGGER.info(f"smoothciou: run {number} of {len(self.runs)} is with another process")

    def _train(self, run: Run, resume: bool) -> None:
        arguments = dict(self.arguments)
        model = arguments.pop("model")
        if resume:
            machinery = {name: value for name, value in arguments.items() if name in _MACHINERY}
            # The checkpoint remembers its old folder, and the study may have been moved.
            places = {"data": arguments["data"], "save_dir": str(run.folder)}
            model, arguments = run.checkpoint, {"resume": True, **places, **machinery}
        else:
            arguments.setdefault("patience", 0)  # stopping early would give the losses unequal training
            arguments |= {
                "seed": run.seed,
                "project": str(run.folder.parent),
                "name": run.folder.name,
                "exist_ok": True,
            }
        patch(YOLO(model), **asdict(run.loss)).train(**arguments)
        if run.state() != "finished":
            raise RuntimeError(f"training ended, but {run.checkpoint} is not a finished run's")


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in ("model", "data"):
        if not isinstance(arguments.get(name), str):
            raise ValueError(f"compare needs {name}=, as `yolo train` takes it")
    for name, value in arguments.items():
        if name in _SET_FOR_EACH_RUN or value != _UNSUPPORTED.get(name, value):
            raise ValueError(f"compare does not take {name}={value}")
    get_cfg(overrides=arguments)
    model = patch(YOLO(arguments["model"]))
    if model.task != "detect":
        raise ValueError(f"compare takes a detection model, not a {model.task} one")
    files = {name: os.path.abspath(arguments[name]) for name in ("model", "data") if Path(arguments[name]).exists()}
    return arguments | files


def _checked_data(name: str) -> dict[str, Any]:
    data = check_det_dataset(name, autodownload=False)
    for split in ("train", "val"):
        load_split(data, split)
    return data
