"""One contender's Space. It runs in a process of its own, which has imported `spaces` first."""

from __future__ import annotations

import multiprocessing
import pickle
import statistics
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ... import sources
from ...building.checkpoint import save
from ...compiler.capture.targets import targets_of
from ...config import Config
from ...errors import BuildError, summary
from ...events import Log, drop_library_noise, redact
from ...lora.files import prepare_lora
from ...lora.switching import set_loras
from ...precision.linear import set_weight
from ...precision.presets import split_name
from ...serving.checkpoint import from_quantized
from ...serving.load.loader import load, report
from ...sources.base import SampledWorkload
from ..contenders import CONTENDERS, Setup
from ..torchao_weights import torchao_weights

_WARM_REQUESTS = 5
_ENOUGH_SECONDS = 10


@dataclass
class SpaceResult:
    name: str
    contender: str
    hardware: str
    load_seconds: float | None = None
    """Quantising and attaching, once the pipeline is in memory."""
    checkpoint_seconds: float | None = None
    """The time of `aotpress.load` on a pipeline from a quantised checkpoint."""
    from_quantized_seconds: float | None = None
    pack_seconds: float | None = None
    packed_gb: float | None = None
    cold_seconds: float | None = None
    """A request in a new worker, from asking for the GPU to its release."""
    cold_function_seconds: float | None = None
    """Of that, the Space's own function."""
    cold_speedup: float | None = None
    warm_seconds: float | None = None
    """The function, in a worker that has served requests."""
    warm_speedup: float | None = None
    lora_seconds: float | None = None
    """The same with another LoRA each time, which is loaded in the function."""
    lora_speedup: float | None = None
    lora_switch_seconds: float | None = None
    """Of that, removing the last LoRA and loading this one."""
    lora_prepare_seconds: float | None = None
    """Converting a LoRA, once and without a GPU."""
    peak_gb: float | None = None
    """The most that the worker has allocated on the GPU in any of these requests."""
    error: str | None = None


class _Request(NamedTuple):
    seconds: float
    switch_seconds: float
    peak_bytes: int


@dataclass
class Space:
    result: SpaceResult
    config: Config
    built: str
    """The contender's folder or store."""
    device: str
    steps: int
    loras: list[Path] = field(default_factory=list)
    checkpoint: Path | None = None
    """Where a quantised checkpoint is, or else is to be written."""

    @property
    def kind(self) -> str:
        return split_name(self.result.contender)[0]

    def time_requests(self) -> None:
        import spaces

        workload, result = self._started(), self.result
        pipe = workload.model

        def generate(lora: Any) -> _Request:
            request, start = workload.request(self.steps), perf_counter()
            if lora and self.kind == "aotpress":
                set_loras(pipe, {lora: 1.0})
            elif lora:
                pipe.unload_lora_weights()
                pipe.load_lora_weights(lora.parent, weight_name=lora.name)
            switched = perf_counter()
            request()
            return _Request(perf_counter() - start, switched - start, torch.cuda.max_memory_allocated())

        if self.device == "cpu":  # a worker would look for the GPU
            spaces.zero.torch.init = spaces.zero.torch.move = lambda *_, **__: None
        on_the_gpu = spaces.GPU(duration=3600)(generate)
        packed, result.pack_seconds = _timed(spaces.zero.torch.pack)
        result.packed_gb = packed / 1e9 or None
        with ThreadPoolExecutor(1) as thread:  # as Gradio's, it is outside the emulation
            thread.submit(self._visit, pipe, on_the_gpu).result()
        if self.kind == "aotpress" and ((found := report(pipe)).reasons or not found.compiled_calls):
            raise BuildError(f"What was timed did not run compiled. {found}")

    def time_the_checkpoint(self) -> None:
        pipe, self.result.from_quantized_seconds = _timed(lambda: from_quantized(str(self.checkpoint)))
        pipe.to(self.device)
        _, self.result.checkpoint_seconds = _timed(
            lambda: load(pipe, self.built, name=self.config.name, strict=True)
        )

    def _started(self) -> SampledWorkload:
        log, config = Log(self.config.name, lambda _: None), self.config
        workload = sources.prepare(config, log).load(self.device)
        pipe = workload.model
        setup = Setup(
            workload, config, targets_of(pipe, config), {}, object, Path(self.built), log, self.built
        )
        start = perf_counter()
        for layer, weight in torchao_weights(pipe, config) if self.kind == "spaces" else ():
            set_weight(layer, weight)
        CONTENDERS[self.kind].attach(setup)
        self.result.load_seconds = perf_counter() - start
        if self.checkpoint:
            save(pipe, config, None, self.checkpoint)
        return workload

    def _visit(self, pipe: Any, generate: Callable[[Any], _Request]) -> None:
        result, warm = self.result, list[_Request]()
        cold, result.cold_seconds = _timed(lambda: generate(None))
        result.cold_function_seconds = cold.seconds
        while len(warm) < _WARM_REQUESTS and sum(each.seconds for each in warm) < _ENOUGH_SECONDS:
            warm.append(generate(None))
        result.warm_seconds = statistics.median(each.seconds for each in warm)
        loras: list[Any] = self.loras
        if loras and self.kind == "aotpress":
            prepared = [_timed(partial(prepare_lora, pipe, each)) for each in loras]
            loras = [lora for lora, _ in prepared]
            result.lora_prepare_seconds = statistics.median(seconds for _, seconds in prepared)
        with_loras = list(map(generate, loras))
        if switches := with_loras[1:]:  # the first has none to remove, and opens the graphs for LoRAs
            result.lora_seconds = statistics.median(each.seconds for each in switches)
            result.lora_switch_seconds = statistics.median(each.switch_seconds for each in switches)
        result.peak_gb = max(each.peak_bytes for each in (cold, *warm, *with_loras)) / 1e9 or None


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """On the host's clock alone, since this process has no GPU."""
    start = perf_counter()
    return function(), perf_counter() - start


def main(file: str) -> None:
    """The file has a method of a `Space`, and gets its result."""
    drop_library_noise()
    method = pickle.loads(Path(file).read_bytes())
    try:
        method()
    except Exception as error:  # noqa: BLE001  One contender's failure must not stop the others.
        traceback.print_exc()
        method.__self__.result.error = redact(summary(error))
    Path(file).write_bytes(pickle.dumps(method.__self__.result))
    for worker in multiprocessing.active_children():  # it may ignore the SIGTERM that an exit would wait on
        worker.kill()
