"""Import a learner, objective or backbone that the user names as `package.module:Name`."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NewType

from cmbrl.errors import InputError

ImportPath = NewType("ImportPath", str)

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def is_import_path(name: str) -> bool:
    return re.fullmatch(f"{_DOTTED}:{_DOTTED}", name) is not None


def import_path_of(value: object) -> ImportPath:
    """Name a class, or an object's class."""
    kind = value if isinstance(value, type) else type(value)
    return ImportPath(f"{kind.__module__}:{kind.__name__}")


def search_working_directory() -> None:
    """Let modules in the working directory be imported, after the installed ones."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_object(path: str) -> Any:
    """Import what the user named. Never call this on a name that was read from a stored model."""
    module, _, name = path.partition(":")
    search_working_directory()
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except Exception as error:
        raise InputError(f"Cannot import {path!r}: {one_line(error)}.") from None


def source_files(path: str) -> list[Path]:
    """List the files of the code that a `package.module:Name` stands for.

    For a module of the user's, those are its file and those of the user's modules that it imports,
    directly or not. Imports are read from the source, so those within functions count too, and the
    answer does not depend on what else has run. For an installed module, they are its package's.
    """
    import_object(path)
    module = path.partition(":")[0]
    top = sys.modules[module.partition(".")[0]]
    if (file := getattr(sys.modules[module], "__file__", None)) and is_installed(Path(file)):
        folders = getattr(top, "__path__", ())
        return sorted(own for name in folders for own in Path(name).rglob("*.py")) or [Path(file)]
    waiting, seen, files = [module], set(), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if own := _own_file(name):
            files.add(own)
            waiting += _imported_by(own, name)
    return sorted(files)


def is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _own_file(module: str) -> Path | None:
    """Find a module's file, unless it belongs to Python, cmbrl or an installed package."""
    top = module.partition(".")[0]
    if top in ("", "cmbrl", "__main__", *sys.stdlib_module_names):
        return None
    try:
        for name in (top, module):  # Finding a submodule imports its package, so that comes first.
            spec = find_spec(name)
            if spec is None or is_installed(Path(spec.origin or "")):
                return None
    except Exception:  # It is a name within a module, or its package fails to import.
        return None
    return Path(spec.origin).absolute() if spec and spec.origin and spec.has_location else None


def _imported_by(file: Path, module: str) -> Iterator[str]:
    """Yield every name in a module's source that may be that of a module which it imports."""
    package = module.split(".")[: None if file.stem == "__init__" else -1]
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # It is compiled, or broken.
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(origin, names, level):
                start = package[: len(package) + 1 - level] if level else []
                yield from (".".join(filter(None, [*start, origin, own.name])) for own in names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name


def one_line(error: BaseException) -> str:
    """Shorten an error from other people's code to fit in a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(". :")
