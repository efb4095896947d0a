"""Means over seeds, differences with their intervals, and what a number of seeds can show."""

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


def _critical(seeds: int, comparisons: int) -> float:
    """Bonferroni's share of the error rate. Unlike a pooled variance, it holds when one arm is noisier."""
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
    """Runs of one seed start alike and see the same batches, so the interval is Student's on the pairs.

    The intervals of `comparisons` such calls all hold at once in 95% of studies.
    """
    if baseline is None:
        return spread(values)
    gaps = spread([None if a is None or b is None else a - b for a, b in zip(values, baseline, strict=True)])
    gap, sd, seeds = gaps["mean"], gaps["sd"], gaps["seeds"]
    result = spread(values) | {"difference": gap, "difference_sd": sd, "differences": gaps["by_seed"]}
    if sd is None or sd < 1e-9 * abs(gap):  # equal gaps show nothing of their spread
        return result | {"interval": None, "verdict": TOO_FEW}
    reach = _critical(seeds, comparisons) * sd / math.sqrt(seeds)
    verdict = HIGHER if gap > reach else LOWER if gap < -reach else UNCLEAR
    return result | {"interval": [gap - reach, gap + reach], "verdict": verdict}


def _power(difference: float, sd: float, seeds: int, comparisons: int) -> float:
    return float(stats.nct.sf(_critical(seeds, comparisons), seeds - 1, difference / sd * math.sqrt(seeds)))


def detectable(sd: float, seeds: int, comparisons: int) -> float:
    """The true difference that is called clear in four studies of five. `sd` is that of one seed's difference."""
    beyond = 4 * (_critical(seeds, comparisons) + 1) * sd / math.sqrt(seeds)
    return float(optimize.brentq(lambda gap: _power(gap, sd, seeds, comparisons) - POWER, 0, beyond))


def seeds_needed(difference: float, sd: float, comparisons: int) -> int:
    """The fewest with which that difference is called clear in four studies of five."""
    counts = range(2, _MOST_SEEDS)
    return 2 + bisect.bisect(counts, False, key=lambda seeds: detectable(sd, seeds, comparisons) <= difference)
