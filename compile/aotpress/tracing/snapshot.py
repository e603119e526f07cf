"""Tells whether what a trace read is still in place, cheaply enough to ask before every call."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain, filterfalse
from operator import is_
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..core.dicts import DictCheck, is_versioned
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
        self._versioned, self._unversioned = _Entries(), _Entries()
        self._fields: _Rows = []
        self._others: list[tuple[Any, ...]] = []
        self._classes: list[tuple[Any, type]] = []
        self._namespaces: list[tuple[Any, Any]] = []
        whole: list[Collection[Any]] = []
        for (index, getter, key, _), value in zip(steps, values, strict=True):
            owner = values[index]
            if getter is entry:
                self._add_entry(owner, key, value)
            elif getter is any_of and not owner:
                whole.append(owner)
            elif getter is any_of:
                self._entries_for(owner).absent.append((owner, key))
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

        self._fields = list({(id(row[0]), row[1]): row for row in self._fields}.values())
        self._has_versioned = DictCheck(self._versioned.mappings(), self._versioned.are_in_place)
        self._empty = list(filterfalse(None, whole))
        self._filled = list(filter(None, whole))
        self._sizes = list(map(len, self._filled))
        self._items = list(chain.from_iterable(self._filled))
        tensors = {id(each): each for each in values if issubclass(type(each), Tensor)}
        self._tensors = [(each, each.dtype, each.shape) for each in tensors.values()]

    def is_unchanged(self) -> bool:
        try:
            has_entries = self._has_versioned() and self._unversioned.are_in_place()
            return has_entries and self._has_its_objects() and self._has_its_contents()
        except (KeyError, AttributeError, ValueError):  # something was deleted
            return False

    def _entries_for(self, mapping: Any) -> _Entries:
        return self._versioned if is_versioned(mapping) else self._unversioned

    def _add_entry(self, mapping: Any, key: Any, value: Any) -> None:
        rows = self.layers if type(value) is nn.Linear else self._entries_for(mapping).present
        rows.append((mapping, key, value))

    def _has_its_objects(self) -> bool:
        for mapping, key, layer in self.layers:
            if mapping[key] is not layer and base_of(mapping[key]) is not layer:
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
        for tensor, dtype, shape in self._tensors:
            if tensor.dtype is not dtype or tensor.shape != shape:
                return False
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(is_, chain.from_iterable(self._filled), self._items))
        )


class _Entries:
    """Of mappings: the values that were under some keys, and the keys that were not there."""

    def __init__(self) -> None:
        self.present: _Rows = []
        self.absent: list[tuple[Any, Collection[Any]]] = []

    def mappings(self) -> list[Any]:
        return [row[0] for row in (*self.present, *self.absent)]

    def are_in_place(self) -> bool:
        for mapping, key, value in self.present:
            if mapping[key] is not value:
                return False
        return all(mapping.keys().isdisjoint(keys) for mapping, keys in self.absent)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in LITERALS and a == b)
