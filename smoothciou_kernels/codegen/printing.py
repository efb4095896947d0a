"""Prints a derived formula as a Triton function, or all of ours as the C++ header."""

import functools
import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ..kinds.pair import Pair
from ..kinds.registry import BUILT_IN, COMPILED, Formula
from .derivatives import DIFFERENTIABLE, RULES, Derived, derive
from .expressions import Expression, Value, is_known
from .tracer import trace

_SOURCES = ("input", "setting", "apart")
_COMMUTATIVE = ("add", "mul", "eq", "and", "or")
_TRUTHS = ("lt", "le", "eq", "and", "or", "not")
_ARITHMETIC = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}"}
_INFIX = _ARITHMETIC | {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}"}
# How tightly each binds. A call binds tightest.
_BINDING = {
    "and": 0,
    "or": 0,
    "lt": 1,
    "le": 1,
    "eq": 1,
    "add": 2,
    "sub": 2,
    "mul": 3,
    "inverse": 3,
    "neg": 4,
    "not": 4,
}
_CALL = 5
_LONGEST_INLINE = 60
_RESERVED = {*Pair._fields, *RULES, *_SOURCES, "pair", "settings", "out", "no_gradient", "tl", "real", "float", "floor"}


class Language(NamedTuple):
    forms: dict[str, str]  # the rest are calls by their own name
    number: Callable[[float, bool], str]  # the flag: whether it stands beside a value in arithmetic
    statement: Callable[[str, str, bool], str]  # name, expression, whether it is a truth


def _triton_number(value: float, infix: bool) -> str:
    """In arithmetic with a tensor a number takes its dtype. Anywhere else it would be rounded to float32."""
    text = repr(value) if math.isfinite(value) else f'float("{value}")'
    return text if infix else f"real({text}, apart)"


def _cpp_number(value: float, _: bool) -> str:
    return f"V({repr(value).replace('nan', 'NAN').replace('inf', 'INFINITY')})"


_TRITON = Language(
    _INFIX
    | {name: f"tl.{name}({{}})" for name in ("exp", "log", "sqrt", "abs", "floor")}
    | {name: f"tl.{name}({{}}, {{}}, tl.PropagateNan.ALL)" for name in ("minimum", "maximum")}
    | {"where": "tl.where({}, {}, {})", "inverse": "1 / {}", "and": "{} & {}", "or": "{} | {}", "not": "~{}"}
    | {"input": "{}", "setting": "settings[{}]", "apart": "apart"},
    _triton_number,
    lambda name, text, _: f"    {name} = {text}",
)
_CPP = Language(
    _INFIX
    | {"abs": "fabs({})", "inverse": "V(1) / {}", "and": "{} && {}", "or": "{} || {}", "not": "!{}"}
    | {"input": "pair.{}", "setting": "settings[{}]", "apart": "apart"},
    _cpp_number,
    lambda name, text, truth: f"    {'auto' if truth else 'V'} {name} = {text};",
)


class _Printer:
    """Equal expressions are computed once. One that is short, unnamed and used once stays inside its user."""

    def __init__(self, language: Language, outputs: list[Value]) -> None:
        self.language = language
        self.lines: list[str] = []
        self.taken = set(_RESERVED)
        self.unique: dict[tuple[Any, ...], Expression] = {}
        self.merged = functools.cache(self._merged)
        self.printed = functools.cache(self._printed)
        self.uses: Counter[Expression] = Counter()
        outputs = [value if is_known(value) else self.merged(value) for value in outputs]
        self.uses.update(value for value in outputs if not is_known(value))
        self.outputs = [self.text(value) for value in outputs]

    def _merged(self, value: Expression) -> Expression:
        operands = [part if is_known(part) else self.merged(part) for part in value.operands]
        keys = [repr(part) if is_known(part) else part for part in operands]
        key = value.operation, (frozenset if value.operation in _COMMUTATIVE else tuple)(keys)
        if key not in self.unique:
            self.unique[key] = Expression(value.operation, *operands)
            self.uses.update(part for part in operands if not is_known(part))
        self.unique[key].name = self.unique[key].name or value.name
        return self.unique[key]

    def text(self, value: Value, binding: int = 0, infix: bool = False) -> str:
        if is_known(value):
            return self.language.number(float(value), infix)
        text, own = self.printed(value)
        return text if own >= binding else f"({text})"

    def _printed(self, value: Expression) -> tuple[str, int]:
        operation, binding = value.operation, _BINDING.get(value.operation, _CALL)
        if operation in _SOURCES:
            parts = [f"{part}_" if part == "union" and self.language is _CPP else part for part in value.operands]
        else:
            infix = operation in _ARITHMETIC and not all(map(is_known, value.operands))
            # Only a left operand may go without brackets, so that the order of rounding is the formula's.
            left = 0 if binding == _CALL else binding + (len(value.operands) == 1)
            right = 0 if binding == _CALL else binding + 1
            if operation in ("and", "or"):  # Python and C++ rank these differently
                left = right = _BINDING["not"]
            parts = [self.text(part, right if at else left, infix) for at, part in enumerate(value.operands)]
        text = self.language.forms.get(operation, f"{operation}({', '.join(['{}'] * len(parts))})").format(*parts)
        is_short = self.uses[value] == 1 and len(text) <= _LONGEST_INLINE
        if operation in ("input", "apart") or (is_short and not value.name):
            return text, binding
        name = self.fresh(value.name)
        self.lines.append(self.language.statement(name, text, operation in _TRUTHS))
        return name, _CALL

    def fresh(self, wanted: str | None) -> str:
        stem = wanted if wanted and re.fullmatch(r"[a-z]\w*", wanted, re.ASCII) else None
        names = (f"{stem}_{count}" if stem else f"t{count}" for count in range(2 if stem else 1, len(self.taken) + 3))
        name = stem if stem and stem not in self.taken else next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name


