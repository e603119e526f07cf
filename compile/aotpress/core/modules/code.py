"""A digest of the Python code that defines a module. `publish` builds again when it changes."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from ...environment import library_versions
from ...format.manifest import digest

_DEPTH = 3
"""How far to follow calls from a module's own methods into the helpers of its library."""


def code_digest(classes: Collection[type], functions: Collection[FunctionType]) -> str:
    """A digest of the methods of some classes, and of the global functions and constants that they use."""
    parts = list(map(_function, functions))
    members = list(_globals_used([*functions, *_running(classes)]))
    for cls in classes:
        parts.append(_version(cls.__module__.partition(".")[0]))  # covers the library's other files
        members += [(f"{cls.__name__}.", name, value) for name, value in vars(cls).items()]
    parts += [f"{owner}{name}={text}" for owner, name, value in members if (text := _member(name, value))]
    return digest(sorted(set(parts)))


def _globals_used(functions: Iterable[FunctionType]) -> Iterator[tuple[str, str, Any]]:
    followed: dict[FunctionType, int] = {}

    def follow(function: Any, depth: int) -> Iterator[tuple[str, str, Any]]:
        if (function := _plain(function)) is None or followed.get(function, -1) >= depth:
            return
        followed[function] = depth
        names, home = _names(function.__code__), function.__globals__
        # For `F.gelu`, bytecode only tells that both names occur.
        modules = [vars(home[name]) for name in names if isinstance(home.get(name), ModuleType)]
        for namespace in (home, *modules):
            for name in names & namespace.keys():
                if not isinstance(value := namespace[name], ModuleType | type):
                    yield "", name, value
                    if depth and _library(value) == _library(function) != "torch":
                        yield from follow(value, depth - 1)

    for function in functions:
        yield from follow(function, _DEPTH)


def _running(classes: Collection[type]) -> list[FunctionType]:
    """The methods that a call can reach, by name. The others use globals like a cache's path."""
    found: list[FunctionType] = []
    names: set[str] = set()
    waiting = {"forward", "__call__"}
    while waiting:
        names |= waiting
        methods = [each for cls in classes for name in waiting if (each := _plain(vars(cls).get(name)))]
        waiting = {name for method in methods for name in _names(method.__code__)} - names
        found += methods
    return found


def _out_of_descriptor(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _plain(value: Any) -> FunctionType | None:
    """The function under its decorators."""
    value = _out_of_descriptor(value)
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) else None


def _library(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@cache
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _member(name: str, value: Any) -> str | None:
    value = _out_of_descriptor(value)
    if name.startswith("__") and name != "__call__":  # Python's own differ between its versions
        return None
    if name.endswith("_cached_value"):  # transformers sets it once the process has made an instance
        return None
    if isinstance(value, FunctionType):
        return _function(value) + _function(inspect.unwrap(value))
    if isinstance(value, BuiltinFunctionType):
        return value.__name__
    return repr(value) if _is_literal(value) else None


def _is_literal(value: Any) -> bool:
    return (
        all(map(_is_literal, value))
        if isinstance(value, tuple)
        else value is None or isinstance(value, int | float | str)
    )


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
