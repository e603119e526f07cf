"""Python's rules for finding an attribute or an item, followed without running any code, and logged as reads.

An object is *known* once a read has found it. Code reaches what existed before its call through reads alone.
So the known objects are the program's, and any other object that the code holds was made by the call.
"""

from __future__ import annotations

import operator
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from functools import _lru_cache_wrapper, partial
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from ...core.modules.forward import PATCHED, ForwardWrapper
from ...core.values import ABSENT, LITERALS, NUMBERS, is_same
from ..errors import ConcurrentChange, Refusal, Write
from . import steps
from .steps import SEQUENCES, WRAPPERS, Getter, Read
from .variables import VariableLog

_MAX_READS = 200_000
_HASHABLE = LITERALS - {slice} | {type}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_REGISTERED = re.compile(rf"\.(?:{'|'.join(_REGISTRIES)})\['(\w+)'\]")
_OPERATORS = [
    name for name in vars(operator) if name[0] != "_" and hasattr(operator, f"__{name.strip('_')}__")
]
SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in (
        *(prefix + each.strip("_") for each in _OPERATORS for prefix in ("", "r")),
        *("call", "getattr", "getattribute", "setattr", "delattr", "get", "set", "delete", "missing"),
        *("enter", "exit", "iter", "next", "len", "reversed", "hash", "format", "str", "repr", "bytes"),
        *("bool", "int", "float", "complex", "round", "floor", "ceil", "trunc", "divmod", "rdivmod"),
        *("instancecheck", "subclasscheck", "array", "fspath"),
    )
)
"""The interpreter looks these up by itself, so no instruction names them."""


