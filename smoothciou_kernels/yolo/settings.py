"""A run's loss settings, and the file that keeps them beside its results."""

import json
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

from ..core.options import Options, checked_number

FILE_NAME = "smoothciou.json"
FORMAT_VERSION = 1
SCOPES = ("criterion", "box")
# These say how the loss is computed, not which loss it is, so a resumed run may change them.
_MACHINERY = ("backend", "scope")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class LossSettings:
    kind: str = "smooth_ciou"
    lambda_dist: float | tuple[float, float] = 3.0
    eps_shape: float = 0.1
    diagonal: str = "max"
    backend: str = "auto"
    scope: str = "criterion"

    def __post_init__(self) -> None:
        Options(self.kind, "xyxy", self.diagonal, "mean", self.backend).checked()
        if self.scope not in SCOPES:
            raise ValueError(f"scope must be 'criterion' or 'box', not {self.scope!r}")
        scheduled = isinstance(self.lambda_dist, tuple | list)
        ends: Any = self.lambda_dist if scheduled else [self.lambda_dist]
        if len(ends) != 1 + scheduled or not all(map(_is_number, ends)):
            raise ValueError(f"lambda_dist must be a number or a pair (first, last), not {self.lambda_dist!r}")
        if not _is_number(self.eps_shape):
            raise ValueError(f"eps_shape must be a number, not {self.eps_shape!r}")
        ends = tuple(checked_number("lambda_dist", end) for end in ends)
        object.__setattr__(self, "lambda_dist", ends if scheduled else ends[0])
        object.__setattr__(self, "eps_shape", checked_number("eps_shape", self.eps_shape))

    def lambda_at(self, epoch: int, epochs: int) -> float:
        """Epochs count from 0."""
        if not isinstance(self.lambda_dist, tuple):
            return self.lambda_dist
        first, last = self.lambda_dist
        progress = min(epoch / max(epochs - 1, 1), 1.0)
        return first * (1 - progress) + last * progress

    def __str__(self) -> str:
        if self.kind != "smooth_ciou":
            return self.kind
        return f"{self.kind} (lambda_dist={self.lambda_dist}, eps_shape={self.eps_shape}, diagonal={self.diagonal})"

    def save(self, run: Path) -> None:
        write_versioned(run / FILE_NAME, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, run: Path) -> "LossSettings":
        path = run / FILE_NAME
        stored = read_versioned(path, FORMAT_VERSION)
        if set(stored) != set(NAMES):
            raise ValueError(f"{path} must hold exactly {', '.join(NAMES)}, not {', '.join(stored)}")
        try:
            return cls(**stored)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error


NAMES = tuple(field.name for field in fields(LossSettings))


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    """Replaces the file in one step, so that a kill never leaves half of it."""
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    found = content.pop("format_version", None) if isinstance(content, dict) else None
    if found != version:
        raise ValueError(
            f"{path} has format_version {found!r}, and this release of smoothciou_kernels reads {version}. "
            "If a newer release wrote it, upgrade."
        )
    return content


def settings_to_resume(checkpoint: Path, asked: dict[str, Any]) -> LossSettings:
    """The run's own settings, which `asked` may repeat but not contradict."""
    run, wanted = checkpoint.resolve().parents[1], LossSettings(**asked)
    if not (run / FILE_NAME).exists():
        if "kind" in asked:
            return wanted
        raise FileNotFoundError(
            f"{run / FILE_NAME} is missing, so the loss that {checkpoint} was trained with is unknown. Restore the "
            "file, or name the loss with kind= and its settings. A plain Ultralytics run has kind='ciou'."
        )
    stored = LossSettings.load(run)
    conflicts = [
        f"{name}={getattr(wanted, name)!r} (the run has {getattr(stored, name)!r})"
        for name in asked
        if name not in _MACHINERY and getattr(wanted, name) != getattr(stored, name)
    ]
    if conflicts:
        raise ValueError(f"cannot resume {run} with {', '.join(conflicts)}. Leave that out, or start a new run.")
    return replace(stored, **{name: asked[name] for name in _MACHINERY if name in asked})
