"""`smoothciou info`."""

import platform
from importlib import metadata

import torch

from ..core.backends import backends

HELP = """\
usage: smoothciou info

Prints the versions, the GPUs, and which backends can run on each device and why the others cannot."""


def main(words: list[str]) -> None:
    if words:
        raise ValueError("info takes no arguments")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for package in ("smoothciou_kernels", "torch", "triton", "numpy", "ultralytics"):
        print(package, next((found.version for found in metadata.distributions(name=package)), "is not installed"))
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        print(f"cuda:{index} is {torch.cuda.get_device_name(index)}, sm_{major}{minor}, CUDA {torch.version.cuda}")
    for name, status in backends().items():
        print(f"backend {name}")
        for device, detail in status.devices.items():
            print(f"  {device}: usable ({detail})")
        for device, reason in status.reasons.items():
            print(f"  {device}: not usable: {reason}")