class ReadLog:
    def __init__(self, module: nn.Module) -> None:
        self.steps = [Read(0, steps.constant, None, "self")]
        self.values: list[Any] = [module]
        self.variables = VariableLog()
        self.functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._known = {id(module): 0}
        self._done: dict[tuple[int, Getter, Any], int] = {}
        self._absent: dict[int, set[Any]] = {}
        self._with_special_methods: set[int] = set()
        self._unwrapped: set[int] = set()
        self.unsettled: list[tuple[Getter, Any, Any, Any, str]] = []
        """What the running instruction is expected to find."""

    def is_known(self, value: object) -> bool:
        return id(value) in self._known

    def index(self, value: object) -> int:
        """The index of the read that first found `value`."""
        return self._known[id(value)]

    def path(self, value: object) -> str:
        return self.steps[self._known[id(value)]].path

    def read(self, owner: object, getter: Getter, key: Any, path: str) -> Any:
        found, step = getter(owner, key), (self._known[id(owner)], getter, key)
        if (index := self._done.get(step)) is None:
            self._done[step] = index = len(self.steps)
            self._add(Read(*step, path), found)
        elif found is not self.values[index] and not is_same(found, self.values[index]):
            raise ConcurrentChange(self.steps[index].path)
        elif found is not self.values[index] and type(found) in NUMBERS:
            self.variables.add(found, index)
        self.unsettled.append((getter, owner, key, found, path))
        return self.values[index]

    def settle(self) -> None:
        """After an instruction: it has found what was read just before it, if that is still there."""
        expected, self.unsettled = self.unsettled, []
        for getter, owner, key, value, path in expected:
            if (found := getter(owner, key)) is not value and not is_same(found, value):
                raise ConcurrentChange(path)

    def root(self, value: Any, path: str) -> Any:
        """Makes known what is the same for every module, such as a class or a function's globals."""
        if id(value) not in self._known:
            self._add(Read(0, steps.constant, value, path), value)
        return value

    def ask(self, key: Any, path: str) -> Any:
        """Reads a setting. `key` is a function without arguments, and equal for the same question."""
        if (step := (0, steps.setting, key)) not in self._done:
            self._done[step] = len(self.steps)
            self._add(Read(*step, path), answer := steps.setting(None, key))
            self.variables.pin(answer)
        return self.values[self._done[step]]

    def result(self, owner: Any, function: Callable[[Any], object], path: str | None = None) -> Any:
        return self.read(owner, steps.result, function, path or self.path(owner))

    def entry(self, mapping: Any, key: Any, path: str | None = None) -> Any:
        index = self._known[id(mapping)]
        absent, path = self._absent.get(index, ()), path or f"{self.steps[index].path}.{key}"
        if key in mapping or (index, steps.entry, key) in self._done:
            if key in absent:
                raise ConcurrentChange(path)
            return self.read(mapping, steps.entry, key, path)
        self._note_absent(mapping).add(key)
        self.unsettled.append((steps.entry, mapping, key, ABSENT, path))
        return ABSENT

    def item(self, mapping: Any, key: Any) -> Any:
        """For a key that `has_plain_lookup` accepts."""
        return self.entry(mapping, key, f"{self.path(mapping)}[{key!r}]")

    def has_plain_lookup(self, container: object, key: object) -> bool:
        return type(container) in (dict, OrderedDict) and self.is_known(container) and _is_key(key)

    def contents(self, container: Any) -> Sequence[Any]:
        """For a mapping, its keys and then its values."""
        cls, path, count = type(container), self.path(container), len(self.steps)
        getter = steps.items if issubclass(cls, SEQUENCES) else steps.contents
        found: Sequence[Any] = self.read(container, getter, None, path)
        if len(self.steps) > count:
            keys = found[: len(found) // 2] if issubclass(cls, dict) else ()
            for index, each in enumerate(found):
                if type(each) not in LITERALS or (type(each) in NUMBERS and getter is steps.items):
                    key = keys[index - len(keys)] if keys and index >= len(keys) else index
                    label = f"{path}[{repr(key) if _is_key(key) else '...'}]"
                    self._add(Read(count, operator.getitem, index, label), each)
        return found

    def attribute(self, owner: Any, name: str) -> Any:
        """Reads each place that the attribute may come from, and gives what the owner's class has for it."""
        cls = type(owner)
        if cls is super:
            return self._inherited_attribute(owner, name)
        if issubclass(cls, type | ModuleType | Enum):
            self.root(owner, str(owner) if issubclass(cls, Enum) else owner.__name__)
        if steps.is_opaque(cls):
            return ABSENT
        if issubclass(cls, ScriptModule) and self.is_known(owner):
            raise Refusal(f"`{self.path(owner)}` is a TorchScript module")
        inherited = self.class_attribute(self.class_of(owner), name)
        if issubclass(cls, type):
            self.class_attribute(owner, name)
        if cls is MethodType and inherited is ABSENT:
            self.unwrap(owner)
            self.attribute(owner.__func__, name)
        elif self.is_known(owner):
            self._own_attribute(owner, name, inherited)
        return inherited

    def every_attribute(self, owner: Any) -> list[Any]:
        """Gives what a known object holds. It also reads what its classes have, apart from torch's own."""
        cls, found = type(owner), []
        for each in filter(steps.is_patchable, (owner if issubclass(cls, type) else cls).__mro__):
            names = () if each.__module__.startswith("torch") else list(vars(each))
            for name in (name for name in names if not name.startswith("__")):
                if type(self.attribute(owner, name)) is MemberDescriptorType:
                    found.append(steps.field(owner, name))
        if not issubclass(cls, type | ModuleType) and (attributes := self.namespace(owner)) is not ABSENT:
            found += self.contents(attributes)
        return found

    def class_of(self, owner: object) -> Any:
        """With the special methods that it has."""
        cls = type(owner)
        if steps.is_patchable(cls):
            if self.is_known(owner):
                self.read(owner, steps.class_of, None, f"type({self.path(owner)})")
            self.special_methods(cls)
        return cls

    def special_methods(self, cls: type) -> None:
        if id(cls) in self._with_special_methods or not steps.is_patchable(cls) or steps.is_opaque(cls):
            return
        self._with_special_methods.add(id(cls))
        self.read(self.root(cls, cls.__name__), steps.field, "__bases__", f"{cls.__name__}.__bases__")
        attributes = self.namespace(cls)
        self._note_absent(attributes).update(SPECIAL_METHODS - attributes.keys())
        for name in sorted(SPECIAL_METHODS & attributes.keys()):
            self.unwrap(method := self.entry(attributes, name))
            is_borrowed = getattr(method, "__name__", None) == "__getattribute__" != name
            if type(method) in (_lru_cache_wrapper, partial) or (
                is_borrowed and type(method) is not FunctionType
            ):
                raise Refusal(f"`{cls.__name__}.{name}` is native code, which no instruction shows a call of")
        for base in cls.__bases__:
            self.special_methods(base)

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        for base in cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]:
            if steps.is_patchable(base):
                found = self.entry(self.namespace(self.root(base, base.__name__)), name)
            else:
                found = vars(base).get(name, ABSENT)
            if found is not ABSENT:
                self.unwrap(found)
                return found
        return ABSENT

    def registered(self, module: nn.Module, name: str) -> None:
        """As `nn.Module.__getattr__` finds it."""
        if not self.is_known(module):
            return
        for each in _REGISTRIES:
            registry = self.entry(self.namespace(module), each, self.path(module))
            if registry is not ABSENT and self.entry(registry, name) is not ABSENT:
                return

    def namespace(self, owner: Any) -> Any:
        """Its `__dict__`, or ABSENT."""
        if (index := self._done.get((self._known[id(owner)], steps.namespace, None))) is not None:
            return self.values[index]
        is_named = issubclass(type(owner), type | ModuleType)
        return self.read(owner, steps.namespace, None, owner.__name__ if is_named else self.path(owner))

    def unwrap(self, value: Any) -> None:
        """Reads the functions that the interpreter may call for a known method, property or the like."""
        cls = type(value)
        if cls is FunctionType or not self.is_known(value) or id(value) in self._unwrapped:
            return
        self._unwrapped.add(id(value))
        if issubclass(cls, ForwardWrapper):  # it only calls this
            module = self.read(value, steps.field, "module", self.path(value))
            self.class_attribute(self.class_of(module), "forward")
            return
        self.class_of(value)
        if cls is _lru_cache_wrapper:
            self.entry(self.namespace(value), "__wrapped__")
        for name in WRAPPERS.get(steps.native_base(cls), ()):
            part = self.read(value, steps.field, name, self.path(value))
            self.contents(part) if type(part) in (tuple, dict) else self.unwrap(part)

    def enter(self, function: FunctionType) -> None:
        """Reads what a call of `function` takes from the function itself, and makes its cells known."""
        name = function.__qualname__
        self.read(function, steps.field, "__code__", f"{name}.__code__")
        for part in ("__defaults__", "__kwdefaults__"):
            if defaults := self.read(function, steps.field, part, f"{name}.{part}"):
                self.contents(defaults)
        if function.__closure__:
            self.contents(self.read(function, steps.field, "__closure__", name))

    def cell(self, cell: Any, path: str) -> Any:
        return self.read(cell, steps.field, "cell_contents", path) if self.is_known(cell) else ABSENT

    def write_to(self, container: Any, key: Any = ABSENT, path: str | None = None) -> Write:
        """For a known object, or for one of its keys. A value that is made on first use may stay as it is."""
        owner = self.index(container)
        for index, step in enumerate(self.steps):
            is_whole = step.getter in (steps.contents, steps.items, steps.result)
            is_part = step.getter in (steps.entry, steps.field) and (key is ABSENT or step.key == key)
            value = self.values[index]
            is_unset = value is None or value is ABSENT or value is False or (is_whole and value == ())
            if index and step.owner == owner and (is_whole or is_part) and not is_unset:
                return Write(path or self.path(container), index)
        return Write(path or self.path(container))

    def _own_attribute(self, owner: Any, name: str, inherited: Any) -> None:
        cls = type(owner)
        if name == "__dict__":
            self.namespace(owner)
        elif name == "__class__" or (issubclass(cls, Tensor) and type(inherited) is GetSetDescriptorType):
            pass  # the class has been read, and a tensor's properties are torch functions
        elif type(inherited) in (MemberDescriptorType, GetSetDescriptorType):
            if steps.is_patchable(owner) if issubclass(cls, type) else not steps.is_array(owner):
                self.read(owner, steps.field, name, f"{self.path(owner)}.{name}")
        elif owner is self.values[0] and name in PATCHED:
            self._own_forward(owner, name)
        elif not issubclass(cls, type) and (attributes := self.namespace(owner)) is not ABSENT:
            if issubclass(type(inherited), property) or self.entry(attributes, name) is not ABSENT:
                return
            if issubclass(cls, ModuleType):
                self.entry(attributes, "__getattr__")
        if issubclass(cls, tuple) and type(inherited).__name__ == "_tuplegetter":
            self.contents(owner)

    def _own_forward(self, module: nn.Module, name: str) -> None:
        """Loading sets these attributes, after the trace that tells whether it should."""
        found = vars(module).get(name)
        if not (found is None or isinstance(getattr(found, "__self__", found), ForwardWrapper)):
            raise Refusal(f"it uses `self.{name}`, which something has replaced")

    def _inherited_attribute(self, proxy: Any, name: str) -> Any:
        cls, after, owner = (super.__dict__[each].__get__(proxy) for each in _OF_SUPER)
        inherited = self.class_attribute(cls, name, after) if cls else ABSENT
        if type(inherited) in (MemberDescriptorType, GetSetDescriptorType) and self.is_known(owner):
            self._own_attribute(owner, name, inherited)
        return ABSENT if owner is cls else inherited

    def _note_absent(self, mapping: Any) -> set[Any]:
        index = self._known[id(mapping)]
        if index not in self._absent:
            self._absent[index] = set()
            self._add(Read(index, steps.any_of, self._absent[index], self.path(mapping)), ABSENT)
        return self._absent[index]

    def _add(self, step: Read, value: Any) -> None:
        if len(self.steps) == _MAX_READS:
            raise Refusal(f"it reads more than {_MAX_READS} values, such as `{step.path}`")
        if type(value) in NUMBERS:
            self.variables.add(value, len(self.steps))
        elif type(value) not in LITERALS and id(value) not in self._known:
            self._known[id(value)] = len(self.steps)
            if type(value) is FunctionType:
                self.functions[value.__code__].append(value)
        self.steps.append(step._replace(path=_REGISTERED.sub(r".\1", step.path)))
        self.values.append(value)


_OF_SUPER = ("__self_class__", "__thisclass__", "__self__")


def _is_key(value: Any) -> bool:
    """Whether hashing and comparing it runs none of the model's code."""
    cls = type(value)
    return all(map(_is_key, value)) if cls is tuple else cls in _HASHABLE or issubclass(cls, Enum)
