"""How much GPU time to ask for. ZeroGPU refuses a request that exceeds the quota left, used or not."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .manifest import Manifest, Recipe

if TYPE_CHECKING:
    from .config import Config

_MARGIN = 1.25
_START_SECONDS = 20
"""Of the worker, before the build's clock runs."""
_AUTOTUNE_FACTOR = 4
_QUOTA_FACTORS = {"large": 1.5, "xlarge": 2}


def gpu_seconds(config: Config, recipe: Recipe, earlier: Iterable[Manifest]) -> int:
    """From the config's latest build, for any torch version, with its weight loading and its samples.

    Without one that did the same work, it is what the config says.
    """
    alike = [
        each
        for each in earlier
        if each.gpu_seconds
        and each.environment.cuda
        and not each.failures
        and (each.config_hash, each.weights) == (recipe.config_hash, recipe.weights)
    ]
    last = max(alike, key=lambda each: (each.max_autotune == recipe.max_autotune, each.created), default=None)
    seconds = _START_SECONDS + _MARGIN * last.gpu_seconds if last and last.gpu_seconds else config.gpu.seconds
    untuned = recipe.max_autotune and not (last and last.max_autotune)
    return math.ceil(seconds * (_AUTOTUNE_FACTOR if untuned else 1))


def quota_seconds(config: Config, recipe: Recipe, earlier: Iterable[Manifest]) -> int:
    """How much quota must be left for ZeroGPU to grant that time."""
    return math.ceil(gpu_seconds(config, recipe, earlier) * _QUOTA_FACTORS[config.gpu.size])
