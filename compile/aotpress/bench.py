"""Times one denoising step of a config's model, eager against its package."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import subjects
from .build import build
from .compiler.targets import find_targets
from .config import Config
from .doctor import require_machine
from .environment import detect
from .events import Log
from .serving.loader import load
from .serving.modules import forwards_replaced, named_modules
from .store import Location, open_store
from .subjects.base import Subject
from .timing import milliseconds, seconds
from .workflow import state


@dataclass(frozen=True)
class Figure:
    name: str
    contender: str
    ms: float
    speedup: float
    first_call_seconds: float | None = None
    """What loading adds to the first step. None if this process built the package, and so is warm."""


def bench(config: Config, source: Location | None, log: Log) -> list[Figure]:
    """Uses the package in `source`. If that has none, it builds one and does not publish it."""
    environment, recipe = detect(), config.recipe()
    published = state(recipe, open_store(source).snapshot(), environment).status == "published"
    if not published:
        require_machine(environment)
    prepared = subjects.prepare(config, log)
    with log.stage(f"load {config.weights} weights"):
        subject = prepared.load(environment.device)
    targets = find_targets(subject.model, config.targets)
    step = _first_step(subject, named_modules(subject.model)[next(iter(targets)).partition(".")[0]])

    with tempfile.TemporaryDirectory() as scratch:
        if not published:
            source, folder = Path(scratch), Path(scratch, config.name, environment.variant)
            folder.mkdir(parents=True)
            build(subject, config, recipe, environment, folder, log).write(folder)
        step()  # what eager needs on its first step is not the package's doing

        def load_and_step() -> None:
            load(subject.model, source, name=config.name, strict=True)  # strict, so that it did run compiled
            step()

        first = seconds(load_and_step)

    def eager_step() -> None:
        with forwards_replaced(dict.fromkeys(targets.values())):
            step()

    with log.stage(f"time a step on {environment.hardware}"):
        ms = milliseconds({"eager": eager_step, "aotpress": step}, seconds_per_turn=1, turns=5)
    added = max(first - ms["aotpress"] / 1000, 0) if published else None
    return [
        Figure(config.name, "eager", ms["eager"], 1.0),
        Figure(config.name, "aotpress", ms["aotpress"], ms["eager"] / ms["aotpress"], added),
    ]


class _Seen(Exception):
    """Ends an example early."""


def _first_step(subject: Subject, denoiser: nn.Module) -> Callable[[], object]:
    """The denoiser's first call in the first example, ready to be made again."""
    calls = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Seen

    with denoiser.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Seen):
        subject.examples(seed=0)[0]()
    args, kwargs = calls[0]
    return torch.no_grad()(lambda: denoiser(*args, **kwargs))
