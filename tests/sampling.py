"""Picks the GPU tests that there is time for on the rig."""

import random
import re
from collections import defaultdict

from bench.gpu_check import MODEL_TESTS

from .helpers import FORMULAS

# The tests of the kernels themselves take one of these fixtures. They have room for every kind on both backends.
KERNEL_FIXTURES, KERNEL_CASES = {"route", "emulator"}, 2 * len(FORMULAS)
EVERY_KIND = r"test_values_and_gradients_match_float64\[\w+-gpu-xyxy-"
QUICK = (
    "tests/core/test_launches.py::test_launches_and_syncs",
    "tests/kinds/test_values.py::test_reductions_with_the_gradient_of_pred_alone",
    "tests/test_nms_kernel.py::test_a_value_on_its_threshold_is_not_above_it",
    "tests/test_overlap.py::test_it_equals_torchvision",
)


def _function(item):
    return item.nodeid.partition("[")[0]


def sample(items, cases):
    """At most so many cases of each GPU test function, the same ones in every run."""
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            by_function[_function(item)].append(item)
    chosen = set()
    for name, group in by_function.items():
        most = max(cases, KERNEL_CASES) if KERNEL_FIXTURES.intersection(group[0].fixturenames) else cases
        chosen.update(random.Random(name).sample(group, min(most, len(group))))
    return [item for item in items if item in chosen]


def quick_sample(items):
    """Every kind on each GPU backend, and the first and last case of each model's tests and of a few others."""
    items = [item for item in items if item.get_closest_marker("gpu") and not item.get_closest_marker("slow")]
    chosen = {item for item in items if re.search(EVERY_KIND, item.nodeid)}
    for name in (*QUICK, *MODEL_TESTS):
        cases = [item for item in items if _function(item) == name and "native-gpu" not in item.nodeid]
        chosen.update(cases[:1] + cases[-1:])
    return [item for item in items if item in chosen]
