"""Picks the GPU tests that every CI run has time for on the rig."""

import random
from collections import defaultdict

from .helpers import FORMULAS

# The tests of the kernels themselves take one of these fixtures. They have room for every kind on both backends.
KERNEL_FIXTURES, KERNEL_CASES = {"route", "emulator"}, 2 * len(FORMULAS)


def sample(items, cases):
    """At most so many cases of each GPU test function, the same ones in every run."""
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            by_function[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for name, group in by_function.items():
        most = max(cases, KERNEL_CASES) if KERNEL_FIXTURES.intersection(group[0].fixturenames) else cases
        chosen.update(random.Random(name).sample(group, min(most, len(group))))
    return [item for item in items if item in chosen]
