"""Is the code that we stand in for the library's own? An adapter lists that code, and a `Scan` finds the edits.

Comparing results is not enough: an edit may act only on other batches, with some argument, or from a later step on.
Checkpoints store the words of `Scan.replaced`, and a resume compares them, so those must not change.
"""

import ast
import base64
import dis
import functools
import hashlib
import importlib.metadata
import inspect
import itertools
import operator
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

# Where the library looks up a function or a class: a module, a class or an object, and the name in it.
Place = tuple[Any, str]
# Libraries build on these, and nobody edits their files to change a detector's loss.
_FOUNDATIONS = ("torch", "torchvision", "scipy")
# A fork has a local version, such as 1.0+mine. PyTorch's own builds name their hardware there.
_LOCAL_VERSION = re.compile(r"\+(?!cpu|cu\d|rocm|xpu)")
_NOT_METHODS = ("__init__", "__dict__", "__weakref__", "__annotate_func__")
_DIGEST_LENGTH = 16
_CODE, _DEFAULTS = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")


def methods(*classes: type) -> list[Place]:
    """Their own methods, but not `__init__`. It leaves out torch's classes, so you may pass a whole `__mro__`."""
    return [
        (cls, name)
        for cls in classes
        if cls not in nn.Module.__mro__
        for name, value in vars(cls).items()
        # A classmethod or a partialmethod is not callable, but has `__get__`.
        if (callable(value) or hasattr(value, "__get__")) and name not in _NOT_METHODS
    ]


def helpers(module: ModuleType, *names: str) -> list[Place]:
    """Those of the names that this release of the module has."""
    return [(module, name) for name in names if name in vars(module)]


