"""The scanner, on a small library that the tests write."""

import copy
import functools
import importlib
import inspect
import sys

import pytest

from smoothciou_kernels._adapters.scanner import Library, Scan, function_digest, helpers, methods, reached

SOURCE = '''
import torch
from scipy.optimize import linear_sum_assignment

def area(box, *, gain=1):
    """The area."""
    return box * gain

def side(box, gain=1):
    return box

class Loss(torch.nn.Module):
    @torch.no_grad()
    def forward(self, box):
        return area(box)
'''


@pytest.fixture
def imported(tmp_path, monkeypatch):
    pytest.importorskip("scipy")

    def load(source=SOURCE):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        (folder / "small").mkdir(parents=True)
        (folder / "small/__init__.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("small", None)
        return importlib.import_module("small")

    yield load
    del sys.modules["small"]


@pytest.fixture(params=["small", None], ids=["installed", "a repository"])
def library(request, imported):
    small = imported()
    functions = small.area, small.side, small.Loss.forward
    return Library(request.param, {function_digest(inspect.getsource(function)) for function in functions})


def scan(library, small, *objects):
    code = [*methods(*small.Loss.__mro__), *helpers(small, "area", "side", "linear_sum_assignment", "Loss", "absent")]
    return Scan(library, code + [(each, "forward") for each in objects])


@pytest.mark.parametrize(
    ("old", "new", "unknown"),
    [
        ('"""The area."""', "# a comment", []),
        ("box * gain", "(box *\n gain)", []),
        ("box * gain", "box * gain * 2", ["area"]),
        ("*, gain=1", "*, gain=2", ["area"]),
        ("no_grad", "enable_grad", ["Loss.forward"]),
    ],
)
def test_an_edit_in_the_file_is_found_unless_it_is_only_layout(library, imported, old, new, unknown):
    found = scan(library, imported(SOURCE.replace(old, new)))
    assert (found.unknown, found.replaced, len(found.edits)) == (unknown, [], len(unknown))


EDITS = {
    "a wrapper": lambda small, _: setattr(small, "area", functools.wraps(small.area)(lambda box: 2 * box)),
    "another of its functions": lambda small, _: setattr(small, "area", small.side),
    "the solver": lambda small, _: setattr(small, "linear_sum_assignment", max),
    "a new method": lambda small, _: setattr(small.Loss, "__call__", lambda self, box: box),
    "new code": lambda small, _: setattr(small.side, "__code__", (lambda box, gain: 0).__code__),
    "an object's method": lambda small, loss: setattr(loss, "forward", small.Loss().forward),
    "a subclass": lambda small, loss: setattr(loss, "__class__", type("Own", (small.Loss,), {"forward": lambda _: 0})),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_later_edit_is_noticed(library, imported, edit):
    small = imported()
    before = scan(library, small, loss := small.Loss())
    assert before.is_current() and not before.edits and copy.deepcopy(before) is None
    EDITS[edit](small, loss)
    assert not before.is_current() and scan(library, small, loss).edits


def test_what_a_function_uses_is_found_through_its_globals(library, imported):
    small = imported(SOURCE + "def loss(boxes):\n    return [linear_sum_assignment(Loss()(box)) for box in boxes]")
    found = {name for _, name in reached(library, helpers(small, "loss"))}
    assert found == {"loss", "linear_sum_assignment", "Loss", "forward", "area"}


def test_a_watched_object_may_get_a_hook(library, imported):
    loss = imported().Loss()
    watching = Scan(library, [], [loss])
    loss.register_forward_hook(print)
    assert not watching.is_current()
