"""Prints a derived formula as a Triton function, or all of ours as the C++ header."""

import functools
import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..kinds.definition import BUILT_IN, COMPILED, Formula
from ..kinds.oriented import Placement
from ..kinds.pair import FIELDS
from .derivatives import RULES, Derived, derive, derive_oriented_pair
from .expressions import Expression, Value, is_known
from .tracer import COMMUTATIVE, TRUTHS, trace

_SOURCES = ("input", "setting", "apart", "gradient")
_ARITHMETIC = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}"}
_INFIX = _ARITHMETIC | {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}"}
# From the loosest to the tightest. A call binds tighter still.
_PRECEDENCE = (("and", "or"), ("lt", "le", "eq"), ("add", "sub"), ("mul", "inverse"), ("neg", "not"))
_BINDING = {operation: level for level, operations in enumerate(_PRECEDENCE) for operation in operations}
_CALL = len(_PRECEDENCE)
_LONGEST_INLINE = 60
_RESERVED = {*FIELDS, *RULES, *_SOURCES, "pair", "settings", "outcome", "out", "no_gradient", "tl", "real"}
_RESERVED |= {"float", "floor", "cos"}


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
    | {"input": "{}", "setting": "settings[{}]", "apart": "apart", "gradient": "_d_{}"},
    _triton_number,
    lambda name, text, _: f"    {name} = {text}",
)
_CPP = Language(
    _INFIX
    | {"abs": "fabs({})", "inverse": "V(1) / {}", "and": "{} && {}", "or": "{} || {}", "not": "!{}"}
    | {"input": "pair.{}", "setting": "settings[{}]", "apart": "apart", "gradient": "outcome.d_{}"},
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
        key = value.operation, (frozenset if value.operation in COMMUTATIVE else tuple)(keys)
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
            is_keyword = self.language is _CPP and (operation, *value.operands) == ("input", "union")
            parts = ["union_"] if is_keyword else list(value.operands)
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
        if operation in ("input", "apart", "gradient") or (is_short and not value.name):
            return text, binding
        name = self.fresh(value.name)
        self.lines.append(self.language.statement(name, text, operation in TRUTHS))
        return name, _CALL

    def fresh(self, wanted: str | None) -> str:
        stem = wanted if wanted and re.fullmatch(r"[a-z]\w*", wanted, re.ASCII) else None
        names = (f"{stem}_{count}" if stem else f"t{count}" for count in range(2 if stem else 1, len(self.taken) + 3))
        name = stem if stem and stem not in self.taken else next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name


def derived(formula: Formula, with_names: bool = True, *, is_oriented: bool = False) -> Derived:
    names: dict[int, str] = {}
    return derive(formula.kind, trace(formula, names if with_names else None, is_oriented=is_oriented), names)


def _triton_body(fields: Sequence[str], outputs: list[Value]) -> str:
    printer = _Printer(_TRITON, outputs)
    returned = ", ".join(printer.outputs).replace("real(-0.0, apart)", "no_gradient")
    unpacked = f"    {', '.join(fields)} = pair"
    return "\n".join(
        (unpacked, "    no_gradient = real(0.0, apart) * -1.0", *printer.lines, f"    return {returned}\n")
    )


def triton_body(result: Derived) -> str:
    """Of a function of `pair`, `apart` and `settings`. It returns the value, the gate, and the gradients."""
    return _triton_body(result.fields, [result.value, result.gate, *result.gradients.values()])


def triton_oriented_bodies() -> tuple[str, str]:
    """Of two functions of `pair`, which here is a `Placement` and then `widened`, and of `apart`.

    The first returns the whole pair. The second also takes a formula's `outcome`, and returns the `Placement`'s
    gradients. The compiler merges what both compute.
    """
    (fields, gradients), inputs = derive_oriented_pair(with_names=True), (*Placement._fields, "widened")
    unpacked = f"    _value, _gate, {', '.join(f'_d_{name}' for name in fields if name != 'widened')} = outcome\n"
    return _triton_body(inputs, [*fields.values()]), unpacked + _triton_body(inputs, [*gradients.values()])


def _cpp_lines(outputs: dict[str, Value], declaration: str) -> list[str]:
    """They compute and return `out`. A member that would be -0 is left as it starts."""
    printer = _Printer(_CPP, list(outputs.values()))
    pairs = zip(outputs, printer.outputs, strict=True)
    assignments = [f"    out.{name} = {text};" for name, text in pairs if text != "V(-0.0)"]
    return [*printer.lines, f"    {declaration};", *assignments, "    return out;", "  }"]


def _cpp_function(signature: str, lines: list[str]) -> list[str]:
    return ["  template <class V, class M>", f"  static SMOOTHCIOU_INLINE {signature} {{", *lines]


def _cpp_gradients(gradients: dict[str, Value]) -> dict[str, Value]:
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def _cpp_struct(formula: Formula, with_names: bool) -> str:
    """It has a second function only if the formula differs for oriented boxes."""
    lines, bodies = [f"  static constexpr bool is_prefix = {str(formula.kind.name not in BUILT_IN).lower()};"], []
    for pair in ("Pair", "OrientedPair"):
        value, gate, gradients, _ = derived(formula, with_names, is_oriented=pair != "Pair")
        bodies.append(_cpp_lines({"value": value, "gate": gate} | _cpp_gradients(gradients), "Outcome<V> out"))
        if bodies.count(bodies[-1]) == 1:
            signature = f"Outcome<V> of(const {pair}<V, M>& pair, V apart, [[maybe_unused]] const V* settings)"
            lines += _cpp_function(signature, bodies[-1])
    return "\n".join((f"struct {formula.name} {{", *lines, "};\n"))


def _cpp_oriented_struct(with_names: bool) -> str:
    fields, gradients = derive_oriented_pair(with_names)
    members = {"union_" if name == "union" else name: value for name, value in fields.items()}
    forward = _cpp_function(
        "OrientedPair<V, M> pair_of(const Placement<V, M>& pair)", _cpp_lines(members, "OrientedPair<V, M> out")
    )
    backward = _cpp_function(
        "Outcome<V> gradients(const Placement<V, M>& pair, const Outcome<V>& outcome)",
        _cpp_lines(_cpp_gradients(gradients), "Outcome<V> out"),
    )
    return "\n".join(("// From kinds/oriented.py.", "struct oriented {", *forward, *backward, "};\n"))


def _cpp_structs(with_names: bool) -> list[str]:
    return [*(_cpp_struct(formula, with_names) for formula in COMPILED), _cpp_oriented_struct(with_names)]


@functools.cache
def digest() -> str:
    """Of what the header computes. Its variable names are left out, as they could vary with Python's release."""
    return hashlib.sha256("".join(_cpp_structs(with_names=False)).encode()).hexdigest()[:16]


def header() -> str:
    cases = (f"    case {code}: return use(kinds::{each.name}{{}});" for code, each in enumerate(COMPILED))
    return "\n".join(
        (
            "// Written by `python -m smoothciou_kernels.kinds` from smoothciou_kernels/kinds/. Do not edit.",
            '#pragma once\n\n#include "pair.h"\n\nnamespace smoothciou {\n',
            f'constexpr char kKindsDigest[] = "{digest()}";',
            f"constexpr int kFormulas = {len(COMPILED)};",
            f"constexpr int kMostSettings = {max(len(formula.kind.numbers) for formula in COMPILED)};\n",
            "namespace kinds {\n",
            *_cpp_structs(with_names=True),
            "}  // namespace kinds\n",
            "// Calls `use` with the formula of this number, which the binding has checked.",
            "template <class Use>\nSMOOTHCIOU_INLINE void with_formula(int formula, Use use) {\n  switch (formula) {",
            *cases,
            "  }\n}\n\n}  // namespace smoothciou\n",
        )
    )
