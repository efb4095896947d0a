"""The Triton criterion proves itself at first use."""

import contextlib
import functools
import warnings

import pytest
import torch

from bench import scenes
from smoothciou_kernels.core.backends.interface import FailedError
from smoothciou_kernels.detection import Labels, Terms, describe_backend, detection_loss
from smoothciou_kernels.detection.dense import verify

from ..helpers import run_python
from ..routes import CUDA
from .helpers import SCENES, SQUARE, assert_close_to_largest


@functools.cache
def scene():
    labels = SCENES["duplicate and nested"]["labels"]
    return scenes.untrained_head(2, 3, SQUARE, device=CUDA), Labels(*(part.cuda() for part in labels))


def losses(backend="auto"):
    return detection_loss(*scene(), terms=Terms("ciou"), backend=backend)


@pytest.fixture
def unproven(emulator, monkeypatch):
    losses()
    monkeypatch.setattr(verify, "_outcomes", {})
    return emulator


@pytest.mark.parametrize("skipped", ["every launch", "cached launches"])
def test_a_wrong_kernel_is_left_with_one_warning_or_raises_if_named(unproven, skipped, monkeypatch):
    from smoothciou_kernels.detection.dense.terms import autograd

    launch, seen = autograd.launch, []

    def faulty(kernel, arguments, *others, **options):
        if "grad_boxes" in arguments and arguments["grad_boxes"] is not None:
            seen.append(kernel)
            if skipped == "every launch" or len(seen) > 1:
                return arguments["grad_boxes"].zero_()
        return launch(kernel, arguments, *others, **options)

    monkeypatch.setattr(autograd, "launch", faulty)
    with pytest.warns(RuntimeWarning, match="slower criterion in PyTorch.*a box gradient is 0") as caught:
        found = [losses() for _ in range(2)]
    assert len(caught) == 1 and "sparse PyTorch, with the box loss in Triton" in describe_backend("auto", CUDA)
    grads = (torch.autograd.grad(values.sum(), scene()[0].box_logits)[0] for values in (found[1], losses("reference")))
    assert_close_to_largest(*grads)
    with pytest.raises(FailedError, match=r"backend='triton' cannot run.*a box gradient"):
        losses("triton")


def train_without_the_atomics():
    with pytest.warns(RuntimeWarning, match="slower criterion.*sm_70"):
        assert_close_to_largest(losses(), losses("reference"))


def test_a_gpu_without_the_atomics_still_trains(emulator):
    code = f"import tests.rigs.cuda; from {__name__} import train_without_the_atomics as train; train()"
    run_python("-c", code, env={"SMOOTHCIOU_TEST_ARCH": "61"})


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_the_proof_passes_under_any_mode_and_leaves_the_random_numbers_alone(unproven, mode):
    state, before = torch.get_rng_state(), unproven.launches
    with warnings.catch_warnings(), mode():
        warnings.simplefilter("error")
        found = losses()
    assert unproven.launches - before == 2 * 7 + 6 and torch.equal(torch.get_rng_state(), state)
    assert_close_to_largest(found, losses("reference"))


def test_a_first_call_under_a_compiler_works(unproven):
    assert_close_to_largest(torch.compile(lambda: 2 * losses(), backend="eager")(), 2 * losses("reference"))
    assert list(verify._outcomes.values()) == [{(verify.detection, torch.float32): verify._triton_form()}]


def test_under_graph_capture_the_proof_waits_for_a_later_call(unproven):
    before, graph = unproven.launches, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = losses()
    graph.replay()
    assert_close_to_largest(captured, losses("reference"))
    assert unproven.launches - before == 6 and not verify._outcomes
    losses()
    assert verify._outcomes
