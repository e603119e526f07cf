"""Small models that keep one number in any place that Python has, and read it in any way."""

import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import os
import threading
import types
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

import toys

BUILT_WITH = 1.5
VARIABLE = "AOTPRESS_TEST_GAIN"


@dataclasses.dataclass
class Holder:
    """`make(value)` holds a value, and `read.format(holder)` is the source that gets it back."""

    make: Callable
    read: str
    write: Callable | None = None
    write_unread: Callable | None = None
    is_guarded: bool = True
    """Otherwise a model that reads it runs eager."""
    is_shared: bool = True
    """Between threads."""


def _attribute(make, read="{}.value", **facts):
    return Holder(
        make,
        read,
        lambda holder, value: setattr(holder, "value", value),
        lambda each: setattr(each, "spare", 7),
        **facts,
    )


def _item(make, read, key="value", spare="spare"):
    return Holder(
        make, read, lambda each, value: each.__setitem__(key, value), lambda each: each.__setitem__(spare, 7)
    )


def _filled(holder, value):
    holder.value = value
    return holder


class Options:
    def __init__(self, value):
        self.value = value

    @property
    def through_property(self):
        return self.value

    def through_method(self):
        return self.value

    def __call__(self):
        return self.value

    def __getitem__(self, name):
        return vars(self)[name]

    through_attrgetter = property(operator.attrgetter("value"))

    @contextlib.contextmanager
    def entered(self):
        yield self.value

    def generated(self):
        yield self.value


def _entered(manager):
    with manager as value:
        return value


def _matched(options):
    match options:
        case Options(value=value):
            return value


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def _singleton(value):
    (get := functools.cache(lambda: Options(value)))()
    return get


def _memoised(value):
    (get := functools.lru_cache(lambda: box[0])).box = box = [value]
    get()
    return get


def _forget(get, value):
    get.box[0] = value
    get.cache_clear()
    get()


def _by_weak_key(value):
    return weakref.WeakKeyDictionary({Options: value})


class Child(Options):
    def through_method(self):
        return super().through_method()


class Slotted:
    __slots__ = ("spare", "value")


class Forwarding:
    def __init__(self, value):
        self.table = {"value": value}

    def __getattr__(self, name):
        return self.table[name]


class Layer(nn.Module):
    def forward(self):
        return self.value


def _closure(value):
    return lambda: value


def _variable(value):
    (variable := contextvars.ContextVar("gain")).set(value)
    return variable


def _referenced(value):
    reference = weakref.ref(target := Options(value))
    _KEPT.append(target)
    return reference


def _mapping(value):
    return {"value": value, "spare": 0}


