"""The gate's probes for a graph's LoRA form. They use peft's own layers, on a copy of the module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...core.accuracy import in_float32
from ...core.modules.forward import original_forward
from ...format.graph import Check
from ...lora.layers import copied
from ...lora.random import add_random_loras
from ...precision.linear import LINEARS
from ...precision.rounding import rounded_activations
from ..capture.calls import CapturedCall
from .effects import effect_bound, effect_check, effect_of
from .probes import Probe

_STRONG = 0.2
_WEAK = (0.003, 0.03)
"""The norm of a LoRA over that of its weight. Rounding a merged FP8 weight keeps a tenth of the first."""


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
        wanted = effect_of(lambda each: in_float32(each.module, each.call), twins)
        with rounded_activations(record.module):
            eager = effect_of(lambda each: each.call.run(original_forward(each.module)), twins)
        if effect_bound(eager, wanted) < 0.5:
            break
    label = f"{probe.label}, a LoRA of {strength:.1%} of the weights"
    return effect_check(label, effect_of(compiled, twins), eager, wanted)


def _with_lora(record: CapturedCall, everywhere: int, alternate: int, strength: float) -> CapturedCall:
    """Two adapters of these ranks: one on each linear layer, and one on every other. A rank of 0 is none."""
    twin = copied(record.module)
    names = [name for name, each in twin.named_modules() if name and type(each) in LINEARS]
    add_random_loras(
        twin, {"everywhere": (everywhere, names), "alternate": (alternate, names[::2])}, strength
    )
    return replace(record, module=twin, outputs={})
