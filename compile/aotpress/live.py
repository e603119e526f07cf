"""Building from a model that is already in memory."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .build import build, survey
from .compiler.capture import Capture
from .config import validated
from .environment import Environment, detect, library_versions
from .errors import BuildError, ConfigError, Error, summary
from .events import Event, Log
from .manifest import Recipe, digest
from .store import Location, open_store
from .subjects.base import LiveModel
from .workflow import Result, deliver

logger = logging.getLogger("aotpress")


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
    max_autotune: bool = False,
    token: str | None = None,
) -> Result:
    """Compile `model`, a pipeline or a module, verify it and publish it. The model is left as it was.

    Each example is a function without arguments that runs the model once. Sizes that differ between
    examples become dynamic. `targets`, `quantize` and `axes` are as in a config. A failure raises BuildError.
    """
    if callable(examples) or not examples or not all(map(callable, examples)):
        raise ConfigError(
            "`examples` must be a list of functions without arguments, like [lambda: model(x)]."
        )
    settings = {"name": name, "targets": targets, "quantize": quantize, "axes": axes}
    config = validated({key: value for key, value in settings.items() if value is not None}, "publish")
    store, subject, log = open_store(to, token), LiveModel(model, examples), Log(name, _to_logger)
    try:
        seen = survey(subject, config, seed=1)
        recipe = Recipe(
            name=name,
            config_hash=digest([config.settings(), _outline(seen)]),
            weights="real",
            max_autotune=max_autotune,
            libraries=library_versions(_libraries(seen)),
        )
        environment = _environment(seen)
        builder = partial(build, subject, config, recipe, environment, log=log)
        return deliver(recipe, environment, lambda: builder, store, force, log)
    except (BuildError, ConfigError):
        raise
    except Exception as error:
        raise BuildError(
            str(error) if isinstance(error, Error) else f"{name} failed with {summary(error)}"
        ) from error


def _outline(seen: Capture) -> list[Any]:
    """With no config file to hash, the model and its calls stand in for one."""
    return [
        [kind.fingerprint, kind.code, list(kind.paths), record.call.constants, record.call.facts()]
        for kind in seen.kinds.values()
        for record in kind.first.values()
    ]


def _libraries(seen: Capture) -> set[str]:
    modules = (record.module for kind in seen.kinds.values() for record in kind.first.values())
    return {type(module).__module__.partition(".")[0] for module in modules} & {"diffusers", "transformers"}


def _environment(seen: Capture) -> Environment:
    records = [record for kind in seen.kinds.values() for record in kind.first.values()]
    tensors = (each for record in records for each in (*record.module.parameters(), *record.call.inputs()))
    return detect(next((str(each.device) for each in tensors if each.device.type != "cpu"), "cpu"))


def _to_logger(event: Event) -> None:
    logger.log(logging.WARNING if event.kind in ("warning", "error") else logging.INFO, "%s", event)
