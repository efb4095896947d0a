"""The `smoothciou` command."""

import importlib
import re
import sys
import traceback
from pathlib import Path

from .. import __version__
from ..core.backends.interface import UnusableError

USAGE = """\
usage: smoothciou <command> [key=value ...]

  train     train a YOLO model with any of the losses, or resume a run
  compare   train several losses over several seeds, and report which is better
  bench     time your own training steps, stock Ultralytics beside ours
  check     test and time each backend on this machine
  info      list the versions, GPUs and backends

`smoothciou <command> --help` lists a command's arguments, and `smoothciou --version` gives the version."""

_COMMANDS = {
    "train": ".train",
    "compare": ".compare",
    "bench": ".bench",
    "check": ".check",
    "info": ".info",
}
_HELP = {"help", "-h", "--help"}
# What a user can put right, and so gets as one line. Ultralytics raises the last two for its arguments.
_MISTAKES = (ValueError, OSError, ModuleNotFoundError, UnusableError, SyntaxError, NotImplementedError)


def _is_ultralytics_refusal(error: BaseException) -> bool:
    """It refuses some data sets and arguments with the same classes that a fault in torch has."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return "ultralytics" in Path(origin.filename).parts and (origin.line or "").startswith(("raise ", "assert "))


def _one_line(error: BaseException) -> str:
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())


def _run(command: str, words: list[str]) -> None:
    module = importlib.import_module(_COMMANDS[command], __package__)
    asks_for_help = bool(_HELP & set(words))
    if asks_for_help and hasattr(module, "HELP"):
        print(module.HELP)
    elif status := module.main(["--help"] if asks_for_help else words):
        sys.exit(status)


def main(argv: list[str] | None = None) -> None:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["help"]
    if command in _HELP and words:
        command, words = words[0], ["--help"]
    if command in _HELP:
        print(USAGE)
    elif command == "--version":
        print(f"smoothciou {__version__}")
    elif command not in _COMMANDS:
        sys.exit(f"smoothciou: there is no command {command!r}: use {', '.join(_COMMANDS)} or --help")
    else:
        try:
            _run(command, words)
        except (AssertionError, RuntimeError, *_MISTAKES) as error:
            if not (isinstance(error, _MISTAKES) or (str(error) and _is_ultralytics_refusal(error))):
                raise
            sys.exit(f"smoothciou: {_one_line(error)}")
