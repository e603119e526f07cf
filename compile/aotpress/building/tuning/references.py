"""The prompts and seeds that plans are judged on, and eager's samples for them."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...config.schema import Search
from ...sources.samples import SEED, Sample
from .search import Split

_PROMPTS = (
    "A portrait of an old fisherman in a knitted jumper, lit from a window",
    "A crowded night market in the rain, with neon signs and rising steam",
    "A fox runs through tall grass at the edge of a birch forest",
    'A bakery with the words "Fresh Bread" above its door, and a bicycle',
    "A watercolour of sailing boats in a harbour, below a hill town",
    "Two hands pour tea from a glass pot, on a table covered in lace",
)


class Case(NamedTuple):
    seed: int
    prompt: str | None = None


EXAMPLE = Case(SEED)
"""The config's first example as it is. Its samples are the published ones."""


def cases(settings: Search) -> dict[Split, list[Case]]:
    prompts, seeds = settings.prompts or _PROMPTS, range(SEED + 1, SEED + 1 + 2 * settings.samples)
    searched, held_out = (
        list(map(Case, seeds[half::2], islice(cycle(prompts[half::2]), settings.samples))) for half in (0, 1)
    )
    return {"searched": searched, "held_out": [*held_out, EXAMPLE]}


class References:
    """They stay on this disk, since a video's is large, and a seed makes it again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, case: Case) -> bool:
        return self._file(case).exists()

    def __getitem__(self, case: Case) -> Sample:
        with np.load(self._file(case)) as stored:
            return Sample(list(map(Image.fromarray, stored["frames"])), int(stored["fps"]))

    def __setitem__(self, case: Case, sample: Sample) -> None:
        np.savez(draft := self._folder / "draft.npz", frames=np.stack(sample.frames), fps=sample.fps)  # type: ignore[arg-type]
        draft.replace(self._file(case))

    def _file(self, case: Case) -> Path:
        return self._folder / f"eager-{case.seed}.npz"
