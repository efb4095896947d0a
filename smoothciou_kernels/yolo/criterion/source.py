"""Tells the code of a published Ultralytics release from a fork's.

Comparing results cannot do that: an edit may wait for a training argument, or for a later step.
"""

import ast
import base64
import functools
import hashlib
import importlib.metadata
import inspect
import re
import textwrap
from pathlib import Path
from types import CodeType
from typing import Any

import ultralytics
from ultralytics.utils.checks import parse_version

from ..compat import KNOWN_BOX_FUNCTIONS, KNOWN_RELEASES

PACKAGE = Path(ultralytics.__file__ or "").parent
_DISTRIBUTIONS = ("ultralytics", "ultralytics-opencv-headless")
_DIGEST_LENGTH = 16


def _digest(content: bytes) -> str:
    """The start of the hash that a wheel's RECORD gives for a file."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()[:_DIGEST_LENGTH]


def _record_from_index() -> str:
    """The installed files' hashes, or nothing if they may be a fork's, or if we have the release's own."""
    for found in importlib.metadata.distributions(path=[str(PACKAGE.parent)]):
        if found.name in _DISTRIBUTIONS and found.version not in KNOWN_RELEASES:
            # Installers note a folder, a repository or a file as a direct URL. Conda's packages are built from one.
            is_direct = found.read_text("direct_url.json") and "conda" not in (found.read_text("INSTALLER") or "")
            if not is_direct and "+" not in found.version:
                return found.read_text("RECORD") or ""
    return ""


@functools.cache
def is_published(file: str) -> bool:
    """Whether this is a file of Ultralytics, and we can show that it is as it was released."""
    path = Path(file)
    if not (path.is_relative_to(PACKAGE) and path.is_file()):
        return False
    digest = _digest(path.read_bytes().replace(b"\r\n", b"\n"))
    if any(digest in digests for digests in KNOWN_RELEASES.values()):
        return True
    return f"{path.relative_to(PACKAGE.parent).as_posix()},sha256={digest}" in _record_from_index()


def function_digest(source: str) -> str:
    """Layout, comments, annotations, the docstring and the release of Python do not change it."""
    function = ast.parse(textwrap.dedent(source)).body[0]
    if not isinstance(function, ast.FunctionDef):
        return ""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    parts = [*(argument.arg for argument in function.args.args), *map(ast.dump, (*function.args.defaults, *body))]
    return _digest(re.sub(r"\w+=\[\]|[, ]", "", ";".join(parts)).encode())


def is_published_box_function(function: Any) -> bool:
    """The rest of its file may have been edited."""
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return False
    try:
        return is_published(code.co_filename) or function_digest(inspect.getsource(code)) in KNOWN_BOX_FUNCTIONS
    except (OSError, SyntaxError):  # it has no source, or is a lambda
        return False


def is_newer_than_known() -> bool:
    return parse_version(ultralytics.__version__) > max(map(parse_version, KNOWN_RELEASES))
