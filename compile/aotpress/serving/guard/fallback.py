"""A call that no graph serves. torchao's own FP8 layers are far slower there than dequantising is."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ...precision.schemes.fp8 import Fp8


def eager(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _Dequantizing() if any(map(Fp8.is_torchaos, module.parameters())) else nullcontext():
        return type(module).forward(module, *args, **kwargs)


class _Dequantizing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and Fp8.is_torchaos(weight := args[1]):
            args = args[0], Fp8().dequantize(vars(weight), args[0].dtype), args[2]
        return func(*args, **(kwargs or {}))
