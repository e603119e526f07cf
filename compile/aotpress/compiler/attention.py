"""Which of torch's attention kernels a graph is traced with."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..serving.calls import Call
from ..serving.structure import stock_forward
from ..timing import milliseconds

_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {"flash": _FALLBACKS, "cudnn": [SDPBackend.CUDNN_ATTENTION, *_FALLBACKS]}
_WORTH_IT = 1.02
"""cuDNN prepares a plan for each new size, so it has to win by this much."""


def fastest(module: nn.Module, call: Call) -> str | None:
    """Measured, because torch prefers cuDNN by a list of architectures that ZeroGPU's is not on."""

    def run(name: str) -> None:
        with torch.no_grad(), preferring(name):
            call.run(stock_forward(module))

    if not any(each.is_cuda for each in call.inputs()):
        return None
    ms = milliseconds({name: partial(run, name) for name in _ORDERS}, seconds_per_turn=0.02, turns=3)
    return "cudnn" if ms["flash"] > _WORTH_IT * ms["cudnn"] else "flash"


def preferring(name: str | None) -> AbstractContextManager[Any]:
    return sdpa_kernel(list(_ORDERS[name]), set_priority=True) if name else nullcontext()
