"""`smoothciou info`."""

from ..core.backends import backends
from .check import machine

HELP = """\
usage: smoothciou info

Prints the versions, the GPUs, and which backends can run on each device and why the others cannot."""


def main(words: list[str]) -> None:
    if words:
        raise ValueError("info takes no arguments")
    for name, text in machine().items():
        print(name, text)
    for name, status in backends().items():
        print(f"backend {name}")
        for device, detail in status.devices.items():
            print(f"  {device}: usable ({detail})")
        for device, reason in status.reasons.items():
            print(f"  {device}: not usable: {reason}")
