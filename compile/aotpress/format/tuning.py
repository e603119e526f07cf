"""A manifest's record of the search for a tuned plan."""

from __future__ import annotations

import math
from collections.abc import Iterable

from pydantic import PositiveFloat

from .record import Name, Record


class Quality(Record):
    """Of samples against eager's, or the least that they may have."""

    psnr: float | None = None
    """In decibels. None for identical samples, and for no bound."""
    ssim: float | None = None

    @classmethod
    def worst(cls, some: Iterable[Quality]) -> Quality:
        columns = zip(*((each.psnr, each.ssim) for each in some), strict=True)
        psnr, ssim = (min((each for each in column if each is not None), default=None) for column in columns)
        return cls(psnr=psnr, ssim=ssim)

    def used_of(self, bound: Quality) -> float:
        """The part of the allowed error that it has. Above one, it misses the bound."""
        by_psnr = by_ssim = 0.0
        if self.psnr is not None and bound.psnr:
            by_psnr = 10 ** min((bound.psnr - self.psnr) / 10, 100)
        if self.ssim is not None and bound.ssim and self.ssim < 1:
            by_ssim = (1 - self.ssim) / (1 - bound.ssim) if bound.ssim < 1 else math.inf
        return max(by_psnr, by_ssim)

    def __str__(self) -> str:
        psnr = "" if self.psnr is None else f"PSNR {self.psnr:.1f} dB"
        ssim = "" if self.ssim is None or (self.ssim == 1 and not psnr) else f"SSIM {self.ssim:.3f}"
        return ", ".join(filter(None, (psnr, ssim))) or "identical"


class Trial(Record):
    """One plan that was tried. Each quality is that of its worst sample."""

    label: str
    speedup: PositiveFloat
    """Of a whole request."""
    searched: Quality
    held_out: Quality | None = None
    """On prompts and seeds that the search did not see. None for a plan that did not get that far."""
    picture: Name
    """Under `samples/`."""

    @property
    def quality(self) -> Quality:
        return Quality.worst(filter(None, (self.searched, self.held_out)))


class Tuning(Record):
    is_tuned: bool
    """False with random weights, which say nothing about quality, and for a plan that the config fixes."""
    bound: Quality
    trials: tuple[Trial, ...] = ()
    chosen: Trial | None = None
    eager: Name | None = None
    """Eager's picture for the prompt and the seed of the trials' pictures."""

    @property
    def pictures(self) -> list[str]:
        return [*filter(None, [self.eager]), *(each.picture for each in self.trials)]
