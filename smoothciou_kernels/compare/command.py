"""`smoothciou compare`."""

import re
from pathlib import Path
from typing import Any

from ultralytics.cfg import merge_equals_args, parse_key_value_pair

from .arms import MACHINERY, make_arm
from .models import Layers
from .report import write_report
from .study import Study


def _options(text: str) -> dict[str, Any]:
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    return dict(parse_key_value_pair(part if "=" in part else f"kind={part}") for part in parts)


def main(words: list[str]) -> None:
    pairs = [parse_key_value_pair(word) for word in merge_equals_args(words)]
    texts = [str(value) for name, value in pairs if name == "loss"] or ["ciou", "smooth_ciou"]
    arguments = {name: value for name, value in pairs if name != "loss"}
    shared = {name: arguments.pop(name) for name in MACHINERY if name in arguments}
    arms = [make_arm(_options(text), shared) for text in texts]
    study = Study(Path(str(arguments.pop("project", "study"))), arms, arguments.pop("seeds", 3), arguments, Layers({}))
    study.train(lambda run: None)
    print(f"The report is {write_report(study)}")
