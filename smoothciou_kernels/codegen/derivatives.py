"""Turns a trace into expressions for its value and for its gradient in each field of the pair."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..kinds.definition import Kind
from ..kinds.pair import FIELDS, UPRIGHT_FIELDS
from . import expressions as e
from .expressions import Expression, Value, inverse, is_known, is_positive, magnitude, where
from .tracer import Step, Trace, trace_oriented_pair

_POSITIVE = ("union", "w", "h", "target_w", "target_h", "hull_w", "hull_h", "area", "own_w", "own_h")
_MOST_MULTIPLICATIONS = 16


def _power(a: Value, b: Value) -> Value:
    if is_known(b) and b < 0:
        return inverse(_power(a, -b))
    if is_known(b) and b == 0.5:
        return e.sqrt(a)
    if is_known(b) and b % 1 == 0 and b <= _MOST_MULTIPLICATIONS:
        if b <= 1:
            return a if b else 1.0
        root = _power(a, b // 2)
        return root * root * (a if b % 2 else 1.0)
    size = e.exp(b * e.log(magnitude(a)))
    if is_positive(a):
        return size
    sign = where(e.equal(e.floor(b), b), where(e.equal(2.0 * e.floor(0.5 * b), b), 1.0, -1.0), math.nan)
    return where(e.equal(b, 0.0), 1.0, where(a < 0.0, sign * size, size))


def _power_gradients(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    by_exponent = where(e.both(e.equal(a, 0.0), b >= 0.0), 0.0, y * e.log(a))
    return where(e.equal(b, 0.0), 0.0, (g * b) * _power(a, b - 1.0)), g * by_exponent


def _log1p(a: Value) -> Value:
    """Near 0, it restores what `1 + a` rounded away."""
    rounded = 1.0 + a
    return e.log(rounded) + where(magnitude(a) < 0.5, (a - (rounded - 1.0)) * inverse(rounded), 0.0)


def _tanh(a: Value) -> Value:
    square, decay = a * a, e.exp(-2.0 * magnitude(a))
    near_0 = functools.reduce(lambda tail, odd: odd + square * inverse(tail), (9.0, 7.0, 5.0, 3.0, 1.0), 11.0)
    size = (1.0 - decay) * inverse(1.0 + decay)  # this cancels near 0, where Lambert's continued fraction is exact
    return where(magnitude(a) < 0.125, a * inverse(near_0), where(a < 0.0, -size, size))


def _atan2(y: Value, x: Value) -> Value:
    angle = where(e.equal(y, 0.0), 0.0, e.atan(y * inverse(magnitude(x))))
    return angle if is_positive(x) else where(x < 0.0, where(y < 0.0, -math.pi, math.pi) - angle, angle)


def _atan2_gradients(g: Value, _: Value, y: Value, x: Value) -> tuple[Value, Value]:
    """Scaled first, since x * x + y * y overflows."""
    size = magnitude(x) + magnitude(y)
    scale = where(e.equal(size, 0.0), 1.0, inverse(size))
    x, y = x * scale, y * scale
    turn = where(e.equal(size, 0.0), 0.0, g * scale * inverse(x * x + y * y))
    return turn * x, -(turn * y)


def _split(g: Value, first_wins: Value, tied: Value, share: float = 0.5) -> tuple[Value, Value]:
    """Each operand selects its own part, since a difference of parts would turn an infinite gradient into NaN."""
    first_part, second_part = (part * g if part else 0.0 for part in (share, 1 - share))
    return where(first_wins, g, where(tied, first_part, 0.0)), where(first_wins, 0.0, where(tied, second_part, g))


class Rule(NamedTuple):
    value: Callable[..., Value]
    # (the result's gradient, the result, *operands) -> the operands' gradients. None stands for no gradient at all.
    gradients: Callable[..., tuple[Value | None, ...]] = lambda *_: ()


RULES = {
    "add": Rule(lambda a, b: a + b, lambda g, y, a, b: (g, g)),
    "sub": Rule(lambda a, b: a - b, lambda g, y, a, b: (g, -g)),
    "neg": Rule(lambda a: -a, lambda g, y, a: (-g,)),
    "mul": Rule(lambda a, b: a * b, lambda g, y, a, b: (g * b, g * a)),
    # One inverse serves the value and both gradients, and nothing is squared.
    "div": Rule(lambda a, b: a * inverse(b), lambda g, y, a, b: (g * inverse(b), -(g * inverse(b) * y))),
    "pow": Rule(_power, _power_gradients),
    "exp": Rule(e.exp, lambda g, y, a: (g * y,)),
    "log": Rule(e.log, lambda g, y, a: (g * inverse(a),)),
    "log1p": Rule(_log1p, lambda g, y, a: (g * inverse(1.0 + a),)),
    "sqrt": Rule(e.sqrt, lambda g, y, a: (0.5 * g * inverse(y),)),
    "abs": Rule(magnitude, lambda g, y, a: (where(a > 0.0, g, where(a < 0.0, -g, 0.0)),)),
    "atan": Rule(e.atan, lambda g, y, a: (g * inverse(1.0 + a * a),)),
    "atan2": Rule(_atan2, _atan2_gradients),
    "tanh": Rule(_tanh, lambda g, y, a: (g * (1.0 - y * y),)),
    "sigmoid": Rule(lambda a: inverse(1.0 + e.exp(-a)), lambda g, y, a: (g * (1.0 - y) * y,)),
    "maximum": Rule(e.maximum, lambda g, y, a, b: _split(g, a > b, e.equal(a, b))),
    "minimum": Rule(e.minimum, lambda g, y, a, b: _split(g, a < b, e.equal(a, b))),
    "clamp_min": Rule(lambda a, b, _: e.maximum(a, b), lambda g, y, a, b, tie: _split(g, a > b, e.equal(a, b), tie)),
    "clamp_max": Rule(lambda a, b, _: e.minimum(a, b), lambda g, y, a, b, tie: _split(g, a < b, e.equal(a, b), tie)),
    "where": Rule(where, lambda g, y, c, a, b: (None, where(c, g, 0.0), where(c, 0.0, g))),
    "detach": Rule(lambda a: a),
    "with_gradient": Rule(lambda a, x, gradient: a, lambda g, y, a, x, gradient: (g, g * gradient)),
    "lt": Rule(lambda a, b: a < b),
    "le": Rule(lambda a, b: a <= b),
    "eq": Rule(e.equal),
    "and": Rule(e.both),
    "or": Rule(e.either),
    "not": Rule(e.negation),
}


class Derived(NamedTuple):
    value: Value
    # What the loss and its gradient are multiplied by: NaN for a setting out of range, and for our own kinds
    # exactly 0 on identical boxes, whatever the rounding. Else 1.
    gate: Value
    gradients: dict[str, Value]  # a missing one is -0, the one number that a compiler may leave out of a sum
    fields: tuple[str, ...]  # of the pair that it takes


def _named(value: Value, name: str | None) -> Value:
    if name and not is_known(value) and value.name is None:
        value.name = name
    return value


def _input(name: str) -> Expression:
    return Expression("input", name, positive=name in _POSITIVE)


def _values(steps: Sequence[Step], names: Mapping[int, str], given: Mapping[str, Value]) -> list[Value]:
    """Of every step. `given` holds the settings by their place, and the inputs that are not read from the pair."""
    values: list[Value] = []
    for index, (operation, *operands) in enumerate(steps):
        if operation == "constant":
            values.append(float.fromhex(operands[0]))
        elif operation in ("input", "setting"):
            values.append(given.get(operands[0], _input(operands[0])))
        else:
            values.append(_named(RULES[operation].value(*(values[at] for at in operands)), names.get(index)))
    return values


def _input_gradients(
    steps: Sequence[Step], names: Mapping[int, str], values: list[Value], gradients: dict[int, Value]
) -> dict[str, Value]:
    """A backward pass from the steps in `gradients`. An input that it does not reach is left out."""
    for index, (operation, *operands) in reversed(list(enumerate(steps))):
        if index in gradients and operation in RULES:
            gradient = _named(gradients[index], f"d_{names[index]}" if index in names else None)
            found = RULES[operation].gradients(gradient, values[index], *(values[at] for at in operands))
            for at, part in zip(operands, found, strict=False):
                if part is not None:
                    gradients[at] = gradients.get(at, 0.0) + part
    return {step[1]: gradients[at] for at, step in enumerate(steps) if step[0] == "input" and at in gradients}


def derive(kind: Kind, trace: Trace, names: Mapping[int, str]) -> Derived:
    """For upright boxes it reads only `UPRIGHT_FIELDS`, so the kernels need to know of no others."""
    settings = {
        name: _named(Expression("setting", place, positive=allowed.lowest > 0), name)
        for place, (name, allowed) in enumerate(kind.ranges.items())
    }
    given = {str(place): setting for place, setting in enumerate(settings.values())}
    w, h = _input("w"), _input("h")
    if not trace.is_oriented:
        given |= {"area": w * h, "skew": 0.0, "own_w": w, "own_h": h, "sin": 0.0}
    values = _values(trace.steps, names, given)
    gradients = _input_gradients(trace.steps, names, values, {trace.result: 1.0})
    if not trace.is_oriented:
        for field, side, factor in (("area", "w", h), ("area", "h", w), ("own_w", "w", 1.0), ("own_h", "h", 1.0)):
            if field in gradients:
                gradients[side] = gradients.get(side, 0.0) + gradients[field] * factor

    in_range = (allowed.holds(settings[name], settings) for name, allowed in kind.ranges.items())
    gate = where(_named(functools.reduce(e.both, in_range, True), "in_range"), 1.0, math.nan)
    if kind.built_in:
        gate = where(Expression("apart") > 0.0, gate, 0.0)
    fields = FIELDS if trace.is_oriented else UPRIGHT_FIELDS
    by_field = {name: gradients.get(name, -0.0) for name in fields if name != "widened"}
    return Derived(values[trace.result], gate, by_field, fields)


def derive_oriented_pair(with_names: bool) -> tuple[dict[str, Value], dict[str, Value]]:
    """The pair's fields from those of a `Placement`. Then the gradients in the latter, from a formula's."""
    names: dict[int, str] = {}
    steps, fields = trace_oriented_pair(names if with_names else None)
    values, outputs = _values(steps, names, {}), dict[int, Value]()
    for name, at in fields.items():
        if name != "widened":
            outputs[at] = outputs.get(at, 0.0) + Expression("gradient", name)
    return {name: values[at] for name, at in fields.items()}, _input_gradients(steps, names, values, outputs)
