"""Models in memory: making one from a config, and publishing one that the caller made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import sources
from ..building.builders import LiveBuilder
from ..building.package import capture_calls
from ..building.workflow import Result, build_and_publish
from ..compiler.capture.calls import Capture, CapturedCall
from ..compiler.capture.targets import targets_of
from ..config import Config, read_config, validated
from ..core.calls.call import autocast
from ..environment import Environment, detect, library_versions
from ..errors import BuildError, ConfigError, Error, summary
from ..events import Log, to_logger
from ..format.manifest import BuildKey, digest
from ..lora.layers import lora_removed
from ..sources.base import LiveWorkload
from ..store import Location, open_store
from ..tracing.cache import Tracer, Watch


def publish(
    model: Any,
    examples: Sequence[Callable[[], object]],
    *,
    name: str,
    to: Location | None = None,
    targets: Sequence[str] | None = None,
    quantize: Any = None,
    force: bool = False,
    axes: dict[str, Any] | None = None,
    gate: dict[str, Any] | None = None,
    max_autotune: bool = False,
    token: str | None = None,
    private: bool = False,
    passes: bool | dict[str, bool] = True,
    lora: bool | None = None,
    attention: str = "full",
    auxiliary: Sequence[str] = (),
) -> Result:
    """Compile `model`, a pipeline or a module, verify it and publish it. The model is left as it was.

    Each example is a function without arguments that runs the model once. Sizes that differ between
    examples become dynamic. `targets`, `quantize`, `axes`, `gate`, `passes`, `lora`, `attention` and
    `auxiliary` are as in a config. A failure raises BuildError.
    """
    if callable(examples) or not examples or not all(map(callable, examples)):
        raise ConfigError(
            "`examples` must be a list of functions without arguments, like [lambda: model(x)]."
        )
    settings = {"name": name, "targets": targets, "quantize": quantize, "axes": axes, "gate": gate}
    settings |= {"passes": passes, "lora": lora, "attention": attention, "auxiliary": auxiliary}
    config = validated({key: value for key, value in settings.items() if value is not None}, "publish")
    if config.gate.quality:
        raise ConfigError(
            "`publish` makes no samples, so `gate.psnr` or `gate.ssim` would bound nothing. Remove it."
        )
    store, workload, log = open_store(to, token, private), LiveWorkload(model, examples), Log(name, to_logger)
    with as_build_errors(name):
        with lora_removed(*targets_of(model, config).values()):  # a package serves any
            seen = capture_calls(workload, config, seed=1)
        build_key = live_build_key(
            config, _outline(seen), (each.module for each in seen.records), max_autotune
        )
        environment = environment_of(seen)
        operations = [_operations(each, environment.device) for each in seen.records]
        build_key = build_key.model_copy(update={"operations": digest(operations)})
        builder = LiveBuilder(workload, config, build_key, environment)
        return build_and_publish(build_key, builder.environment, builder, store, force, log)


def from_config(config: str | Path, *, device: str | None = None, random_weights: bool = False) -> Any:
    """The pipeline or the guided sampler that a config describes, eager and unquantised, ready for `load`."""
    described = read_config(config)
    source = sources.prepare(
        described.randomised() if random_weights else described, Log(described.name, to_logger)
    )
    return source.load(device or detect().device).model


def live_build_key(
    config: Config, outline: object, targets: Iterable[nn.Module], max_autotune: bool
) -> BuildKey:
    """With no config file to hash, an outline of the model and its calls stands in for one."""
    libraries = {type(each).__module__.partition(".")[0] for each in targets}
    libraries = libraries & {"diffusers", "transformers"}
    return BuildKey(
        name=config.name,
        config_hash=digest([config.settings(), outline]),
        weights="real",
        max_autotune=max_autotune,
        libraries=library_versions(sorted(libraries)),
    )


def environment_of(seen: Capture) -> Environment:
    tensors = (
        each for record in seen.records for each in (*record.module.parameters(), *record.call.inputs())
    )
    return detect(next((str(each.device) for each in tensors if each.device.type != "cpu"), "cpu"))


def _operations(record: CapturedCall, device: str) -> str:
    """In the first spelling, which the keys of published packages have."""
    with torch.no_grad(), autocast(record.call.autocast):
        tracer = Tracer(record.call.signature(), device, spelling=1)
        return tracer.current(record.module, record.call, {}, {}, None, Watch()).trace.digest


def _outline(seen: Capture) -> list[Any]:
    return [
        [group.fingerprint, group.code, list(group.paths), record.call.constants, record.call.tensor_meta()]
        for group in seen.groups.values()
        for record in group.first.values()
    ]


@contextmanager
def as_build_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (BuildError, ConfigError):
        raise
    except Exception as error:
        raise BuildError(
            str(error) if isinstance(error, Error) else f"{name} failed with {summary(error)}"
        ) from error
