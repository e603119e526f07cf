"""The prompts and seeds that plans are judged on."""

from __future__ import annotations

from itertools import cycle, islice
from typing import NamedTuple

from ...config.schema import Search
from ...sources.samples import SEED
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