_KEPT = []
HOLDERS = {
    "dict": _item(_mapping, "{}['value']"),
    "dict.get": _item(_mapping, "{}.get('value', 0)"),
    "dict by a computed key": _item(_mapping, "{}['val' + str('ue')]"),
    "dict's values": _item(_mapping, "next(iter({}.values()))"),
    "dict as keywords": _item(_mapping, "dict(**{})['value']"),
    "OrderedDict": _item(lambda value: collections.OrderedDict(value=value), "{}['value']"),
    "defaultdict": _item(lambda value: collections.defaultdict(int, value=value), "{}['value']"),
    "list": _item(lambda value: [0, value], "{}[-1]", 1, 0),
    "list in a comprehension": _item(lambda value: [value, 0], "[each for each in list({})][0]", 0, 1),
    "deque": _item(lambda value: collections.deque([value, 0]), "{}[0]", 0, 1),
    "tuple": Holder(lambda value: (0, value), "{}[1]"),
    "named tuple": Holder(collections.namedtuple("Pair", "value"), "{}.value"),
    "namespace": _attribute(lambda value: types.SimpleNamespace(value=value)),
    "object": _attribute(Options),
    "property": _attribute(Options, "{}.through_property"),
    "method": _attribute(Options, "{}.through_method()"),
    "super": _attribute(Child, "{}.through_method()"),
    "__call__": _attribute(Options, "{}()"),
    "__getitem__": _attribute(Options, "{}['value']"),
    "getattr": _attribute(Options, "getattr({}, 'value', 0)"),
    "getattr by a computed name": _attribute(Options, "getattr({}, 'val' + str('ue'))"),
    "attrgetter": _attribute(Options, "operator.attrgetter('value')({})"),
    "vars": _attribute(Options, "vars({})['value']"),
    "a copy": _attribute(Options, "copy.copy({}).value"),
    "either of two": _attribute(Options, "({} or None).value"),
    "slots": _attribute(lambda value: _filled(Slotted(), value)),
    "class": _attribute(lambda value: type("Settings", (), {"value": value})),
    "Python module": _attribute(lambda value: _filled(types.ModuleType("settings"), value)),
    "function attribute": _attribute(lambda value: _filled(lambda: 0, value)),
    "thread-local": _attribute(lambda value: _filled(threading.local(), value), is_shared=False),
    "torch module": _attribute(lambda value: _filled(Layer(), value), "{}.forward()"),
    "base class": Holder(
        lambda value: type("Derived", (type("Base", (), {"value": value}),), {})(),
        "{}.value",
        lambda holder, value: setattr(type(holder).__base__, "value", value),
    ),
    "class, then the instance": _attribute(lambda value: type("Settings", (), {"value": value})()),
    "__getattr__": Holder(Forwarding, "{}.value", lambda holder, value: holder.table.update(value=value)),
    "closure": Holder(
        _closure, "{}()", lambda holder, value: setattr(holder.__closure__[0], "cell_contents", value)
    ),
    "default": Holder(
        lambda value: lambda given=value: given,
        "{}()",
        lambda holder, value: setattr(holder, "__defaults__", (value,)),
    ),
    "keyword default": Holder(
        lambda value: lambda *, given=value: given,
        "{}()",
        lambda holder, value: holder.__kwdefaults__.update(given=value),
    ),
    "partial": Holder(
        lambda value: functools.partial(dict, value=value),
        "{}()['value']",
        lambda holder, value: holder.keywords.update(value=value),
    ),
    "bound method": Holder(
        lambda value: Options(value).through_method,
        "{}()",
        lambda holder, value: setattr(holder.__self__, "value", value),
    ),
    "built-in method": Holder(
        lambda value: _mapping(value).get,
        "{}('value')",
        lambda each, value: each.__self__.update(value=value),
    ),
    "context variable": Holder(
        _variable, "{}.get()", lambda holder, value: holder.set(value), is_shared=False
    ),
    "weak reference": Holder(_referenced, "{}().value", lambda each, value: setattr(each(), "value", value)),
    "cached singleton": Holder(_singleton, "{}().value", lambda get, value: setattr(get(), "value", value)),
    "cache that is cleared": Holder(_memoised, "{}()", _forget),
    "callback of pytree": _attribute(Options, "tree_map(lambda each: [each.value], {})[0]"),
    "callback of map": _attribute(Options, "next(map(lambda each: each.value, [{}]))"),
    "property of native code": _attribute(Options, "{}.through_attrgetter"),
    "dict with attributes": _attribute(lambda value: AttributeDict(value=value)),
    "context manager": _attribute(Options, "entered({}.entered())"),
    "generator": _attribute(Options, "next({}.generated())"),
    "match statement": _attribute(Options, "matched({})"),
    "tag on a tensor": _attribute(lambda value: _filled(torch.zeros(1), value)),
    "ChainMap": _item(lambda value: collections.ChainMap({}, _mapping(value)), "{}['value']"),
    "weak keys": Holder(_by_weak_key, "{}[Options]", lambda each, value: each.update({Options: value})),
    "proxy of a dict": Holder(lambda value: types.MappingProxyType(_mapping(value)), "{}['value']"),
    "dict by id": Holder(
        lambda value: {id(Options): value},
        "{}[id(Options)]",
        lambda each, value: each.update({id(Options): value}),
    ),
    "dict by thread": Holder(
        lambda value: collections.defaultdict(lambda: value), "{}[threading.get_ident()]", is_guarded=False
    ),
    "weak proxy": _attribute(lambda value: weakref.proxy(_referenced(value)()), is_guarded=False),
    "native object": _attribute(lambda value: ctypes.py_object(value), is_guarded=False),
    "endless iterator": Holder(itertools.repeat, "next({})", is_guarded=False),
    "eval": _attribute(Options, "eval('each.value', dict(each={}))", is_guarded=False),
}


