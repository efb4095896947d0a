"""Picks the GPU tests that every CI run has time for on the rig."""

import random
from collections import defaultdict

# The tests of the kernels themselves take one of these fixtures. No case of theirs is left out.
KEPT_WHOLE = {"route", "emulator"}


def sample(items, cases):
    """At most so many cases of each GPU test function, the same ones in every run."""
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            by_function[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for name, group in by_function.items():
        keep_all = len(group) <= cases or KEPT_WHOLE.intersection(group[0].fixturenames)
        chosen.update(group if keep_all else random.Random(name).sample(group, cases))
    return [item for item in items if item in chosen]
