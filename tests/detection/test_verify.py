"""The Triton criterion proves itself at first use."""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch

from bench import scenes
from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends import verify
from smoothciou_kernels.core.backends.interface import FailedError, UnusableError
from smoothciou_kernels.detection import Assigner, Labels, Terms, describe_backend, detection_loss

from ..helpers import run_python
from ..routes import CUDA
from .helpers import SCENES, SQUARE, assert_close_to_largest


@functools.cache
def scene():
    labels = SCENES["duplicate and nested"]["labels"]
    return scenes.untrained_head(2, 3, SQUARE, device=CUDA), Labels(*(part.cuda() for part in labels))


def losses(backend="auto"):
    return detection_loss(*scene(), terms=Terms("ciou"), backend=backend)


def proofs():
    return {variant[0]: not failure for variant, failure in backends.choose("triton", CUDA).failures.items()}


@pytest.fixture
def unproven(emulator, monkeypatch):
    losses()
    monkeypatch.setattr(backends.choose("triton", CUDA), "failures", {})
    return emulator


@pytest.mark.parametrize("skipped", ["every launch", "cached launches"])
def test_a_wrong_kernel_is_left_with_one_warning_or_raises_if_named(unproven, skipped, monkeypatch):
    from smoothciou_kernels.detection.dense.terms import kernels as autograd

    launch, seen = autograd.launch, []

    def faulty(kernel, arguments, *others, **options):
        if "grad_boxes" in arguments and arguments["grad_boxes"] is not None:
            seen.append(kernel)
            if skipped == "every launch" or len(seen) > 1:
                return arguments["grad_boxes"].zero_()
        return launch(kernel, arguments, *others, **options)

    monkeypatch.setattr(autograd, "launch", faulty)
    with pytest.warns(RuntimeWarning, match="DFL losses in plain PyTorch.*a box gradient is 0") as caught:
        found = [losses() for _ in range(2)]
    assert len(caught) == 1 and proofs() == {"the assigner": True, "the box, class and DFL losses": False}
    grads = (torch.autograd.grad(values.sum(), scene()[0].box_logits)[0] for values in (found[1], losses("reference")))
    assert_close_to_largest(*grads)
    with pytest.raises(FailedError, match=r"backend='triton' cannot run.*a box gradient"):
        losses("triton")


def train_without_the_atomics():
    # nvcc 13 cannot build the extension for such a GPU.
    with mock.patch.object(backends.native, "load", side_effect=UnusableError("not built")), pytest.warns(match="7.0"):
        assert "sparse PyTorch" in describe_backend("auto", CUDA)
    assert_close_to_largest(losses(), losses("reference"))


@pytest.mark.slow
def test_a_gpu_without_the_atomics_still_trains(emulator):
    code = f"import tests.rigs.cuda; from {__name__} import train_without_the_atomics as train; train()"
    run_python("-c", code, env={"SMOOTHCIOU_TEST_ARCH": "61"})


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_the_proof_passes_under_any_mode_and_leaves_the_random_numbers_alone(unproven, mode):
    state, before = torch.get_rng_state(), unproven.launches
    with warnings.catch_warnings(), mode():
        warnings.simplefilter("error")
        found = losses()
    assert unproven.launches - before == 2 * (2 * 4 + 3) + 6 and torch.equal(torch.get_rng_state(), state)
    assert_close_to_largest(found, losses("reference"))


def test_a_first_call_under_a_compiler_works(unproven):
    assert_close_to_largest(torch.compile(lambda: 2 * losses(), backend="eager")(), 2 * losses("reference"))
    assert list(proofs().values()) == [True, True]


def test_under_graph_capture_the_proof_waits_for_a_later_call(unproven):
    before, graph = unproven.launches, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = losses()
    graph.replay()
    assert_close_to_largest(captured, losses("reference"))
    assert unproven.launches - before == 6 and not proofs()
    losses()
    assert proofs()


def test_each_variant_that_runs_is_the_one_that_was_proven(unproven):
    """A head with one bin, another kind and another top_k each compile other code."""
    head, seen = scenes.untrained_head(2, 3, SQUARE, bins=1, device=CUDA), []
    arguments = head, scene()[1], Assigner(4), Terms("giou", class_loss="focal")
    attempt = verify.attempt

    def noting(*given):
        attempt(*given)
        seen.append(len(unproven.kernels))

    losses()
    with mock.patch.object(verify, "attempt", noting):
        detection_loss(*arguments).sum().backward()
    assert len(seen) == 2 and seen[-1] == len(unproven.kernels)
