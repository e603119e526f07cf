"""Which Jobs a matrix needs, and what they may cost. Nothing here uses the network."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import product
from typing import NamedTuple

from ..config import Config, left_behind, suggestion
from ..environment import Environment
from ..errors import ConfigError
from ..estimate import gpu_seconds
from ..manifest import Recipe


class Release(NamedTuple):
    torchvision: str
    cuda: str
    """Of the build that `pip install torch` gives, as it does on a Space."""


class Flavor(NamedTuple):
    architecture: str
    dollars_per_hour: float


TORCH = {
    "2.8.0": Release("0.23.0", "12.8"),
    "2.9.1": Release("0.24.1", "12.8"),
    "2.10.0": Release("0.25.0", "12.8"),
    "2.11.0": Release("0.26.0", "13.0"),
    "2.12.1": Release("0.27.1", "13.0"),
    "2.13.0": Release("0.28.0", "13.0"),
}
"""The versions that ZeroGPU offers."""

DEFAULT_FLAVOR = "rtx-pro-6000"
"""ZeroGPU's hardware."""
FLAVORS = {
    DEFAULT_FLAVOR: Flavor("sm120", 2.75),
    "h200": Flavor("sm90", 5.0),
    "a100-large": Flavor("sm80", 2.5),
    "l40sx1": Flavor("sm89", 1.8),
    "l4x1": Flavor("sm89", 0.8),
    "a10g-large": Flavor("sm86", 1.5),
    "a10g-small": Flavor("sm86", 1.0),
    "t4-medium": Flavor("sm75", 0.6),
    "t4-small": Flavor("sm75", 0.4),
    "cpu-performance": Flavor("avx2", 1.9),
    "cpu-xl": Flavor("avx2", 1.0),
    "cpu-upgrade": Flavor("avx2", 0.03),
    "cpu-basic": Flavor("avx2", 0.01),
}

# Ubuntu 22.04, because a package needs its builder's glibc or a newer one.
_IMAGES = {"12.8": "nvidia/cuda:12.8.1-devel-ubuntu22.04", "13.0": "nvidia/cuda:13.0.2-devel-ubuntu22.04"}
_INSTALL_MINUTES = 15
_DOWNLOAD_MINUTES = 20
_PATIENCE = 3
"""Times the GPU time that the config asks of ZeroGPU."""


@dataclass(frozen=True)
class Job:
    config: Config
    recipe: Recipe
    torch: str
    flavor: str

    @property
    def environment(self) -> Environment:
        architecture = FLAVORS[self.flavor].architecture
        cuda = TORCH[self.torch].cuda if architecture.startswith("sm") else None
        return Environment(torch=self.torch, cuda=cuda, architecture=architecture, hardware=self.flavor)

    @property
    def label(self) -> str:
        """The folder of its package."""
        return f"{self.config.name}/{self.environment.variant}"

    @property
    def image(self) -> str:
        return _IMAGES[TORCH[self.torch].cuda]

    @property
    def minutes(self) -> int:
        """Its timeout."""
        build = _PATIENCE * gpu_seconds(self.config, self.recipe, []) * (1 + self.recipe.stock_format) / 60
        return _INSTALL_MINUTES + _DOWNLOAD_MINUTES * (self.recipe.weights == "real") + math.ceil(build)

    @property
    def greatest_cost(self) -> float:
        return round(FLAVORS[self.flavor].dollars_per_hour * self.minutes / 60, 4)


def plan(
    configs: Iterable[Config],
    torches: Sequence[str] = (),
    flavors: Sequence[str] = (),
    max_autotune: bool = False,
    stock: bool = False,
) -> list[Job]:
    """By default for this torch on ZeroGPU's hardware. Of two flavors that are alike, the first counts."""
    versions = [_release(each) for each in torches or [metadata.version("torch")]]
    for flavor in flavors:
        if flavor not in FLAVORS:
            raise ConfigError(f"aotpress knows no flavor named {flavor!r}. {suggestion(flavor, FLAVORS)}")
    jobs: dict[str, Job] = {}
    for config in configs:
        if paths := left_behind(config):
            raise ConfigError(
                f"{config.name} needs {paths[0]}, which a Job cannot read. "
                "Put a model on the Hub, and a picture beside the config."
            )
        recipe = config.recipe(max_autotune, stock)
        for torch, flavor in product(versions, flavors or [DEFAULT_FLAVOR]):
            _require_support(job := Job(config, recipe, torch, flavor))
            jobs.setdefault(job.label, job)
    return list(jobs.values())


def greatest_cost(jobs: Sequence[Job]) -> str:
    dollars = math.ceil(100 * sum(job.greatest_cost for job in jobs)) / 100
    return (
        f"{len(jobs)} Job(s) cost at most ${dollars:.2f}: if none is skipped, and each runs to its timeout."
    )


def _require_support(job: Job) -> None:
    name, rules = job.config.name, job.config.quantize
    if "fp8" in rules.values() and not job.environment.has_fp8:
        raise ConfigError(f"{name} is in FP8, which {job.flavor} does not have. Choose {DEFAULT_FLAVOR}.")
    if rules and not job.environment.can_import_torchao:
        raise ConfigError(f"{name} is quantised, which needs torch 2.10 or newer. Leave out {job.torch}.")


def _release(text: str) -> str:
    """`2.9` and `2.9.1+cu128` are 2.9.1."""
    wanted = text.lower().removeprefix("torch").lstrip("=v").partition("+")[0]
    for version in TORCH:
        if wanted in (version, version.rpartition(".")[0]):
            return version
    raise ConfigError(f"ZeroGPU does not offer torch {text}. Choose from: {', '.join(TORCH)}.")
