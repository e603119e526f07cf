"""Tells whether what a trace read is still in place, cheaply enough to ask before every call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import chain
from operator import getitem, is_
from types import ModuleType
from typing import Any

from torch import Tensor

from ...core.dicts import DictCheck, is_versioned
from ...core.values import ABSENT, LITERALS, NUMBERS, is_same
from ...lora.layers import base_of, is_lora_hook
from ...precision.linear import LINEARS
from ...precision.weight import without_subclass_dispatch
from .steps import Read, any_of, class_of, contents, entry, field, items, namespace, result, setting, views
from .variables import Source

_Rows = list[tuple[Any, Any, Any]]


class Snapshot:
    """What some reads found in one module, sorted by kind so that each has a tight loop.

    It compares identities. So it may report a change that the reads would not find, but it misses none. It is
    made of `values` alone, since another thread may have changed the module since they were read.
    """

    def __init__(self, steps: Sequence[Read], values: Sequence[Any], repeated: Sequence[int] = ()) -> None:
        """The `repeated` reads are left to `numbers`."""
        self.values = values
        self.ids = frozenset(map(id, values))
        self.layers: _Rows = []
        """Each `nn.Linear` in a mapping, with its key. A LoRA layer may take its place, and is no change."""
        self._repeated = [(index, *steps[index][:3]) for index in repeated]
        self._varying = {(owner, key) for _, owner, getter, key in self._repeated if getter is getitem}
        self._versioned, self._unversioned = _Entries(), _Entries()
        self._fields: _Rows = []
        self._others: list[tuple[Any, ...]] = []
        self._classes: list[tuple[Any, type]] = []
        self._namespaces: list[tuple[Any, Any]] = []
        self._empty: list[Collection[Any]] = []
        self._hooks: list[Any] = []
        """Empty mappings that may get a LoRA's hook, which is no change."""
        self._filled: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._items: list[Any] = []
        for index in sorted(set(range(len(steps))).difference(repeated)):
            self._add(values[steps[index].owner], *steps[index][1:3], values[index])
        self._has_versioned = DictCheck(self._versioned.mappings(), self._versioned.are_in_place)
        tensors = {id(each): each for each in values if issubclass(type(each), Tensor)}
        with without_subclass_dispatch():
            self._tensors = [(each, each.dtype, each.shape) for each in tensors.values()]

    def is_unchanged(self) -> bool:
        try:
            has_entries = self._has_versioned() and self._unversioned.are_in_place()
            if not (has_entries and self._has_its_objects() and self._has_its_contents()):
                return False
        except (KeyError, AttributeError, ValueError, RuntimeError):  # something was deleted, or is changing
            return False
        # Last, since asking a cache may fill it. Eager would do that too, now that all else is as it was.
        return all(is_same(getter(owner, key), value) for getter, owner, key, value in self._others)

    def numbers(self) -> dict[Source, Any] | None:
        """What the repeated reads find now, by their indices. None if that differs in more than numbers."""
        found: dict[Source, Any] = {}
        for index, owner, getter, key in self._repeated:
            before = self.values[index]
            found[index] = value = getter(found[owner] if owner in found else self.values[owner], key)
            if type(value) is not type(before):
                return None
            if getter is items:
                others = (
                    pair
                    for at, pair in enumerate(zip(value, before, strict=False))
                    if (index, at) not in self._varying
                )
                if len(value) != len(before) or not all(is_same(*pair) for pair in others):
                    return None
            elif value is not before and type(value) not in NUMBERS and id(value) in self.ids:
                return None  # a new list, which the code also has by another name
        return found

    def _add(self, owner: Any, getter: Any, key: Any, value: Any) -> None:
        if getter is entry:
            rows = self.layers if type(value) in LINEARS else self._entries_for(owner).present
            rows.append((owner, key, value))
        elif getter is any_of:
            self._entries_for(owner).absent.append((owner, key)) if owner else self._empty.append(owner)
        elif getter in (contents, items) and not issubclass(type(owner), tuple | frozenset):
            self._add_contents(owner, value)
        elif getter is field and value is not ABSENT and (value is None or type(value) not in LITERALS):
            self._fields.append((owner, key, value))
        elif getter is class_of:
            self._classes.append((owner, value))
        elif getter is namespace and value is not ABSENT and not issubclass(type(owner), type | ModuleType):
            self._namespaces.append((owner, value))
        elif getter in (field, result, setting):
            self._others.append((getter, owner, key, value))

    def _add_contents(self, container: Any, found: Sequence[Any]) -> None:
        live = views(container)
        size = len(found) // len(live)
        if len(live) == 2 and any(type(each) in LINEARS for each in found):
            for key, value in zip(found[:size], found[size:], strict=True):
                self._add(container, entry, key, value)
            live, found = live[:1], found[:size]
        if found:
            self._filled += live
            self._sizes += [size] * len(live)
            self._items += found
        elif type(container) is OrderedDict:
            self._hooks.append(container)
        else:
            self._empty.append(live[0])

    def _entries_for(self, mapping: Any) -> _Entries:
        return self._versioned if is_versioned(mapping) else self._unversioned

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
        for owner, attributes in self._namespaces:  # noqa: SIM110  A loop is faster.
            if owner.__dict__ is not attributes:
                return False
        return True

    def _has_its_contents(self) -> bool:
        for tensor, dtype, shape in self._tensors:
            if tensor.dtype is not dtype or tensor.shape != shape:
                return False
        return (
            not any(self._empty)
            and all(map(is_lora_hook, filter(None, self._hooks)))
            and list(map(len, self._filled)) == self._sizes
            and all(map(is_, chain.from_iterable(self._filled), self._items))
        )


class _Entries:
    """The values that mappings had under some keys, and the keys that they did not have."""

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
