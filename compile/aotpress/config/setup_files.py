"""The Python files behind a config's `setup`. They are only read here, and never run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConfigError

_MAX_BYTES = 10_000_000


def setup_files(file: Path) -> dict[str, bytes]:
    """`file` and those that it imports from its folder, by their paths in that folder."""
    found: dict[str, bytes] = {}
    waiting = [file]
    while waiting:
        name = (path := waiting.pop()).relative_to(file.parent).as_posix()
        if name not in found:
            found[name] = _read(path, _MAX_BYTES - sum(map(len, found.values())))
            modules = _imports(_parsed(found[name], path), name.split("/")[:-1])
            waiting += (each for module in modules for each in _files_of(module, file.parent))
    return dict(sorted(found.items()))


def _read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. The path in `setup` is relative to the config."
        ) from None
    if len(content) > limit:
        raise ConfigError(
            f"With {path.name}, `setup` has over 10 MB of code. Name libraries in `requirements`."
        )
    return content.replace(b"\r\n", b"\n")  # or a checkout on Windows would make the package stale


def _parsed(content: bytes, path: Path) -> ast.Module:
    try:
        return ast.parse(content, path.name)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid Python in UTF-8: {error}.") from None


def _imports(tree: ast.Module, package: list[str]) -> Iterator[list[str]]:
    """The parts of each name that may be a module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, each.name] for each in node.names)


def _files_of(module: list[str], folder: Path) -> Iterator[Path]:
    """Importing a module runs the packages around it too."""
    for count in range(1, len(module) + 1):
        path = folder.joinpath(*module[:count])
        yield from filter(Path.is_file, (path / "__init__.py", path.with_name(f"{path.name}.py")))
