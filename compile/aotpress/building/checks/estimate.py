"""How much GPU time to ask for. ZeroGPU refuses a request that exceeds the quota left, used or not."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from ...format.manifest import BuildKey, Manifest

if TYPE_CHECKING:
    from ...config import Config

Account = Literal["anonymous", "free", "pro"]
"""Whose quota a GPU call takes. An account of which nothing is known counts as the largest."""

CAPS: dict[Account, int] = {"anonymous": 120, "free": 240, "pro": 2400}
"""The most quota that one call can count on, in seconds. A free account has 300 a day."""

NO_TOKEN_CURE = (
    "Sign in to the Hub and open the Space from its page there, or give the API's client a `token`."
)

_QUOTA_FACTORS = {"large": 1.5, "xlarge": 2}
_MARGIN = 1.25
START_SECONDS = 10
"""The time that a worker takes to start, before the build's clock runs."""
_LEAST_SHARE = 2 / 3
"""The share that a build needs of a stated time, since that has room for a slower card."""
_LONGEST_SHARE = 0.8
"""As in the log of FLUX, where the longest part is the decoder's graph."""
_LONGEST_SECONDS, _LONGEST_SLOPE = 40, 0.42
"""For longer builds, the line from there to the log of Wan, where it is the gate with its captures."""
_AUTOTUNE_FACTOR = 4
_SEARCH_FACTOR = 4
"""A search builds up to four precisions, which share graphs, and makes some dozens of samples."""


@dataclass(frozen=True)
class Estimate:
    size: str
    """The size of the ZeroGPU."""
    seconds: int
    least: int
    """Without the margin."""
    part: int | None = None
    """For a build that has many parts, the longest."""
    is_autotuned: bool = False

    @classmethod
    def stated(cls, size: str, seconds: int, is_autotuned: bool = False) -> Estimate:
        return cls(size, seconds, math.ceil(_LEAST_SHARE * seconds), is_autotuned=is_autotuned)

    def quota(self, seconds: int | None = None) -> int:
        """How much must be left for ZeroGPU to grant that time."""
        return math.ceil((seconds or self.seconds) * _QUOTA_FACTORS[self.size])

    @property
    def longest_part(self) -> int:
        """What one call has to fit: a graph, a sample, or the gate."""
        longest = _LONGEST_SHARE * self.least
        if not self.is_autotuned:  # with that, a graph takes most of any build
            longest = min(longest, _LONGEST_SECONDS + _LONGEST_SLOPE * self.least)
        return min(self.part or START_SECONDS + int(longest), self.least)

    def seconds_for(self, quota: float) -> int:
        return int(quota / _QUOTA_FACTORS[self.size])

    def within(self, account: Account) -> Estimate:
        """With no more time than this account can get."""
        most = self.seconds_for(CAPS[account])
        return replace(self, seconds=min(self.seconds, most), least=min(self.least, most))


def estimate(config: Config, build_key: BuildKey, earlier: Iterable[Manifest] = ()) -> Estimate:
    """From the config's latest build on such a ZeroGPU, for any torch version. Else from what it says."""
    size = config.gpu.size
    alike = [
        each
        for each in earlier
        if (each.config_hash, each.weights, each.gpu_size) == (build_key.config_hash, build_key.weights, size)
        and each.max_autotune <= build_key.max_autotune
        and not (each.failures or each.reused_graphs)
    ]
    last = max(alike, key=lambda each: (each.max_autotune, each.created), default=None)
    factor = _AUTOTUNE_FACTOR if build_key.max_autotune and not (last and last.max_autotune) else 1
    stated = Estimate.stated(size, factor * config.gpu.seconds, build_key.max_autotune)
    part = stated.longest_part if config.tuning.enabled else None
    if not (last and last.gpu_seconds):
        if config.tuning.enabled and not config.tuning.is_fixed:
            stated = Estimate.stated(size, _SEARCH_FACTOR * stated.seconds)
        return replace(stated, part=part)
    least = factor * (START_SECONDS + last.gpu_seconds)
    return Estimate(size, math.ceil(_MARGIN * least), math.ceil(least), part, build_key.max_autotune)
