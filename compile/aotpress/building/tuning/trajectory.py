"""What skipping work would cost at each step of one eager sample, as errors of the denoiser's result."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler.capture.targets import targets_of
from ...config import Config
from ...core.modules.forward import forwards_replaced
from ...core.timing import kernel_timings
from ...environment import Environment
from ...format.record import Record
from ...kernels.attention.calls import Attention, AttentionCalls
from ...kernels.attention.sparsity import Sparsity
from ...precision.attention.base import SparseBackend
from ...serving.lossy.grids import grids_of
from ...serving.lossy.step_cache import step_cache
from ...serving.lossy.steps import DenoiserCall
from .survey import Survey, may_be_sparse, relative_error, watching

SHARES = (0.5, 0.25, 0.125)
_MAX_AGE = 4
"""The most cached steps in a row."""
_PROBES = 4
"""At about so many steps the shares are tried. Each stands for the steps up to the next."""


class StepErrors(Record):
    denoiser: str
    cached: tuple[float, ...] = ()
    """With the residual of one step before, of two, and so on."""
    sparse: dict[str, tuple[float, ...]] = {}  # noqa: RUF012  pydantic copies it.
    """By target, with each of `SHARES` in that one alone."""


class Trajectory(Record):
    steps: tuple[StepErrors, ...]
    attention_ms: dict[str, float]
    """By target, the time of the attention that can be sparse, while it is dense."""


def trajectory(
    model: Any,
    sample: Callable[[], object],
    config: Config,
    found: Survey,
    options: Collection[str],
    environment: Environment,
) -> Trajectory:
    backend = config.plan.backend if "sparsity" in options else None
    sparse = (
        _Sparse(backend, targets_of(model, config), found, environment)
        if isinstance(backend, SparseBackend)
        else None
    )
    steps: list[StepErrors] = []
    residuals: deque[Tensor | None] = deque(maxlen=_MAX_AGE)

    def measure(call: DenoiserCall) -> Any:
        if call.step < len(steps):
            return call.run()
        is_first = not steps or steps[-1].denoiser != call.name
        if is_first:
            residuals.clear()
        with ExitStack() as stack:
            if "cache" in options:
                cache = stack.enter_context(step_cache(call.module))
                result, residual = cache.run(call.run)
                cached = tuple(relative_error(cache.run(call.run, each)[0], result) for each in residuals)
                residuals.appendleft(residual)
            else:
                result, cached = call.run(), ()
        is_probed = is_first or not call.step % max(call.steps // _PROBES, 1)
        shares = (sparse.errors(call, result) if is_probed else steps[-1].sparse) if sparse else {}
        steps.append(StepErrors(denoiser=call.name, cached=cached, sparse=shares))
        return result

    with watching(model, measure):
        sample()
    return Trajectory(steps=tuple(steps), attention_ms=sparse.milliseconds if sparse else {})


class _Sparse:
    """Each block's attention is tried alone. One run with all of them sparse scales that to the result."""

    def __init__(
        self, backend: SparseBackend, targets: dict[str, nn.Module], found: Survey, environment: Environment
    ) -> None:
        self.milliseconds: dict[str, float] = {}
        self._backend, self._targets, self._found, self._environment = backend, targets, found, environment
        self._times: dict[torch.Size, float] = {}

    def errors(self, call: DenoiserCall, exact: Any) -> dict[str, tuple[float, ...]]:
        grids, device = grids_of(call.module, call.arguments), call.arguments["hidden_states"].device
        dense, *sparse = (Sparsity.of(each, grids, self._found.text_first, device) for each in (1, *SHARES))
        squares: dict[str, Tensor] = defaultdict(partial(torch.zeros, len(SHARES)))
        spent: dict[str, float] = defaultdict(float)

        def try_shares(path: str, each: Attention) -> Attention:
            expected = self._attend(each, dense)
            squares[path] += (
                torch.tensor([relative_error(self._attend(each, one), expected) for one in sparse]) ** 2
            )
            spent[path] += self._dense_ms(each, dense)
            return each

        self._run(call, try_shares)
        self.milliseconds |= spent
        whole = relative_error(self._run(call, lambda _, each: self._attend(each, sparse[1])), exact)
        scale = whole / max(sum(float(each[1]) for each in squares.values()) ** 0.5, 1e-12)
        return {path: tuple((scale * each.sqrt()).tolist()) for path, each in squares.items()}

    def _attend(self, call: Attention, sparsity: Sparsity) -> Tensor:
        return self._backend.attend_sparsely(call, self._environment, sparsity)

    def _dense_ms(self, call: Attention, dense: Sparsity) -> float:
        if (shape := call.key.shape) not in self._times:
            self._times[shape] = kernel_timings([partial(self._attend, call, dense)], call.key.is_cuda)[0].ms
        return self._times[shape]

    def _run(self, call: DenoiserCall, replace: Callable[[str, Attention], Attention | Tensor]) -> Any:
        def watched(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def offer(_: int, each: Attention) -> Attention | Tensor:
                return replace(path, each) if may_be_sparse(each, self._backend, self._found.pixels) else each

            @wraps(forward)
            def run(*args: Any, **kwargs: Any) -> Any:
                with AttentionCalls(offer):
                    return forward(*args, **kwargs)

            return run

        with forwards_replaced({each: watched(path, each.forward) for path, each in self._targets.items()}):
            return call.run()
