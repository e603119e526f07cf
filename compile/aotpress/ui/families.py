"""A family is the configs whose names differ only in a last word for the precision."""

from __future__ import annotations

import re

_PRECISIONS = ("int8", "fp8", "fast")


def family_of(name: str) -> str:
    return re.sub(rf"(?<=.)-({'|'.join(_PRECISIONS)})$", "", name)


def precision_of(name: str) -> str | None:
    return name.removeprefix(family_of(name)).removeprefix("-") or None


def by_precision(name: str) -> int:
    """The most precise comes first."""
    return (None, *_PRECISIONS).index(precision_of(name))