def derived(formula: Formula, with_names: bool = True) -> Derived:
    names: dict[int, str] = {}
    return derive(formula.kind, trace(formula, names if with_names else None), names)


def _outputs(result: Derived) -> list[Value]:
    """A missing gradient is -0, the one number that a compiler may leave out of a sum."""
    return [result.value, result.gate, *(result.gradients.get(name, -0.0) for name in DIFFERENTIABLE)]


def triton_body(result: Derived) -> str:
    """Of a function of `pair`, `apart` and `settings`. It returns the value, the gate, and the gradients."""
    printer = _Printer(_TRITON, _outputs(result))
    returned = ", ".join(printer.outputs).replace("real(-0.0, apart)", "no_gradient")
    unpacked = f"    {', '.join(Pair._fields)} = pair"
    return "\n".join(
        (unpacked, "    no_gradient = real(0.0, apart) * -1.0", *printer.lines, f"    return {returned}\n")
    )


def _cpp_struct(formula: Formula, with_names: bool) -> str:
    printer = _Printer(_CPP, _outputs(derived(formula, with_names)))
    value, gate, *gradients = printer.outputs
    assignments = [
        f"    out.d_{name} = {gradient};"
        for name, gradient in zip(DIFFERENTIABLE, gradients, strict=True)
        if gradient != "V(-0.0)"
    ]
    return "\n".join(
        (
            f"struct {formula.name} {{",
            f"  static constexpr bool is_prefix = {str(formula.kind.name not in BUILT_IN).lower()};",
            "  template <class V, class M>",
            "  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, "
            "[[maybe_unused]] const V* settings) {",
            *printer.lines,
            "    Outcome<V> out;",
            f"    out.value = {value};",
            f"    out.gate = {gate};",
            *assignments,
            "    return out;",
            "  }",
            "};\n",
        )
    )


@functools.cache
def digest() -> str:
    """Of what the header computes. Its variable names are left out, as they could vary with Python's release."""
    code = "".join(_cpp_struct(formula, with_names=False) for formula in COMPILED)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def header() -> str:
    cases = (f"    case {code}: return use(kinds::{each.name}{{}});" for code, each in enumerate(COMPILED))
    return "\n".join(
        (
            "// Written by `python -m smoothciou_kernels.kinds` from smoothciou_kernels/kinds/formulas.py. "
            "Do not edit.",
            '#pragma once\n\n#include "pair.h"\n\nnamespace smoothciou {\n',
            f'constexpr char kKindsDigest[] = "{digest()}";',
            f"constexpr int kFormulas = {len(COMPILED)};",
            f"constexpr int kMostSettings = {max(len(formula.kind.numbers) for formula in COMPILED)};\n",
            "namespace kinds {\n",
            *(_cpp_struct(formula, with_names=True) for formula in COMPILED),
            "}  // namespace kinds\n",
            "// Calls `use` with the formula of this number, which the binding has checked.",
            "template <class Use>\nSMOOTHCIOU_INLINE void with_formula(int formula, Use use) {\n  switch (formula) {",
            *cases,
            "  }\n}\n\n}  // namespace smoothciou\n",
        )
    )
