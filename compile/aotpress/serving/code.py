"""A digest of the Python code that defines a module.

An equal digest means that the graph was traced from this very code. A different one proves nothing (a
comment may have changed), so the guard then compares the graph with eager before trusting it.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ..environment import library_versions
from ..manifest import digest


def code_digest(classes: Iterable[type], functions: Iterable[FunctionType]) -> str:
    parts = [_function(function) for function in functions]
    for cls in classes:
        parts.append(
            _version(cls.__module__.partition(".")[0])
        )  # covers helpers in the library's other files
        parts += [
            f"{cls.__name__}.{name}={text}"
            for name, value in vars(cls).items()
            if (text := _member(name, value))
        ]
    return digest(sorted(set(parts)))


def _member(name: str, value: Any) -> str | None:
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if name.startswith("__") and name != "__call__":  # Python's own differ between its versions
        return None
    if isinstance(value, FunctionType):
        return _function(value) + _function(inspect.unwrap(value))
    return repr(value) if value is None or isinstance(value, int | float | str | tuple) else None


def _function(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return _code(code, code.co_filename) if code else ""


@cache
def _code(code: CodeType, filename: str) -> str:
    """The whole file counts, since a function may call its neighbours. Without a file, bytecode does."""
    if file := _file(filename):
        return f"{file}:{code.co_firstlineno}"
    constants = [
        _code(each, filename) if isinstance(each, CodeType) else repr(each) for each in code.co_consts
    ]
    return digest([code.co_code.hex(), code.co_names, constants])


@cache
def _file(filename: str) -> str | None:
    try:
        return hashlib.sha256(Path(filename).read_bytes()).hexdigest()
    except OSError:
        return None


@cache
def _version(package: str) -> str:
    version = (
        library_versions([package]).get(package) if package.isidentifier() and package[0] != "_" else None
    )
    return f"{package} {version.partition('+')[0]}" if version else ""
