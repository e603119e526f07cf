"""The call that a graph was built for, made again from its signature so that `load` can trace it."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.calls.call import DEVICES, Call, autocast
from ...core.calls.containers import assemble, is_plain_class
from ...core.modules.forward import original_forward
from ...errors import GuardError
from ...format.signature import Signature, TensorMeta

_CONTAINERS = {each.__name__: each for each in (tuple, list, dict, slice, torch.Size)}


class NoExampleError(GuardError):
    """An argument is of one of the model's own classes, such as an enum."""


@contextmanager
def example_call(
    module: nn.Module,
    built: Signature,
    sizes: Mapping[str, int],
    positional: int = 0,
    changes: Mapping[str, str] | None = None,
) -> Iterator[Call]:
    """Its tensors are empty. Inside, gradients and autocast are switched as for the call."""
    call = _call(module, built, positional, changes or {})
    tensors = {
        path: TensorMeta(built.tensors[path].dtype, built.tensors[path].device, shape)
        for path, shape in built.shapes(sizes).items()
        if path in call.tensors
    }
    if error := built.mismatch(call.constants, tensors):
        raise error
    with torch.no_grad(), autocast(call.autocast):
        yield call


def _call(module: nn.Module, built: Signature, positional: int, changes: Mapping[str, str]) -> Call:
    constants = {**built.constants, **changes}

    def value(path: str) -> Any:
        if path in built.tensors:
            return torch.empty(0, device="meta")
        text = constants[path]
        if container := re.fullmatch(r"(\w+)\((.*)\)", text):
            items = [(key, value(f"{path}.{key}")) for key in ast.literal_eval(f"[{container[2]}]")]
            return assemble(_CONTAINERS.get(container[1]) or _plain_class(container[1], module), items)
        return _dtype(text[6:]) if text.startswith("torch.") else ast.literal_eval(text)

    signature = inspect.signature(original_forward(module))
    try:
        given = {name: value(name) for name in signature.parameters if name in {*constants, *built.tensors}}
        dtypes = {each: _dtype(name) for each in DEVICES if (name := constants.get(f"autocast on {each}"))}
    except (ValueError, SyntaxError, KeyError, TypeError):
        raise NoExampleError("its arguments are known only from a call") from None
    bound = inspect.BoundArguments(signature, given)
    bound.apply_defaults()
    has_varargs = any(
        each.kind is each.VAR_POSITIONAL and given.get(name) for name, each in signature.parameters.items()
    )
    return Call(bound, len(bound.args) if has_varargs else positional, dtypes, built.size_arguments)


def _plain_class(name: str, module: nn.Module) -> type:
    """One that is defined beside the module's class, as its cache is."""
    found = vars(sys.modules[type(module).__module__])[name]
    if not (isinstance(found, type) and is_plain_class(found)):
        raise TypeError(name)
    return found


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(name)
    return dtype
