"""`smoothciou info`."""

from ..core.backends import backends
from ..diagnostics.checks import describe_machine


def main(given: list[str]) -> None:
    if given:
        raise ValueError("info takes no arguments")
    for name, text in describe_machine().items():
        print(name, text)
    for name, status in backends().items():
        print(f"backend {name}")
        for device, detail in status.devices.items():
            print(f"  {device}: usable ({detail})")
        for device, reason in status.reasons.items():
            print(f"  {device}: not usable: {reason}")
