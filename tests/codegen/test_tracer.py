"""The tracer's values and slopes against autograd, and the code that is printed from them."""

import functools
import operator
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from smoothciou_kernels import kinds
from smoothciou_kernels.codegen import printing
from smoothciou_kernels.codegen.expressions import is_known
from smoothciou_kernels.core.backends import reference
from smoothciou_kernels.kinds.pair import FIELDS

from ..helpers import differentiate, oracle, pairs, run_python
from ..rigs import builds
from ..routes import only_routes
from .random_formulas import SETTING, random_formula

PRIMITIVES = {"inverse": torch.reciprocal, "and": operator.and_, "or": operator.or_, "not": operator.invert}


def assert_derived_as_autograd_does(function, pair, numbers=()):
    """Evaluates the derived expressions in PyTorch."""

    @functools.cache
    def evaluated(value):
        if is_known(value):
            return torch.tensor(value, dtype=torch.float64)
        if value.operation in ("input", "setting"):
            return getattr(pair, value.operands[0]) if value.operation == "input" else numbers[value.operands[0]]
        return (PRIMITIVES.get(value.operation) or getattr(torch, value.operation))(*map(evaluated, value.operands))

    numbers = [torch.tensor(number, dtype=torch.float64) for number in numbers]
    derived = printing.derived(kinds.resolve(function).bind({})[0])
    leaves = {name: getattr(pair, name).detach().requires_grad_() for name in derived.gradients}
    value = function(pair._replace(**leaves), *numbers)
    expected = value, *torch.autograd.grad(value.sum(), list(leaves.values()), materialize_grads=True)
    found = derived.value, *derived.gradients.values()
    assert_close(
        [evaluated(part).expand(value.shape) for part in found], expected, rtol=1e-10, atol=1e-10, equal_nan=True
    )


@pytest.mark.parametrize("seed", range(100))
def test_a_random_formula(seed):
    pair, _ = reference.pair_of(*(boxes.double() for boxes in pairs(50, seed=seed)), "xyxy")
    assert_derived_as_autograd_does(random_formula(seed), pair, [SETTING])


EDGES = {
    "ties": lambda p: torch.maximum(p.dx, p.dy) + 3 * torch.minimum(p.dx, p.dy) + p.dx.abs() + torch.relu(p.dy),
    "an infinite slope": lambda p: torch.maximum(torch.zeros_like(p.dx), p.dx).sqrt(),
    "clamp at a number": lambda p: p.dx.clamp(0, 1),
    "clamp at a tensor": lambda p: p.dx.clamp(min=p.dy) + 3 * p.dx.clamp(max=p.dy),
    "any exponent": lambda p: p.dx**p.dy,
    "exponent 0": lambda p: p.dx**0 + p.dx**1,
    "a large exponent": lambda p: p.dx**19,
    "a fraction": lambda p: p.dx**2.5,
    "atan2": lambda p: torch.atan2(p.dx, p.dy),
    "tanh": lambda p: torch.tanh(p.dx / 9) + torch.tanh(1e-9 * p.dy) * 1e9 + torch.tanh(1e3 * p.dy),
    "log1p": lambda p: torch.log1p(1e-12 * p.dx) * 1e12 + torch.log1p(p.dy),
    "sigmoid": lambda p: torch.sigmoid(1e3 * p.dx),
}


@pytest.mark.parametrize("name", EDGES)
def test_kinks_zeros_and_negative_bases(name):
    dx, dy = torch.cartesian_prod(*[torch.tensor([-3, -2, -1, -0.5, 0, 0.5, 1, 2], dtype=torch.float64)] * 2).T
    pair = kinds.Pair(*[torch.ones_like(dx)] * len(FIELDS))._replace(dx=dx, dy=dy, widened=dx > 9)
    if name == "atan2" and torch.func.grad(torch.atan2)(*torch.zeros(2)).isnan():  # as in older torch; ours is 0
        pair = pair._replace(dy=dy.where((dx != 0) | (dy != 0), 1))
    assert_derived_as_autograd_does(EDGES[name], pair)


@pytest.mark.parametrize("seed", range(5))
@only_routes("triton-gpu")
def test_the_printed_triton(route, seed):
    pred, target = pairs(100)
    options = {"kind": random_formula(seed), "reduction": "none"}
    found = differentiate(partial(route.loss, **options), *(route.tensor(b, torch.float64) for b in (pred, target)))
    assert_close(found, oracle(pred, target, **options), rtol=1e-10, atol=1e-10)


def test_the_committed_header_is_current():
    committed = (builds.ROOT / "csrc" / "kinds.h").read_text(encoding="utf-8")
    assert committed == printing.header(), "run `python -m smoothciou_kernels.kinds`"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")
def test_a_new_kind_is_one_function_and_one_command(tmp_path):
    """The manual's example, and random formulas for the printed C++. The other kinds make way, to compile sooner."""
    for name in ("smoothciou_kernels", "csrc", "tests/codegen"):
        shutil.copytree(builds.ROOT / name, tmp_path / name.removeprefix("tests/"))
    page = (builds.ROOT / "docs" / "own-kinds.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    randoms = "".join(
        f"@kind\ndef random{seed}(pair, s=1.5):\n    from codegen.random_formulas import random_formula\n"
        f"    return random_formula({seed})(pair, s)\n"
        for seed in range(5)
    )
    with (tmp_path / "smoothciou_kernels" / "kinds" / "formulas.py").open("a", encoding="utf-8") as file:
        kept = "iou", "giou", "diou", "ciou", "smooth_ciou"  # the extension names the first four
        file.write(f"\nKINDS = {{name: KINDS[name] for name in {kept}}}\n{example}\n{randoms}")
    use = """if True:
        import torch
        from smoothciou_kernels import box_loss_and_grad, kinds
        pred, target = torch.rand(2, 100, 4, generator=torch.Generator().manual_seed(0)) + 1
        for kind in kinds.KINDS:
            for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-10)):
                options = {"box_format": "cxcywh", "kind": kind, "reduction": "none"}
                found = box_loss_and_grad(pred.to(dtype), target, backend="native", **options)
                expected = box_loss_and_grad(pred.double(), target, backend="reference", **options)
                torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
        print(*kinds.KINDS)
    """
    here = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    assert "stale" in run_python("-c", use, succeeds=False, **here)
    run_python("-m", "smoothciou_kernels.kinds", **here)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(builds.ROOT / name, tmp_path)
    env = {"SMOOTHCIOU_CUDA_ARCHS": "", "SMOOTHCIOU_STRICT_BUILD": "1"}
    run_python("setup.py", "-q", "build_ext", "--inplace", "--force", cwd=tmp_path, env=env)
    assert "smooth_ciou squared_iou random0" in run_python("-c", use, **here)
