"""Prepares a new ZeroGPU worker for its first request, during the seconds in which it reads the weights."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F

from ..errors import GuardError
from .guard.candidate import Candidate
from .guard.guard import guards_of

_candidates: WeakSet[Candidate] = WeakSet()


def install(model: Any) -> None:
    if not torch.cuda.is_initialized():  # or this is a worker already
        _candidates.update(each for guard in guards_of(model) for each in guard.candidates)
        _when_cuda_starts()


@cache
def _when_cuda_starts() -> None:
    """It never does in the main process. Each worker inherits torch's queue of such calls."""
    torch.cuda._lazy_call(lambda: threading.Thread(target=_warm_up, daemon=True).start())


def _warm_up(device: str = "cuda:0") -> None:
    """Whatever fails here fails again in the request, which reports it."""
    with suppress(RuntimeError):
        _start_libraries(device)
    for binary in [binary for each in _candidates for binary in each.binaries]:
        with suppress(GuardError):
            binary.function(torch.device(device))


def _start_libraries(device: str) -> None:
    """cuBLAS, cuBLASLt and cuDNN. Their handles pass to another thread when this one ends."""
    matrix, bias, image = (
        torch.zeros((64,) * dims, dtype=torch.bfloat16, device=device) for dims in (2, 1, 3)
    )
    F.linear(matrix, matrix)
    F.linear(matrix, matrix, bias)
    F.conv2d(image, image.new_zeros(64, 64, 3, 3))
