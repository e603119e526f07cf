"""Models in memory: making one from a config, and publishing one that the caller made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from . import subjects
from .build import build, survey
from .compiler.capture import Capture
from .config import Config, read_config, validated
from .environment import Environment, detect, library_versions
from .errors import BuildError, ConfigError, Error, summary
from .events import Log, to_logger
from .manifest import Recipe, digest
from .store import Location, open_store
from .subjects.base import LiveModel
from .workflow import Result, deliver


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
) -> Result:
    """Compile `model`, a pipeline or a module, verify it and publish it. The model is left as it was.

    Each example is a function without arguments that runs the model once. Sizes that differ between
    examples become dynamic. `targets`, `quantize`, `axes` and `gate` are as in a config.
    A failure raises BuildError.
    """
    if callable(examples) or not examples or not all(map(callable, examples)):
        raise ConfigError(
            "`examples` must be a list of functions without arguments, like [lambda: model(x)]."
        )
    settings = {"name": name, "targets": targets, "quantize": quantize, "axes": axes, "gate": gate}
    config = validated({key: value for key, value in settings.items() if value is not None}, "publish")
    store, subject, log = open_store(to, token, private), LiveModel(model, examples), Log(name, to_logger)
    with as_build_errors(name):
        recipe, environment = describe(survey(subject, config, seed=1), config, max_autotune)
        builder = partial(build, subject, config, recipe, environment, log=log)
        return deliver(recipe, environment, lambda _: builder, store, force, log)


def from_config(config: str | Path, *, device: str | None = None, random_weights: bool = False) -> Any:
    """The pipeline or the guided sampler that a config describes, eager and unquantised, ready for `load`."""
    described = read_config(config)
    source = subjects.prepare(
        described.randomised() if random_weights else described, Log(described.name, to_logger)
    )
    return source.load(device or detect().device).model


def describe(seen: Capture, config: Config, max_autotune: bool) -> tuple[Recipe, Environment]:
    """With no config file to hash, the model and its calls stand in for one."""
    outline = [
        [kind.fingerprint, kind.code, list(kind.paths), record.call.constants, record.call.facts()]
        for kind in seen.kinds.values()
        for record in kind.first.values()
    ]
    libraries = {type(record.module).__module__.partition(".")[0] for record in seen.records}
    libraries = libraries & {"diffusers", "transformers"} | ({"torchao"} if config.quantize else set())
    recipe = Recipe(
        name=config.name,
        config_hash=digest([config.settings(), outline]),
        weights="real",
        max_autotune=max_autotune,
        libraries=library_versions(sorted(libraries)),
    )
    tensors = (
        each for record in seen.records for each in (*record.module.parameters(), *record.call.inputs())
    )
    return recipe, detect(next((str(each.device) for each in tensors if each.device.type != "cpu"), "cpu"))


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
