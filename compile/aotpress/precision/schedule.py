"""The lossy part of a plan: at which steps a request skips work, and what that was tuned on."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator


class TunedOn(BaseModel):
    """A request skips work only while all of this holds."""

    model_config = ConfigDict(frozen=True)

    pipeline: str
    scheduler: str
    """The two are names of classes."""
    denoisers: tuple[str, ...]
    """Names of the pipeline's components."""
    arguments: tuple[str, ...] = ()
    """Those that the denoisers got tensors in."""
    weights: tuple[str, ...]
    """Digests of the denoisers' weights, before and after quantising."""


class Schedule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # so that a loader can name what it does not know

    steps: NonNegativeInt = 0
    cached: tuple[NonNegativeInt, ...] = ()
    """The steps that reuse what the blocks added at the step before."""
    shares: dict[str, tuple[Annotated[float, Field(ge=0, le=1)], ...]] = Field(default_factory=dict)
    """By a block's path, the share of the tiles that its attention visits at each step."""
    pixels: NonNegativeInt = 0
    """How many tokens the picture or the video had."""
    text_first: bool = False
    """Whether attention has its other tokens before those."""
    tuned_on: TunedOn | None = None

    @model_validator(mode="after")
    def _has_each_step(self) -> Schedule:
        if any(len(each) != self.steps or not each for each in self.shares.values()):
            raise ValueError("its shares are for another number of steps")
        return self

    @property
    def options(self) -> list[str]:
        return ["sparsity"] * bool(self.shares) + ["step cache"] * bool(self.cached)

    @property
    def mean_share(self) -> float:
        """Over the blocks that are ever sparse, at the steps that are computed."""
        found = [
            share
            for each in self.shares.values()
            for step, share in enumerate(each)
            if step not in self.cached
        ]
        return sum(found) / len(found) if found else 1

    def is_cached(self, step: int, steps: int) -> bool:
        """For a request of so many steps. With fewer than were tuned, each is too long to be skipped."""
        return 0 < self.steps <= steps and all(each in self.cached for each in self._overlapping(step, steps))

    def share(self, path: str, step: int, steps: int, pixels: int) -> float:
        """A smaller picture gets as many tiles as the tuned one did."""
        tuned = max(self.shares[path][each] for each in self._overlapping(step, steps))
        return min(tuned * max(self.pixels / pixels, 1), 1)

    def _overlapping(self, step: int, steps: int) -> range:
        """The tuned steps that cover the same part of the trajectory."""
        step = min(step, steps - 1)
        return range(step * self.steps // steps, -(-(step + 1) * self.steps // steps))
