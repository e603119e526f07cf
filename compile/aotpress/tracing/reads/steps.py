"""The state that a `forward` read, as steps that can be repeated on any module.

Code that finds the same values takes the same path. So one trace holds for each module on which these steps
give the same descriptions, and for as long as they do.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import getitem
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.calls.call import describe_tensor
from ...core.values import ABSENT, LITERALS, NUMBERS, is_same
from ...lora.layers import base_of, is_lora_hook

SEQUENCES = (list, tuple)
CONTAINERS: tuple[type, ...] = (dict, *SEQUENCES, set, frozenset, deque)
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
    return ABSENT if mapping.keys().isdisjoint(keys) else next((key for key in keys if key in mapping), None)


def field(owner: object, name: str) -> Any:
    """An attribute that the interpreter stores itself, such as a slot or a function's defaults."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the second is for a cell that is not assigned yet
        return ABSENT


def namespace(owner: object, _: None) -> Any:
    try:  # a thread-local object has one for each thread
        attributes = native_base(type(owner)).__getattribute__(owner, "__dict__")  # type: ignore[call-arg, arg-type]
    except AttributeError:
        return ABSENT
    return behind(attributes) if issubclass(type(owner), type) else attributes


def class_of(owner: object, _: None) -> type:
    return type(owner)


def contents(container: Any, _: None) -> tuple[Any, ...]:
    """For a mapping, its keys and then its values. A LoRA's hook counts as none."""
    found = () if is_lora_hook(container) else tuple(chain.from_iterable(views(container)))
    return tuple(map(base_of, found)) if issubclass(type(container), dict) else found


def items(sequence: Any, _: None) -> tuple[Any, ...]:
    """As `contents`, for a list or a tuple. Each of its numbers has a read of its own, and so may vary."""
    return tuple(native_base(type(sequence)).__iter__(sequence))  # type: ignore[attr-defined]


def result(owner: object, function: Callable[[Any], object]) -> Any:
    """The answer of a function that only reports an object's state, such as an array's bytes."""
    return function(owner)


def setting(_: object, question: Callable[[], object]) -> Any:
    """One of torch's switches. The code may ask inside a `with` block that sets it for a while."""
    try:
        return question()
    except (RuntimeError, TypeError, AssertionError):  # the code's own call raises that too
        return ABSENT


def behind(view: Any) -> Any:
    """The mapping of a view or a proxy."""
    return gc.get_referents(view)[0]


def views(container: Any) -> list[Collection[Any]]:
    """Live, and past any method of a subclass."""
    base: Any = native_base(type(container))
    return [base.keys(container), base.values(container)] if issubclass(base, dict) else [container]


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """With the items of lists, tuples and sets in their place."""
    for each in values:
        yield from leaves(each) if type(each) in (*SEQUENCES, set, frozenset) else [each]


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
    """Operators are known by their identity alone. All that changes in them is caches."""
    return str(cls.__module__).startswith(("torch._ops", "torch._library")) and not issubclass(
        cls, ModuleType
    )


def is_array(value: object) -> bool:
    base = native_base(type(value))
    return base.__module__ in ("numpy", "array") and hasattr(base, "tobytes")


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


def _describe_whole(values: Sequence[Any], inline: Collection[type]) -> Description:
    literals = [describe(each) if type(each) in inline else None for each in values]
    return Description(tuple, f"{len(values)} item(s)", literals)


_INLINE = {contents: LITERALS, setting: LITERALS, items: LITERALS - {*NUMBERS}}
"""For the reads that give a new tuple each time, the items that have no read of their own."""


class Reads:
    """The reads of one trace, with a description of what each one found. It keeps no weights alive."""

    def __init__(
        self, steps: Sequence[Read], values: Sequence[Any], free: Collection[int], watched: Collection[int]
    ) -> None:
        """The `free` reads found numbers that may change. The `watched` ones are needed for each call."""
        self.steps = steps
        self._free = free
        self._numbers = {index: values[index] for index in watched}
        found = (
            setting(None, step.key) if step.getter is setting else value
            for step, value in zip(steps, values, strict=True)
        )
        self._descriptions = [description for _, description in self._described(found)]
        self.repeated = sorted({each for index in watched for each in self._with_its_list(index)})
        """The reads that are made again for each call: the watched ones, and the lists that hold them."""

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
        numbers = []
        pairs = zip(self._repeat(module), self._descriptions, strict=True)
        for index, (step, ((value, found), wanted)) in enumerate(zip(self.steps, pairs, strict=True)):
            if found == wanted:
                if index in self._numbers and not is_same(value, self._numbers[index]):
                    numbers.append(f"{_named(step)} is {value}, built for {self._numbers[index]}")
                continue
            if index == 0:
                return "its class has changed"
            if step.getter is any_of:
                return f"{_named(step)} has got `{value}`"
            if found.text == wanted.text or step.getter in (contents, items):
                return f"{_named(step)} has changed"
            return f"{_named(step)} is {found.text[:120]}, built for {wanted.text[:120]}"
        return next(iter(numbers), None)

    def is_from_a_cache(self, index: int) -> bool:
        """Whether a function's answer is on the way to what this read finds."""
        return bool(index) and (
            self.steps[index].getter is result or self.is_from_a_cache(self.steps[index].owner)
        )

    def _with_its_list(self, index: int) -> Iterator[int]:
        """diffusers gives an IP-Adapter a new list for each new scale."""
        yield index
        if (
            self.steps[index].getter is getitem
            and self.steps[whole := self.steps[index].owner].getter is items
        ):
            yield whole
            holder = self.steps[whole].owner
            is_shared = any(each.cls == holder for each in self._descriptions if type(each.cls) is int)
            if self.steps[holder].getter is entry and self._descriptions[holder].cls in SEQUENCES:
                yield from () if is_shared else [holder]

    def _repeat(self, module: nn.Module) -> Iterator[tuple[Any, Description]]:
        def found() -> Iterator[Any]:
            values = [module]
            yield module
            for owner, getter, key, _ in self.steps[1:]:
                values.append(value := getter(values[owner], key))
                yield value

        return self._described(found())

    def _described(self, values: Iterable[Any]) -> Iterator[tuple[Any, Description]]:
        first: dict[int, tuple[int, Any]] = {}
        for index, (step, value) in enumerate(zip(self.steps, values, strict=True)):
            if type(value) in LITERALS:
                is_free = index in self._free and type(value) in NUMBERS
                yield (
                    value,
                    Description(type(value), f"a {type(value).__name__}") if is_free else describe(value),
                )
            elif step.getter in _INLINE and type(value) is tuple:
                yield value, _describe_whole(value, _INLINE[step.getter])
            elif (same := first.setdefault(id(value), (index, value))[0]) != index:
                yield value, Description(same, f"the same object as `{self.steps[same].path}`")
            else:
                yield value, describe(value)


def _named(step: Read) -> str:
    return f"{'attribute ' * step.path.startswith('self.')}`{step.path}`"
