"""Checks on the contents of dicts, which are skipped for as long as nothing has written to those dicts."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch._C._dynamo.guards import dict_version  # CPython's own count of writes, as Dynamo's guards read it

_COUNTS_EVERY_WRITE = sys.version_info < (3, 13)
"""From Python 3.13, an object holds the values of its `__dict__` itself."""


def is_versioned(mapping: Any) -> bool:
    """Not an empty dict, since Python 3.12 does not count it as a write when `update` fills one."""
    return _COUNTS_EVERY_WRITE and type(mapping) in (dict, OrderedDict) and len(mapping) > 0


class DictCheck:
    """`check` may depend on which keys and values `mappings` have, and not on their order."""

    def __init__(self, mappings: Iterable[Any], check: Callable[[], bool]) -> None:
        mappings = list({id(each): each for each in mappings}.values())
        self._dicts = mappings if all(map(is_versioned, mappings)) else None
        self._check = check
        self._held_at: list[int] | None = None

    def __call__(self) -> bool:
        if self._dicts is None:
            return self._check()
        versions = list(map(dict_version, self._dicts))
        if versions == self._held_at:
            return True
        holds = self._check()
        self._held_at = versions if holds and all(self._dicts) else None
        return holds
