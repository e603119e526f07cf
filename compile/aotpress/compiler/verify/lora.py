"""The gate's probes for a graph's LoRA form. They use peft's own layers, on a copy of the module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.accuracy import in_float32, without_tf32
from ...core.calls.outputs import split_output
from ...core.modules.forward import original_forward
from ...format.graph import Check
from ...lora.layers import copied
from ...lora.random import add_random_loras
from ...precision.linear import LINEARS
from ...precision.rounding import rounded_activations
from ..capture.calls import CapturedCall
from .probes import Probe

_STRONG = 0.2
_WEAK = (0.003, 0.03)
"""The norm of a LoRA over that of its weight. Rounding a merged FP8 weight keeps a tenth of the first."""
_LOST_SHARE = 0.1
"""How much of a weak LoRA's effect may be lost, beyond eager's loss and the noise of the measurement."""


def lora_probes(probes: Sequence[Probe]) -> Iterator[Probe]:
    """On the first probe and on the smallest and the largest, with ranks that differ by layer."""
    smallest, *_, largest = sorted([*probes, probes[0]], key=lambda each: each.size)
    for probe, ranks in ((probes[0], (32, 4)), (smallest, (0, 264)), (largest, (8, 0))):
        label = f"{probe.label}, LoRAs of rank {ranks[0]} and {ranks[1]}"
        yield replace(
            probe, label=label, source=_with_lora(probe.source, *ranks, _STRONG), alter_weights=False
        )


def weak_lora_check(probe: Probe, compiled: Callable[[CapturedCall], Any]) -> Check:
    """How much of a LoRA's own effect is missing. A weak one would be within the bound on the output."""
    record = probe.record()
    for strength in _WEAK:
        twins = [_with_lora(record, 16, 0, sign * strength) for sign in (1, -1)]

        def effect(run: Callable[[CapturedCall], Any], twins: Sequence[CapturedCall] = twins) -> list[Tensor]:
            with torch.no_grad(), without_tf32():
                outputs = zip(*(split_output(run(each))[1].values() for each in twins), strict=True)
                return [a.float() - b.float() for a, b in outputs if a.is_floating_point()]

        wanted = effect(lambda each: in_float32(each.module, each.call))
        with rounded_activations(record.module):
            eager = effect(lambda each: each.call.run(original_forward(each.module)))
        lost, noise = _lost_share(eager, wanted)
        if (bound := _LOST_SHARE + lost + 4 * noise) < 0.5:
            break
    actual = effect(compiled)
    return Check(
        probe=f"{probe.label}, a LoRA of {strength:.1%} of the weights",
        output="its effect",
        maxdiff=max((float((a - b).abs().max()) for a, b in zip(actual, eager, strict=True)), default=0),
        error=_lost_share(actual, wanted)[0],
        bound=bound,
        reference="float32",
    )


def _lost_share(actual: Sequence[Tensor], wanted: Sequence[Tensor]) -> tuple[float, float]:
    """Along `wanted`, where rounding noise averages out, and the standard error of that over the channels."""

    def by_channel(first: Sequence[Tensor]) -> Tensor:
        products = (torch.atleast_2d(a * b).flatten(0, -2) for a, b in zip(first, wanted, strict=True))
        return torch.cat([torch.zeros(0), *(each.sum(0, dtype=torch.float64).cpu() for each in products)])

    found, whole = by_channel(actual), by_channel(wanted)
    if not whole.any():
        return 0, 0
    kept = found.sum() / whole.sum()
    return abs(1 - float(kept)), float((found - kept * whole).norm() / whole.sum())


def _with_lora(record: CapturedCall, everywhere: int, alternate: int, strength: float) -> CapturedCall:
    """Two adapters of these ranks: one on each linear layer, and one on every other. A rank of 0 is none."""
    twin = copied(record.module)
    names = [name for name, each in twin.named_modules() if name and type(each) in LINEARS]
    add_random_loras(
        twin, {"everywhere": (everywhere, names), "alternate": (alternate, names[::2])}, strength
    )
    return replace(record, module=twin, outputs={})
