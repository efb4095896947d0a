"""Means over seeds, and differences from the baseline with their intervals."""

from typing import Any

import numpy as np
from scipy import stats

UNCLEAR = "no clear difference"


def summary(values: list[float | None], baseline: list[float | None] | None) -> dict[str, Any]:
    """Runs of one seed start alike and see the same batches, so the 95% interval is Student's on the pairs."""
    known = [value for value in values if value is not None]
    result: dict[str, Any] = {"mean": float(np.mean(known)) if known else None, "by_seed": values}
    if baseline is None:
        return result
    gaps = np.array([a - b for a, b in zip(values, baseline, strict=True) if a is not None and b is not None])
    result["difference"] = float(gaps.mean()) if len(gaps) else None
    if len(gaps) < 2 or (gaps.any() and not np.ptp(gaps)):  # equal gaps show nothing of their spread
        return result | {"interval": None, "verdict": "too few seeds to tell"}
    reach = stats.t.ppf(0.975, len(gaps) - 1) * gaps.std(ddof=1) / np.sqrt(len(gaps))
    low, high = float(gaps.mean() - reach), float(gaps.mean() + reach)
    return result | {"interval": [low, high], "verdict": "higher" if low > 0 else "lower" if high < 0 else UNCLEAR}
