"""The state that a `forward` read, as steps that can be repeated on any module.

Code that finds the same values takes the same path. So one trace holds for each module on which these steps
give the same descriptions, and for as long as they do.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.calls import describe_tensor
from ..core.lora import base_of


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT: Any = _Absent()
LITERALS = frozenset(
    (
        *(type(None), bool, int, float, complex, str, bytes, range, slice, _Absent),
        *(torch.dtype, torch.layout, torch.memory_format),
        torch._C.device,  # ZeroGPU replaces `torch.device`
    )
)
MAPPINGS = (dict, MappingProxyType)
CONTAINERS: tuple[type, ...] = (
    *MAPPINGS,
    list,
    tuple,
    set,
    frozenset,
    deque,
    type({}.keys()),
    type({}.values()),
)
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    partial: ("func", "args", "keywords"),
}
"""Built-in types that call what is in these fields."""

_READABLE = (object, SimpleNamespace, CellType, *CONTAINERS, *WRAPPERS)
_IMMUTABLE_TYPE = 1 << 8

Getter = Callable[[Any, Any], Any]


class Read(NamedTuple):
    """`getter(owner, key)`, where `owner` is the result of an earlier read. The first gives the module."""

    owner: int
    getter: Getter
    key: Any
    path: str


def constant(_: object, value: object) -> Any:
    return value


def entry(mapping: Any, key: object) -> Any:
    """Here and in `contents`, a LoRA layer in a mapping counts as its base layer."""
    return base_of(mapping.get(key, ABSENT))


def any_of(mapping: Any, keys: Collection[Any]) -> Any:
    """The first of `keys` that is in `mapping`. One such read stands for all that found nothing there."""
    return ABSENT if mapping.keys().isdisjoint(keys) else next(key for key in keys if key in mapping)


def field(owner: object, name: str) -> Any:
    """An attribute that the interpreter stores itself, such as a slot or a function's defaults."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the second is for a cell that is not assigned yet
        return ABSENT


def namespace(owner: object, _: None) -> Any:
    return vars(owner)


def class_of(owner: object, _: None) -> type:
    return type(owner)


def contents(container: Any, _: None) -> tuple[Any, ...]:
    """For a mapping, its keys and then its values."""
    items = chain.from_iterable(views(container))
    return tuple(map(base_of, items) if isinstance(container, MAPPINGS) else items)


def result(owner: object, function: Callable[[Any], object]) -> Any:
    """Of a function that only reports state, such as an array's bytes or one of torch's settings."""
    return function(owner)


def views(container: Any) -> list[Collection[Any]]:
    """Live, and past any method of a subclass."""
    if type(container).__module__ == "collections" or not isinstance(container, dict):
        return [container.keys(), container.values()] if isinstance(container, MAPPINGS) else [container]
    return [dict.keys(container), dict.values(container)]


def is_patchable(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


def native_base(cls: type) -> type:
    """The nearest base class that is not written in Python."""
    return next(filter(_is_native, cls.__mro__))


@lru_cache(maxsize=1024)
def _is_native(cls: Any) -> bool:
    methods = (
        each for each in vars(cls).values() if type(each) in (MethodDescriptorType, WrapperDescriptorType)
    )
    return not is_patchable(cls) or any(each.__objclass__ is cls for each in methods)


def is_opaque(cls: type) -> bool:
    """Operators and loggers are known by their identity alone. All that changes in them is caches."""
    home = str(cls.__module__)
    return home.startswith(("torch._ops", "torch._library", "logging")) and not issubclass(cls, ModuleType)


def is_array(value: object) -> bool:
    return type(value).__module__ in ("numpy", "array") and hasattr(value, "tobytes")


class Description(NamedTuple):
    """What code can tell about a value without a further read."""

    cls: object
    text: str
    identity: object = None


def describe(value: Any) -> Description:
    cls = type(value)
    if cls in LITERALS or issubclass(cls, PurePath):
        # The environment's values are bytes, and may be secret.
        return Description(cls, "bytes", value) if cls is bytes else Description(cls, repr(value))
    if cls is tuple:
        literals = [describe(each) if type(each) in LITERALS else None for each in value]
        return Description(cls, f"{len(value)} item(s)", literals)
    if cls is FunctionType:
        return Description(cls, value.__qualname__, (value.__code__, id(value.__globals__)))
    if issubclass(cls, Tensor):
        return Description(cls, describe_tensor(value), value.layout)
    if issubclass(cls, Enum):
        return Description(cls, f"{cls.__name__}.{value._name_}")
    if issubclass(cls, type | ModuleType | CodeType):
        return Description(cls, getattr(value, "__name__", "code"), value)
    base = native_base(cls)
    if base in LITERALS:
        return Description(cls, base.__repr__(value))  # type: ignore[call-arg]
    if (base in _READABLE or base.__module__ == "collections" or is_array(value)) and not is_opaque(cls):
        return Description(cls, f"a {cls.__name__}")
    return Description(cls, getattr(value, "__name__", f"a {cls.__name__}"), (id(value), value))


class Reads:
    """The reads of one trace, with a description of what each one found. It keeps no weights alive."""

    def __init__(self, steps: Sequence[Read], module: nn.Module) -> None:
        self.steps = steps
        self._descriptions = [description for _, description in self._repeat(module)]

    def values(self, module: nn.Module) -> list[Any] | None:
        """What these reads find in `module`, unless one differs from what the trace found."""
        values = []
        for (value, found), wanted in zip(self._repeat(module), self._descriptions, strict=True):
            if found != wanted:
                return None
            values.append(value)
        return values

    def difference(self, module: nn.Module) -> str | None:
        """The first read that finds something else in `module`, in words."""
        for step, (value, found), wanted in zip(
            self.steps, self._repeat(module), self._descriptions, strict=True
        ):
            if found == wanted:
                continue
            name = f"{'attribute ' * step.path.startswith('self.')}`{step.path}`"
            if step is self.steps[0]:
                return "its class has changed"
            if step.getter is any_of:
                return f"{name} has got `{value}`"
            if found.text == wanted.text or step.getter is contents:
                return f"{name} has changed"
            return f"{name} is {found.text[:120]}, built for {wanted.text[:120]}"
        return None

    def _repeat(self, module: nn.Module) -> Iterator[tuple[Any, Description]]:
        values: list[Any] = []
        first: dict[int, int] = {}
        for index, (owner, getter, key, _) in enumerate(self.steps):
            value = getter(values[owner], key) if index else module
            values.append(value)
            if type(value) not in LITERALS and (same := first.setdefault(id(value), index)) != index:
                yield value, Description(same, f"the same object as `{self.steps[same].path}`")
            else:
                yield value, describe(value)
