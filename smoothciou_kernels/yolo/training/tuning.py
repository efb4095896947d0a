"""Runs Ultralytics' `tune()` with our loss. Its tuner picks the values, and we train each trial in this process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ultralytics.engine.tuner import Tuner
from ultralytics.utils import DEFAULT_CFG_DICT

from ..._files import read_versioned, write_versioned
from .. import compat
from ..arguments import KIND_PREFIX, check_training, load_model, read_pair
from ..errors import UnsupportedError
from ..options import LossSettings
from .record import Record

_FILE_NAME, _FILE_VERSION = "smoothciou_tune.json", 1


def _first_values(space: dict[str, Any], options: dict[str, Any]) -> dict[str, float]:
    """Checks the loss's settings in the search space. Returns the value of each in the first trial."""
    settings = LossSettings(**options)
    first, now = {}, settings.options()
    for key in (key for key in space if key not in DEFAULT_CFG_DICT):
        name, (low, high) = key.removeprefix(KIND_PREFIX), space[key][:2]
        if isinstance(now.get(name), list):
            raise ValueError(f"tune would replace the schedule of {name}. Leave it out of either patch or the space.")
        for bound in (low, high):
            settings.replace(**{name: float(bound)})
        first[key] = now.get(name, (low + high) / 2)
    return first


def _check_same_loss(folder: Path, settings: LossSettings) -> None:
    """A resumed search builds on the earlier trials, so they must have had this loss."""
    file = folder / _FILE_NAME
    if not any(folder.glob("tune_results.*")):
        folder.mkdir(parents=True, exist_ok=True)
        write_versioned(file, _FILE_VERSION, {"loss": settings.options(named=True), "identity": settings.identity()})
    elif not (file.exists() and Record(**read_versioned(file, _FILE_VERSION)).matches(settings)):
        raise ValueError(f"the search in {folder} used another loss. Patch the model as before, or start a new search.")


def tune(patch: Callable[..., Any], model: Any, options: dict[str, Any], *args: Any, **arguments: Any) -> Any:
    if arguments.get("use_ray") or any(args[:1]):
        raise UnsupportedError("use_ray=True is not supported on a patched model: use Ultralytics' own tuner")
    check_training({name: arguments[name] for name in arguments if not name.startswith(compat.TUNER_ARGUMENTS)})
    first = _first_values(arguments.get("space") or {}, options)
    untrained: list[Any] = []  # the values of a trial that has not yet reached `train`

    def train(command: list[str]) -> None:
        untrained.clear()
        training = dict(map(read_pair, command))
        searched = {key.removeprefix(KIND_PREFIX): training.pop(key) for key in first}
        trial = patch(load_model(training.pop("model"), training.pop("task")), **options | searched)
        trial.soft_nms_decay = vars(model).get("soft_nms_decay")
        trial.train(**training)

    def check_trained() -> None:
        if untrained:
            raise UnsupportedError("this release of Ultralytics did not train the trial with our loss: do not use it")

    class LossTuner(Tuner):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _check_same_loss(self.tune_dir, LossSettings(**options))
            for key, value in first.items():
                setattr(self.args, key, value)

        def _mutate(self, *args: Any, **kwargs: Any) -> Any:
            check_trained()
            untrained.append(super()._mutate(*args, **kwargs))
            return untrained[0]

    with compat.tuning_with(LossTuner, train):
        result = type(model).tune(model, *args, **arguments)
    check_trained()
    return result
