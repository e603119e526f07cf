"""The classes that a saved pipeline names. No code is ever taken from its files."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def saved_class(library: str, name: str) -> Any:
    """None if it is not installed. `library` may also be one of diffusers' families of pipelines."""
    if library in ("diffusers", "transformers"):
        return getattr(import_module(library), name, None)
    return getattr(getattr(import_module("diffusers.pipelines"), library, None), name, None)
