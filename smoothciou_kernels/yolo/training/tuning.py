"""Runs Ultralytics' `tune()` with our loss. Its tuner picks the values, and we train each trial in this process."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ultralytics.engine.tuner import Tuner
from ultralytics.utils import DEFAULT_CFG_DICT

from ..._files import read_versioned, write_versioned
from ...core.roles import model_defaults
from .. import compat
from ..arguments import KIND_PREFIX, check_training, load_model, read_pair
from ..criterion.criterion import own_kind, settings_for
from ..errors import UnsupportedError
from .record import Record

_FILE_NAME, _FILE_VERSION = "smoothciou_tune.json", 1


def _first_value(network: Any, options: dict[str, Any], name: str, bounds: tuple[float, float]) -> float:
    """Checks that the trials would use this setting of the loss. Returns its value in the first trial."""
    now, *ends = (settings_for(network, options | more).options() for more in ({}, *({name: end} for end in bounds)))
    # The name may stand for several settings: those of a sum's parts, and that of `otherwise`.
    used = [each for each in ends[0] if name in each and (ends[0][each], ends[1][each]) == bounds]
    if not used:
        raise ValueError(f"no trial would use {name}, since patch was given each of the settings that it stands for")
    if any(isinstance(now.get(each), list) for each in used):
        raise ValueError(f"tune would replace the schedule of {name}. Leave it out of either patch or the space.")
    return now.get(used[0], sum(bounds) / 2)


def _options_in(folder: Path, network: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The trials' options. A resumed search builds on the earlier trials, so they must have had this loss."""
    file = folder / _FILE_NAME
    if not any(folder.glob("tune_results.*")):
        settings = settings_for(network, options)
        folder.mkdir(parents=True, exist_ok=True)
        write_versioned(file, _FILE_VERSION, {"loss": settings.options(named=True), "identity": settings.identity()})
        return options
    record = Record(**read_versioned(file, _FILE_VERSION)) if file.exists() else Record()
    defaults = model_defaults(own_kind(network), options)  # an earlier release may have recorded others
    options = options | {name: record.loss.get(name, default) for name, default in defaults.items()}
    if not record.matches(settings_for(network, options)):
        raise ValueError(f"the search in {folder} used another loss. Patch the model as before, or start a new search.")
    return options


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A training seeds the generators from which the tuner draws. Ultralytics' own trials have a process each."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def tune(patch: Callable[..., Any], model: Any, options: dict[str, Any], *args: Any, **arguments: Any) -> Any:
    if arguments.get("use_ray") or any(args[:1]):
        raise UnsupportedError("use_ray=True is not supported on a patched model: use Ultralytics' own tuner")
    check_training({name: arguments[name] for name in arguments if not name.startswith(compat.TUNER_ARGUMENTS)})
    first = {
        key: _first_value(model.model, options, key.removeprefix(KIND_PREFIX), (float(ends[0]), float(ends[1])))
        for key, ends in (arguments.get("space") or {}).items()
        if key not in DEFAULT_CFG_DICT
    }
    untrained: list[Any] = []  # the values of a trial that has not yet reached `train`
    errors: list[Exception | None] = []  # of each trial. The tuner only logs them.

    def train(command: list[str]) -> None:
        untrained.clear()
        training = dict(map(read_pair, command))
        searched = {key.removeprefix(KIND_PREFIX): training.pop(key) for key in first}
        try:
            with _keeping_random_state():
                trial = patch(load_model(training.pop("model"), training.pop("task")), **options | searched)
                trial.soft_nms_decay = vars(model).get("soft_nms_decay")
                trial.train(**training)
        except Exception as error:
            errors.append(error)
            raise
        errors.append(None)

    def check_trained(is_last: bool = False) -> None:
        if untrained:
            raise UnsupportedError("this release of Ultralytics did not train the trial with our loss: do not use it")
        if errors and (last := errors[-1]) and (isinstance(last, UnsupportedError) or (is_last and all(errors))):
            raise last

    class LossTuner(Tuner):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            nonlocal options
            super().__init__(*args, **kwargs)
            options = _options_in(self.tune_dir, model.model, options)
            for key, value in first.items():
                setattr(self.args, key, value)

        def _mutate(self, *args: Any, **kwargs: Any) -> Any:
            check_trained()
            untrained.append(super()._mutate(*args, **kwargs))
            return untrained[0]

    with compat.tuning_with(LossTuner, train):
        result = type(model).tune(model, *args, **arguments)
    check_trained(is_last=True)
    return result
