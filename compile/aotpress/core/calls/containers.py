"""The containers that a call or a result may have, and what a `forward` assigns in those of its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

from ...errors import GuardError
from ..values import ABSENT, is_same

SCALARS = (type(None), bool, int, float, str)
_SLICE = ("start", "stop", "step")
_NOT_PLAIN = (torch.nn.Module, Enum, torch.SymInt, torch.SymFloat, torch.SymBool)
_HEAP_TYPE = 1 << 9
"""The flag of a class that is not built in."""


class Assignment(NamedTuple):
    """To an item of a list or a dict, or to a field of an object. An index past a list's end appends."""

    container: str
    """Its path in the call."""
    key: int | str
    value: Any


@dataclasses.dataclass(frozen=True)
class Stateful:
    """The outcome of a call that carries state in an argument, such as a cache of frames."""

    result: Any
    assignments: list[Assignment]


class ArgumentState:
    """What the mutable containers among some arguments held when this was made."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.all_containers = dict(each for path, value in arguments.items() for each in _within(path, value))
        self.containers = {path: each for path, each in self.all_containers.items() if _is_mutable(each)}
        self._before = {path: dict(items_of(each) or ()) for path, each in self.containers.items()}

    def outcome(self, result: Any) -> Any:
        """`result` itself, if nothing has been assigned since."""
        assignments = [each for path in self.containers for each in self._assignments(path)]
        if not assignments:
            return result
        paths = {id(container): path for path, container in self.containers.items()}
        for _, each in _within("", (result, *(each.value for each in assignments))):
            if id(each) in paths:  # a graph would make a copy, which later assignments would not reach
                raise GuardError(f"it carries state, and returns or stores its argument `{paths[id(each)]}`")
        return Stateful(result, assignments)

    def assign(self, assignments: Iterable[Assignment]) -> None:
        for path, key, value in assignments:
            container = self.containers[path]
            if type(container) is dict:
                container[key] = value
            elif type(container) is list:
                container[int(key) : int(key) + 1] = [value]
            else:
                object.__setattr__(container, str(key), value)

    def _assignments(self, path: str) -> Iterator[Assignment]:
        before, now = self._before[path], dict(items_of(self.containers[path]) or ())
        if list(now)[: len(before)] != list(before):
            raise GuardError(f"it removes an item from its argument `{path}`")
        for key, value in now.items():
            old = before.get(key, ABSENT)
            if not (value is old or (type(value) in SCALARS and is_same(value, old))):
                if type(key) not in (int, str):
                    raise GuardError(f"it assigns to its argument `{path}` under a {type(key).__name__}")
                yield Assignment(path, key, value)


def require_unshared(containers: Mapping[str, Any], others: Collection[int]) -> None:
    """Traces give each path a container of its own. `others` has the ids of what the module reads."""
    seen = set()
    for path, container in containers.items():
        if id(container) in seen or id(container) in others:
            raise GuardError(f"it also reaches its argument `{path}` by another name")
        seen.add(id(container))


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """The children of a container, or None for anything else."""
    cls = type(value)
    if cls in (tuple, list, torch.Size):
        return list(enumerate(value))
    if cls is dict:
        return list(value.items())
    if is_record(cls):
        fields = {name: getattr(value, name) for name in declared_fields(cls) if hasattr(value, name)}
        return list((fields | getattr(value, "__dict__", {})).items())
    if cls is slice:
        return [(name, getattr(value, name)) for name in _SLICE]
    return list(vars(value).items()) if is_plain_class(cls) else None


def assemble(cls: type, items: Iterable[tuple[Any, Any]]) -> Any:
    if cls in (tuple, list, torch.Size):
        return cls([item for _, item in items])
    if cls is slice:
        return slice(*(item for _, item in items))
    if cls is dict:
        return dict(items)
    attributes = dict(items)
    if issubclass(cls, tuple | dict):  # a named tuple, or one of diffusers' outputs, also keeps them as items
        fields = {name: attributes.pop(name) for name in declared_fields(cls) if name in attributes}
        made: Any = cls(**fields)
    else:  # its `__post_init__` has run, and the program may have changed what that set
        made = object.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(made, name, value) if is_record(cls) else vars(made).update({name: value})
    return made


def declared_fields(cls: type) -> list[str]:
    """The fields of a dataclass or a named tuple. An instance may have further attributes."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else []


def is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_plain_class(cls: type) -> bool:
    """Whether an instance is no more than its `__dict__`, as a cache of keys and values is."""
    return (
        bool(cls.__dictoffset__)
        and all(getattr(cls, each) is getattr(object, each) for each in ("__new__", "__getattribute__"))
        and not (is_record(cls) or issubclass(cls, _NOT_PLAIN) or hasattr(cls, "__del__"))
        and all(each.__flags__ & _HEAP_TYPE and not vars(each).get("__slots__") for each in cls.__mro__[:-1])
    )


def _within(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if (items := items_of(value)) is not None:
        yield path, value
        for key, item in items:
            yield from _within(f"{path}.{key}", item)


def _is_mutable(container: object) -> bool:
    return not isinstance(container, tuple | slice)
