"""Runs the manual's Python examples, page by page, and follows its links."""

import importlib.util
import re

import pytest

from .rigs.builds import ROOT
from .yolo.helpers import QUICK, TINY, make_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# albumentations is no test dependency: once installed, it adds unseeded augmentations to every training run. So a page
# that uses it runs once without those examples, and once whole, which CI does in a process of its own.
CASES = [pytest.param(page, False, id=page.name) for page in PAGES if examples(page)]
CASES += [
    pytest.param(page, True, id=f"{page.name}-albumentations")
    for page in PAGES
    if "albumentations" in str(examples(page))
]


@pytest.mark.parametrize(("page", "augments"), CASES)
def test_the_examples_run(page, augments, tmp_path, monkeypatch):
    if augments and not importlib.util.find_spec("albumentations"):
        pytest.skip(f"an example in {page.name} needs albumentations")
    code = "\n".join(block for block in examples(page) if augments or "albumentations" not in block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    if "ultralytics" in code:
        pytest.importorskip("ultralytics")
    small = {
        '"yolo11n.pt"': repr(TINY),
        'data="coco8.yaml", epochs=10': 'data="night.yaml", epochs=160',
        'data="night.yaml"': f"data={make_data(tmp_path / 'data')!r}, project={str(tmp_path)!r}",
        "epochs=160": f"epochs=1, deterministic=False, **{QUICK}",
    }
    for text, stand_in in small.items():
        code = code.replace(text, stand_in)
    exec(compile(code, page.name, "exec"), {})  # the examples' own assertions, and any error, fail the test


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
