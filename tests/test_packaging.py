"""Installs from a git URL, an sdist's wheel and a folder, and uses each outside the checkout."""

import shutil
import subprocess
import sysconfig
import zipfile

import pytest

from .helpers import run_python
from .rigs.builds import ROOT, copy_with_few_formulas

pytestmark = pytest.mark.slow
OFFLINE = ("--quiet", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir")
NO_TOOLKIT = {"CUDA_HOME": "/nonexistent", "SMOOTHCIOU_STRICT_BUILD": "0"}
USE = """if True:
    import sys, torch
    from smoothciou_kernels import backends, box_loss, __file__ as file
    assert file.startswith(sys.argv[1]), file
    print(f"loss {box_loss(*torch.tensor([[0., 0, 4, 2], [1, 1, 3, 5]]), box_format='xyxy', kind='iou'):.4f}")
    print(backends()["native"])
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "__pycache__", "_build*")
    shutil.copytree(ROOT / "smoothciou_kernels", folder / "smoothciou_kernels", ignore=built)
    copy_with_few_formulas(folder / "csrc")  # the install that the other tests use has them all
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_use(requirement, tmp_path, env):
    site = tmp_path / "site"
    run_python("-m", "pip", "install", *OFFLINE, "--target", site, requirement, env=env)
    # -S leaves out an editable install, which would lend its own extension.
    path = {"PYTHONPATH": f"{site}:{sysconfig.get_paths()['purelib']}"}
    return run_python("-S", "-c", USE, site, cwd=tmp_path, env=path)


def test_a_wheel_from_the_sdist_holds_the_extension(source, tmp_path):
    run_python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    run_python("-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, *source.glob("dist/*.tar.gz"), env=NO_TOOLKIT)
    (wheel,) = tmp_path.glob("*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "smoothciou_kernels/py.typed" in archive.namelist()
        assert b"nvcc was not found" in archive.read("smoothciou_kernels/_build_failures.json")
    output = install_and_use(wheel, tmp_path, {})
    assert "loss 0.8571" in output and "'cpu': 'C++" in output and "Warning" not in output


def test_a_git_url_installs_without_any_compiler(source, tmp_path):
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm source"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    output = install_and_use(
        f"git+{source.as_uri()}", tmp_path, NO_TOOLKIT | {"CC": "/nonexistent", "CXX": "/nonexistent"}
    )
    assert "loss 0.8571" in output and "was not built" in output and "/nonexistent" in output


def test_a_strict_build_fails_aloud(source, tmp_path):
    env = NO_TOOLKIT | {"CC": "/nonexistent", "CXX": "/nonexistent", "SMOOTHCIOU_STRICT_BUILD": "1"}
    assert "/nonexistent" in run_python("-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, source, env=env, succeeds=False)
