"""The code that a trace lets run unfollowed. Other Python is followed, and other native code is refused.

A function belongs here if its result depends on its arguments alone, and if it changes nothing that outlasts
the call, apart from its own caches.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import cache


def _names(owner: str, names: str) -> set[str]:
    return {f"{owner}.{name}" for name in names.split()}


def _is_among(name: str, prefixes: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{each}." for each in prefixes))


# Python

_OURS = (
    *("aotpress.tracing", "aotpress.core", "aotpress.lora.layers"),
    *("aotpress.precision.weight", "aotpress.serving.guard.guard"),
)
_FOUNDATIONS = frozenset(
    ("torch", "numpy", "sympy", "einops", "packaging", "typing_extensions", *sys.stdlib_module_names)
)
_LIBRARIES = _FOUNDATIONS | {"diffusers", "transformers", "peft", "accelerate", "torchvision"}
_UNOBSERVED = (
    "aotpress.precision.emulation",  # it chooses between two ways to compute the same
    *("torch.fx.experimental", "torch._subclasses", "sympy"),  # eager does not run these at all
    *("importlib", "_frozen_importlib", "transformers.utils.generic.is_tensor"),
)
_PURE = (
    *("abc", "typing", "re", "copyreg", "packaging"),
    *_names("inspect", "signature parameters name default kind annotation"),
    *_names("einops", "einops packing parsing _backends"),
    *_names("torch", "overrides utils._pytree utils.checkpoint _ops _library _dynamo _compile"),
    *_names("torch", "_check _check_is_size _check_value _assert"),
    *_names("torch", "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum"),
    *_names("torch.autograd", "grad grad_mode function profiler"),
    # These switch a mode for the length of a `with` block.
    *_names("torch", "amp cuda.amp cpu.amp nn.attention backends.cuda.sdp_kernel backends.cudnn.flags"),
)
_NUMERICAL = (
    *_names("numpy", "_core core linalg fft"),
    *(f"numpy.lib._{each}_impl" for each in ("function_base", "shape_base", "twodim_base", "arraypad")),
)
_LAYERS = _names("torch", "nn.modules nn.functional nn.utils nn.parameter functional _tensor")


@cache
def is_ours(module: str) -> bool:
    return _is_among(module, _OURS)


def is_a_foundation(module: str) -> bool:
    """Such a library calls a model's code, and holds none of it."""
    return module.partition(".")[0] in _FOUNDATIONS


def is_a_known_library(module: str) -> bool:
    """What it caches depends on the key alone, and what it skips while compiling is checks and caches."""
    return module.partition(".")[0] in _LIBRARIES


@cache
def is_unobserved(module: str, name: str) -> bool:
    """It calls none of the model's code, so nothing below it needs a look either."""
    return _is_among(f"{module}.{name}", _UNOBSERVED)


@cache
def is_pure_python(module: str, name: str) -> bool:
    return _is_among(f"{module}.{name}", _PURE)


@cache
def is_numerical(module: str) -> bool:
    """Pure, but for the arrays that it is given."""
    return _is_among(module, _NUMERICAL)


@cache
def holds_layers(module: str) -> bool:
    """Programs patch this part of torch, so it is followed whoever calls it."""
    return _is_among(module, _LAYERS)


# Settings

_SETTING = re.compile(r"_?(cuda_)?(is|get|are)_\w+|\w+_enabled|current_device|device_count")
_SETTINGS_IN_PYTHON = _names("torch", "cuda distributed accelerator xpu backends.mps")


@cache
def is_setting(module: str, name: str, is_native: bool) -> bool:
    """Whether the function only reports one of torch's switches, or the hardware."""
    homes = {"torch"} if is_native else _SETTINGS_IN_PYTHON
    return _is_among(module, homes) and bool(_SETTING.fullmatch(name))


# Native functions

