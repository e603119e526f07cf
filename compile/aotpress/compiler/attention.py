"""Which attention kernels a graph is traced with. They are timed on the machine that builds it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.calls.call import Call
from ..core.modules.forward import original_forward
from ..core.timing import kernel_milliseconds
from ..environment import Environment
from ..events import Log
from ..kernels.attention.calls import Attention, AttentionCalls
from ..precision.attention.base import AttentionBackend

_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {"flash": _FALLBACKS, "cudnn": [SDPBackend.CUDNN_ATTENTION, *_FALLBACKS]}
_REPEATS = 5
_MIN_CUDNN_SPEEDUP = 1.05
"""It prepares a plan for each new size."""


class Choice(NamedTuple):
    sdpa: str | None = None
    """The name of the SDPA backend."""
    replaced: tuple[int, ...] = ()
    """Among the module's calls of attention, those that run in the plan's backend."""


def fastest(
    module: nn.Module,
    call: Call,
    autograd: bool,
    backend: AttentionBackend | None,
    environment: Environment,
    log: Log,
) -> Choice:
    """torch prefers cuDNN by a list of architectures that ZeroGPU's is not on."""
    with torch.no_grad():
        kinds = [
            each for each in attention_kinds(module, call) if each[0].query.device.type == environment.device
        ]
        sdpa, replaced = "flash" if kinds and environment.cuda else None, list[int]()
        if autograd:  # a measurement here would say nothing about the backward pass
            return Choice(sdpa)
        if sdpa:
            largest = max(
                (each for each, _ in kinds), key=lambda each: each.query.numel() * each.key.shape[-2]
            )
            flash, cudnn = (_milliseconds(largest.run, name) for name in _ORDERS)
            sdpa = "cudnn" if flash > _MIN_CUDNN_SPEEDUP * cudnn else "flash"
        for each, indices in kinds:
            if backend and backend.supports(each) and _gains(each, backend, sdpa, environment, log):
                replaced += indices
    return Choice(sdpa, tuple(sorted(replaced)))


def preferring(name: str | None) -> AbstractContextManager[Any]:
    return sdpa_kernel(list(_ORDERS[name]), set_priority=True) if name else nullcontext()


def attention_kinds(module: nn.Module, call: Call) -> list[tuple[Attention, list[int]]]:
    """The first of each kind of attention that `call` makes, with the indices of all of that kind."""
    kinds: dict[Hashable, tuple[Attention, list[int]]] = {}

    def note(index: int, each: Attention) -> Attention:
        kind = tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in each)
        kinds.setdefault(kind, (each, []))[1].append(index)
        return each

    with AttentionCalls(note):
        call.run(original_forward(module))
    return list(kinds.values())


def _gains(
    call: Attention, backend: AttentionBackend, sdpa: str | None, environment: Environment, log: Log
) -> bool:
    before, after = (
        _milliseconds(each, sdpa) for each in (call.run, partial(backend.attend, call, environment))
    )
    is_faster = before > backend.min_speedup * after
    log.info(
        f"{backend.label} on {call.key.shape[2]} keys is {'kept' if is_faster else 'dropped'}, "
        f"with {after:.3f} ms against {before:.3f} ms for {sdpa or 'torch'}"
    )
    return is_faster


def _milliseconds(run: Callable[[], object], sdpa: str | None) -> float:
    with preferring(sdpa):
        return min(kernel_milliseconds(run, is_on_gpu=bool(sdpa)) for _ in range(_REPEATS))
