"""Runs a formula on symbols, and records each PyTorch operation. It is quick enough to repeat at every call."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kinds.definition import Formula
from ..kinds.oriented import Placement, oriented_pair
from ..kinds.pair import FIELDS, Pair
from ..kinds.registry import resolve

# An operation, then the earlier steps that it takes. An "input" or a "constant" has a text instead.
Step = tuple[Any, ...]
COMMUTATIVE = frozenset(("add", "mul", "eq", "and", "or"))
_LOGIC = frozenset(("and", "or", "not"))
TRUTHS = _LOGIC | {"lt", "le", "eq"}  # the operations whose result is true or false
_CONVERSIONS = frozenset(("to", "type_as", "float", "double"))


class Trace(NamedTuple):
    """Two formulas with equal traces compute the same."""

    steps: tuple[Step, ...]
    result: int
    is_oriented: bool


class UnfusableError(Exception):
    """The message names what a formula did that no kernel can."""


@functools.cache
def _is_elementwise(name: str) -> bool:
    operator = None if name.endswith("_") else getattr(torch.ops.aten, name, None)
    overloads: Any = getattr(operator, "overloads", tuple)()
    return name in _CONVERSIONS or any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads)


class _Tape:
    def __init__(self, names: dict[int, str] | None, lenient: bool = False) -> None:
        self.steps: dict[Step, int] = {}
        self.names = names
        self.lenient = lenient  # takes any elementwise operation and any tensor, so its steps compute nothing

    def add(self, step: Step, boolean: bool = False) -> "Symbol":
        """Equal steps are one, but each result is a symbol of its own, which `+=` may change."""
        return Symbol(self, self.steps.setdefault(step, len(self.steps)), boolean, step[0] in ("input", "setting"))

    def operand(self, value: Any) -> "Symbol":
        if type(value) is Symbol and value.tape is self:
            return value
        if isinstance(value, Tensor):
            if self.lenient:
                return self.add(("tensor",), value.dtype is torch.bool)
            if value.dim() or not value.is_cpu or value.requires_grad:
                raise UnfusableError("a tensor that is not one of its settings")
            value = value.item()
        if not isinstance(value, float | int | Real):
            raise UnfusableError(f"a value of type {type(value).__name__}")
        return self.add(("constant", float(value).hex()))

    def record(self, operation: str, *values: Any) -> "Symbol":
        operands = [self.operand(value) for value in values]
        if self.names is not None:
            self.note_names(self.names)
        truths = len(operands) if operation in _LOGIC else operation == "where"
        if not all(operand.boolean for operand in operands[:truths]):
            raise UnfusableError(f"`{operation}` of a number")
        if not truths and all(operand.boolean for operand in operands):  # in torch, True + True is True
            raise UnfusableError(f"`{operation}` of comparisons")
        operands[truths:] = [self.as_number(operand) for operand in operands[truths:]]
        boolean = operation in TRUTHS
        result = self.add((operation, *[operand.index for operand in operands]), boolean)
        return result if boolean or torch.is_grad_enabled() else self.add(("detach", result.index))

    def as_number(self, symbol: "Symbol") -> "Symbol":
        return self.record("where", symbol, 1, 0) if symbol.boolean else symbol

    def note_names(self, names: dict[int, str]) -> None:
        """Takes the formula's own variable names, for the generated code."""
        frame = inspect.currentframe()
        while frame and frame.f_globals is globals():
            frame = frame.f_back
        for name, value in frame.f_locals.items() if frame else ():
            if type(value) is Symbol and name != "x":
                names.setdefault(value.index, name)


def _operation(name: str, reflected: bool = False) -> Callable[..., "Symbol"]:
    if reflected:
        return lambda self, other: self.tape.record(name, other, self)
    return lambda self, *others: self.tape.record(name, self, *others)


def _in_place(name: str) -> Callable[..., "Symbol"]:
    def change(self: "Symbol", other: Any) -> "Symbol":
        if self.is_shared or not torch.is_grad_enabled():
            raise UnfusableError("a change in place of an input, of something detached, or under `no_grad`")
        self.index = self.tape.record(name, self, other).index
        return self

    return change


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise UnfusableError(what)

    return refuse


