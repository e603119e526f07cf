"""`optimize_pipeline_`: compiles a pipeline in place while a Space starts."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..building import workers
from ..building.builders import LiveBuilder
from ..building.checks.estimate import Estimate
from ..building.package import build, capture_calls
from ..building.request import AlreadyPublished, BuildOutcome
from ..building.workflow import UnpublishedError, build_and_publish
from ..compiler.capture.calls import Capture
from ..compiler.capture.targets import find_targets
from ..compiler.shapes.dynamic import accepts
from ..config import Config, validated
from ..core.modules.components import components
from ..core.modules.structure import Structure
from ..environment import detect, expected
from ..errors import BuildError, StoreError
from ..events import Log, to_logger
from ..format.manifest import Manifest, digest
from ..format.signature import axis_name
from ..lora.layers import without_lora
from ..serving.guard.candidate import Candidate
from ..serving.load.loader import remember, search
from ..serving.load.patcher import Patcher
from ..serving.report import Report
from ..sources.base import LiveWorkload
from ..store import Location, Store, open_store
from ..store.graphs import GraphCache
from .dim_specs import denoiser_dims, family_axes, spec_axes
from .publish import as_build_errors, environment_of, live_build_key
from .warm_ups import example_calls, warm_ups

Pipeline = TypeVar("Pipeline")

_LARGE_BYTES = 45e9
"""With more weights than this, ZeroGPU runs the Space on an xlarge GPU."""


def optimize_pipeline_(
    pipeline: Pipeline,
    *args: Any,
    duration: int = 1500,
    inductor_configs: Mapping[str, Any] | None = None,
    dynamic_shape_specs: Mapping[str, Any] | None = None,
    enable_float8: bool = False,
    strict_export: bool = False,
    capture_autocast_dtype: torch.dtype | None = None,
    fail_silently: bool = True,
    store: Location | None = None,
    examples: Sequence[Mapping[str, Any] | tuple[Any, ...]] = (),
    **kwargs: Any,
) -> Pipeline:
    """Compile `pipeline`'s blocks for the call `pipeline(*args, **kwargs)`, verify them, and patch it.

    Each of `examples` is one more call, given as the keywords that differ or as a tuple of all the positional
    arguments. Sizes that differ between the calls become dynamic. With `store`, a published package that fits
    is loaded instead, and a new one is published. After a failure the pipeline is as it was.
    """
    log = Log(type(pipeline).__name__, to_logger)
    if strict_export:
        log.info("strict_export changes nothing: tracing is never strict, and the gate checks its result")
    try:
        with as_build_errors(log.name):
            settings = {"inductor": dict(inductor_configs or {}), "quantize": "fp8" if enable_float8 else {}}
            calls = example_calls(pipeline, args, kwargs, examples)
            options = [settings, repr(dynamic_shape_specs), str(capture_autocast_dtype)]
            name = _name(pipeline, [*calls[0], *options, *calls[1:]])
            config = validated({"name": name, **settings}, "optimize_pipeline_")
            workload = LiveWorkload(pipeline, warm_ups(pipeline, calls, capture_autocast_dtype))
            size = "xlarge" if sum(each.nbytes for each in _weights(pipeline)) > _LARGE_BYTES else "large"
            time = Estimate.stated(size, duration).within("pro")
            _Optimizer(workload, config, dynamic_shape_specs, store, time).run(log)
    except Exception as error:
        if not fail_silently:
            raise
        remember(pipeline, Report(reasons=[log.failure(error, "the pipeline stays eager")]))
    return pipeline


@dataclass(frozen=True)
class _Optimizer:
    workload: LiveWorkload
    config: Config
    specs: Mapping[str, Any] | None
    store: Location | None
    time: Estimate

    def run(self, log: Log) -> None:
        patcher = self.search(self.store, self.config.name)  # an earlier start's package needs no GPU call
        if (is_outdated := patcher.is_outdated()) or not patcher.candidates:
            patcher = self._build(is_outdated, log)
        if not patcher.candidates:
            raise BuildError(next(iter(patcher.reasons), "The package does not fit the pipeline."))
        report = remember(self.workload.model, patcher.apply(strict=False))
        log.info(f"{len(report.patched)} modules run compiled")
        if any(map(_has_one_shape, patcher.candidates.values())):
            log.warning(
                "only one shape is compiled, so a call of any other size runs eager. Pass calls of other "
                "sizes as `examples`, or name the sizes that vary in `dynamic_shape_specs`."
            )

    def search(self, store: Location | None, name: str | None = None) -> Patcher:
        model = self.workload.model
        return Patcher(model) if store is None else search(model, store, name, wanted=self._is_wanted)

    def _is_wanted(self, manifest: Manifest) -> bool:
        return manifest.label == self.config.plan.label and not manifest.failures

    def _build(self, force: bool, log: Log) -> Patcher:
        if self.store is not None:
            try:
                return self._build_into(open_store(self.store), force, log)
            except StoreError as error:  # which is no reason to stay eager
                log.warning(f"{error} The package is not published, so the next start compiles again.")
        with tempfile.TemporaryDirectory() as scratch:
            return self._build_into(open_store(Path(scratch)), force, log)

    def _build_into(self, store: Store, force: bool, log: Log) -> Patcher:
        model, config = self.workload.model, self.config
        targets = find_targets(model, None).values()
        build_key = live_build_key(config, config.name, targets, bool(config.inductor.get("max_autotune")))
        environment = expected() if _is_for_a_gpu(model) else detect("cpu")
        patcher = Patcher(model)
        builder = _WarmUpBuilder(self.workload, config, build_key, environment, self, patcher)
        try:
            build_and_publish(build_key, environment, builder, store, force, log)
        except (UnpublishedError, BuildError) as error:
            if isinstance(error, UnpublishedError) and not patcher.candidates:  # an earlier start's build
                patcher.add_package(error.built, error.folder.joinpath)
            if not patcher.candidates:
                raise
            log.warning(str(error))  # the package is good, whatever became of its upload
        return patcher if patcher.candidates else self.search(str(store))


@dataclass(frozen=True)
class _WarmUpBuilder(LiveBuilder):
    """On ZeroGPU the warm-up can run only inside the GPU call, so the axes are chosen there."""

    optimizer: _Optimizer
    patcher: Patcher
    """It gets the package as soon as that is built."""

    def build(self, prepared: tuple[Path, GraphCache], log: Log) -> BuildOutcome:
        folder, cache = prepared
        published = self.optimizer.search(self.optimizer.store)
        task = partial(self._on_gpu, published, folder, cache)
        outcome = workers.call_in_place(task, self.optimizer.time, log)
        if isinstance(outcome, Manifest):
            self.patcher.add_package(outcome, folder.joinpath)
        return outcome

    def _on_gpu(self, published: Patcher, folder: Path, cache: GraphCache, log: Log) -> BuildOutcome:
        with denoiser_dims(model := self.workload.model) as whole:
            seen = capture_calls(self.workload, self.config, seed=1)
        if _serves(published, seen):
            return AlreadyPublished()
        calls = [record.call for record in seen.records]
        axes = spec_axes(self.optimizer.specs or {}, calls, whole, log) or family_axes(model, calls)
        config = self.config.model_copy(update={"axes": axes, "targets": tuple(find_targets(model, None))})
        return build(self.workload, config, self.build_key, environment_of(seen), folder, cache, log)


def _has_one_shape(candidates: Sequence[Candidate]) -> bool:
    signatures = [each.graph.signature for each in candidates]
    shapes = {tuple(spec.shape for spec in each.inputs.values()) for each in signatures}
    return len(shapes) == 1 and not any(each.axes for each in signatures)


def _weights(model: Any) -> list[torch.Tensor]:
    return [each for component in components(model).values() for each in component.parameters()]


def _is_for_a_gpu(model: Any) -> bool:
    """An offloaded pipeline keeps its weights on the CPU, and says where they run."""
    devices = [each.device for each in _weights(model)]
    return any(
        each.type == "cuda" for each in [*devices, getattr(model, "_execution_device", torch.device("cpu"))]
    )


def _serves(published: Patcher, seen: Capture) -> bool:
    if not seen.records or published.is_outdated():
        return False
    return all(
        any(accepts(each.graph.signature, record.call) for each in published.candidates.get(record.path, ()))
        for record in seen.records
    )


def _name(pipeline: Any, request: list[Any]) -> str:
    """The same for every start that asks for the same thing."""

    def outline(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(outline, value))
        if isinstance(value, dict):
            return {str(key): outline(item) for key, item in value.items()}
        if value is None or isinstance(value, int | float | str):
            return value
        return [type(value).__name__, str(getattr(value, "shape", None) or getattr(value, "size", None))]

    targets = find_targets(pipeline, None).values()
    structures = sorted({Structure(without_lora(target)).digest for target in targets})
    return (
        f"{axis_name(type(pipeline).__name__)[:60] or 'model'}-{digest([structures, outline(request)])[:10]}"
    )
