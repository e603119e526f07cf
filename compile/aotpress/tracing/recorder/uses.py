"""What the interpreter reads and writes for an operation on the values that the code holds."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, FunctionType, GeneratorType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ...core.values import ABSENT, LITERALS, NUMBERS
from ...precision.linear import LINEARS
from ..errors import Refusal, Write
from ..operations.fakes import Unread, is_fake, without_modes
from ..reads import steps
from ..reads.arguments import ArgumentLog
from ..reads.log import ReadLog
from ..reads.steps import CONTAINERS, WRAPPERS
from . import allowed
from .frames import home

SYMBOLIC: Mapping[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_TELLS_A_TRACE = "it tells a traced value from a real one"
_SAME_ON_A_LORA_LAYER = ("weight", "bias", "in_features", "out_features")
_VIEWS = frozenset(
    (
        "mappingproxy",
        *(f"{each}_{part}" for each in ("dict", "odict") for part in ("keys", "values", "items")),
    )
)


class Uses:
    def __init__(self, log: ReadLog, arguments: ArgumentLog) -> None:
        self.log = log
        self.arguments = arguments
        self.inspects_layers = False
        """Whether the model's code could tell a linear layer from a LoRA layer around it."""
        self.generators: dict[int, GeneratorType[Any, Any, Any]] = {}
        """Those that the code has made and may have started."""
        self._classes_taken: set[int] = set()
        """The ids of the stand-ins' classes that the code has got from `type`."""

    def look(self, value: Any) -> None:
        """The code uses the value itself, as when it takes its length or iterates over it."""
        cls, log = type(value), self.log
        if cls in LITERALS or cls in SYMBOLIC:
            return
        if is_fake(value):
            log.special_methods(Tensor)
            return
        self._require_readable(value)
        log.class_of(value)
        if cls is GeneratorType:
            self.generators[id(value)] = value
        elif _is_view(cls):
            self.look(self._behind(value))
        elif not log.is_known(value):
            for each in _iterated(value):
                self.look(each)
        elif issubclass(cls, CONTAINERS):
            log.contents(value)
        elif steps.is_array(value) or issubclass(cls, bytearray):
            log.result(value, _bytes)

    def move(self, *values: Any) -> None:
        """Native code gets these, and passes their items on without looking at them."""
        for each in values:
            self.log.variables.pin(each) if type(each) in NUMBERS else self.look(each)

    def use(
        self, *values: Any, on_callable: Callable[[Any], object] | None = None, whole: bool = False
    ) -> None:
        """Native code gets these, and may look at all they contain. `on_callable` gets each callable.

        Native code reaches an object's attributes through its methods, which are followed. Python code that
        is not followed reaches them directly, and needs `whole`.
        """
        waiting, seen = list(values), {}
        while waiting:
            cls = type(value := waiting.pop())
            if cls in NUMBERS:
                self.log.variables.pin(value)
            elif cls not in LITERALS and id(value) not in seen:
                seen[id(value)] = value
                self.look(value)
                if on_callable and callable(value):
                    on_callable(value)
                waiting += self._parts(value, whole)

    def copy(self, value: Any) -> None:
        self.look(value)
        self.log.class_attribute(type(value), "__getstate__")
        if self.log.is_known(value):
            self.log.every_attribute(value)

    def attribute(self, owner: Any, name: str, frame: FrameType) -> Any:
        """Gives what the owner's class has under that name."""
        cls = type(owner)
        if cls in LITERALS:
            return self.log.variables.pin(owner)
        if in_eager(cls) is not cls:
            return self._attribute_of_a_stand_in(owner, name, frame)
        if name not in _SAME_ON_A_LORA_LAYER:
            self.note_inspection(owner, frame)
        if issubclass(cls, ModuleType) and name not in vars(owner):
            _import_lazily(owner, name)
        self._require_readable(owner)
        inherited = self.log.attribute(owner, name)
        # `__getattr__ = dict.get` is a common way to give a dict attributes.
        is_an_item = issubclass(cls, CONTAINERS) and inherited is ABSENT
        if steps.is_array(owner) or (is_an_item and not self._has_in_python(owner, "__getattr__")):
            self.look(owner)
        return inherited

    def item(self, container: Any, key: Any) -> None:
        """`container[key]`, `key in container` and the like."""
        self.use(key)
        container = self._behind(container) if type(container) is MappingProxyType else container
        if self.log.has_plain_lookup(container, key):
            self.log.item(container, key)
            return
        self.look(container)
        if issubclass(type(container), dict):
            self.use(*dict.keys(container))

    def subscript(self, container: Any, key: Any) -> None:
        self.item(container, key)
        if issubclass(type(container), defaultdict) and not dict.__contains__(container, key):
            self.require_own(container)
        elif issubclass(type(container), type):
            self.log.class_attribute(container, "__class_getitem__")

    def store_item(self, container: Any, key: Any) -> None:
        if self.log.has_plain_lookup(container, key):
            self.log.item(container, key)
            raise self.log.write_to(container, key, f"{self.log.path(container)}[{key!r}]")
        if not self._has_in_python(container, "__setitem__"):
            self.require_own(container)
        self.item(container, key)

    def store_attribute(self, owner: Any, name: str) -> None:
        cls, log = type(owner), self.log
        if is_fake(owner):
            if not hasattr(type(getattr(Tensor, name, None)), "__set__"):
                raise Refusal(f"it sets `{name}` on a tensor, which a graph's result would not have")
            return
        self._require_readable(owner)
        log.attribute(owner, name)
        if not log.is_known(owner):
            return
        holders = [owner, log.namespace(owner)]
        if issubclass(cls, nn.Module):
            log.registered(owner, name)
            holders += [each for each in vars(owner).values() if type(each) is dict and name in each]
        path = f"{log.path(owner)}.{name}"
        writes = (log.write_to(each, name, path) for each in holders if log.is_known(each))
        raise next((each for each in writes if each.outdated), Write(path))

    def require_own(self, value: Any) -> None:
        """The code is about to change `value`. The operations show what it does to a tensor."""
        if (known := self._known_behind(value)) is not None and not issubclass(type(value), Tensor):
            raise self.log.write_to(known)

    def known_array(self, values: Iterable[Any]) -> Any:
        """One that could be changed through any of `values`, or None."""
        arrays = (each for each in steps.leaves(values) if steps.is_array(each) and is_mutable(type(each)))
        return next((each for each in map(self._known_behind, arrays) if each is not None), None)

    def is_a_stand_ins_class(self, value: object) -> bool:
        return id(value) in self._classes_taken

    def require_as_in_eager(self, holds: bool, frame: FrameType) -> None:
        """torch's own code asks only to choose between ways to compute the same."""
        if not holds and not is_in_torch(frame):
            raise Refusal(_TELLS_A_TRACE)

    def note_inspection(self, value: object, frame: FrameType) -> None:
        self.inspects_layers |= type(value) in LINEARS and not is_in_torch(frame)

    def _attribute_of_a_stand_in(self, owner: Any, name: str, frame: FrameType) -> None:
        real = in_eager(type(owner))
        if name == "__class__" and not is_in_torch(frame):
            self._classes_taken.add(id(type(owner)))
        elif self.log.class_attribute(real, name) is ABSENT:
            self.require_as_in_eager(not hasattr(owner, name), frame)
            self.arguments.lacks(owner, name)
        else:
            self.require_as_in_eager(name != "__dict__" and hasattr(type(owner), name), frame)

    def _has_in_python(self, owner: Any, name: str) -> bool:
        cls = Tensor if is_fake(owner) else self.log.class_of(owner)
        return type(self.log.class_attribute(cls, name)) is FunctionType

    def _behind(self, view: Any) -> Any:
        return self.log.result(view, steps.behind) if self.log.is_known(view) else steps.behind(view)

    def _known_behind(self, value: Any) -> Any:
        """`value` if it is known, or the known array that it is a view of."""
        while value is not None and not self.log.is_known(value):
            value = getattr(value, "base", None) if type(value).__module__ == "numpy" else None
        return value

    def _require_readable(self, value: Any) -> None:
        if type(value) is Unread:
            value.refuse()
        if self.is_a_stand_ins_class(value):
            raise Refusal(_TELLS_A_TRACE)
        base, is_known = steps.native_base(type(value)), self.log.is_known(value)
        is_readable = allowed.has_readable_state(base.__module__, base.__name__)
        if not is_readable or (is_known and hasattr(base, "__next__")):
            what = f"`{self.log.path(value)}`" if is_known else f"a {type(value).__name__}"
            raise Refusal(f"it uses {what}, whose state cannot be read")

    def _parts(self, value: Any, whole: bool) -> Iterator[Any]:
        cls, log = type(value), self.log
        base, is_known = steps.native_base(cls), log.is_known(value)
        if issubclass(cls, CONTAINERS):
            yield from steps.contents(value, None)
        elif _is_view(cls):
            yield steps.behind(value)
        elif base in WRAPPERS:
            log.unwrap(value)
            yield from (steps.field(value, name) for name in WRAPPERS[base] if name != "__self__")
        elif base is weakref.ref:
            yield log.result(value, weakref.ref.__call__) if is_known else value()
        elif hasattr(base, "__next__"):
            yield from gc.get_referents(value) if base is not GeneratorType else ()
        elif base is SimpleNamespace or (whole and _holds_state(value)):
            yield from log.every_attribute(value) if is_known else getattr(value, "__dict__", {}).values()


