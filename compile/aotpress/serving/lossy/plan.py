"""A tuned plan on one pipeline. Each request skips what its schedule says, while it is as it was tuned."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...core.modules.components import components
from ...environment import on_zerogpu
from ...errors import GuardError
from ...format.manifest import Package
from ...kernels.attention.sparsity import Sparsity
from ...precision.schedule import Schedule, TunedOn
from ..guard.sparsity import sparse
from ..report import Report
from .grids import grids_of, pixel_count
from .identity import tensor_arguments, weights_digest
from .step_cache import StepCache, step_cache
from .steps import HOOK, Around, DenoiserCall, LoopHook

_OTHER_WEIGHTS = "it was tuned on other weights or LoRAs"
_TUNE_IT = "Build it for this model, with `--force`."

_locks: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()
"""One request at a time may put hooks on a denoiser."""


class TunedPlan:
    def __init__(self, model: Any, package: Package, report: Report) -> None:
        """Before the package has quantised the model."""
        self.schedule, tuned_on = package.lossy, package.lossy.tuned_on
        assert tuned_on
        self._model, self._name, self._tuned_on, self._report = model, package.name, tuned_on, report
        self._weights = set(tuned_on.weights)
        self._patched = set[str]()
        self.refusal: str | None = None
        """Why it has last skipped less than its schedule says."""
        self._misfit = self.misfit()

    def install(self) -> None:
        """After it has."""
        self._patched = {
            path for path in self._report.patched if path.partition(".")[0] in self._tuned_on.denoisers
        }
        if self._misfit:
            self.turn_down(self._misfit)
        else:  # a CPU may round otherwise than the build's GPU
            self._weights.add(weights_digest(self._model, self._tuned_on.denoisers))
        if self.schedule.options and hasattr(self._model, HOOK):
            LoopHook(self._model, self._tuned_on.denoisers, self).install()

    def misfit(self) -> GuardError | None:
        model, tuned_on = self._model, self._tuned_on
        if (found := type(model).__name__) != tuned_on.pipeline:
            cure = "Pass `load` the whole pipeline." if isinstance(model, nn.Module) else _TUNE_IT
            return GuardError(f"it was tuned on a {tuned_on.pipeline}, and this is a {found}", cure)
        if (found := type(getattr(model, "scheduler", None)).__name__) != tuned_on.scheduler:
            return GuardError(f"it was tuned with {tuned_on.scheduler}, and this has {found}", _TUNE_IT)
        if not self._patched.issubset(self._report.patched):
            return GuardError("its graphs have been unloaded", "Load it again.")
        is_known = weights_digest(model, tuned_on.denoisers) in self._weights
        return None if is_known else GuardError(_OTHER_WEIGHTS, _TUNE_IT)

    @property
    def expected(self) -> Schedule:
        """What the next request will skip. ZeroGPU's main process has no weights once they are packed."""
        return Schedule() if (self._misfit if on_zerogpu() else self.misfit()) else self.schedule

    def turn_down(
        self, error: GuardError, what: str = "work, and its bound on quality does not hold"
    ) -> None:
        self.refusal = f"{self._name} skips no {what}: {error}"
        self._report.turn_down(self.refusal)

    @contextmanager
    def __call__(self) -> Iterator[Around | None]:
        with ExitStack() as stack:
            if error := self.misfit() or self._take_denoisers(stack):
                self.turn_down(error)
            yield None if error else _Request(self, self._tuned_on, self._caches(stack))

    def _take_denoisers(self, stack: ExitStack) -> GuardError | None:
        for name in self._tuned_on.denoisers:
            lock = _locks.setdefault(components(self._model)[name], threading.Lock())
            if not lock.acquire(blocking=False):
                return GuardError("another thread's request is using its denoiser.")
            stack.callback(lock.release)
        return None

    def _caches(self, stack: ExitStack) -> dict[str, StepCache]:
        names, parts = self._tuned_on.denoisers if self.schedule.cached else (), components(self._model)
        try:
            return {name: stack.enter_context(step_cache(parts[name])) for name in names}
        except GuardError as error:
            self.turn_down(error, "steps")
            return {}


class _Request:
    def __init__(self, plan: TunedPlan, tuned_on: TunedOn, caches: dict[str, StepCache]) -> None:
        self._plan, self._schedule, self._tuned_on, self._caches = plan, plan.schedule, tuned_on, caches
        self._residuals: dict[Hashable, tuple[Hashable, Tensor | None]] = {}
        self._orders: dict[Hashable, tuple[Sparsity, int]] = {}
        self._shares: dict[Hashable, Tensor] = {}

    def __call__(self, call: DenoiserCall) -> Any:
        if others := set(tensor_arguments(call.arguments)).difference(self._tuned_on.arguments):
            self._plan.turn_down(GuardError(f"it was tuned without `{min(others)}`", _TUNE_IT))
            return call.run()
        if self._caches and call.steps < self._schedule.steps:
            self._plan.turn_down(GuardError(f"it was tuned for {self._schedule.steps} or more."), "steps")
        shapes = tuple(each.shape for each in call.arguments.values() if isinstance(each, Tensor))
        # A residual is for the same call of the next step. Guidance may start or end on the way.
        made_for, residual = self._residuals.pop((call.name, call.turn), (None, None))
        residual = residual if made_for == (call.step, shapes) else None
        with sparse(self._sparsities(call, shapes) if residual is None else {}):
            if not self._caches:
                return call.run()
            result, residual = self._caches[call.name].run(call.run, residual)
        if self._schedule.is_cached(call.step + 1, call.steps):
            self._residuals[call.name, call.turn] = (call.step + 1, shapes), residual
        return result

    def _sparsities(self, call: DenoiserCall, shapes: Hashable) -> dict[nn.Module, Sparsity]:
        schedule = self._schedule
        if not (paths := [path for path in schedule.shares if path.partition(".")[0] == call.name]):
            return {}
        if shapes not in self._orders:
            grids, device = grids_of(call.module, call.arguments), call.arguments["hidden_states"].device
            self._orders[shapes] = Sparsity.of(1, grids, schedule.text_first, device), pixel_count(grids) or 1
        order, pixels = self._orders[shapes]
        shares = tuple(schedule.share(path, call.step, call.steps, pixels) for path in paths)
        if shares not in self._shares:  # each row is aligned as a graph's input has to be
            self._shares[shares] = torch.tensor(
                [[each] * 4 for each in shares], dtype=torch.float32, device=order.share.device
            )
        rows = self._shares[shares][:, :1]
        modules = (call.module.get_submodule(path.partition(".")[2]) for path in paths)
        return {module: order._replace(share=row) for module, row in zip(modules, rows, strict=True)}


def plan_of(model: Any) -> TunedPlan | None:
    hook = getattr(model, "__dict__", {}).get(HOOK)
    return hook.on_request if isinstance(hook, LoopHook) and isinstance(hook.on_request, TunedPlan) else None


def remove(model: Any) -> None:
    if plan_of(model):
        vars(model)[HOOK].remove()
