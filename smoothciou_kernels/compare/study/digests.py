"""Short hashes of files and settings, used to notice when one of them changes."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_version(path: str | Path) -> tuple[int, ...] | None:
    """A cheap value that changes whenever the file is written. None if there is no such file."""
    status = os.stat(path) if os.path.isfile(path) else None
    return status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(path: str | Path) -> str | None:
    """The hash of a file's contents, or None if there is no such file. An unchanged file is read only once."""
    return _cached_file_digest(os.path.abspath(path), file_version(path))


@cache
def _cached_file_digest(path: str, version: tuple[int, ...] | None) -> str | None:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16] if version else None
