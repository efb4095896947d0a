import sys

import pytest
import torch

from .helpers import run_python


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="needs Linux and no real driver")
@pytest.mark.parametrize("file", ["test_launches.py", "test_machine_code.py"])
def test_the_gpu_route_on_a_stand_in_driver(file):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "0", "SMOOTHCIOU_TEST_COMPILED": "1"}
    output = run_python("-m", "pytest", "-q", f"tests/compiled/{file}", env=env)
    assert " passed" in output and "skipped" not in output
