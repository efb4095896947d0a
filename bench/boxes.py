"""Boxes to measure on: made up, or read from a file, with predictions scattered round them."""

import csv
import math
import re
from pathlib import Path

import torch
from torch import Tensor

_SUMMARY = re.compile(r"\s*((grand |sub-?)?totals?|sum|mean|average)\W*", re.IGNORECASE)


def _is_sum(box: list[float], sums: list[float]) -> bool:
    return all(math.isclose(value, total, rel_tol=1e-3) for value, total in zip(box, sums, strict=True))


def read_columns(path: Path, names: tuple[str, ...]) -> Tensor:
    """The named columns of a comma-separated file with a header, as float64 rows. The last four are x, y, w and h."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
        if not set(names) <= set(reader.fieldnames):
            raise ValueError(
                f"{path} must be comma-separated, with a first line that names the columns {','.join(names)}"
            )
        rows: list[list[float]] = []
        sums = [0.0] * 4
        for row in reader:
            if not any(str(cell or "").strip() for cell in row.values()):
                continue
            try:
                values = [float(row[name]) for name in names]
            except (TypeError, ValueError):
                values = [math.nan]
            if None in row or not all(map(math.isfinite, values)):
                raise ValueError(f"{path}, line {reader.line_num}: {','.join(names)} must be plain numbers, not {row}")
            if min(float(row["w"]), float(row["h"])) <= 0:
                raise ValueError(f"{path}, line {reader.line_num}: w and h must be above 0")
            is_summary = any(_SUMMARY.fullmatch(cell or "") for cell in row.values())
            if is_summary or (len(rows) > 1 and _is_sum(values[-4:], sums)):
                raise ValueError(f"{path}, line {reader.line_num}: this is a row of totals, and no box: delete it")
            rows.append(values)
            sums = [total + value for total, value in zip(sums, values[-4:], strict=True)]
    if not rows:
        raise ValueError(f"{path} holds no boxes")
    return torch.tensor(rows, dtype=torch.float64)


def targets(path: Path | None, generator: torch.Generator) -> Tensor:
    """cxcywh in pixels. A file has the columns x, y (the top-left corner), w and h."""
    if path is None:
        centre = 640 * torch.rand(4096, 2, generator=generator)
        size = 8 * 32 ** torch.rand(4096, 1, generator=generator) * 2 ** torch.rand(4096, 2, generator=generator)
        return torch.cat((centre, size), 1)
    corner, size = read_columns(path, ("x", "y", "w", "h")).float().chunk(2, 1)
    return torch.cat((corner + size / 2, size), 1)


def scattered(target: Tensor, generator: torch.Generator, spread: float = 0.2) -> Tensor:
    centre, size = target.chunk(2, 1)
    shift, stretch = (spread * torch.randn(target.shape, generator=generator)).chunk(2, 1)
    return torch.cat((centre + size * shift, size * stretch.exp()), 1)


def as_format(boxes: Tensor, box_format: str) -> Tensor:
    """From cxcywh."""
    centre, size = boxes.chunk(2, -1)
    if box_format == "cxcywh":
        return boxes
    return torch.cat((centre - size / 2, centre + size / 2 if box_format == "xyxy" else size), -1)
