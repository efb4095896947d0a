"""Copies of the installed Ultralytics, edited and installed as people do it."""

import base64
import contextlib
import hashlib
import importlib
import os
import shutil
import sys
from pathlib import Path

import ultralytics

INSTALLED = Path(ultralytics.__file__).parent
RELOADED = ("ultralytics", "smoothciou_kernels.yolo")


class Fork:
    def __init__(self, folder):
        self.folder, self.package = folder, folder / "ultralytics"
        # The compiled files come along, with their sources' times, so that only an edited file is compiled again.
        shutil.copytree(INSTALLED, self.package, ignore=shutil.ignore_patterns("assets", "solutions"))

    def edit(self, file, old, new):
        path = self.package / file
        text = path.read_text(encoding="utf-8")
        assert old in text
        path.write_text(text.replace(old, new, 1), encoding="utf-8")
        os.utime(path, (0, 0))

    def append(self, file, text):
        with (self.package / file).open("a", encoding="utf-8") as opened:
            opened.write(f"\n{text}\n")

    def install(self, version=ultralytics.__version__, direct=False, name="ultralytics"):
        """Writes what pip writes: the hashes of the files as they are now and, unless from an index, their origin."""
        self.edit("__init__.py", ultralytics.__version__, version)
        info = self.folder / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        rows = []
        for file in self.package.glob("utils/*.py"):
            digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
            rows.append(f"ultralytics/utils/{file.name},sha256={digest},{file.stat().st_size}\n")
        (info / "RECORD").write_text("".join(rows))
        if direct:
            (info / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///fork"}')

    @contextlib.contextmanager
    def imported(self):
        """In place of the installed one, with a new import of our adapter. That is quicker than a new process."""

        def unload():
            names = [name for name in sys.modules if any(f"{name}.".startswith(f"{top}.") for top in RELOADED)]
            return {name: sys.modules.pop(name) for name in names}

        adapter, earlier = importlib.import_module(RELOADED[1]), unload()
        sys.path.insert(0, str(self.folder))
        try:
            yield
        finally:
            sys.path.remove(str(self.folder))
            unload()
            sys.modules.update(earlier)
            sys.modules["smoothciou_kernels"].yolo = adapter
