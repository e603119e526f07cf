"""How sparse the attention of each patched module is, in this thread. By default it is dense."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import nn

from ...kernels.attention.sparsity import Sparsity

_current: ContextVar[Mapping[nn.Module, Sparsity] | None] = ContextVar("sparsity", default=None)
_dense = cache(Sparsity.dense)


@contextmanager
def sparse(modules: Mapping[nn.Module, Sparsity]) -> Iterator[None]:
    token = _current.set(modules)
    try:
        yield
    finally:
        _current.reset(token)


def sparsity_of(module: nn.Module, device: torch.device) -> Sparsity:
    found = (_current.get() or {}).get(module)
    return Sparsity(*(each.to(device) for each in found)) if found else _dense(device)
