"""Which attention kernels a graph is traced with. They are timed on the machine that builds it."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.calls.call import Call
from ..core.modules.forward import original_forward
from ..core.timing import kernel_timings
from ..environment import Environment
from ..events import Log
from ..kernels.attention.calls import Attention, AttentionCalls
from ..precision.attention.base import AttentionBackend, SparseBackend

_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {"flash": _FALLBACKS, "cudnn": [SDPBackend.CUDNN_ATTENTION, *_FALLBACKS]}
_MIN_CUDNN_SPEEDUP = 1.05
"""It prepares a plan for each new size."""


class Choice(NamedTuple):
    sdpa: str | None = None
    """The name of the SDPA backend."""
    replaced: tuple[int, ...] = ()
    """Among the module's calls of attention, those that run in the plan's backend."""
    sparse: tuple[int, ...] = ()
    """Those among them that can skip tiles."""


class AttentionChooser:
    """It times each shape once, so that all the graphs of a package that have it get the same kernel."""

    def __init__(self, environment: Environment, log: Log) -> None:
        self._environment = environment
        self._log = log
        self._sdpa: dict[Hashable, str] = {}
        self._gains: dict[Hashable, bool] = {}

    def fastest(
        self, module: nn.Module, call: Call, autograd: bool, backend: AttentionBackend | None
    ) -> Choice:
        with torch.no_grad():
            device = self._environment.device
            kinds = [each for each in attention_kinds(module, call) if each[0].query.device.type == device]
            sdpa, replaced = "flash" if kinds and self._environment.cuda else None, list[int]()
            if autograd:  # a measurement here would say nothing about the backward pass
                return Choice(sdpa)
            if sdpa:
                sdpa = self._fastest_sdpa(max((each for each, _ in kinds), key=_work))
            for each, indices in kinds:
                if backend and backend.supports(each) and self._gains_from(backend, each, sdpa):
                    replaced += indices
        square = {index for each, indices in kinds if each.is_square() for index in indices}
        sparse = square.intersection(replaced) if isinstance(backend, SparseBackend) else ()
        return Choice(sdpa, tuple(sorted(replaced)), tuple(sorted(sparse)))

    def _fastest_sdpa(self, call: Attention) -> str:
        """torch prefers cuDNN by a list of architectures that ZeroGPU's is not on."""
        if (kind := _kind(call)) not in self._sdpa:
            flash, cudnn = kernel_timings([partial(_run, call, name) for name in _ORDERS], is_on_gpu=True)
            self._sdpa[kind] = "cudnn" if flash.ms > _MIN_CUDNN_SPEEDUP * cudnn.ms else "flash"
        return self._sdpa[kind]

    def _gains_from(self, backend: AttentionBackend, call: Attention, sdpa: str | None) -> bool:
        """The config has asked for it, so only a steady timing drops it."""
        if (kind := _kind(call)) not in self._gains:
            with preferring(sdpa):
                attend = partial(backend.attend, call, self._environment)
                before, after = kernel_timings([call.run, attend], is_on_gpu=bool(sdpa))
            is_faster = before.ms > backend.min_speedup * after.ms
            self._gains[kind] = is_kept = is_faster or not after.is_steady
            self._log.info(
                f"{backend.label} on {call.key.shape[2]} keys is {'kept' if is_kept else 'dropped'}, "
                f"with {after.ms:.3f} ms against {before.ms:.3f} ms for {sdpa or 'torch'}"
            )
            if is_kept and not is_faster:
                self._log.warning(f"the timings of {backend.label} disagree, as on a shared GPU")
        return self._gains[kind]


def preferring(name: str | None) -> AbstractContextManager[Any]:
    return sdpa_kernel(list(_ORDERS[name]), set_priority=True) if name else nullcontext()


def attention_kinds(module: nn.Module, call: Call) -> list[tuple[Attention, list[int]]]:
    """The first of each kind of attention that `call` makes, with the indices of all of that kind."""
    kinds: dict[Hashable, tuple[Attention, list[int]]] = {}

    def note(index: int, each: Attention) -> Attention:
        kinds.setdefault(_kind(each), (each, []))[1].append(index)
        return each

    with AttentionCalls(note):
        call.run(original_forward(module))
    return list(kinds.values())


def _kind(call: Attention) -> Hashable:
    return tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in call)


def _work(call: Attention) -> int:
    return call.query.numel() * call.key.shape[-2]


def _run(call: Attention, sdpa: str) -> None:
    with preferring(sdpa):
        call.run()