class Float(float):
    """As TOML and YAML libraries return them."""


def _in_the_environment(value):
    os.environ[VARIABLE] = str(value)
    return VARIABLE


NUMBERS = {
    "float": Holder(float, "{}"),
    "float subclass": Holder(Float, "float({})"),
    "string": Holder(str, "float({})"),
    "enum": Holder(lambda value: enum.Enum("Gain", {"ONLY": value}).ONLY, "{}.value"),
    "numpy scalar": Holder(np.float32, "float({})"),
    "numpy array": Holder(
        lambda value: np.array([value]), "float({}[0])", lambda each, value: each.fill(value)
    ),
    "a dict's key": Holder(lambda value: {value: 0}, "max({})"),
    "set": Holder(lambda value: {value}, "max({})", lambda each, value: each.clear() or each.add(value)),
    "code": Holder(lambda value: eval(f"lambda: {value}"), "{}()"),
    "format": _attribute(Options, "float(format({}.value))"),
    "format string": _attribute(Options, "float('{{0.value}}'.format({}))", is_guarded=False),
    "level of a logger": Holder(
        lambda value: logging.Logger("gain", int(2 * value)),
        "({}.getEffectiveLevel() / 2)",
        lambda each, value: each.setLevel(int(2 * value)),
    ),
    "environment": Holder(
        _in_the_environment,
        "float(os.environ.get({}))",
        lambda _, value: _in_the_environment(value),
        lambda _: os.environ.__setitem__(f"{VARIABLE}_SPARE", "7"),
    ),
}
ROOTS = {"attribute": "self.state", "class attribute": "type(self).shared", "global": "STATE"}


class Model:
    """`block` adds a number that is inside each of `holders` in turn. The last is of NUMBERS."""

    def __init__(self, root="global", holders=(NUMBERS["float"],), by_steps=()):
        """Where `by_steps` has an index, that step of the way gets a variable and a line of its own."""
        lines, source = [], ROOTS[root]
        for index, holder in enumerate(holders):
            if index in by_steps:
                lines, source = [*lines, f"step{index} = {source}"], f"step{index}"
            source = holder.read.format(source)
        body = "; ".join(lines) if 0 in by_steps else "\n        ".join(lines)
        self.source = (
            "class Gain(nn.Linear):\n"
            f"    def forward(self, x):\n        {body}\n        return super().forward(x) + {source}"
        )
        self._globals = {"nn": nn, "os": os, "copy": copy, "operator": operator, "__name__": "generated"}
        self._globals |= {"entered": _entered, "matched": _matched, "tree_map": tree_map}
        self._globals |= {"Options": Options, "threading": threading}
        self.is_guarded = all(each.is_guarded for each in holders)
        self.is_shared = all(each.is_shared for each in holders)
        exec(self.source, self._globals)
        torch.manual_seed(0)
        self.block = self._globals["Gain"](4, 4).to(toys.DEVICE).requires_grad_(False)
        self._root, self._holders, self._objects = root, holders, [None] * len(holders)
        self.change(BUILT_WITH, depth=0)

    def change(self, number, depth):
        """By writing to the deepest holder above `depth` that can be written to, or else to the root."""
        writable = [index for index, each in enumerate(self._holders[:depth]) if each.write]
        start, value = writable[-1] + 1 if writable else 0, number
        for index in reversed(range(start, len(self._holders))):
            value = self._objects[index] = self._holders[index].make(value)
        if writable:
            self._holders[start - 1].write(self._objects[start - 1], value)
        elif self._root == "global":
            self._globals["STATE"] = value
        elif self._root == "attribute":
            vars(self.block)["state"] = value
        else:
            type(self.block).shared = value

    def change_what_is_not_read(self):
        self.block.spare = type(self.block).other = self._globals["SPARE"] = object()
        for holder, each in zip(self._holders, self._objects, strict=True):
            if holder.write_unread:
                holder.write_unread(each)