@functools.cache
def _share_at_bound(bound_is_tensor: bool) -> float:
    """How much of the gradient `clamp` passes where a value equals its bound. Releases of torch differ."""

    def measure() -> float:
        value = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        return torch.autograd.grad(value.clamp(min=value.detach() if bound_is_tensor else 0), value)[0].item()

    with ThreadPoolExecutor(1) as thread:  # away from the caller's modes and hooks, such as checkpointing's
        return thread.submit(measure).result()


class Symbol:
    """Stands for a tensor. Its public methods are what a formula may use, as methods or as torch's functions."""

    __slots__ = ("boolean", "index", "is_shared", "tape")
    __array_ufunc__ = None

    def __init__(self, tape: _Tape, index: int, boolean: bool, is_shared: bool) -> None:
        self.tape, self.index, self.boolean = tape, index, boolean
        self.is_shared = is_shared  # whether, as a tensor, it would share its memory with another

    add = __add__ = __radd__ = _operation("add")
    mul = __mul__ = __rmul__ = _operation("mul")
    sub = __sub__ = _operation("sub")
    div = __truediv__ = _operation("div")
    pow = __pow__ = _operation("pow")
    __rsub__, __rtruediv__, __rpow__ = (_operation(name, reflected=True) for name in ("sub", "div", "pow"))
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_in_place, ("add", "sub", "mul", "div", "pow"))
    __iand__, __ior__ = map(_in_place, ("and", "or"))
    neg = __neg__ = _operation("neg")
    abs = __abs__ = _operation("abs")
    exp, log, log1p, sqrt, tanh, sigmoid = map(_operation, ("exp", "log", "log1p", "sqrt", "tanh", "sigmoid"))
    atan = arctan = _operation("atan")
    atan2 = arctan2 = _operation("atan2")
    minimum, maximum = map(_operation, ("minimum", "maximum"))
    lt = __lt__ = _operation("lt")
    le = __le__ = _operation("le")
    gt = __gt__ = _operation("lt", reflected=True)
    ge = __ge__ = _operation("le", reflected=True)
    eq = __eq__ = _operation("eq")  # type: ignore[assignment]
    logical_and = __and__ = _operation("and")
    logical_or = __or__ = _operation("or")
    logical_not = __invert__ = _operation("not")

    __bool__ = _refusal("`if` on a box or a number (use torch.where)")
    __float__ = __int__ = __index__ = _refusal("a Python number made from a box or a setting, as `math` makes one")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal("indexing")
    __mod__ = __rmod__ = _refusal("`%`")
    __floordiv__ = __rfloordiv__ = _refusal("`//`")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if not name.startswith("__") and self.tape.lenient and _is_elementwise(name):
            return lambda *_, **__: self.tape.add((name,), name.startswith(("is", "logical")))
        raise (AttributeError if name.startswith("__") else UnfusableError)(f"`{name}`")

    def __pos__(self) -> "Symbol":
        return self

    def detach(self) -> "Symbol":
        result = self.tape.record("detach", self)
        self.is_shared = result.is_shared = True
        return result

    def with_gradient(self, x: "Symbol", gradient: "Symbol") -> "Symbol":
        """Not torch's: see kinds/oriented.py."""
        return self.tape.record("with_gradient", self, x, gradient)

    def ne(self, other: Any) -> "Symbol":
        return ~self.tape.record("eq", self, other)

    __ne__ = ne  # type: ignore[assignment]

    def square(self) -> "Symbol":
        return self.tape.record("pow", self, 2)

    def reciprocal(self) -> "Symbol":
        return self.tape.record("div", 1, self)

    def relu(self, inplace: bool = False) -> "Symbol":
        if inplace:
            raise UnfusableError("`relu` in place")
        return self.tape.record("where", self.tape.record("le", self, 0), 0, self)

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self.tape.record("where", condition, self, other)

    def clamp(self, min: Any = None, max: Any = None) -> "Symbol":
        result = self
        for operation, bound in (("clamp_min", min), ("clamp_max", max)):
            if bound is not None:
                result = self.tape.record(operation, result, bound, _share_at_bound(isinstance(bound, Symbol | Tensor)))
        return result

    clip = clamp

    def clamp_min(self, min: Any) -> "Symbol":
        return self.clamp(min=min)

    def clamp_max(self, max: Any) -> "Symbol":
        return self.clamp(max=max)

    def min(self, other: Any) -> "Symbol":
        return self._elementwise("minimum", other)

    def max(self, other: Any) -> "Symbol":
        return self._elementwise("maximum", other)

    def _elementwise(self, operation: str, other: Any) -> "Symbol":
        if not isinstance(other, Symbol | Tensor):
            raise UnfusableError(f"`{operation[:3]}` along a dimension")
        return self.tape.record(operation, self, other)

    def zeros_like(self) -> "Symbol":
        return self.tape.operand(0)

    def ones_like(self) -> "Symbol":
        return self.tape.operand(1)

    def full_like(self, fill_value: float) -> "Symbol":
        return self.tape.operand(fill_value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        name, kwargs = function.__name__, kwargs or {}
        symbol = next((value for value in (*args, *kwargs.values()) if type(value) is Symbol), None)
        if symbol is not None and symbol.tape.lenient and name not in vars(cls):
            return getattr(symbol, name)()
        if symbol is None or not args or not callable(vars(cls).get(name)):
            raise UnfusableError(f"`{name}`")
        if name == "where" and len(args) > 1:
            args = (args[1], args[0], *args[2:])
        try:
            return vars(cls)[name](symbol.tape.operand(args[0]), *args[1:], **kwargs)
        except TypeError as error:
            raise UnfusableError(f"`{name}` with these arguments") from error


class _KeepTensors(TorchFunctionMode):
    """A function may keep a running statistic in a tensor. Only its real call may change that."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (name.endswith("_") and not name.endswith("__")) or name == "__setitem__":
            raise UnfusableError(f"`{name}`, a change of a tensor in place")
        return function(*args, **kwargs or {})


def trace(formula: Formula, names: dict[int, str] | None = None, *, is_oriented: bool = False) -> Trace:
    """`names` receives, for some of the steps, the variable that the formula kept it in."""
    return _run(formula, _Tape(names), is_oriented)


def trace_oriented_pair(names: dict[int, str] | None) -> tuple[tuple[Step, ...], dict[str, int]]:
    """The steps from a `Placement` to its pair, and the step of each field."""
    tape = _Tape(names)
    inputs: Any = [tape.add(("input", name), name == "widened") for name in (*Placement._fields, "widened")]
    with torch.enable_grad():
        pair = oriented_pair(Placement(*inputs[:-1]), inputs[-1])
    return tuple(tape.steps), {name: getattr(pair, name).index for name in FIELDS}


def is_rowwise(function: Callable[..., Tensor], choices: tuple[Any, ...]) -> bool:
    """Whether each row's loss certainly depends on that row alone."""
    try:
        _run(Formula(resolve(function), choices), _Tape(None, lenient=True), False)
    except UnfusableError:
        return False
    return True


def _run(formula: Formula, tape: _Tape, is_oriented: bool) -> Trace:
    pair: Any = [*(tape.add(("input", name), name == "widened") for name in FIELDS), is_oriented]
    numbers = [tape.add(("setting", str(place))) for place in range(len(formula.kind.numbers))]
    try:
        with torch.enable_grad(), _KeepTensors():
            result = tape.as_number(tape.operand(formula.evaluate(Pair(*pair), numbers)))
    except UnfusableError:
        raise
    except Exception as error:  # if it is the formula's own mistake, the reference will raise it
        raise UnfusableError(f"something that cannot be traced ({type(error).__name__}: {error})") from error
    return Trace(tuple(tape.steps), result.index, is_oriented)
