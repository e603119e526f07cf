"""What a call reads, or why no graph can stand for it. Python functions are judged when they are entered."""

from __future__ import annotations

import operator
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import _lru_cache_wrapper, partial
from string import Formatter
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from torch import Tensor

from ...core.calls.scalar_inputs import MULTIPLICATIONS
from ...core.values import ABSENT, NUMBERS
from ..errors import Refusal
from ..operations.fakes import Unread
from ..reads import steps
from . import allowed
from .questions import Questions
from .reflection import Reflection
from .uses import Uses, is_mutable

_UNBOUND = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
_BUILT_IN = (BuiltinFunctionType, MethodWrapperType)
_TORCH_OPERATIONS = re.compile(r"torch\._C\._(nn|fft|linalg|special)")
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")


class OnResult(NamedTuple):
    """What becomes of the results of a running instruction."""

    is_native: bool
    """Whether native code gets what the Python functions below it return."""
    after: Callable[[Any], object] | None = None
    """It gets the instruction's own result."""
    cache: Any = None
    """The `lru_cache` that is being asked."""


PYTHON, NATIVE = OnResult(False), OnResult(True)


class Arguments(NamedTuple):
    positional: Sequence[Any]
    keywords: Mapping[str, Any]
    frame: FrameType
    """That of the caller."""

    @property
    def values(self) -> tuple[Any, ...]:
        return *self.positional, *self.keywords.values()

    def after(self, *first: Any) -> Arguments:
        return self._replace(positional=(*first, *self.positional))

    def without_first(self) -> Arguments:
        return self._replace(positional=self.positional[1:])


