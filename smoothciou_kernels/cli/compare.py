"""`smoothciou compare`."""

import re
from pathlib import Path

from ..compare.api import DEFAULT_LOSSES, DEFAULT_PROJECT, compare
from ..yolo.arguments import read_pair
from .parser import one_each


def main(given: list[str]) -> None:
    pairs = [read_pair(text) for text in given]
    losses = [str(value) for name, value in pairs if name == "loss"]
    imports = [module for name, value in pairs if name == "import" for module in re.findall(r"[^][,'\" ]+", str(value))]
    shared = (pair for pair in pairs if pair[0] not in ("loss", "import"))
    arguments = one_each(shared, ". For one arm, write loss=ciou,{name}={value}")
    for name in arguments.keys() & {"losses", "imports"}:
        raise ValueError(f"there is no argument {name}: write loss= for each loss, and import= for your modules")
    project = Path(str(arguments.pop("project", DEFAULT_PROJECT)))
    model, data = (arguments.pop(name, None) for name in ("model", "data"))
    report = compare(model, data, losses or DEFAULT_LOSSES, project=project, imports=imports, **arguments)
    print(f"{report['answer']}\nThe report is {project.resolve() / 'report.md'}")
