"""The step that is timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..compiler.capture.calls import first_call
from ..compiler.capture.targets import targets_of
from ..config import Config
from ..core.modules.components import named_modules
from ..sources.base import Workload


class Step(NamedTuple):
    denoiser: nn.Module
    run: Callable[[], object]


def denoising_step(workload: Workload, config: Config) -> Step:
    """The first call that the first example makes to the component with the targets. It has not run yet."""
    target = next(iter(targets_of(workload.model, config)))
    denoiser = named_modules(workload.model)[target.partition(".")[0]]
    args, kwargs = first_call(denoiser, workload.examples(seed=0)[0])
    return Step(denoiser, torch.no_grad()(lambda: denoiser(*args, **kwargs)))
