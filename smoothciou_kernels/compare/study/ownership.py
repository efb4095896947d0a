"""Keeps a study from overwriting a file that it did not write, or that the user has edited since."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ..._files import read_versioned, write_versioned
from .digests import file_digest
from .meter import read_run_record
from .migrations import set_report_aside

FORMAT_VERSION = 1
LOCK, _WRITTEN = ".smoothciou.lock", "written.json"
_PLOTS = ("differences", "ap_by_epoch", "precision_recall", "loss_curves", "shape_error", "gradients", "hard_images")
_REPORT = [f"{plot}.{suffix}" for plot in _PLOTS for suffix in ("png", "pdf")]
_REPORT += ["report.md", "report.tex", "report.csv", "report.json"]


def check_report_files(project: Path) -> list[str | None]:
    """Raises unless the report's files are missing or as the study wrote them. Returns their hashes."""
    written = []
    if (project / _WRITTEN).exists():
        written = read_versioned(project / _WRITTEN, FORMAT_VERSION).get("hashes", [])
    else:
        set_report_aside(project, _REPORT)
    found = {name: file_digest(project / name) for name in _REPORT if (project / name).exists()}
    if foreign := [name for name in found if found[name] not in written]:
        raise ValueError(
            f"{project} holds {', '.join(foreign)}, which this study did not write or which has been edited since. "
            "The report would overwrite it: move, rename or delete it, or choose another project=."
        )
    return list(found.values())


@contextmanager
def report_drafts(project: Path) -> Iterator[Path]:
    """Yields an empty folder. The files that are written there then replace the report."""
    with tempfile.TemporaryDirectory(dir=project) as folder:
        yield Path(folder)
        drafts = list(Path(folder).iterdir())
        with FileLock(project / LOCK):
            # The old hashes stay, in case the process is killed when only some files have been replaced.
            hashes = check_report_files(project) + list(map(file_digest, drafts))
            write_versioned(project / _WRITTEN, FORMAT_VERSION, {"hashes": hashes})
            for draft in drafts:
                draft.replace(project / draft.name)


def check_unused(run: Path) -> None:
    """Raises if a run cannot start in this folder. Ultralytics writes args.yaml before the run has a record."""
    files = sorted(file.name for file in run.rglob("*") if file.is_file())
    has_results = any(name == "results.csv" or name.endswith(".pt") for name in files)
    if files and not read_run_record(run) and (has_results or "args.yaml" not in files):
        raise ValueError(f"{run} holds files that this study did not write, such as {files[0]}. Move them away.")
