"""usage: smoothciou <command> [key=value ...]

  train     train a YOLO model with any of the losses, or resume a run
  compare   train several losses over several seeds, and report which is better
  bench     time your own training steps, with Ultralytics' loss and with ours
  check     test and time each backend on this machine
  info      list the versions, GPUs and backends

`smoothciou <command> --help` lists a command's arguments, and `smoothciou --version` gives the version."""

import importlib
import re
import sys

from .. import __version__
from ..core.backends.interface import UnusableError
from .parser import split_arguments

_COMMANDS = ("train", "compare", "bench", "check", "info")  # each is a module here, with HELP and main(arguments)
_HELP = {"help", "-h"}
# Errors that a user can fix are shown as one line. Ultralytics raises the last three for bad arguments.
_MISTAKES = (ValueError, OSError, ModuleNotFoundError, UnusableError, SyntaxError, NotImplementedError, AssertionError)


def _run(command: str = "help", *arguments: str) -> None:
    if command in _HELP and arguments:
        command, arguments = arguments[0], ("help",)
    if command in _HELP:
        print(__doc__)
    elif command == "version":
        print(f"smoothciou {__version__}")
    elif command not in _COMMANDS:
        raise ValueError(f"there is no command {command!r}: use {', '.join(_COMMANDS)} or --help")
    else:
        module = importlib.import_module(f".{command}", __package__)
        if _HELP & set(arguments):
            print(module.HELP)
        else:
            module.main(list(arguments))


def main(argv: list[str] | None = None) -> None:
    try:
        _run(*split_arguments(sys.argv[1:] if argv is None else argv))
    except _MISTAKES as error:
        if not str(error):  # a bare assertion is a fault in the code, which needs its traceback
            raise
        without_colours = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        sys.exit(f"smoothciou: {' '.join(without_colours.split())}")
