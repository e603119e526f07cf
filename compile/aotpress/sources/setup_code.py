"""Imports the file that a config's `setup` names, and calls its function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config import Config, suggestion
from ..config.setup_files import setup_files
from ..errors import BuildError, ConfigError, summary
from ..tracing.errors import located

_imported: set[str] = set()
"""The local modules of the latest setup. Another may have files of the same names."""


def run_setup(config: Config) -> Any:
    """What the function returns."""
    file, name = config.setup_file, str(config.setup).rpartition(":")[2]
    if setup_files(file) != config.setup_files:
        raise ConfigError(
            f"{file.name}, or a file that it imports, has changed since the start. Start again."
        )
    with _importing_from(file.parent, config):
        try:
            defined = vars(_module(file))
            if callable(function := defined.get(name)):
                made = function()
        except ModuleNotFoundError as error:
            cure = "Install it, and name it in `requirements` for Jobs."
            raise BuildError(f"{located(f'`setup` needs {error.name}', error)}. {cure}") from error
        except Exception as error:
            raise BuildError(located(f"`setup` failed with {summary(error)}", error)) from error
    if callable(function):
        return made
    functions = [key for key, each in defined.items() if inspect.isfunction(each)]
    raise ConfigError(f"{file.name} has no function `{name}`. {suggestion(name, functions)}")


def _module(file: Path) -> ModuleType:
    """In `sys.modules`, where dataclasses and the loader look for its classes."""
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_setup"
    loader = SourceFileLoader(name, str(file))
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader, origin=str(file)))
    module.__file__ = str(file)
    loader.exec_module(module)
    return module


@contextmanager
def _importing_from(folder: Path, config: Config) -> Iterator[None]:
    """As for a script, and it stays so: a `forward` may import too."""
    for name in _imported:
        sys.modules.pop(name, None)
    _imported.clear()
    sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
    invalidate_caches()
    before, writes_none = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python takes cached bytecode for current if it is from the same second
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_none
        local = {name: file for name in sys.modules.keys() - before if (file := _local_file(name, folder))}
        _imported.update(local)
    for file in sorted(set(local.values()) - config.setup_files.keys()):
        if file.endswith(".py"):
            raise ConfigError(
                f"`setup` loads {file} without an `import` statement, so a change to it would go unseen. "
                "Import it by name."
            )


def _local_file(module: str, folder: Path) -> str | None:
    """Its path in the folder, or that of its own folder. A library may be installed further down in there."""
    attributes = getattr(sys.modules[module], "__dict__", {})
    path = Path(attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), ""))
    is_local = path.is_relative_to(folder / module.partition(".")[0]) or path.parent == folder
    return path.relative_to(folder).as_posix() if is_local else None
