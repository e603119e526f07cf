"""Follows running code line by line, and logs the state that each line is about to read."""

from __future__ import annotations

import builtins
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter, methodcaller
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import summary
from . import effects, reads
from .errors import Refusal
from .expressions import (
    Attribute,
    Constant,
    Expression,
    Global,
    Import,
    Invocation,
    Item,
    Local,
    Membership,
    by_line,
)
from .fakes import TraceFunction, Unread, is_fake, without_modes
from .reads import ABSENT, LITERALS
from .state import UNKNOWN, ReadLog

_SCOPES: dict[str, Literal["followed", "passed through", "skipped"]] = {
    "": "followed",
    # These hold no state of a model, and call none of its code.
    **dict.fromkeys(
        ("logging", "warnings", "importlib", "inspect", "typing", "re", "abc", "copyreg"), "skipped"
    ),
    **dict.fromkeys(("sympy", "einops", "torch.fx", "torch._subclasses", "torch.utils._pytree"), "skipped"),
    # What these do shows in the operations.
    **dict.fromkeys(("torch", "torch.nn.attention", "torch.nn.modules.utils"), "passed through"),
    **dict.fromkeys(
        ("contextlib", "aotpress.tracing", "aotpress.core", "aotpress.serving"), "passed through"
    ),
    **dict.fromkeys(("torch.nn", "torch.backends", "torch.functional", "torch._tensor"), "followed"),
}
_TENSOR: Any = object()
"""What comes of a tensor: another tensor, a size or a method. None of these is state."""
_SETTING = re.compile(r"_?(is|get)_\w+|\w+_enabled")
_BY_NAME = (getattr, hasattr, setattr, delattr)
_ENVIRONMENT_ITEM = type(os.environ).__getitem__.__code__
_MODULE_ATTRIBUTE = nn.Module.__getattr__.__code__
_LINEAR = nn.Linear.forward.__code__
_SAME_ON_A_LORA_LAYER = ("weight", "bias", "in_features", "out_features")

Callback = Callable[[FrameType, str, Any], Any]


