"""The package's import order, and the examples in its docstrings."""

import ast
import doctest
import importlib.util

import pytest

from .rigs.builds import ROOT

NAME = "smoothciou_kernels"
# Each line may import the lines below it. Only on the line of `functional` may the modules import each other.
LAYERS = [
    {"cli"},
    {"compare"},
    {"diagnostics"},
    {"yolo", "transformers", "torchvision", "detr"},
    {"_adapters"},
    {"detection"},
    {"functional", "matching", "modules", "nms"},
    {"core"},
    {"codegen"},
    {"kinds", "_files"},
    {"_checks"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FRAMEWORKS = {"ultralytics": "yolo", "transformers": "transformers", "torchvision": "torchvision"}
FILES = [path.relative_to(ROOT) for path in sorted((ROOT / NAME).rglob("*.py")) if path != ROOT / NAME / "__init__.py"]


def layer_of(file):
    return "cli" if file.name in ("__main__.py", "_public.py") else file.with_suffix("").parts[1]


def nodes(file):
    return ast.walk(ast.parse((ROOT / file).read_bytes()))


def imported(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports_point_downwards(file):
    own = layer_of(file)
    for package, *inside in imported(file):
        assert package != "unittest"
        if package in FRAMEWORKS:
            assert own == FRAMEWORKS[package] or DEPTH[own] < DEPTH["yolo"], package
        elif package == NAME and inside[0] not in (own, "__version__"):
            assert DEPTH[inside[0]] > DEPTH[own] or {own, inside[0]} <= LAYERS[DEPTH["functional"]], inside


def test_only_the_commands_print():
    printing = {file for file in FILES for node in nodes(file) if isinstance(node, ast.Name) and node.id == "print"}
    assert set(map(layer_of, printing)) == {"cli"}


@pytest.mark.parametrize("file", [file for file in FILES if b">>> " in (ROOT / file).read_bytes()], ids=str)
def test_the_examples_in_docstrings_run(file, tmp_path, monkeypatch):
    module = importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(module, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed


@pytest.mark.parametrize(
    "package", ["", ".kinds", ".detection", ".detr", ".yolo", ".transformers", ".torchvision", ".compare"]
)
def test_every_public_function_and_class_has_a_docstring(package):
    module = importlib.import_module(NAME + package)
    public = {name: getattr(module, name) for name in module.__all__}
    assert [
        name for name, value in public.items() if callable(value) and not (value.__doc__ or name == "REQUIRED")
    ] == []


def test_every_kind_is_exported():
    from smoothciou_kernels import kinds

    assert set(kinds.KINDS) <= set(kinds.__all__)
