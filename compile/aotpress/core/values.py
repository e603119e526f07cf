"""The values that Python code can tell apart by nothing but their content."""

from __future__ import annotations

from types import EllipsisType, NotImplementedType
from typing import Any

import torch


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT: Any = _Absent()
NUMBERS = (int, float)
LITERALS = frozenset(
    (
        *(type(None), bool, *NUMBERS, complex, str, bytes, range, slice),
        *(EllipsisType, NotImplementedType, _Absent, torch.dtype, torch.layout, torch.memory_format),
        torch._C.device,  # ZeroGPU replaces `torch.device`
    )
)


def is_same(a: Any, b: Any) -> bool:
    """NaN is the same as NaN, and 0.0 is not the same as -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return repr(a) == repr(b) if type(a) is float else type(a) in LITERALS and a == b
