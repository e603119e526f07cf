"""Tells whether what a trace read is still in place, cheaply enough to ask before every call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, filterfalse
from operator import is_
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..core.lora import base_of
from . import reads
from .reads import ABSENT, LITERALS, Read, any_of, class_of, contents, entry, field, namespace, result, views

_Rows = list[tuple[Any, Any, Any]]


class Snapshot:
    """What some reads found in one module, sorted by kind so that each has a tight loop.

    It compares identities. So it may report a change that the reads would not find, but it misses none.
    """

    def __init__(self, steps: Sequence[Read], values: Sequence[Any]) -> None:
        self.values = values
        self.layers: _Rows = []
        """Each `nn.Linear` in a mapping, with its key. A LoRA layer may take its place, and is no change."""
        self._entries: _Rows = []
        self._fields: _Rows = []
        self._others: list[tuple[Any, ...]] = []
        self._classes: list[tuple[Any, type]] = []
        self._namespaces: list[tuple[Any, Any]] = []
        self._absent: list[tuple[Any, Any]] = []
        whole: list[Collection[Any]] = []
        counted: list[Collection[Any]] = []
        entries = Counter(step.owner for step in steps if step.getter is entry)
        for (index, getter, key, _), value in zip(steps, values, strict=True):
            owner = values[index]
            if getter is entry:
                self._add_entry(owner, key, value)
            elif getter is any_of and len(owner) == entries[index]:  # so any other key adds to its length
                counted.append(owner)
            elif getter is any_of:
                self._absent.append((owner.keys().isdisjoint, key))
            elif getter is contents and isinstance(owner, reads.MAPPINGS) and nn.Linear in map(type, value):
                whole += views(owner)[:1]
                for each in zip(value[: len(value) // 2], value[len(value) // 2 :], strict=True):
                    self._add_entry(owner, *each)
            elif getter is contents and not isinstance(owner, tuple | frozenset):
                whole += views(owner)[: 2 if value else 1]
            elif getter is field and value is not ABSENT:
                self._fields.append((owner, key, value))
            elif getter is class_of:
                self._classes.append((owner, value))
            elif getter is namespace and not isinstance(owner, type | ModuleType):
                self._namespaces.append((owner, value))
            elif getter in (field, result):
                self._others.append((getter, owner, key, value))

        self._empty = list(filterfalse(None, whole + counted))
        self._sized = list(filter(None, whole + counted))
        self._sizes = list(map(len, self._sized))
        self._filled = list(filter(None, whole))
        self._items = list(chain.from_iterable(self._filled))
        tensors = {id(each): each for each in values if issubclass(type(each), Tensor)}
        self._tensors = [(each, each.dtype, each.shape) for each in tensors.values()]

    def is_unchanged(self) -> bool:
        try:
            return self._has_its_objects() and self._has_its_contents()
        except (KeyError, AttributeError, ValueError):  # something was deleted
            return False

    def _add_entry(self, mapping: Any, key: Any, value: Any) -> None:
        (self.layers if type(value) is nn.Linear else self._entries).append((mapping, key, value))

    def _has_its_objects(self) -> bool:
        for mapping, key, layer in self.layers:
            if mapping[key] is not layer and base_of(mapping[key]) is not layer:
                return False
        for mapping, key, value in self._entries:
            if mapping[key] is not value:
                return False
        for owner, name, value in self._fields:
            if getattr(owner, name) is not value:
                return False
        for owner, cls in self._classes:
            if type(owner) is not cls:
                return False
        for owner, attributes in self._namespaces:
            if owner.__dict__ is not attributes:
                return False
        return all(is_same(getter(owner, key), value) for getter, owner, key, value in self._others)

    def _has_its_contents(self) -> bool:
        for is_disjoint, keys in self._absent:
            if not is_disjoint(keys):
                return False
        for tensor, dtype, shape in self._tensors:
            if tensor.dtype is not dtype or tensor.shape != shape:
                return False
        return (
            not any(self._empty)
            and list(map(len, self._sized)) == self._sizes
            and all(map(is_, chain.from_iterable(self._filled), self._items))
        )


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in LITERALS and a == b)
