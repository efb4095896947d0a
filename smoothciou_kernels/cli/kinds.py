"""`smoothciou kinds`."""

from ..kinds import KINDS, REQUIRED, resolve


def main(given: list[str]) -> None:
    if given:
        raise ValueError("kinds takes no arguments")
    for name in KINDS:
        settings = (f"{key}={value}" for key, value in resolve(name).defaults.items() if value is not REQUIRED)
        print(f"{name:<21}{' '.join(settings)}".rstrip())
