"""Checks that a graph reacts to an input as eager does, where that is too slight for the bound on outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.accuracy import without_tf32
from ...core.calls.outputs import split_output
from ...format.graph import Check

_LOST_SHARE = 0.1
"""How much of an effect may be lost, beyond eager's loss and the noise of the measurement."""

Effect = Sequence[Tensor]
"""For each output, its difference between two runs."""


def effect_of(run: Callable[[Any], Any], settings: Sequence[Any]) -> Effect:
    """There are two `settings`."""
    with torch.no_grad(), without_tf32():
        outputs = zip(*(split_output(run(each))[1].values() for each in settings), strict=True)
        return [a.float() - b.float() for a, b in outputs if a.is_floating_point()]


def effect_bound(eager: Effect, wanted: Effect) -> float:
    """`wanted` is in float32."""
    lost, noise = _lost_share(eager, wanted)
    return _LOST_SHARE + lost + 4 * noise


def effect_check(probe: str, actual: Effect, eager: Effect, wanted: Effect) -> Check:
    return Check(
        probe=probe,
        output="its effect",
        maxdiff=max((float((a - b).abs().max()) for a, b in zip(actual, eager, strict=True)), default=0),
        error=_lost_share(actual, wanted)[0],
        bound=effect_bound(eager, wanted),
        reference="float32",
    )


def _lost_share(actual: Effect, wanted: Effect) -> tuple[float, float]:
    """Along `wanted`, where rounding noise averages out, and the standard error of that over the channels."""

    def by_channel(first: Effect) -> Tensor:
        products = (torch.atleast_2d(a * b).flatten(0, -2) for a, b in zip(first, wanted, strict=True))
        return torch.cat([torch.zeros(0), *(each.sum(0, dtype=torch.float64).cpu() for each in products)])

    found, whole = by_channel(actual), by_channel(wanted)
    if not whole.any():
        return 0, 0
    kept = found.sum() / whole.sum()
    return abs(1 - float(kept)), float((found - kept * whole).norm() / whole.sum())
