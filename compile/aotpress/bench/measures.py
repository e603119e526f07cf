"""What the benchmark measures besides time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..core.calls.call import Call
from ..core.calls.outputs import split_output
from ..core.modules.components import components
from ..core.timing import milliseconds
from ..precision.schemes import is_torchaos
from ..serving.guard.candidate import Candidate
from ..serving.guard.guard import Guard, bare_guard
from ..serving.runtime import Binary, CompiledFunction


class FlopCounter(TorchDispatchMode):
    """Counts the floating-point operations of matmuls, convolutions and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self._by_address: Counter[int] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += (count := formula(*args, **(kwargs or {}), out_val=result))
            self._by_address.update(
                {each.data_ptr(): count for each in tree_leaves(args) if isinstance(each, Tensor)}
            )
        return result

    def of(self, weight: Tensor) -> int:
        """The FLOPs of the operations that took this weight."""
        return self._by_address[weight.data_ptr()]


def peak_matmul(dtype: torch.dtype, device: str) -> tuple[Callable[[], object], int]:
    """A matmul that is large enough to run at the hardware's peak rate, and its FLOPs."""
    size = 8192 if device == "cuda" else 512
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    if dtype.itemsize > 1:
        return lambda: a @ b.t(), 2 * size**3
    one = torch.ones((), device=device)
    matmul = partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return matmul, 2 * size**3


def relative_error(actual: Any, expected: Any) -> float:
    """The error in the step's first output."""
    found, wanted = (next(iter(split_output(each)[1].values())).double() for each in (actual, expected))
    return float((found - wanted).norm() / wanted.norm())


def peak_gigabytes(model: Any, run: Callable[[], object]) -> float | None:
    """The weights of a module or a pipeline, and the most that a run allocates beside them."""
    if not torch.cuda.is_initialized():
        run()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    weights = sum(each.nbytes for part in components(model).values() for each in _stored(part))
    return (torch.cuda.max_memory_allocated() - before + weights) / 1e9


def guard_microseconds(guard: Guard, call: Call) -> float:
    """All that a patched block does around its native code, which is left out here."""
    candidate = next(
        each
        for each in guard.candidates
        if not each.graph.signature.mismatch(call.constants, call.tensor_meta())
    )
    binaries: list[Any] = list(map(_Replayed, candidate.binaries))
    forward = bare_guard(guard.module, Candidate(candidate.graph, *binaries))
    args, kwargs = call.run(lambda *args, **kwargs: (args, kwargs))
    with torch.no_grad():
        forward(*args, **kwargs)
        for each in binaries:
            each.is_replaying = True
        return 1000 * milliseconds({"": lambda: forward(*args, **kwargs)}, seconds_per_turn=0.1, turns=3)[""]


class _Replayed:
    """A binary that can be told to return its last outputs again, in place of running."""

    def __init__(self, binary: Binary) -> None:
        self.environment = binary.environment
        self.is_replaying = False
        self._binary = binary
        self._outputs: list[Tensor] = []

    def function(self, device: torch.device) -> CompiledFunction:
        def run(inputs: list[Tensor]) -> list[Tensor]:
            if not self.is_replaying:
                self._outputs = self._binary.function(device)(inputs)
            return self._outputs

        return run


def _stored(module: nn.Module) -> Iterator[Tensor]:
    """Its parameters and buffers, and for one of torchao's the plain tensors inside it."""
    for weight in (*module.parameters(), *module.buffers()):
        inner = vars(weight).values() if is_torchaos(weight) else [weight]
        yield from (each for each in inner if isinstance(each, Tensor))
