"""Turns a formula into a Triton device function, through the source that codegen/printing.py prints for it."""

import functools
import hashlib
import linecache
import math
import re
from typing import Any

import triton
import triton.language as tl

from ....codegen import printing
from ....codegen.derivatives import Derived
from ....kinds.definition import Formula
from .launcher import INTERPRETED

PI = tl.constexpr(math.pi)


@triton.jit
def real(NUMBER: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full(like.shape, NUMBER, like.dtype)


@triton.jit
def atan(y: tl.tensor) -> tl.tensor:
    """Turning by a multiple of 45 degrees leaves a tangent under 0.42 for the series."""
    rise = tl.abs(y)
    steep, tilted = rise > real(2.414213562373095, y), rise > real(0.414213562373095, y)
    t = tl.where(steep, -1.0, tl.where(tilted, rise - 1, rise)) / tl.where(steep, rise, tl.where(tilted, rise + 1, 1.0))
    series = tl.zeros_like(t)
    for power in tl.static_range(19 if t.dtype == tl.float64 else 7, -1, -1):
        series = 1.0 / (2 * power + 1) - t * t * series
    angle = tl.where(steep, 2.0, tl.where(tilted, 1.0, 0.0)).to(t.dtype) * (PI / 4) + t * series
    return tl.where(y < 0, -angle, angle)


def jitted(name: str, parameters: str, body: str) -> Any:
    """Its name holds a digest of its body, so that none of Triton's caches can take it for another."""
    if INTERPRETED:  # it broadcasts a comparison of two scalars as floats, which `&` then refuses
        body = re.sub(r"\bsettings\[\d+]", r"tl.broadcast_to(\g<0>, apart.shape)", body)
    name = f"{re.sub(r'[^a-zA-Z0-9]+', '_', name)}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({parameters}):\n{body}", f"smoothciou_{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # where Triton will read it
    namespace = {"__name__": __name__, "tl": tl, "real": real, "atan": atan}
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])


def device_function(name: str, derived: Derived) -> Any:
    return jitted(f"kind_{name}", "pair, apart, settings", printing.triton_body(derived))


@functools.cache
def built_in(formula: Formula, is_oriented: bool = False) -> Any:
    return device_function(formula.name, printing.derived(formula, is_oriented=is_oriented))
