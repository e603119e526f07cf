"""Holds a config's values against the classes and functions that will get them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection

import diffusers
from torch import nn

from ..config import Arguments, Config, suggestion
from ..errors import ConfigError

_COUNTS = (
    "num_inference_steps",
    "height",
    "width",
    "batch_size",
    "num_images_per_prompt",
    "max_sequence_length",
)
_KINDS = {
    nn.Module: "a model",
    diffusers.ModelMixin: "a model of diffusers",
    diffusers.SchedulerMixin: "a scheduler",
}


def require_known(names: Collection[str], known: Collection[str], cls: type, config: Config) -> None:
    for name in names:
        if name not in known:
            cure = suggestion(name, known) if known else "Only a scheduler has `settings`."
            raise ConfigError(f"{config.name}: {cls.__name__} takes no `{name}`. {cure}")


def require_numbers(example: Arguments, parameters: dict[str, inspect.Parameter], config: Config) -> None:
    for name, value in example.items():
        if isinstance(value, str) and re.fullmatch(
            r"(<class ')?(int|float)('>| \| None)?", str(parameters[name].annotation)
        ):
            raise ConfigError(f"{config.name}: `{name}` takes a number. Write it without quotes.")
        if name in _COUNTS and isinstance(value, int | float) and value < 1:
            raise ConfigError(f"{config.name}: `{name}` is {value}. Write 1 or more.")


def require_fitting(name: str, cls: type, saved: type | None, config: Config) -> None:
    """`cls` is that of a component which the config changes, and `saved` the one that the checkpoint has."""
    component, spec = config.components[name], config.random.get(name)
    made = str(spec.get("class")) if isinstance(spec, dict) else None
    place = f"{config.name}: `components.{name}.class` is {cls.__name__}"
    for kind, words in _KINDS.items():
        if saved and issubclass(saved, kind) and not issubclass(cls, kind):
            raise ConfigError(f"{place}, and `{name}` has to be {words}, such as {saved.__name__}.")
    is_scheduler = issubclass(cls, diffusers.SchedulerMixin)
    comes_from_random = made and not (config.model or component.model)
    is_exchangeable = is_scheduler and "Scheduler" in str(made)
    if comes_from_random and component.cls not in (None, made) and not is_exchangeable:
        raise ConfigError(f"{place}, and `random.{name}` makes {made}. Name one class in both.")
    require_known(component.settings, inspect.signature(cls).parameters if is_scheduler else (), cls, config)
