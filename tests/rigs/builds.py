"""Compiles what the tests need, and keeps it under build/ until a source or a flag changes."""

import functools
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import ModuleType

from filelock import FileLock

ROOT = Path(__file__).parents[2]
RIGS = Path(__file__).parent
CXX = ("g++", "-std=c++20", "-pthread", "-Wno-psabi", "-Icsrc")
EXTENSION = (*CXX, "-shared", "-fPIC", f"-I{sysconfig.get_paths()['include']}")
SOURCES = tuple(sorted((ROOT / "csrc").iterdir()))
FEW_FORMULAS = 4


def copy_with_few_formulas(folder: Path) -> Path:
    """A copy of csrc/ that holds only the first `FEW_FORMULAS`, and so compiles several times as fast."""
    header = shutil.copytree(ROOT / "csrc", folder) / "kinds.h"
    cases = re.compile(r" +case (\d+):.*\n")
    header.write_text(cases.sub(lambda case: case[0] if int(case[1]) < FEW_FORMULAS else "", header.read_text()))
    return folder


def compiled(name: str, command: tuple[str, ...], sources: tuple[Path, ...] = SOURCES) -> Path:
    """Runs the command in the checkout, with `-o` added."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(command).encode()).hexdigest()[:16]
    output = ROOT / "build" / "tests" / digest / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if not output.exists():
            subprocess.run([*command, "-o", f"{output}.part"], cwd=ROOT, check=True)
            Path(f"{output}.part").rename(output)
    return output


@functools.cache
def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
