"""`optimize_pipeline_`: compiles a pipeline in place while a Space starts."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import doctor, workers
from .build import build, survey
from .compiler.capture import Capture
from .compiler.graphs import admits
from .compiler.specs import family_axes, spec_axes
from .compiler.targets import find_targets
from .config import Config, validated
from .errors import BuildError, StoreError
from .events import Log, to_logger
from .live import as_build_errors, describe
from .manifest import Manifest, digest
from .serving.loader import search
from .serving.patcher import Patcher
from .serving.structure import Structure
from .signature import axis_name
from .store import Location, open_store
from .subjects.base import LiveModel
from .workflow import seal

Pipeline = TypeVar("Pipeline")

_WARM_UP_STEPS = 2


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
    **kwargs: Any,
) -> Pipeline:
    """Compile `pipeline`'s blocks for the call `pipeline(*args, **kwargs)`, verify them, and patch it.

    With `store`, a published package that fits is loaded instead, and a new one is published. After a
    failure the pipeline is as it was.
    """
    log = Log(type(pipeline).__name__, to_logger)
    if strict_export:
        log.info("strict_export changes nothing: tracing is never strict, and the gate checks its result")
    try:
        with as_build_errors(log.name):
            settings = {"inductor": dict(inductor_configs or {}), "quantize": "fp8" if enable_float8 else {}}
            name = _name(
                pipeline, [args, kwargs, settings, repr(dynamic_shape_specs), str(capture_autocast_dtype)]
            )
            config = validated({"name": name, **settings}, "optimize_pipeline_")
            subject = LiveModel(pipeline, _warm_ups(pipeline, args, kwargs, capture_autocast_dtype))
            _Job(subject, config, dynamic_shape_specs, store).run(duration, log)
    except Exception as error:
        if not fail_silently:
            raise
        log.failure(error, "the pipeline stays eager")
    return pipeline


@dataclass(frozen=True)
class _Job:
    subject: LiveModel
    config: Config
    specs: Mapping[str, Any] | None
    store: Location | None

    def run(self, duration: int, log: Log) -> None:
        patcher = self._published(self.config.name)  # an earlier start's package needs no GPU call
        if not patcher.candidates:
            patcher = self._published(None)
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                if built := workers.call_once(partial(self._build, patcher, folder), duration, log):
                    patcher = Patcher(self.subject.model)
                    patcher.offer(built, folder.joinpath)
                    self._publish(built, folder, log)
        if not patcher.candidates:
            raise BuildError(patcher.reasons[0])
        log.info(f"{len(patcher.apply(strict=False).patched)} modules run compiled")

    def _published(self, name: str | None) -> Patcher:
        def wanted(manifest: Manifest) -> bool:
            return (
                set(manifest.quantization.values()) - {"none"} == set(self.config.quantize.values())
                and not manifest.failures
            )

        model = self.subject.model
        return Patcher(model) if self.store is None else search(model, self.store, name, wanted=wanted)

    def _build(self, published: Patcher, folder: Path, log: Log) -> Manifest | None:
        """None if what is published serves the warm-up."""
        seen = survey(self.subject, self.config, seed=1)
        if _serves(published, seen):
            return None
        calls = [record.call for record in seen.records]
        axes = spec_axes(self.specs or {}, calls, log) or family_axes(self.subject.model, calls)
        config = self.config.model_copy(update={"axes": axes})
        recipe, environment = describe(seen, config, max_autotune=bool(config.inductor.get("max_autotune")))
        doctor.require_machine(environment)
        return build(self.subject, config, recipe, environment, folder, log)

    def _publish(self, built: Manifest, folder: Path, log: Log) -> None:
        if self.store is None:
            return
        seal(built, folder, log)
        try:
            log.info(f"published {open_store(self.store).publish(folder, built)}")
        except StoreError as error:  # the package is good, whatever became of the upload
            log.warning(f"{error} The next start compiles again.")


def _serves(published: Patcher, seen: Capture) -> bool:
    return bool(seen.records) and all(
        any(admits(each.graph.signature, record.call) for each in published.candidates.get(record.path, ()))
        for record in seen.records
    )


def _warm_ups(
    pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any], autocast: torch.dtype | None
) -> list[Callable[[], object]]:
    by_keyword = list(inspect.signature(pipeline.__call__).parameters)[len(args) :]
    if "num_inference_steps" in by_keyword and not kwargs.keys() & {"sigmas", "timesteps", "strength"}:
        kwargs = kwargs | {"num_inference_steps": _WARM_UP_STEPS}
    if autocast is None:
        return [partial(pipeline, *args, **kwargs)]

    def under_autocast() -> None:
        weights = (
            weight for target in find_targets(pipeline, None).values() for weight in target.parameters()
        )
        with torch.autocast(next(weights).device.type, autocast):
            pipeline(*args, **kwargs)

    def without() -> None:
        with suppress(RuntimeError):  # a pipeline of mixed dtypes may run under autocast only
            pipeline(*args, **kwargs)

    return [under_autocast, without]  # later calls may be made either way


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

    structures = sorted({Structure(target).fingerprint for target in find_targets(pipeline, None).values()})
    return (
        f"{axis_name(type(pipeline).__name__)[:60] or 'model'}-{digest([structures, outline(request)])[:10]}"
    )
