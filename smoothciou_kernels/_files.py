"""Writes files so that a kill or a full disk never leaves half of one, and reads versioned JSON."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. Afterwards that file replaces `path` in one step."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n", encoding="utf-8")


def split_version(stored: object, source: object, *versions: int) -> tuple[int, dict[str, Any]]:
    """Returns the format's version, which must be one of `versions`, and the rest of the content."""
    content = dict(stored) if isinstance(stored, dict) else {}
    found = content.pop("format_version", None)
    if found is None:
        raise ValueError(f"{source} has no format_version, so smoothciou_kernels did not write it. Move it away.")
    if found not in versions:
        raise ValueError(
            f"{source} has format_version {found!r}, and this release of smoothciou_kernels reads "
            f"{' and '.join(map(str, versions))}. If a newer release wrote it, upgrade."
        )
    return found, content


def version_and_content(path: Path, *versions: int) -> tuple[int, dict[str, Any]]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    return split_version(stored, path, *versions)


def read_versioned(path: Path, *versions: int) -> dict[str, Any]:
    return version_and_content(path, *versions)[1]


def check_folder(folder: Path) -> None:
    """Raises unless files can be written in this folder, once it is made."""
    folder = folder.absolute()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write results to {folder}: {nearest} is a file, not a folder")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"cannot write results to {folder}: {nearest} is not writable ({error.strerror})") from error
