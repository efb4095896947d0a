"""Sends our trainer to the processes of a multi-GPU run.

Ultralytics starts them from a generated script, which may only import the trainer by name. Our trainer's class is
made at run time and may hold a user's functions, so we pickle it into a file, and this module loads it from there.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._adapters.attach import replaced
from ..errors import UnsupportedError

CLASS_PREFIX = "Fused"
FILE_VARIABLE = "SMOOTHCIOU_TRAINER"


@contextmanager
def sending(trainer_class: type) -> Iterator[None]:
    """Processes that start inside this block can import the class from this module, and get our import path."""
    import cloudpickle

    try:
        content = cloudpickle.dumps(trainer_class)
    except (pickle.PicklingError, TypeError) as error:
        raise UnsupportedError(
            f"your trainer or loss function cannot be sent to several GPUs ({error}). Define it at the top level of a "
            "module that can be imported, as in kind=my_module:my_iou."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trainer")
        file.write_bytes(content)
        path = os.pathsep.join(os.path.abspath(place) for place in (*sys.path, "."))
        with replaced(os.environ, PYTHONPATH=path, **{FILE_VARIABLE: str(file)}):
            yield


def __getattr__(name: str) -> type:
    if not name.startswith(CLASS_PREFIX) or FILE_VARIABLE not in os.environ:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pickle.loads(Path(os.environ[FILE_VARIABLE]).read_bytes())
