"""One model, several contenders, taking turns."""

from __future__ import annotations

import gc
import shutil
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

from .. import sources
from ..building.state import state_of
from ..compiler.capture.calls import capture
from ..compiler.capture.targets import find_auxiliary, targets_of
from ..compiler.quantize import quantized
from ..config import Config
from ..core.modules.components import components, named_modules
from ..core.modules.forward import PATCHED
from ..core.timing import milliseconds, seconds
from ..environment import detect
from ..errors import BuildError
from ..events import Log
from ..format.manifest import Manifest, digest
from ..paths import path_matches
from ..precision.apply import Originals, swap
from ..precision.plan import PrecisionPlan
from ..precision.presets import split_name
from ..precision.schemes import names_for, scheme
from ..serving import postprocessing
from ..serving.guard.guard import guard_of
from ..serving.lossy.plan import plan_of
from ..serving.lossy.steps import HOOK
from ..sources.base import SampledWorkload
from ..sources.components import dtype_of
from ..store import Location, open_store
from . import measures
from .contenders import CONTENDERS, Setup, config_for
from .fresh import in_a_fresh_process
from .lora import RandomLora
from .request import time_requests
from .step import denoising_step
from .torchao_weights import torchao_weights

_PATCHES = (*PATCHED, "_compiled_call_impl")
"""What contenders set on a block."""
_SWITCHING = ("eager", "aotpress")
"""The contenders that take a LoRA of any name, rank and layers."""


@dataclass
class BenchmarkResult:
    name: str
    contender: str
    hardware: str
    ms: float | None = None
    speedup: float | None = None
    """Over unquantised eager."""
    relative_error: float | None = None
    peak_gb: float | None = None
    build_seconds: float | None = None
    first_call_seconds: float | None = None
    """What attaching it and its first step cost on top of a later step, in a process that has run eager."""
    limit_ms: float | None = None
    """The roofline: the step's FLOPs at the rate of a large matmul in the same run."""
    guard_us: float | None = None
    load_seconds: float | None = None
    """The time of `aotpress.load`, in a fresh process."""
    first_step_seconds: float | None = None
    """The whole first step of a fresh process, for eager and aotpress."""
    error: str | None = None
    switch_ms: float | None = None
    """With a LoRA, for eager and aotpress: what the first step after a switch costs on top of a later one."""
    request_seconds: float | None = None
    """The time of a whole call of the pipeline."""
    request_speedup: float | None = None
    request_parts: dict[str, float] | None = None
    """The seconds of that in each component."""
    request_peak_gb: float | None = None
    precision: str | None = None
    """The label of its plan, or else its dtype."""


@dataclass
class _ContenderState:
    """The weights and the patches that one contender runs with."""

    result: BenchmarkResult
    weights: Originals = field(default_factory=dict)
    patches: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)
    scalings: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """The scales of the LoRA layers. Hot-swapping makes them tensors."""
    components: dict[str, nn.Module] = field(default_factory=dict)
    loop_hook: object = None
    """That of a tuned plan."""


def bench(
    config: Config,
    names: Sequence[str],
    source: Location | None,
    keep: Path | None,
    log: Log,
    lora_rank: int | None = None,
    steps: int | None = None,
) -> list[BenchmarkResult]:
    """aotpress uses its package in `source`, if that has it. Builds are kept in `keep`, and used again.

    With `lora_rank`, each contender runs with the same unfused LoRA.
    With `steps`, a whole request is timed too.
    """
    torch.compiler.reset()  # or an earlier config's graphs would serve this one's torch.compile
    prepared = sources.prepare(_for_requests(config, names) if steps else config, log)
    with log.stage(f"load {config.weights} weights"):
        workload = prepared.load(detect().device)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(workload, config, source, keep or Path(scratch), log, lora_rank, steps)
        results = [benchmark.add(name) for name in dict.fromkeys(["eager", *names])]
        with log.stage("time the contenders"):
            benchmark.run()
        if steps:
            with log.stage("time whole requests"):
                benchmark.run_requests()
        starts = benchmark.starts
        del benchmark, workload  # the fresh processes need the GPU's memory
        gc.collect()
        torch.cuda.empty_cache()
        with log.stage("time the first steps of fresh processes"):
            for result in (each for each in results if each.contender in starts):
                result.load_seconds, result.first_step_seconds = in_a_fresh_process(*starts[result.contender])
    return results


def _for_requests(config: Config, names: Sequence[str]) -> Config:
    """With the auxiliary modules of all contenders, or the examples would stop before the VAE."""
    auxiliary = (path for name in names for path in config_for(name, config).auxiliary)
    return config.at_full_size().model_copy(update={"auxiliary": tuple(dict.fromkeys(auxiliary))})


