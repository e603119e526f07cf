"""Words a refusal to compile: its cause, the model's line, and what an author can do."""

from __future__ import annotations

import re

from torch import nn

from ..errors import Error, summary
from ..tracing.errors import forward_line, located

_CURES = {
    r"branches on a tensor's values": "Use `torch.where`, or move that line out of this module.",
    r"unhashable type: non-nested SymInt|fills the cache|key of a cache": (
        "What varies from call to call cannot be the key of a cache. Compute the value without the cache."
    ),
    r"while it is compiled": "Make the same operations whatever `torch.compiler.is_compiling()` says.",
    r"\.numpy\(\)|data is not allocated|data pointer": (
        "Keep those values in tensors, or move that line out of the modules that are to be compiled."
    ),
    r"which a graph cannot take|refers to itself": "Pass tensors and numbers, or objects of those.",
    r"which a graph cannot return": "Return tensors, in a tuple, a dict or a dataclass.",
    r"operator that takes functions": "Use attention with a plain mask, or a custom operation.",
    r"fixes the sizes": "Keep sizes away from NumPy, `int` and `range`, or name its blocks as `targets`.",
    r"register_fake|fake impl|Meta tensors": "Give the operation a fake kernel, with `register_fake`.",
    r"it (calls|changes|enters|logs) ": "Do that outside this module.",
}
_OTHERWISE = "Write that in plain torch operations, or name `targets` that leave it out."
_HAS_LINE = re.compile(r", at \S+:\d+")
_HAS_CURE = re.compile(r"\. (Add|Ask|Call|Check|Choose|Leave|Load|Narrow|Remove|Widen)\b")


def explained(error: Exception, module: nn.Module) -> str:
    cause = summary(error) if isinstance(error, Error) else located(summary(error), error)
    if found := _HAS_CURE.search(cause):
        cause, cure = cause[: found.start()], cause[found.start() + 2 :]
    else:
        cure = next((each for pattern, each in _CURES.items() if re.search(pattern, cause)), _OTHERWISE)
    line = "" if _HAS_LINE.search(cause) else f", in the `forward` at {forward_line(module)}"
    return f"{cause.rstrip('.')}{line}. {cure}"
