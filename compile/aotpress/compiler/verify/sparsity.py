"""The gate's part for a graph whose attention can be sparse. Its other checks run at a share of one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.accuracy import in_float32, without_tf32
from ...core.modules.forward import original_forward
from ...environment import Environment
from ...format.graph import Check
from ...kernels.attention.calls import Attention, AttentionCalls
from ...kernels.attention.sparsity import Sparsity
from ...precision.attention.base import SparseBackend
from ...precision.rounding import rounded_activations
from ...serving.guard.sparsity import sparse
from ..attention import attention_kinds
from ..capture.calls import CapturedCall
from .attention import kernel_check, sharpened
from .effects import effect_check, effect_of
from .probes import Probe

_GRID, _TOKENS = (2, 19, 31), 1250
"""They end within a band, a block and a tile."""
_SHARE = 0.4


def sparse_checks(
    backend: SparseBackend,
    indices: Sequence[int],
    probe: Probe,
    environment: Environment,
    compiled: Callable[[CapturedCall], Any],
) -> Iterator[Check]:
    """The kernels by themselves against their reference, and then the graph against eager with them."""
    record = probe.record()
    module, call = record.module, record.call
    with torch.no_grad():
        kinds = [each for each in attention_kinds(module, call) if each[1][0] in indices]
    device, dtype = (query := kinds[0][0].query).device, query.dtype
    for each, (index, *_) in kinds:
        sample = sharpened(each.of_tokens(torch.arange(_TOKENS, device=device) % each.key.shape[2]))
        sparsity = Sparsity.of(_SHARE, [_GRID], True, device)
        with torch.no_grad(), without_tf32():
            expected = backend.sparse_reference(sample, environment, sparsity)
            actual = backend.attend_sparsely(sample, environment, sparsity)
        yield kernel_check(f"{probe.label}, sparse attention {index + 1}", actual, expected, backend)

    def attend(sparsity: Sparsity, index: int, each: Attention) -> Attention | Tensor:
        if index not in indices:
            return each
        narrow = each.mapped(lambda tensor: tensor.to(dtype))
        return backend.attend_sparsely(narrow, environment, sparsity).to(each.query.dtype)

    def eagerly(run: Callable[[], Any], sparsity: Sparsity) -> Any:
        with AttentionCalls(partial(attend, sparsity)):
            return run()

    def in_the_graph(sparsity: Sparsity) -> Any:
        with sparse({module: sparsity}):
            return compiled(record)

    tokens = max(each.key.shape[2] for each, _ in kinds)
    settings = [Sparsity.of(share, [(1, 1, tokens)], False, device) for share in (_SHARE, 1)]
    wanted = effect_of(partial(eagerly, partial(in_float32, module, call)), settings)
    with rounded_activations(module):
        eager = effect_of(partial(eagerly, partial(call.run, original_forward(module))), settings)
    label = f"{probe.label}, {_SHARE:.0%} of the tiles"
    yield effect_check(label, effect_of(in_the_graph, settings), eager, wanted)
