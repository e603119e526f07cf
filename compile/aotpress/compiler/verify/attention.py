"""The gate's part for a graph with an attention backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...core.accuracy import without_tf32
from ...environment import Environment
from ...format.graph import Check
from ...kernels.attention.calls import Attention, AttentionCalls
from ...precision.attention.base import AttentionBackend
from ..attention import attention_kinds
from .probes import Probe

_QUERIES = 200
_SHARPENING = 4


def rounding(
    backend: AttentionBackend | None, quantized: Sequence[int]
) -> Callable[[], AbstractContextManager[Any]]:
    """For an eager run in the graph's precision."""

    def replace(index: int, call: Attention) -> Attention:
        return backend.rounded(call) if backend and index in quantized else call

    return (lambda: AttentionCalls(replace)) if quantized else nullcontext


def kernel_checks(
    backend: AttentionBackend, quantized: Sequence[int], probe: Probe, environment: Environment
) -> Iterator[Check]:
    """The kernel by itself, since in a block's output the rounding of FP8 layers could hide its errors."""
    with torch.no_grad():
        kinds = attention_kinds(probe.source.module, probe.call())
    for call, indices in (each for each in kinds if each[1][0] in quantized):
        for label, each in _variations(call._replace(query=call.query[:, :, -_QUERIES:])):
            with torch.no_grad(), without_tf32():
                actual, expected = backend.attend(each, environment), backend.reference(each)
            yield kernel_check(
                f"{probe.label}, attention {indices[0] + 1} {label}", actual, expected, backend
            )


def kernel_check(probe: str, actual: Tensor, expected: Tensor, backend: AttentionBackend) -> Check:
    difference = actual - expected
    return Check(
        probe=probe,
        output="output",
        maxdiff=float(difference.abs().max()),
        error=float(difference.norm() / expected.norm().clamp(min=1e-12)),
        bound=backend.tolerance,
        reference=backend.reference_label,
    )


def sharpened(call: Attention) -> Attention:
    """Random weights give a flat softmax, whose result is little more than the mean of v."""
    return call._replace(query=call.query * _SHARPENING, value=call.value - call.value.mean(2, keepdim=True))


def _variations(call: Attention) -> Iterator[tuple[str, Attention]]:
    yield "as it is", call
    call, rest = sharpened(call), slice(call.key.shape[2] // 7, None)
    mask = None if call.attn_mask is None else call.attn_mask[..., rest]
    cut = call._replace(key=call.key[:, :, rest], value=call.value[:, :, rest], attn_mask=mask)
    yield "sharpened and cut short", cut
