"""The `smoothciou` command.

Each command is a module with `main(arguments)`, and is imported only when it runs. `usage` has all the help, `parser`
splits the arguments as `yolo` does, and this file turns a user's mistake into one line. Only this package prints.
"""

import importlib
import re
import sys

from .. import __version__
from .._checks import did_you_mean
from .parser import split_arguments
from .usage import COMMANDS, USAGE

_TASKS = ("detect", "segment", "pose", "obb")
# Errors that a user can fix are shown as one line. Ultralytics raises the last three for bad arguments.
_MISTAKES = (ValueError, OSError, ImportError, SyntaxError, NotImplementedError, AssertionError)


def _run(words: list[str]) -> None:
    command = next((word for word in words if word not in (*_TASKS, "help", "-h")), None)
    if command is None:
        print(USAGE)
    elif command == "version":
        print(f"smoothciou {__version__}")
    elif command not in COMMANDS:
        hint = did_you_mean(command, [*COMMANDS, *_TASKS]) or f": use {', '.join(COMMANDS)} or --help"
        raise ValueError(f"there is no command {command!r}{hint}")
    elif "help" in words or "-h" in words:
        print(COMMANDS[command])
    else:
        from ..core.backends.interface import UnusableError  # not sooner, since it imports torch

        words.remove(command)
        try:
            importlib.import_module(f".{command}", __package__).main(words)
        except UnusableError as error:
            raise ValueError(error) from error


def main(argv: list[str] | None = None) -> None:
    try:
        _run(split_arguments(sys.argv[1:] if argv is None else argv))
    except _MISTAKES as error:
        if not str(error):  # a bare assertion is a fault in the code, which needs its traceback
            raise
        without_colours = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        sys.exit(f"smoothciou: {' '.join(without_colours.split())}")
