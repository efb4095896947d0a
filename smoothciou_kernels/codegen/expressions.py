"""The few operations that both kernel languages have. Whatever is known when tracing is folded away."""

import math
import operator
from collections.abc import Callable
from typing import Any


class Expression:
    """`positive` means known to be above 0, which spares `abs` and `**` their other cases."""

    def __init__(self, operation: str, *operands: Any, positive: bool = False) -> None:
        self.operation, self.operands, self.positive = operation, operands, positive
        self.name: str | None = None

    def __add__(self, other: "Value") -> "Value":
        return add(self, other)

    def __mul__(self, other: "Value") -> "Value":
        return multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Value":
        return self.operands[0] if self.operation == "neg" else Expression("neg", self)

    def __sub__(self, other: "Value") -> "Value":
        return add(self, -other)

    def __rsub__(self, other: "Value") -> "Value":
        return add(other, -self)

    def __lt__(self, other: "Value") -> "Value":
        return Expression("lt", self, other)

    def __le__(self, other: "Value") -> "Value":
        return Expression("le", self, other)

    def __gt__(self, other: "Value") -> "Value":
        return Expression("lt", other, self)

    def __ge__(self, other: "Value") -> "Value":
        return Expression("le", other, self)

    def __and__(self, other: "Value") -> "Value":
        return both(self, other)


# An Expression, or a float or bool that is known when tracing.
Value = Any


def is_known(value: Value) -> bool:
    return not isinstance(value, Expression)


def is_positive(value: Value) -> bool:
    return bool(value > 0) if is_known(value) else value.positive


def _is_negated(value: Value) -> bool:
    return not is_known(value) and value.operation == "neg"


def add(a: Value, b: Value) -> Value:
    if is_known(a) and a == 0:
        return b
    if is_known(b) and b == 0:
        return a
    if _is_negated(b) or (is_known(b) and b < 0):
        return Expression("sub", a, -b)
    if _is_negated(a):
        return Expression("sub", b, -a)
    return Expression("add", a, b, positive=is_positive(a) and is_positive(b))


def multiply(a: Value, b: Value) -> Value:
    """A factor of 0 stays, since it does not cancel a NaN."""
    a, b = (b, a) if is_known(b) else (a, b)
    if _is_negated(a) or (is_known(a) and a < 0):
        return -(-a * b)
    if _is_negated(b):
        return -(a * -b)
    if is_known(a) and a == 1:
        return b
    if is_known(a) and b.operation == "mul" and is_known(b.operands[0]):
        return (a * b.operands[0]) * b.operands[1]
    return Expression("mul", a, b, positive=is_positive(a) and is_positive(b))


def _operation(name: str, fold: Callable[..., Any] | None = None, keeps_sign: bool = False) -> Callable[..., Value]:
    def apply(*operands: Value) -> Value:
        if fold and all(is_known(value) and math.isfinite(value) for value in operands):
            return fold(*operands)
        return Expression(name, *operands, positive=keeps_sign and all(map(is_positive, operands)))

    return apply


# Nothing is folded that another platform could round differently: the generated code must be the same everywhere.
exp, log, atan = map(_operation, ("exp", "log", "atan"))
sqrt = _operation("sqrt", keeps_sign=True)
inverse = _operation("inverse", lambda a: 1 / a if a else math.copysign(math.inf, a), keeps_sign=True)
floor = _operation("floor", lambda a: float(math.floor(a)))
minimum, maximum = _operation("minimum", min, keeps_sign=True), _operation("maximum", max, keeps_sign=True)
equal = _operation("eq", operator.eq)
negation = _operation("not", operator.not_)


def magnitude(a: Value) -> Value:
    return abs(a) if is_known(a) else a if a.positive else Expression("abs", a)


def both(a: Value, b: Value) -> Value:
    a, b = (b, a) if is_known(b) else (a, b)
    return a and b if is_known(a) else Expression("and", a, b)


def either(a: Value, b: Value) -> Value:
    a, b = (b, a) if is_known(b) else (a, b)
    return a or b if is_known(a) else Expression("or", a, b)


def where(condition: Value, a: Value, b: Value) -> Value:
    if is_known(condition):
        return a if condition else b
    if a is b or (is_known(a) and is_known(b) and a == b):
        return a
    return Expression("where", condition, a, b, positive=is_positive(a) and is_positive(b))
