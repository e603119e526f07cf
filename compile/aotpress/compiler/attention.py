"""Which attention kernels a graph is traced with. They are timed on the GPU that builds it."""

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
from ..environment import Environment
from ..events import Log
from ..kernels.attention.calls import Attention, AttentionCalls

_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {"flash": _FALLBACKS, "cudnn": [SDPBackend.CUDNN_ATTENTION, *_FALLBACKS]}
_REPEATS = 5
_MIN_SPEEDUP = 1.05
"""cuDNN prepares a plan for each new size, and 8 bits lose precision. So each has to win by this much."""


class Choice(NamedTuple):
    backend: str | None = None
    """The name of the SDPA backend."""
    quantized: tuple[int, ...] = ()
    """Among the module's calls of attention, those that run in 8 bits."""


def fastest(
    module: nn.Module, call: Call, autograd: bool, may_quantize: bool, environment: Environment, log: Log
) -> Choice:
    """torch prefers cuDNN by a list of architectures that ZeroGPU's is not on."""
    with torch.no_grad():
        kinds = attention_kinds(module, call)
        if not (on_gpu := [each for each, _ in kinds if each.query.is_cuda]):
            return Choice()
        if autograd:
            return Choice("flash")  # a measurement here would say nothing about the backward pass
        largest = max(on_gpu, key=lambda each: each.query.numel() * each.key.shape[-2])
        flash, cudnn = (_milliseconds(largest.run, name) for name in _ORDERS)
        backend, quantized = "cudnn" if flash > _MIN_SPEEDUP * cudnn else "flash", list[int]()
        for each, indices in kinds if may_quantize else ():
            if (
                each.query.is_cuda
                and each.fits_8_bits()
                and _gains_from_8_bits(each, backend, environment, log)
            ):
                quantized += indices
    return Choice(backend, tuple(sorted(quantized)))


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


def _gains_from_8_bits(call: Attention, backend: str, environment: Environment, log: Log) -> bool:
    from ..kernels.attention.forward import attention  # needs Triton, which only a GPU's torch brings

    before = _milliseconds(call.run, backend)
    after = _milliseconds(partial(attention, call, environment.capability), backend)
    is_faster = before > _MIN_SPEEDUP * after
    log.info(
        f"8-bit attention on {call.key.shape[2]} keys is {'kept' if is_faster else 'dropped'}, "
        f"with {after:.3f} ms against {before:.3f} ms for {backend}"
    )
    return is_faster


def _milliseconds(run: Callable[[], object], backend: str) -> float:
    """The GPU's own time. It is kept waiting until all is launched, since a graph launches faster."""

    def once() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10**7)  # cycles
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    with preferring(backend):
        return min(once() for _ in range(_REPEATS))
