"""Which lossy options a model can take, and what 8 bits cost in each block. A short eager run tells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler.capture.calls import StopExample
from ...compiler.capture.targets import denoisers, targets_of
from ...compiler.quantize import quantization_rules
from ...config import Config
from ...core.calls.outputs import split_output
from ...core.modules.components import named_modules
from ...core.modules.forward import forwards_replaced
from ...errors import GuardError, summary
from ...format.record import Record
from ...kernels.attention.calls import Attention, AttentionCalls
from ...precision.apply import quantized_for_a_while
from ...precision.attention.base import SparseBackend
from ...precision.rounding import rounded_activations
from ...serving.lossy.grids import grids_of, pixel_count
from ...serving.lossy.identity import tensor_arguments
from ...serving.lossy.step_cache import step_cache
from ...serving.lossy.steps import HOOK, Around, DenoiserCall, LoopHook
from ...sources.base import Workload
from ..checks.tuning import require_blocks

_ROUNDING = 0.05
"""How far a step may be from itself when it reuses its own residual."""
_NO_LOOP = "its pipeline does not report its steps to a progress bar"


class Survey(Record):
    layer_errors: dict[str, float]
    """By target, the squared relative error of its results with its layers quantised."""
    attention_error: float
    """The same with attention in 8 bits, summed over the targets."""
    arguments: tuple[str, ...]
    pixels: int
    text_first: bool
    without: dict[str, str]
    """By option, why the model cannot take it."""


def survey(workload: Workload, config: Config) -> Survey:
    model, example = workload.model, workload.examples(1)[0]
    loop = _Loop(model, config)
    with watching(model, loop), torch.no_grad():
        example()
    blocks = _Blocks(model, config)
    if any(config.plan.loss) and not config.tuning.is_fixed:
        forwards = {each: blocks.measuring(path, each) for path, each in targets_of(model, config).items()}
        with forwards_replaced(forwards), torch.no_grad():
            example()
    return Survey(
        layer_errors=blocks.layer_errors,
        attention_error=blocks.attention_error,
        arguments=tuple(sorted(loop.arguments)),
        pixels=loop.pixels,
        text_first=loop.text_first,
        without=loop.without if loop.seen else dict.fromkeys(("sparsity", "cache"), _NO_LOOP),
    )


@contextmanager
def watching(model: Any, around: Around) -> Iterator[None]:
    """Passes it the calls of the denoisers, if the model is a pipeline."""
    hook = (
        LoopHook(model, denoisers(model), partial(nullcontext, around)).install()
        if hasattr(model, HOOK)
        else None
    )
    try:
        yield
    finally:
        if hook:
            hook.remove()


def relative_error(actual: Any, expected: Any) -> float:
    """Of the output that has the largest."""
    pairs = zip(*(split_output(each)[1].values() for each in (actual, expected)), strict=True)
    floats = ((a.float(), b.float()) for a, b in pairs if b.is_floating_point())
    errors = (torch.nan_to_num((a - b).norm() / b.norm().clamp(min=1e-12), 1, 1) for a, b in floats)
    return max(map(float, errors), default=0)


def may_be_sparse(call: Attention, backend: SparseBackend, pixels: int) -> bool:
    return backend.supports(call) and call.is_square() and call.key.shape[2] >= pixels


class _Blocks:
    def __init__(self, model: Any, config: Config) -> None:
        self.layer_errors: dict[str, float] = defaultdict(float)
        self.attention_error = 0.0
        self._rules = quantization_rules(config, named_modules(model), targets_of(model, config))
        self._backend = config.plan.backend

    def measuring(self, path: str, module: nn.Module) -> Callable[..., Any]:
        @wraps(forward := module.forward)
        def measure(*args: Any, **kwargs: Any) -> Any:
            exact = forward(*args, **kwargs)
            with quantized_for_a_while({path: module}, self._rules) as layers, rounded_activations(module):
                if layers:
                    self.layer_errors[path] += relative_error(forward(*args, **kwargs), exact) ** 2
            if backend := self._backend:
                with AttentionCalls(
                    lambda _, call: backend.rounded(call) if backend.supports(call) else call
                ):
                    self.attention_error += relative_error(forward(*args, **kwargs), exact) ** 2
            return exact

        return measure


class _Loop:
    """Tries the options that the config allows on the first call of each denoiser."""

    def __init__(self, model: Any, config: Config) -> None:
        self.seen, self.arguments = set[str](), set[str]()
        self.without: dict[str, str] = {}
        self.pixels, self.text_first = 0, False
        self._config, self._targets = config, targets_of(model, config)

    def __call__(self, call: DenoiserCall) -> Any:
        result = call.run()
        self.arguments.update(tensor_arguments(call.arguments))
        if call.name not in self.seen:
            self.seen.add(call.name)
            attempts: dict[str, Callable[[DenoiserCall], None]] = {
                "cache": partial(self._try_cache, result),
                "sparsity": self._try_sparsity,
            }
            for option in filter(self._config.tuning.allows, attempts):
                try:
                    attempts[option](call)
                except GuardError as error:
                    self.without[option] = error.cause
        return result

    def _try_cache(self, expected: Any, call: DenoiserCall) -> None:
        require_blocks(call.name, self._targets)
        with step_cache(call.module) as cache:
            try:
                _, residual = cache.run(call.run)
                error = relative_error(cache.run(call.run, residual)[0], expected)
            except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as failure:
                raise GuardError(f"diffusers' hooks fail on it ({summary(failure)})") from None
        if residual is None or error > _ROUNDING:
            raise GuardError("its denoiser does more than to pass one stream through its blocks")

    def _try_sparsity(self, call: DenoiserCall) -> None:
        """The keys that change with the latents are those of the picture."""
        if not isinstance(backend := self._config.plan.backend, SparseBackend):
            raise GuardError("it has no 8-bit attention here")
        if not (pixels := pixel_count(grids_of(call.module, call.arguments))):
            raise GuardError("the arguments of its denoiser do not say where its tokens lie")
        keys, latents = list[Tensor](), call.arguments["hidden_states"]

        def note(_: int, each: Attention) -> Attention:
            if not may_be_sparse(each, backend, pixels):
                return each
            keys.append(each.key)
            raise StopExample

        for changed in (latents, latents.roll(1, -1) + 1):
            with AttentionCalls(note), suppress(StopExample):
                call.run(hidden_states=changed)
        if not keys:
            raise GuardError("the kernel does not take its self-attention")
        differs = (keys[0] != keys[1]).any(3).any(1).any(0)
        self.pixels, self.text_first = pixels, not differs[0]
        if differs.sum() != pixels or not (differs[-pixels:] if self.text_first else differs[:pixels]).all():
            raise GuardError("its attention does not have the picture's tokens at one end")