class Recorder:
    def __init__(self, module: nn.Module, on_linear: Callable[[int], object]) -> None:
        """Before each call of an `nn.Linear`, `on_linear` gets the index of the read that found it."""
        self.log = ReadLog(module)
        self.inspects_layers = False
        """Whether the model's code could tell a linear layer from a LoRA layer around it."""
        self._on_linear = on_linear
        self._skipping = False
        self._entered: set[int] = set()
        self._filling: dict[FrameType, Any] = {}
        """The calls whose result an `lru_cache` is going to keep."""
        self.log.escape(module, Tensor, self.log.class_attribute(type(module), "forward"))
        self._setting(torch.get_default_dtype, ())

    def run(self, function: Callable[[], Any]) -> Any:
        with TraceFunction(callback := self._latched(self._on_call)):
            result = function()
            if sys.gettrace() is not callback:
                raise Refusal("it sets a trace function of its own, as a debugger does")
        return result

    @staticmethod
    def _latched(callback: Callback) -> Callback:
        """An exception ends Python's tracing, so the model must not catch it and go on."""

        def latched(frame: FrameType, event: str, argument: Any) -> Any:
            try:
                return callback(frame, event, argument)
            except Exception as error:
                raise Refusal(f"what it reads cannot be followed ({summary(error)})") from error

        return latched

    def _on_call(self, frame: FrameType, *_: Any) -> Callback | None:
        if self._skipping:
            return None
        log, code = self.log, frame.f_code
        scope = _scope_of(frame)
        if code is _LINEAR and type(layer := frame.f_locals["self"]) is nn.Linear:
            self._on_linear(log.index(log.root(layer, "a linear layer")) or 0)
        if code is _MODULE_ATTRIBUTE:
            log.escape(log.registered(frame.f_locals["self"], frame.f_locals["name"]))
        elif code is _ENVIRONMENT_ITEM:  # or every variable would count
            data, key = log.root(frame.f_locals["self"]._data, "os.environ"), frame.f_locals["key"]
            log.entry(data, os.fsencode(key), f"os.environ[{key!r}]")
        elif scope != "skipped":
            for function in log.functions.get(code, ()):
                if id(function) not in self._entered:
                    self._entered.add(id(function))
                    log.escape(*log.enter(function))
            self._note_cache_miss(frame)
            return self._latched(self._on_event) if scope == "followed" else None
        self._skipping, frame.f_trace_lines = True, False
        return self._until_return

    def _until_return(self, _: FrameType, event: str, __: Any) -> Callback:
        self._skipping = event != "return"
        return self._until_return

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line":
            for expression in by_line(frame.f_code).get(frame.f_lineno, ()):
                self._use(self._value(expression, frame))
        elif frame in self._filling and (event == "exception" or any(map(is_fake, tree_leaves(argument)))):
            # Once eager has filled the cache, a trace may succeed.
            name = frame.f_code.co_name
            self.log.read(self._filling[frame], reads.result, _cache_size, f"the cache of {name}")
            if event == "return":  # raising keeps the fake tensor out of it
                raise Refusal(f"it fills the cache of `{name}` with a tensor")

    def _note_cache_miss(self, frame: FrameType) -> None:
        misses = self.log.caches.get(frame.f_code, {})
        for wrapper, before in misses.items():
            if wrapper.cache_info().misses != before:
                self._filling[frame], misses[wrapper] = wrapper, wrapper.cache_info().misses

    def _value(self, expression: Expression, frame: FrameType) -> Any:
        match expression:
            case Constant(value):
                return value
            case Local(name):
                return frame.f_locals.get(name, UNKNOWN)
            case Global(name):
                return self._global(name, frame)
            case Import(name):
                with suppress(ImportError), without_modes():
                    return importlib.import_module(name, frame.f_globals.get("__package__"))
            case Attribute(owner, name):
                self._note_inspection(holder := self._value(owner, frame), name, frame)
                return self._attribute(holder, name)
            case Item(owner, key) | Membership(key, owner):
                container, index = self._value(owner, frame), self._value(key, frame)
                if _is_tensor(container):
                    self._use(index)
                    return _TENSOR
                found = self.log.item(self._checked(container), index)
                if isinstance(expression, Item):
                    return found
                if type(container) in (list, tuple):
                    self.log.escape(container)
            case Invocation(function, arguments):
                return self._invocation(function, [self._value(each, frame) for each in arguments], frame)
        return UNKNOWN

    def _note_inspection(self, owner: Any, question: Any, frame: FrameType) -> None:
        """`question` is an attribute's name, or the class that `isinstance` asks about."""
        is_layer = type(owner) is nn.Linear or (owner is UNKNOWN and question is nn.Linear)
        is_harmless = type(question) is str and question in _SAME_ON_A_LORA_LAYER
        if is_layer and not is_harmless and not _home(frame).startswith("torch."):
            self.inspects_layers = True

    def _global(self, name: str, frame: FrameType) -> Any:
        found = self.log.entry(self._globals(frame), name)
        return self.log.entry(self.log.root(vars(builtins), "builtins"), name) if found is ABSENT else found

    def _globals(self, frame: FrameType) -> Any:
        return self.log.root(frame.f_globals, _home(frame))

    def _attribute(self, owner: Any, name: str) -> Any:
        if _is_tensor(owner) and (method := self.log.class_attribute(Tensor, name)) is not ABSENT:
            self.log.escape(method)
            return _TENSOR
        if owner is UNKNOWN or owner is _TENSOR or is_fake(owner):
            self.log.anywhere(name)
            return UNKNOWN
        if issubclass(type(owner), ModuleType) and name not in vars(owner):
            with without_modes():
                hasattr(owner, name)  # a library that imports lazily has not changed any state
        return self.log.attribute(self._checked(owner), name)

    def _invocation(self, expression: Expression, arguments: Sequence[Any], frame: FrameType) -> Any:
        first, second, *_ = *arguments, UNKNOWN, UNKNOWN
        if isinstance(expression, Attribute) and expression.name == "get":
            owner = self._value(expression.owner, frame)
            if type(owner) is dict:
                self._use(*arguments)
                return _or_unknown(self.log.item(owner, first))
            function = self._attribute(owner, "get")
        else:
            function = self._value(expression, frame)

        if _is_among(function, (isinstance, type, vars, *_BY_NAME)):
            self._note_inspection(first, second, frame)
        if _is_among(function, _BY_NAME) and type(second) is str:
            self._use(*arguments[2:])
            found = _or_unknown(self._attribute(first, second))
            return found if function is getattr else UNKNOWN
        if _is_among(function, _BY_NAME) and self.log.index(first) is not None:
            self._use(*arguments)
            self.log.every_attribute(first)
            return UNKNOWN
        if function is vars and arguments:
            return self._attribute(first, "__dict__")
        if function is globals:
            return self._globals(frame)
        if function is type and type(first) is Unread:
            first.refuse()
        if _is_setting(function) and all(type(each) in LITERALS for each in arguments):
            self._setting(function, arguments)
        self._use(function, *arguments)
        return _TENSOR if function is _TENSOR else UNKNOWN

    def _setting(self, function: Any, arguments: Sequence[Any]) -> None:
        self.log.read(
            self.log.values[0], reads.result, _asking(function, *arguments), f"{function.__name__}()"
        )

    def _use(self, *values: Any) -> None:
        for value in values:
            if _is_among(value, (*_BY_NAME, vars, attrgetter, methodcaller)):
                self.log.anywhere(None)
            elif _is_among(value, (id, hash)):
                self.log.pin_module()
            elif effects.does_input_or_output(value):
                raise Refusal(f"it calls `{value.__name__}`")
            self.log.escape(self._checked(value))

    def _checked(self, value: Any) -> Any:
        if self.log.index(value) is not None and effects.has_hidden_state(value):
            raise Refusal(f"it uses `{self.log.path(value)}`, whose state cannot be read")
        return value


def _scope_of(frame: FrameType) -> str:
    """What the standard library does for torch counts as torch's own doing."""
    scope, caller = _scope(_home(frame)), frame
    while caller.f_back and _home(caller).partition(".")[0] in sys.stdlib_module_names:
        caller = caller.f_back
    return _scope(_home(caller)) if scope == "followed" and _home(caller).startswith("torch.") else scope


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@cache
def _scope(module: str) -> str:
    return _SCOPES.get(module) or _scope(module.rpartition(".")[0])


@cache
def _asking(function: Callable[..., object], *arguments: Any) -> Callable[[Any], object]:
    def ask(_: object) -> object:
        try:
            return function(*arguments)
        except (RuntimeError, TypeError):  # the line may never get as far as this call
            return ABSENT

    return ask


def _is_setting(function: Any) -> bool:
    return (
        type(function) is BuiltinFunctionType
        and str(function.__module__).startswith("torch")
        and bool(_SETTING.fullmatch(function.__name__))
    )


def _is_tensor(value: object) -> bool:
    return value is _TENSOR or issubclass(type(value), Tensor)


def _is_among(value: object, options: Sequence[object]) -> bool:
    return any(value is each for each in options)


def _or_unknown(value: Any) -> Any:
    return UNKNOWN if value is ABSENT else value


def _cache_size(function: Any) -> object:
    return function.cache_info().currsize
