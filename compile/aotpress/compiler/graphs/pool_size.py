"""How many processes compile graphs beside the build's own."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from ... import machine
from ...environment import Environment
from ...errors import SetupError

_MAX_PROCESSES = 8
_MAX_THREADS = 16
_HOST_BYTES = 5e9
"""What a process takes, with its Triton workers and the C++ compiler."""
_GPU_BYTES = 1e9
"""Its CUDA context and its placeholders."""
_GPU_RESERVE = 6e9
"""For the eager sample, and for the one process at a time that autotunes."""


class PoolSize(NamedTuple):
    processes: int
    threads: int
    """How many Triton kernels each compiles at a time."""

    @classmethod
    def here(cls, environment: Environment, weights: float = 0) -> PoolSize:
        """`weights` are the bytes of a model that is not on its device yet."""
        threads = min(cores := machine.cores(), _MAX_THREADS)
        if stated := os.environ.get("AOTPRESS_PROCESSES", "").strip():
            if not stated.isdecimal() or int(stated) > 8 * _MAX_PROCESSES:
                raise SetupError(
                    f"AOTPRESS_PROCESSES is {stated!r}. Write a number from 0 to 64, or unset it."
                )
            return cls(int(stated), threads)
        host = machine.free_memory() - weights * (not environment.cuda)
        limits = [_MAX_PROCESSES, cores // 2, host // _HOST_BYTES]
        if environment.cuda:
            limits.append((torch.cuda.mem_get_info()[0] - weights - _GPU_RESERVE) // _GPU_BYTES)
        return cls(int(min(limits)) if min(limits) > 1 else 0, threads)
