"""Identifies a user's function by what it computes, so that a run or a study notices an edit.

An identity is a digest of the operations that lead to the result. It does not depend on the function's name, place,
comments or unused steps. Runs store identities, so the identity of an existing function must never change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from ..kinds.definition import Formula
from ..kinds.pair import FIELDS, Pair
from .python_code import described, plain, unchanged
from .tracer import COMMUTATIVE, UnfusableError, trace

_SAMPLE_ROWS = 8


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _traced(formula: Formula) -> str:
    steps, result, _ = trace(formula)
    digests: list[str] = []
    for operation, *operands in steps:
        if operation == "setting":
            operands = [formula.kind.numbers[int(operands[0])]]
        elif operands == ["plain_iou"]:
            operands = ["iou"]  # the same value, under the name that no prefix replaces
        elif operation in ("clamp_min", "clamp_max"):
            operands = operands[:2]  # the third is the gradient at the bound, which depends on torch's release
        operands = [operand if isinstance(operand, str) else digests[operand] for operand in operands]
        digests.append(_digest(operation, *(sorted(operands) if operation in COMMUTATIVE else operands)))
    return digests[result]


def _leaves(values: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(values, found.append)
    return found


class _Recorder(TorchFunctionMode):
    """Gives each tensor a digest of the calls to torch that made it."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        # The tensors are kept, so that no id is used twice.
        self.known = {id(tensor): (name, tensor) for name, tensor in inputs.items()}
        self.writes = ""  # the changes in place so far, which a later call may read through any view
        self.is_complete = True  # false if Python saw a value and so could branch on it, or supplies a gradient

    def name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return plain(value)
        if isinstance(value.grad_fn, BackwardCFunction) or (value.grad_fn and id(value) not in self.known):
            self.is_complete = False
        return self.known[id(value)][0] if id(value) in self.known else plain(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(sorted((kwargs or {}).items()))
        operation = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")
        call = _digest(operation, map_aggregate((args, kwargs), self.name), torch.is_grad_enabled(), self.writes)
        tensors = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Tensor) and not leaf.is_inference()]
        versions = [tensor._version for tensor in tensors]
        result = func(*args, **kwargs)
        if versions != [tensor._version for tensor in tensors]:
            self.writes = call
        for place, output in enumerate(_leaves(result)):
            if isinstance(output, Tensor):
                self.known[id(output)] = (_digest(call, place), output)
            elif output is not None:
                self.is_complete = False
        return result


def _recorded(formula: Formula, numbers: Sequence[float]) -> tuple[str, bool]:
    """The digest of one call on sample boxes, and whether every other call would do the same."""
    with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        values = torch.arange(1, _SAMPLE_ROWS + 1, dtype=torch.float32) / (2 * _SAMPLE_ROWS)
        fields: dict[str, Any] = {name: values.clone().requires_grad_().clone() for name in FIELDS}
        fields["plain_iou"], fields["widened"] = fields["iou"], values < 0
        settings = [torch.tensor(number, dtype=torch.float32) for number in numbers]
        named = {f"setting {name}": tensor for name, tensor in formula.named(settings).items()}
        with _Recorder({name: fields[name] for name in fields.keys() - {"plain_iou"}} | named) as recorder:
            result = formula.evaluate(Pair(**fields), settings)
    record = _digest(recorder.name(result), recorder.writes)
    return record, recorder.is_complete


def identities(formula: Formula, numbers: Sequence[float]) -> Iterator[str]:
    """Yields each identity of the formula. Store the first, and look for a stored one among all of them.

    The first comes from the tracer. A function that cannot be traced has only the second, a record of its calls to
    torch, which stays valid if the tracer learns more operations. If that record may miss a branch or a gradient, the
    only identity is of the record together with the function's Python code.

    Args:
        formula: a kind with its choices made.
        numbers: the values of its other settings, with which it is run.
    """
    record, is_complete = _recorded(formula, numbers)
    if is_complete:
        with suppress(UnfusableError):
            yield _traced(formula)
        yield record
    else:
        before = described((formula.kind.function, formula.choices))
        _recorded(formula, numbers)
        yield _digest(record, unchanged(before, described((formula.kind.function, formula.choices))))
