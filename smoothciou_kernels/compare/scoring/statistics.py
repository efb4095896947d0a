"""Means over seeds, confidence intervals of differences, and the number of seeds that a difference needs."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, stats

ERROR_RATE = 0.05
POWER = 0.8
HIGHER, LOWER, UNCLEAR, TOO_FEW = "higher", "lower", "no clear difference", "too few seeds to tell"
_MOST_SEEDS = 100_000

Values = Sequence[float | None]


def signed(value: float) -> str:
    return f"{round(value, 1) + 0.0:+.1f}"  # adding 0.0 turns -0.0 into 0.0


def _critical(seeds: int, comparisons: int) -> float:
    """Student's critical t with Bonferroni's correction, which stays valid when one arm is noisier than the rest."""
    return float(stats.t.isf(ERROR_RATE / 2 / comparisons, seeds - 1))


def spread(values: Values) -> dict[str, Any]:
    known = [value for value in values if value is not None]
    return {
        "mean": float(np.mean(known)) if known else None,
        "sd": float(np.std(known, ddof=1)) if len(known) > 1 else None,
        "seeds": len(known),
        "by_seed": list(values),
    }


def summary(values: Values, baseline: Values | None, comparisons: int = 1) -> dict[str, Any]:
    """Returns the mean and deviation of `values`, and their difference from `baseline` with a paired t interval.

    Runs are paired by seed. In 95% of studies, the intervals of all `comparisons` contain their true differences.
    """
    if baseline is None:
        return spread(values)
    gaps = spread([None if a is None or b is None else a - b for a, b in zip(values, baseline, strict=True)])
    gap, sd, seeds = gaps["mean"], gaps["sd"], gaps["seeds"]
    result = spread(values) | {"difference": gap, "difference_sd": sd, "differences": gaps["by_seed"]}
    if sd is None or sd < 1e-9 * abs(gap):  # equal differences say nothing about the noise
        return result | {"interval": None, "verdict": TOO_FEW}
    margin = _critical(seeds, comparisons) * sd / math.sqrt(seeds)
    verdict = HIGHER if gap > margin else LOWER if gap < -margin else UNCLEAR
    return result | {"interval": [gap - margin, gap + margin], "verdict": verdict}


def detectable(sd: float, seeds: int, comparisons: int) -> float:
    """The true difference that 80% of studies would call clear. `sd` is the deviation of one seed's difference."""
    critical = _critical(seeds, comparisons)
    t = optimize.brentq(lambda shift: stats.nct.sf(critical, seeds - 1, shift) - POWER, 0, 4 * (critical + 1))
    return float(t * sd / math.sqrt(seeds))


def seeds_needed(difference: float, sd: float, comparisons: int) -> int:
    """The smallest number of seeds with which 80% of studies would call this true difference clear."""
    counts = range(2, _MOST_SEEDS)
    return 2 + bisect.bisect(counts, False, key=lambda seeds: detectable(sd, seeds, comparisons) <= difference)
