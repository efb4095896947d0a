"""Short stand-ins for files' contents, by which a change is noticed."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any


def digest(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: str | Path) -> str | None:
    """None for a missing file. An unchanged one is read once in a process, so this is cheap to ask before each run."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return _read(os.path.abspath(path), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _read(path: str, _version: tuple[int, ...]) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
