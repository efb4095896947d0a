"""A user's function is identified by what it computes."""

import json
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch

from smoothciou_kernels import kinds
from smoothciou_kernels.codegen import identity, tracer

STORED = json.loads((Path(__file__).parents[1] / "data/identities.json").read_text())
PROGRAM = """
import functools, math, types
import torch
from smoothciou_kernels import kinds

LARGE, EDGES, calls, log = 96, torch.tensor([32.0, 96.0]), 0, []
config = types.SimpleNamespace(power=2)

def helper(pair):
    return kinds.ciou(pair)

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient * 7

class Weighted(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, pair):
        return self.weight * helper(pair)

weighted = Weighted(5)

def traced(pair, gain=0.5):
    loss = torch.where(pair.target_w * pair.target_h > LARGE**2, helper(pair), kinds.nwd(pair))
    return gain * loss.clamp(max=9)

def recorded(pair, gain=0.5):
    loss = traced(pair, gain).sin() * torch.bucketize(pair.target_w, EDGES)
    loss[pair.w > 500] *= 3
    return loss / loss.detach().mean()

def branching(pair, gain=0.5):
    global calls
    calls += 1
    log.append(pair.iou.mean().item())
    if pair.target_w.mean() > LARGE:
        return weighted(pair) ** config.power
    loss = kinds.nwd(pair) * math.exp(gain)
    return loss

def own_gradient(pair):
    return Scaled.apply(1 - pair.iou)
"""


def identities(function):
    kind = kinds.resolve(function)
    return list(identity.identities(*kind.bind(dict.fromkeys(kind.filled, 0.5))))


def defined(name, text=PROGRAM):
    exec(text, names := {"__name__": "my_losses"})
    return names[name]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        *[(name, "kinds.ciou", "kinds.giou") for name in ("traced", "recorded", "branching")],
        *[(name, "= 96,", "= 960,") for name in ("traced", "recorded", "branching")],
        ("traced", "helper(pair), k", "helper(pair).detach(), k"),
        ("recorded", "sin", "cos"),
        ("recorded", "96.0]", "97.0]"),
        ("recorded", "> 500", "> 600"),
        ("recorded", "*= 3", "*= 4"),
        ("recorded", ".detach().mean", ".mean"),
        ("branching", "power=2", "power=3"),
        ("branching", "Weighted(5)", "Weighted(6)"),
        ("branching", "self.weight *", "self.weight +"),
        ("own_gradient", "* 7", "* 8"),
    ],
)
def test_an_edit_shows_whichever_boxes_it_affects(name, old, new):
    assert not {*identities(defined(name))} & {*identities(defined(name, PROGRAM.replace(old, new)))}


@pytest.mark.parametrize("name", ["traced", "recorded", "branching", "own_gradient"])
def test_names_comments_and_earlier_calls_do_not_count(name):
    edited = PROGRAM.replace(name, "renamed").replace("loss", "value").replace("):\n", "):\n    # a note\n")
    function, before = defined("renamed", edited), torch.get_rng_state()
    assert identities(function) == identities(function) == identities(defined(name))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["traced", "recorded"])
def test_an_unused_step_does_not_count(name):
    edited = PROGRAM.replace("    loss = t", "    unused = pair.dx.exp() * 3\n    loss = t")
    assert identities(defined(name, edited)) == identities(defined(name))


def test_new_fields_of_the_pair_and_torch_s_gradient_at_a_bound_do_not_count(monkeypatch):
    functions = [defined(name) for name in ("traced", "recorded")]
    before = list(map(identities, functions))
    wider = namedtuple("Pair", ("new", *kinds.Pair._fields), defaults=[False])
    for module in (tracer, identity):
        monkeypatch.setattr(module, "FIELDS", wider._fields[:-1])
        monkeypatch.setattr(module, "Pair", wider)
    monkeypatch.setattr(tracer, "_share_at_bound", lambda _: 0.25)
    assert list(map(identities, functions)) == before


# What the changelog tells users to write for two functions that are no longer public.
SPELLED_OUT = {
    "inner": lambda pair, ratio=0.7: pair.iou - kinds.formulas.inner_iou(pair, ratio),
    "focaler": lambda pair, low=0.0, high=0.95: pair.iou - kinds.formulas.focaler_iou(pair, low, high),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_identities_stay_valid(name):
    """If this fails, the runs of users whose function calls this kind no longer resume."""
    function = SPELLED_OUT.get(name) or getattr(kinds, name, None) or defined(name)
    assert STORED[name] in identities(function)


@pytest.mark.slow
def test_python_code_has_the_same_identity_in_another_process():
    script = f"from {__name__} import *; print(identities(defined('branching'))[0])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert [printed.strip()] == identities(defined("branching"))
