"""Quantises a weight in pieces whose temporaries stay in the cache, and so near the speed of memory."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from .schemes.base import Scheme

_ELEMENTS_PER_THREAD = 2**18
_MAX_ON_A_CPU = 2**22
"""In float32 that is below the size from which malloc asks the system for new pages each time."""
_ON_A_GPU = 2**25


@wrap_torch_function(lambda weight, _: (weight,))  # type: ignore[untyped-decorator]
def quantize_in_chunks(weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """It is one torch function, so that ZeroGPU's emulation handles one call and no temporaries."""
    elements = (
        min(_ELEMENTS_PER_THREAD * torch.get_num_threads(), _MAX_ON_A_CPU) if weight.is_cpu else _ON_A_GPU
    )
    count = len(weight) if weight.is_meta else elements // weight.shape[1] or 1
    with torch.inference_mode(False), torch.no_grad():
        whole: dict[str, Tensor] = {}
        for start in range(0, len(weight), count):
            for name, part in scheme.quantize(weight[start : start + count]).items():
                if name not in whole:
                    whole[name] = part.new_empty(len(weight), *part.shape[1:])
                whole[name][start : start + count] = part
    return whole