def in_eager(cls: Any) -> Any:
    """The class that eager has in the place of this one."""
    return Tensor if issubclass(cls, FakeTensor) else SYMBOLIC.get(cls, cls)


def is_in_torch(frame: FrameType) -> bool:
    return home(frame).partition(".")[0] == "torch"


def is_mutable(cls: type) -> bool:
    """For the native containers and arrays."""
    base = steps.native_base(cls)
    is_an_array = base.__module__ in ("numpy", "array") and hasattr(base, "__setitem__")
    return is_an_array or issubclass(cls, list | dict | set | deque | bytearray)


def _is_view(cls: type) -> bool:
    return cls.__name__ in _VIEWS and cls.__module__ == "builtins"


def _holds_state(value: Any) -> bool:
    """Whether it is a class or a plain object of the model's. Pure functions only call a module."""
    cls = value if issubclass(type(value), type) else type(value)
    is_the_models = not allowed.is_a_foundation(cls.__module__) or cls.__module__.startswith("einops")
    return is_the_models and steps.is_patchable(cls) and not issubclass(cls, Tensor | nn.Module)


def _iterated(iterator: Any) -> Iterator[Any]:
    """The containers and iterators that a native iterator takes its items from."""
    if hasattr(base := steps.native_base(type(iterator)), "__next__") and base is not GeneratorType:
        for each in gc.get_referents(iterator):
            if base is zip:  # it holds a tuple of iterators, and one of its last items
                yield from (part for part in each if hasattr(type(part), "__next__"))
            elif issubclass(type(each), CONTAINERS) or hasattr(type(each), "__next__"):
                yield each


def _import_lazily(module: ModuleType, name: str) -> None:
    """A library that imports a part of itself on first use has not changed any state."""
    if allowed.is_a_known_library(module.__name__):
        with without_modes():
            hasattr(module, name)


def _bytes(array: Any) -> bytes:
    if getattr(getattr(array, "dtype", None), "hasobject", False):
        raise Refusal("it uses an array of objects")
    content = bytes(array) if isinstance(array, bytearray) else bytes(array.tobytes())
    return f"{getattr(array, 'dtype', '')}{getattr(array, 'shape', '')}".encode() + content