class Benchmark:
    def __init__(
        self,
        workload: SampledWorkload,
        config: Config,
        source: Location | None,
        folder: Path,
        log: Log,
        lora_rank: int | None = None,
        steps: int | None = None,
    ) -> None:
        self._workload = workload
        self._config = config
        self._store = open_store(source)
        self._folder = folder
        self._log = log
        self._targets = targets_of(workload.model, config)
        self._denoiser, self._call = denoising_step(workload, config)
        self._request = partial(workload.request, steps) if steps else None
        self._components = components(workload.model) if steps else {}
        self._lora_rank = lora_rank
        self._lora = (
            RandomLora(self._denoiser, self._targets.values(), self.step, lora_rank) if lora_rank else None
        )
        self._scalings = self._lora.scalings() if self._lora else {}
        self._expected = self.step()
        self._states: dict[str, _ContenderState] = {}
        self._originals: Originals = {}
        self._quantized: dict[tuple[str, bool], Originals] = {}
        self.folders: dict[str, Path] = {}
        """What each contender has built."""
        self.starts: dict[str, tuple[Config, Location | None]] = {}
        """For the contenders that are also timed in a fresh process, the config and the store."""
        self.switch("")

    def step(self) -> object:
        """With a tuned plan, as the first step of a request."""
        model = self._workload.model
        with model.progress_bar(total=plan.schedule.steps) if (plan := plan_of(model)) else nullcontext():
            return self._call()

    def add(self, name: str) -> BenchmarkResult:
        """Build one contender. If that fails, its result says why."""
        state = _ContenderState(BenchmarkResult(self._config.name, name, detect().hardware))
        try:
            with self._log.stage(f"prepare {name}"):
                self._prepare(name, state)
            self._states[name] = state
        except Exception as error:  # noqa: BLE001  A peer that cannot do this model does not stop the rest.
            state.result.error = self._log.failure(error, name)
        self.switch("")
        return state.result

    def switch(self, name: str) -> None:
        """Put a contender's weights and patches on the model. Any other name restores it."""
        state = self._states.get(name)
        swap(self._originals | (state.weights if state else {}))
        self._put(self._components | (state.components if state else {}))
        model = self._workload.model
        (postprocessing.install if name.startswith("aotpress") else postprocessing.remove)(model)
        vars(model).pop(HOOK, None)
        vars(model).update({HOOK: state.loop_hook} if state and state.loop_hook else {})
        for layer, scaling in self._scalings.items():
            layer.scaling = state.scalings[layer] if state else dict(scaling)
        for module in self._targets.values():
            for patch in _PATCHES:
                vars(module).pop(patch, None)
            vars(module).update(state.patches[module] if state else {})

    def run(self) -> None:
        self.switch("")
        with measures.FlopCounter() as counter:
            self.step()
        dtypes = {name: _matmul_dtypes(state.weights) for name, state in self._states.items()}
        used = dict.fromkeys(
            [self._config.dtype, *(each for some in dtypes.values() for each in some.values())]
        )
        peaks = {name: measures.peak_matmul(getattr(torch, name), detect().device) for name in used}
        runs = dict.fromkeys(self._states, self.step) | {name: run for name, (run, _) in peaks.items()}
        ms = milliseconds(runs, seconds_per_turn=0.5, turns=5, switch=self.switch)

        ms_per_flop = {name: ms[name] / count for name, (_, count) in peaks.items()}
        for name, state in self._states.items():
            self.switch(name)
            result = state.result
            result.ms, result.speedup = ms[name], ms["eager"] / ms[name]
            self._log.info(f"{name}: a step takes {result.ms:.1f} ms, which is {result.speedup:.2f}x")
            result.first_call_seconds = max((result.first_call_seconds or 0) - ms[name] / 1000, 0)
            result.relative_error = measures.relative_error(self.step(), self._expected)
            result.peak_gb = measures.peak_gigabytes(self._denoiser, self.step)
            flops: Counter[str] = Counter()
            for layer, dtype in dtypes[name].items():
                flops[dtype] += counter.of(self._originals[layer])
            flops[self._config.dtype] += counter.total - flops.total()
            result.limit_ms = sum(count * ms_per_flop[dtype] for dtype, count in flops.items())
            result.guard_us = self._guard_microseconds()
        if self._lora:  # last, since the peers were built for the first LoRA
            self._time_switches(self._lora)
        self.switch("")

    def run_requests(self) -> None:
        assert self._request
        timed = time_requests(self._workload.model, self._request, list(self._states), self.switch)
        for name, request in timed.items():
            result = self._states[name].result
            result.request_seconds, result.request_parts, result.request_peak_gb = request
            result.request_speedup = timed["eager"].seconds / request.seconds
        self.switch("")

    def _put(self, parts: dict[str, nn.Module]) -> None:
        for name in filter(None, parts):
            vars(self._workload.model)[name] = parts[name]

    def _time_switches(self, lora: RandomLora) -> None:
        """Loading a LoRA costs every contender the same, so only the step after it is timed."""
        extra = {name: list[float]() for name in self._states if split_name(name)[0] in _SWITCHING}
        for _ in range(3):
            self.switch("")
            lora.switch()
            for name, found in extra.items():
                self.switch(name)
                found.append(seconds(self.step) - seconds(self.step))
        for name, found in extra.items():
            self._states[name].result.switch_ms = 1000 * statistics.median(found)

    def _prepare(self, name: str, state: _ContenderState) -> None:
        contender, config = CONTENDERS[split_name(name)[0]], config_for(name, self._config)
        is_ours = name.startswith("aotpress")
        published = self._published(config) if is_ours else None
        source, config = str(self._store) if published else None, config.fitted_to(detect())
        plan = config.plan if is_ours else PrecisionPlan(quantization=config.quantize)
        if is_ours and config.tuning.enabled:
            if not published:
                raise BuildError(
                    f"{self._store} has no current {config.name}. Run `aotpress build` for it first."
                )
            # Its rules are spelt out for each kind of target, so some of them may name no module.
            rules = {path: each for path, each in published.quantization.items() if self._has(path)}
            config, plan = config.with_plan(published.model_copy(update={"quantization": rules})), published
        config.plan.require_support(detect())
        state.result.precision = plan.label or self._config.dtype
        if self._request:
            state.components = self._own_components(config)
            self._put(state.components)
        else:
            config = config.model_copy(update={"auxiliary": ()})
        state.weights = self._weights(config, is_peer=name.startswith(("spaces", "torch.compile")))
        # The count of blocks changes no graph, so a cut-down model's builds serve the whole one.
        build_key = config.model_copy(update={"random": {}}).build_key()
        key = digest([build_key.model_dump(), detect().variant])[:8]
        suffix = f"-lora{self._lora_rank}" if self._lora and not is_ours else ""
        folder = self._folder / f"{self._config.name}-{name}-{key}{suffix}"
        setup = Setup(
            self._workload,
            config,
            self._targets,
            find_auxiliary(self._workload.model, config) if state.components else {},
            self.step,
            folder / "built",
            self._log,
            source,
            self._lora_rank,
        )

        with temporary_cache_dir(str(folder / "cache")):  # cold, for each of them
            if not (clock := folder / "seconds").exists():
                shutil.rmtree(setup.folder, ignore_errors=True)
                setup.folder.mkdir(parents=True)
                swap({} if is_ours else state.weights)  # aotpress quantises for itself
                built = seconds(lambda: contender.build(setup))
            swap(state.weights)
            first = seconds(lambda: contender.attach(setup)) + seconds(self.step)
            if self._request:
                contender.warm_up(setup, self._request())
        if not clock.exists():
            clock.write_text(str(first if name.startswith("torch.compile") else built))
        state.result.first_call_seconds, self.folders[name] = first, setup.folder
        if (is_ours or name == "eager") and not (self._lora or self._request):
            self.starts[name] = config, (source or setup.folder) if is_ours else None
        state.result.build_seconds = (
            None if published or name.startswith(("eager", "fallback")) else float(clock.read_text())
        )
        state.loop_hook = vars(self._workload.model).get(HOOK)
        state.scalings = self._lora.scalings() if self._lora else {}
        for module in self._targets.values():
            state.patches[module] = {key: value for key, value in vars(module).items() if key in _PATCHES}

    def _published(self, config: Config) -> Manifest | None:
        found = state_of(config.build_key(), self._store.listing(), detect())
        return found.manifest if found.status == "published" else None

    def _has(self, pattern: str) -> bool:
        return any(path_matches(pattern, path) for path in named_modules(self._workload.model))

    def _own_components(self, config: Config) -> dict[str, nn.Module]:
        """Copies of those that have auxiliary modules, in the contender's dtype."""
        names = {path.partition(".")[0] for path in find_auxiliary(self._workload.model, config)}
        names &= self._components.keys() - {path.partition(".")[0] for path in self._targets}
        return {
            name: nn.Module.to(deepcopy(self._components[name]), dtype_of(name, config)) for name in names
        }

    def _weights(self, config: Config, is_peer: bool) -> Originals:
        """Contenders of one precision share them, apart from those in their own components."""
        model, shared = (
            self._workload.model,
            self._quantized.setdefault((digest(config.quantize), is_peer), {}),
        )
        before = swap(shared)
        if is_peer:
            shared |= torchao_weights(model, config)
        else:
            with quantized(model, config, restore=True) as found:
                shared |= {layer: layer.weight for layer in found.originals}
        swap(before)
        self._originals |= {layer: layer.weight for layer in shared}
        return dict(shared)

    def _guard_microseconds(self) -> float | None:
        path, module = next(iter(self._targets.items()))
        if not ((guard := guard_of(module)) and guard.candidates):
            return None
        return measures.guard_microseconds(
            guard, capture({path: module}, [self.step]).records[0].restored().call
        )


def _matmul_dtypes(weights: Originals) -> dict[nn.Linear, str]:
    """For the layers whose scheme computes in another dtype than the model's."""
    schemes = ((layer, scheme(name)) for layer, weight in weights.items() for name in names_for([weight]))
    return {layer: each.matmul_dtype for layer, each in schemes if each.matmul_dtype}