class Calls:
    def __init__(self, uses: Uses, questions: Questions, reflection: Reflection) -> None:
        self._uses = uses
        self._log = uses.log
        self._questions = questions
        self._special: dict[str, Callable[..., OnResult | None]] = {
            "builtins.getattr": self.attribute,
            "builtins.hasattr": self.attribute,
            "builtins.vars": lambda frame, owner: self.attribute(frame, owner, "__dict__"),
            "builtins.setattr": self._store_attribute,
            "builtins.delattr": self._store_attribute,
            "builtins.globals": lambda frame: self._log.root(frame.f_globals, "globals()") and None,
            "builtins.isinstance": reflection.isinstance,
            "builtins.type": reflection.type,
            "builtins.id": reflection.id,
            "builtins.hash": reflection.hash,
            "builtins.float": self._float,
            "_operator.getitem": lambda frame, container, key: uses.subscript(container, key),
            "_warnings.warn": lambda frame, *args, **keywords: questions.warning(*args, **keywords),
        }

    def call(self, function: Any, given: Arguments) -> OnResult:
        cls, log = type(function), self._log
        if cls is FunctionType:
            return PYTHON
        if cls is Unread:
            function.refuse()
        log.unwrap(function)
        if cls is MethodType:
            return self.call(function.__func__, given.after(function.__self__))
        method = log.class_attribute(log.class_of(function), "__call__")
        if type(method) is FunctionType or method is ABSENT:
            return PYTHON
        if issubclass(cls, partial):
            keywords = {**function.keywords, **given.keywords}
            return self.call(function.func, given.after(*function.args)._replace(keywords=keywords))
        if issubclass(cls, type):
            return self._construct(function, given)
        if cls in _UNBOUND and given.positional:
            return self._method(given.positional[0], function.__name__, given.without_first())
        if cls in _BUILT_IN and _is_bound(function):
            return self._method(self._receiver(function), function.__name__, given)
        return self._function(function, given) if cls in _BUILT_IN else self._object(function, given)

    def attribute(self, frame: FrameType, owner: Any, name: Any, *_: Any) -> OnResult:
        """A property may be native code too."""
        inherited: Any = self._uses.attribute(owner, name, frame) if isinstance(name, str) else None
        if issubclass(type(inherited), property) and steps.native_base(type(owner)).__module__[:5] != "torch":
            return self.call(inherited.fget, Arguments([owner], {}, frame))
        return PYTHON

    def hand_over(self, *values: Any, whole: bool = False) -> None:
        """To code that is not followed, and may call any function among them. `whole` is for Python."""
        self._uses.use(*values, on_callable=partial(self._require_harmless, or_a_class=whole), whole=whole)

    def _require_harmless(self, function: Any, or_a_class: bool) -> None:
        """Whatever it is called with. The Python code that it runs is followed."""
        cls, name = type(function), getattr(function, "__name__", type(function).__name__)
        if issubclass(cls, type):
            self._constructors(function)
            is_pure = or_a_class or _is_pure(steps.native_base(function))
        elif cls in _UNBOUND:
            is_pure = _is_local(function.__objclass__, name) and not is_mutable(function.__objclass__)
        elif cls in _BUILT_IN and _is_bound(function):
            self._uses.use(receiver := self._receiver(function))
            is_pure = _is_local(type(receiver), name) and not name.endswith(("attr__", "attribute__"))
            if is_mutable(type(receiver)) and name not in allowed.READING_METHODS:
                self._uses.require_own(receiver)
        elif cls is BuiltinFunctionType:
            is_pure = _is_operation(function) or _is_pure(function)
        else:
            is_pure = steps.native_base(cls) in (object, FunctionType, MethodType, partial, weakref.ref)
            is_pure |= steps.is_opaque(cls) or cls is operator.itemgetter or cls.__name__ == "ScriptFunction"
        if not is_pure:
            raise Refusal(f"it hands `{name}` to code that is not followed")

    def _function(self, function: Any, given: Arguments) -> OnResult:
        """A native function, or the native base of a class that is called."""
        module, name, args = str(function.__module__), function.__name__, given.positional
        if _is_operation(function):
            return self._operation(name, given)
        if special := self._special.get(qualified := f"{module}.{name}"):
            return special(given.frame, *args, **given.keywords) or PYTHON
        if allowed.is_setting(module, name, is_native=True):
            self._questions.setting(function, args, given.keywords)
        elif qualified in allowed.MOVING and not (name == "iter" and len(args) > 1):
            self._uses.move(*given.values)
            return PYTHON if name == "next" and type(args[0]) is GeneratorType else NATIVE
        elif function is dict and all(type(each) is dict for each in args):
            self._uses.move(*args)
        elif not _is_pure(function):
            raise Refusal(f"it calls `{name}`, which is not known to be pure")
        elif allowed.calls_its_arguments(module, name):
            self.hand_over(*given.values)
        else:
            self._uses.use(*given.values)
        return NATIVE

    def _operation(self, name: str, given: Arguments) -> OnResult:
        """The fake tensors' mode decides whether a multiplier is a factor."""
        kept = (each for each in given.positional if not (name in MULTIPLICATIONS and type(each) in NUMBERS))
        self._uses.use(*kept, *given.keywords.values())
        return NATIVE

    def _construct(self, cls: type, given: Arguments) -> OnResult:
        self._constructors(cls)
        if self._log.class_attribute(cls, "__del__") is not ABSENT:
            raise Refusal(f"it makes a `{cls.__name__}`, which runs code when it is collected")
        if issubclass(cls, Tensor):
            return self._operation("new", given)
        return PYTHON if (base := steps.native_base(cls)) is object else self._function(base, given)

    def _constructors(self, cls: type) -> None:
        """ZeroGPU's main process replaces `Tensor.__new__`, and its workers do not."""
        self._log.special_methods(cls)
        for name in () if cls is Tensor else ("__new__", "__init__"):
            self._log.class_attribute(cls, name)

    def _method(self, receiver: Any, name: str, given: Arguments) -> OnResult:
        """A native method."""
        cls, args = type(receiver), given.positional
        if name == "__getattribute__":
            return self.attribute(given.frame, receiver, *args)
        if name in ("__setattr__", "__delattr__"):
            return self._store_attribute(given.frame, receiver, *args)
        if issubclass(cls, Tensor):
            return self._operation(name, given.after(receiver))
        if issubclass(cls, type):
            return self._class_method(receiver, name, given)
        if name == "__call__":
            return self._object(receiver, given) if cls not in (FunctionType, MethodType) else PYTHON
        if cls is ContextVar:
            self._questions.context_variable(receiver, name)
        elif name in _COPYING:
            self._uses.copy(receiver)
        elif not (name == "__get__" and cls in (FunctionType, staticmethod, classmethod)):
            return self._data_method(receiver, name, given)
        return PYTHON

    def _data_method(self, receiver: Any, name: str, given: Arguments) -> OnResult:
        uses, cls, args = self._uses, type(receiver), given.positional
        if not _is_local(cls, name):
            raise Refusal(f"it calls `{cls.__name__}.{name}`, which is not known to be pure")
        if (
            issubclass(cls, str)
            and name.startswith("format")
            and any("." in each for each in _fields(receiver))
        ):
            raise Refusal("it reads an attribute through a format string")
        is_keyed = name in allowed.KEYED_METHODS and bool(args) and issubclass(cls, dict)
        if name == "__init__" or (is_mutable(cls) and not self._only_reads(receiver, name, args)):
            uses.store_item(receiver, args[0]) if is_keyed else None
            uses.require_own(receiver)
        if is_keyed:
            (uses.subscript if name == "__getitem__" else uses.item)(receiver, args[0])
        elif name == "append" and issubclass(cls, list):
            pass
        elif name in allowed.MOVING_METHODS and issubclass(cls, dict | list | tuple):
            uses.move(receiver, *args)
        elif name == "update" and issubclass(cls, dict) and all(type(each) is dict for each in args):
            uses.move(*args)
        elif steps.native_base(cls).__module__ == "numpy":
            uses.use(receiver)
            self._numerical(name, given.values)
        else:
            (self.hand_over if name in ("sort", "sub", "subn") else uses.use)(*given.values)
            uses.use(receiver)
        return NATIVE

    def _only_reads(self, receiver: Any, name: str, args: Sequence[Any]) -> bool:
        if name in ("setdefault", "pop") and args and self._log.has_plain_lookup(receiver, args[0]):
            return (self._log.item(receiver, args[0]) is ABSENT) == (name == "pop")
        return name in allowed.READING_METHODS

    def _class_method(self, cls: Any, name: str, given: Arguments) -> OnResult:
        if name == "__call__":  # that of `type`, from a metaclass
            return self._construct(cls, given)
        if issubclass(cls, Tensor):
            return self._operation(name, given)
        if name == "__new__":
            return PYTHON if cls is object else self._function(cls, given.without_first())
        if name in ("fromkeys", "from_iterable", "maketrans", "from_bytes", "fromhex"):
            self._uses.use(*given.values)
        elif name not in (
            "__instancecheck__",
            "__subclasscheck__",
            "__repr__",
            "__hash__",
            "__class_getitem__",
        ):
            raise Refusal(f"it calls `{cls.__name__}.{name}`, which is not known to be pure")
        return NATIVE

    def _object(self, function: Any, given: Arguments) -> OnResult:
        """An instance of a native class that can be called."""
        cls, args = type(function), given.positional
        if cls is _lru_cache_wrapper and self._log.is_known(function):
            return OnResult(False, self._questions.cache(function, args, given.keywords), function)
        if issubclass(cls, weakref.ref):
            self._uses.use(function)
        elif (
            cls is operator.attrgetter and len(names := function.__reduce__()[1]) == 1 and "." not in names[0]
        ):
            return self.attribute(given.frame, *args, *names)
        elif cls is operator.itemgetter:
            for key in function.__reduce__()[1]:
                self._uses.subscript(args[0], key)
        elif cls.__name__ == "ufunc":
            self._uses.use(*args[: function.nin])
            self._numerical(function.__name__, given.values[function.nin :])
        elif cls.__name__ == "_ArrayFunctionDispatcher" and _is_numerical(function._implementation):
            self._numerical(function.__name__, given.values)
        elif cls.__name__ == "ScriptFunction":
            self._uses.use(*given.values)
        else:
            raise Refusal(
                f"it calls `{getattr(function, '__name__', cls.__name__)}`, which is not known to be pure"
            )
        return NATIVE

    def _numerical(self, name: str, values: Sequence[Any]) -> None:
        """numpy writes to the arrays that it is given for its results."""
        self.hand_over(*values)
        if (array := self._uses.known_array(values)) is not None:
            raise Refusal(f"it passes `{self._log.path(array)}` to `{name}`, which may change it")

    def _receiver(self, method: Any) -> Any:
        if self._log.is_known(method):
            self._log.read(method, steps.field, "__self__", self._log.path(method))
        return method.__self__

    def _store_attribute(self, _: FrameType, owner: Any, name: Any, *__: Any) -> OnResult:
        if isinstance(name, str):
            self._uses.store_attribute(owner, name)
        return PYTHON

    def _float(self, _: FrameType, value: Any = 0.0) -> OnResult:
        """A float comes back as it is."""
        if type(value) is not float:
            self._uses.use(value)
        return NATIVE


def _is_bound(function: Any) -> bool:
    receiver = function.__self__
    is_of_pybind = type(receiver).__name__ == "PyCapsule" or "pybind11" in type(receiver).__name__
    return not (receiver is None or issubclass(type(receiver), ModuleType) or is_of_pybind)


def _is_operation(function: Any) -> bool:
    """Whether it reaches the fake tensors' mode."""
    is_of_torch = function.__qualname__.startswith("_VariableFunctionsClass.")
    return is_of_torch or bool(_TORCH_OPERATIONS.fullmatch(str(function.__module__)))


def _is_pure(function: Any) -> bool:
    is_an_exception = isinstance(function, type) and issubclass(function, BaseException)
    return is_an_exception or allowed.is_pure_native(str(function.__module__), function.__name__)


def _is_local(cls: type, method: str) -> bool:
    base = steps.native_base(cls)
    return allowed.is_local_method(base.__module__, base.__name__, method)


def _is_numerical(implementation: Any) -> bool:
    return allowed.is_numerical(getattr(implementation, "__globals__", {}).get("__name__", "numpy._core"))


def _fields(template: str) -> Iterator[str]:
    for _, name, specification, _ in Formatter().parse(template):
        yield name or ""
        yield from _fields(specification or "")