def _names_in(code: CodeType) -> list[str]:
    """The global names that it reads, also in its comprehensions and inner functions."""
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names_in(part))
    return [*(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"), *inner]


def _is_code(value: Any) -> bool:
    """Python's own classes, such as `partial`, are only tools."""
    return callable(value) and not (isinstance(value, type) and value.__module__ in sys.stdlib_module_names)


def reached(library: "Library", code: Iterable[Place], but: tuple[str, ...] = ()) -> list[Place]:
    """This code, the functions and classes that it uses by a global name, and so on through the library's own.

    It leaves out what comes from a module whose name starts with one of `but`.
    """
    found = list(dict.fromkeys(code))
    for place in found:  # it grows
        value = inspect.getattr_static(*place, None)
        more = methods(*value.__mro__) if isinstance(value, type) and library.defines(value) else []
        more += [(cls, "__init__") for cls in dict(more) if "__init__" in vars(cls)]
        for function in filter(library.defines, _functions(value)):
            if module := sys.modules.get(function.__globals__.get("__name__", "")):
                more += [(module, name) for name in _names_in(function.__code__) if _is_code(vars(module).get(name))]
        more = [place for place in more if not name_of(inspect.getattr_static(*place)).startswith(but)]
        found += [place for place in dict.fromkeys(more) if place not in found]
    return found


def name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def is_plain(module: nn.Module) -> bool:
    """Whether nobody has added a hook to this module, or assigned it a method."""
    return not any(value if "hook" in name else callable(value) for name, value in vars(module).items())


def _unbound(value: Any) -> Any:
    return value.fget if isinstance(value, property) else getattr(value, "__func__", value)


def _functions(value: Any) -> list[FunctionType]:
    """A function and all that it wraps. The user's may be any of them, and functools.wraps cannot disguise its code."""
    value = _unbound(value)
    return [value, *_functions(getattr(value, "__wrapped__", None))] if isinstance(value, FunctionType) else []


def _digest(content: bytes) -> str:
    """The start of the hash that a wheel's RECORD gives for a file."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()[:_DIGEST_LENGTH]


def function_digest(source: str) -> str:
    """A hash of a function's code. It ignores layout, comments, annotations, the docstring and Python's version."""
    function = ast.parse(textwrap.dedent(source)).body[0]
    if not isinstance(function, ast.FunctionDef):
        return ""
    arguments, body = function.args, function.body[1:] if ast.get_docstring(function) else function.body
    nodes = *arguments.defaults, *filter(None, arguments.kw_defaults), *function.decorator_list, *body
    parts = [*(argument.arg for argument in arguments.args), *map(ast.dump, nodes)]
    return _digest(re.sub(r"\w+=\[\]|[, ]", "", ";".join(parts)).encode())


def _folder(package: str | None) -> str | None:
    file = getattr(sys.modules.get(package or ""), "__file__", None)
    return file and os.path.dirname(file) + os.sep


def _lies_in(file: str, packages: Iterable[str | None]) -> bool:
    return file.startswith(tuple(filter(None, map(_folder, packages))))


@dataclass(frozen=True, eq=False)
class Library:
    """What we know of a library's source. A repository that is not installed has no `package`, only `functions`."""

    package: str | None = None  # the name under which it is imported
    functions: Collection[str] = ()  # the `function_digest` of each version that we know of each function
    releases: Mapping[str, Collection[str]] = field(default_factory=dict)  # the digests of files, by version
    other_names: Collection[str] = ()  # under which its makers also publish it

    def owns(self, thing: Any) -> bool:
        """Whether a function, a class or an object's class comes from this library, or from one that it builds on."""
        if functions := _functions(thing):
            files = [function.__code__.co_filename for function in functions]
            return self.package is None or all(_lies_in(file, (self.package, *_FOUNDATIONS)) for file in files)
        named = thing if isinstance(thing, type) or inspect.isbuiltin(thing) else type(thing)
        return str(named.__module__).partition(".")[0] in (self.package, *_FOUNDATIONS)

    def defines(self, thing: Any) -> bool:
        """Whether this function or class is in the library itself. For a repository, that is any but a foundation's."""
        module = thing.__globals__.get("__name__", "") if isinstance(thing, FunctionType) else thing.__module__
        top = module.partition(".")[0]
        return top == self.package if self.package else top not in (*_FOUNDATIONS, *sys.stdlib_module_names)

    def holds(self, file: str) -> bool:
        return _lies_in(file, [self.package])

    @functools.cached_property
    def _record(self) -> str:
        """The hashes that the installer recorded. Empty if this may be a fork, or if we know the release's own."""
        for found in importlib.metadata.distributions(path=[str(Path(_folder(self.package) or "").parent)]):
            if found.name in (self.package, *self.other_names) and found.version not in self.releases:
                # Installers note a folder, a repository or a file as a direct URL. Conda's packages are built from one.
                is_direct = found.read_text("direct_url.json") and "conda" not in (found.read_text("INSTALLER") or "")
                if not (is_direct or _LOCAL_VERSION.search(found.version)):
                    return found.read_text("RECORD") or ""
        return ""

    def is_published(self, file: str) -> bool:
        """Whether this is one of the library's files, and we can show that it is as it was released."""
        if not (self.holds(file) and (path := Path(file)).is_file()):
            return False
        content, row = path.read_bytes(), path.relative_to(Path(_folder(self.package) or "").parent).as_posix()
        return any(
            any(digest in known for known in self.releases.values()) or f"{row},sha256={digest}" in self._record
            for digest in map(_digest, (content.replace(b"\r\n", b"\n"), content))
        )

    def knows(self, value: Any) -> bool:
        """Whether the source of a function is as it was released, even if the rest of its file is not."""
        return all(_is_known(self, part.__code__, part.__code__.co_filename) for part in _functions(value))


@functools.cache  # so that saving the file during a run, which changes nothing in that run, raises no alarm
def _is_known(library: Library, code: CodeType, file: str) -> bool:
    if _lies_in(file, {*_FOUNDATIONS} - {library.package}):
        return True
    try:
        return function_digest(inspect.getsource(code)) in library.functions or library.is_published(file)
    except (OSError, SyntaxError):  # it has no source, or is a lambda
        return library.is_published(file)


def _label(owner: Any, name: str) -> str:
    return f"{(owner if isinstance(owner, type | ModuleType) else type(owner)).__name__}.{name}"


def _is_original(library: Library, owner: Any, name: str, value: Any) -> bool:
    """Another of the library's functions is a replacement too."""
    found = getattr(_unbound(value), "__qualname__", "")
    if isinstance(owner, type | ModuleType):
        is_named = found == (f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name)
    else:
        is_named = found.endswith(f".{name}") and name not in vars(owner)
    return is_named and (library.owns(value) or (library.package is None and isinstance(value, type)))


class Snapshot:
    """Notices a change of this code, or of any attribute of these objects, in a few microseconds."""

    def __init__(self, code: Sequence[Place], objects: Iterable[Any] = ()) -> None:
        objects, owners = [part for part in objects if part is not None], [owner for owner, _ in code]
        self._objects = objects + [owner for owner in owners if not isinstance(owner, type | ModuleType)]
        types = {*map(type, self._objects), *(owner for owner in owners if isinstance(owner, type))}
        bases = {base for cls in types for base in cls.__mro__} - {*nn.Module.__mro__}
        tables: list[Any] = [vars(base) for base in bases]
        for part in objects:  # a module keeps its hooks, buffers and children in tables of its own
            tables += [vars(part), *(value for value in vars(part).values() if isinstance(value, dict))]
        self._views = [table.values() for table in tables]  # a view shows later changes
        self._names = [(vars(owner), name) for owner, name in code if not isinstance(owner, type)]
        # A notebook's autoreload keeps a function, and gives it new code.
        self._functions = {part for place in code for part in _functions(inspect.getattr_static(*place, None))}
        self._seen = self._now()

    def _now(self) -> list[Any]:
        return [
            *map(type, self._objects),
            *[names.get(name) for names, name in self._names],
            *map(_CODE, self._functions),
            *map(_DEFAULTS, self._functions),
            *itertools.chain.from_iterable(self._views),
        ]

    def is_current(self) -> bool:
        now = self._now()
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a model gets None, and then takes a snapshot of its own


class Scan(Snapshot):
    """What has been edited in `code`. Keep it while it `is_current`. The `objects` are only watched for changes."""

    def __init__(self, library: Library, code: Sequence[Place], objects: Iterable[Any] = ()) -> None:
        super().__init__(code, objects)
        self.replaced: list[str] = []  # a sentence for each place that holds something else
        self.unknown: list[str] = []  # the names of the functions whose source we cannot show to be the library's
        self.files: set[str] = set()  # the library's, which hold any of this code
        for owner, name in dict.fromkeys(code):
            value = inspect.getattr_static(owner, name, None)
            self.files.update(filter(library.holds, (part.__code__.co_filename for part in _functions(value))))
            if not _is_original(library, owner, name, value):
                self.replaced.append(f"{_label(owner, name)} is replaced by {name_of(value)}")
            elif not library.knows(value):
                self.unknown.append(name if isinstance(owner, ModuleType) else _label(owner, name))

    @property
    def edits(self) -> list[str]:
        return [*self.replaced, *(f"the source of {name} is not one that we know" for name in self.unknown)]
