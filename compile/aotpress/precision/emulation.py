"""ZeroGPU's main process has no GPU. Its "cuda" tensors are empty, and a mode of `spaces` keeps their values.

torch switches that mode off inside the code of a tensor subclass, which would then read the empty ones.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_PATCHING = "spaces.zero.torch.patching"


def is_emulating() -> bool:
    patching: Any = sys.modules.get(_PATCHING)
    return bool(patching) and patching.function_mode in torch.overrides._get_current_function_mode_stack()


@contextmanager
def without_modes() -> Iterator[None]:
    """Neither torch function modes nor dispatch modes."""
    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        yield


@contextmanager
def outside_emulation() -> Iterator[None]:
    """For code that asks only for shapes and dtypes, which is far slower under the mode."""
    with without_modes() if is_emulating() else nullcontext():
        yield


def needs_plain_tensors() -> bool:
    """Whether what watches the torch functions now cannot follow a tensor subclass."""
    return torch.compiler.is_dynamo_compiling() or is_emulating()


def with_values(tensor: Tensor) -> Tensor:
    """For code that runs below the mode."""
    patching: Any = sys.modules.get(_PATCHING)
    found = (
        patching.cuda_aliases.get(tensor) if patching and type(tensor) is Tensor and tensor.is_cpu else None
    )
    return tensor if found is None else found