_PURE_MODULES = ("math", "cmath", "itertools", "_bisect", "_struct", "unicodedata")
_PURE_NATIVES = frozenset(
    (
        *_names("builtins", "abs all any ascii bin callable chr divmod format hex iter max min oct ord pow"),
        *_names("builtins", "repr round sorted sum issubclass len next"),
        *_names("builtins", "bool bytearray bytes complex dict enumerate filter float frozenset int list"),
        *_names("builtins", "map object range reversed set slice str super tuple zip method mappingproxy"),
        *_names("_operator", "abs add and_ concat contains eq floordiv ge gt index inv invert le lshift lt"),
        *_names("_operator", "matmul mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor getitem"),
        *_names("operator", "itemgetter attrgetter"),
        *_names("collections", "OrderedDict defaultdict deque"),
        *_names("numpy", "array asarray asanyarray arange zeros dtype"),
        *_names("torch", "Size device finfo iinfo FloatTensor LongTensor BoolTensor"),
        *_names("torch._C", "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"),
        *("_functools.reduce", "functools.partial", "types.SimpleNamespace", "weakref.ReferenceType"),
        *("decimal.Decimal", "sys.exc_info", "sys.intern", "torch._C._log_api_usage_once"),
    )
)
_NUMPY_SCALAR = re.compile(r"numpy\.((u?int|float|complex)\d+|bool_?)")
_CALLING = (*_names("builtins", "map filter sorted min max iter"), "_functools.reduce", "itertools")

MOVING = frozenset(
    _names("builtins", "len list tuple zip enumerate reversed iter next callable super method")
)
"""They pass the items of a container on, and do not look at them."""


@cache
def is_pure_native(module: str, name: str) -> bool:
    qualified = f"{module}.{name}"
    return module in _PURE_MODULES or qualified in _PURE_NATIVES or bool(_NUMPY_SCALAR.fullmatch(qualified))


@cache
def calls_its_arguments(module: str, name: str) -> bool:
    return _is_among(f"{module}.{name}", (*_CALLING, "collections.defaultdict"))


# Native classes and their methods

_READABLE_MODULES = (
    *("builtins", "types", "collections", "itertools", "functools", "operator", "weakref", "_contextvars"),
    *("array", "numpy", "re", "decimal", "typing", "torch", "pybind11_builtins", "_thread._local"),
)
_UNREADABLE = (
    *_names("builtins", "memoryview frame coroutine"),
    *_names("weakref", "ProxyType CallableProxyType"),
    *_names("torch", "Stream Event _C.Generator _C._CudaStreamBase _C._CudaEventBase _C.StorageBase"),
    "numpy.random",
)
_WITH_IMPURE_METHODS = (*_names("builtins", "module type code"), "functools")
_IMPURE_METHODS = ("__get__", "__set__", "__delete__", "__dir__", "__setstate__", "tofile", "dump")

READING_METHODS = frozenset(
    (
        *("get", "items", "keys", "values", "copy", "count", "index", "decode", "hex"),
        *(
            "union",
            "intersection",
            "difference",
            "symmetric_difference",
            "isdisjoint",
            "issubset",
            "issuperset",
        ),
        *(
            "__getitem__",
            "__contains__",
            "__iter__",
            "__reversed__",
            "__len__",
            "__eq__",
            "__ne__",
            "__repr__",
        ),
        *("item", "tolist", "tobytes", "astype", "reshape", "flatten", "squeeze", "transpose"),
        *("sum", "mean", "prod", "min", "max", "any", "all"),
    )
)
"""They leave a container or an array as it is."""
MOVING_METHODS = frozenset(("extend", "items", "keys", "values", "copy", "__iter__", "__len__"))
KEYED_METHODS = frozenset(
    ("get", "pop", "setdefault", "insert", "__getitem__", "__setitem__", "__contains__")
)
"""These look at their first argument alone."""


@cache
def has_readable_state(module: str, name: str) -> bool:
    """Whether instances of this native class are immutable, or keep their state where a read finds it."""
    return _is_among(f"{module}.{name}", _READABLE_MODULES) and not _is_among(f"{module}.{name}", _UNREADABLE)


@cache
def is_local_method(module: str, cls: str, name: str) -> bool:
    """Whether a native method touches nothing but its receiver and its arguments."""
    is_impure = name in _IMPURE_METHODS or _is_among(f"{module}.{cls}", _WITH_IMPURE_METHODS)
    return has_readable_state(module, cls) and not is_impure
