"""Which Jobs a matrix needs, and what they may cost. Nothing here uses the network."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import product
from typing import NamedTuple

from ..building.checks import preflight
from ..building.checks.estimate import estimate
from ..building.checks.preflight import Machine, Requirements
from ..config import Config, local_dependencies, suggestion
from ..environment import Environment
from ..errors import ConfigError, SetupError
from ..format.manifest import BuildKey, digest


class Release(NamedTuple):
    torchvision: str
    cuda: str
    """The CUDA version of the build that `pip install torch` gives, as it does on a Space."""


class Flavor(NamedTuple):
    architecture: str
    dollars_per_hour: float
    """For a plan that uses no network. `current_prices` asks the Hub."""
    memory_gb: int
    """The memory of its GPU, if it has one."""
    disk_gb: int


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
    DEFAULT_FLAVOR: Flavor("sm120", 2.75, 96, 475),
    "h200": Flavor("sm90", 5.0, 141, 3000),
    "a100-large": Flavor("sm80", 2.5, 80, 1000),
    "l40sx1": Flavor("sm89", 1.8, 48, 380),
    "l4x1": Flavor("sm89", 0.8, 24, 400),
    "a10g-large": Flavor("sm86", 1.5, 24, 200),
    "a10g-small": Flavor("sm86", 1.0, 24, 110),
    "t4-medium": Flavor("sm75", 0.6, 16, 100),
    "t4-small": Flavor("sm75", 0.4, 16, 50),
    "cpu-performance": Flavor("avx2", 1.9, 256, 1024),
    "cpu-xl": Flavor("avx2", 1.0, 124, 1000),
    "cpu-upgrade": Flavor("avx2", 0.03, 32, 50),
    "cpu-basic": Flavor("avx2", 0.01, 16, 50),
}

# Ubuntu 22.04, because a package needs its builder's glibc or a newer one.
_IMAGES = {"12.8": "nvidia/cuda:12.8.1-devel-ubuntu22.04", "13.0": "nvidia/cuda:13.0.2-devel-ubuntu22.04"}
_INSTALL_MINUTES = 15
_INSTALL_GB = 15
_DOWNLOAD_MINUTES = 20
_TIMEOUT_FACTOR = 3
"""Times the GPU time that the config asks of ZeroGPU."""


@dataclass(frozen=True)
class Job:
    config: Config
    build_key: BuildKey
    torch: str
    flavor: str
    dollars_per_hour: float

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
    def id(self) -> str:
        """Changes with what it would build, and with how long it may run."""
        return digest([self.label, self.build_key.model_dump(), self.flavor, self.minutes])[:32]

    @property
    def image(self) -> str:
        return _IMAGES[TORCH[self.torch].cuda]

    @property
    def minutes(self) -> int:
        """Its timeout."""
        build = (
            _TIMEOUT_FACTOR
            * estimate(self.config, self.build_key).seconds
            * (1 + self.build_key.stock_format)
            / 60
        )
        return _INSTALL_MINUTES + _DOWNLOAD_MINUTES * (self.build_key.weights == "real") + math.ceil(build)

    @property
    def greatest_cost(self) -> float:
        return round(self.dollars_per_hour * self.minutes / 60, 4)

    def check(self, needs: Requirements) -> None:
        flavor, cure = FLAVORS[self.flavor], f"Choose a larger flavor, such as {DEFAULT_FLAVOR} or h200."
        disk = 1e9 * (flavor.disk_gb - _INSTALL_GB)
        machine = Machine(self.flavor, self.environment, 1e9 * flavor.memory_gb, disk, None, cure, cure)
        try:
            preflight.check(self.config, self.build_key, machine, needs)
        except SetupError as error:  # here the machine is one of the arguments
            raise ConfigError(str(error)) from None


def plan(
    configs: Iterable[Config],
    torches: Sequence[str] = (),
    flavors: Sequence[str] = (),
    max_autotune: bool = False,
    stock: bool = False,
) -> list[Job]:
    """By default for this torch on ZeroGPU's hardware. The first flavor of each architecture is used."""
    versions = [_release(each) for each in torches or [metadata.version("torch")]]
    for flavor in flavors:
        if flavor not in FLAVORS:
            raise ConfigError(f"aotpress knows no flavor named {flavor!r}. {suggestion(flavor, FLAVORS)}")
    jobs: dict[str, Job] = {}
    for config in configs:
        if paths := local_dependencies(config):
            raise ConfigError(
                f"{config.name} needs {paths[0]}, which a Job cannot read. "
                "Put a model on the Hub, and a picture beside the config."
            )
        build_key = config.build_key(max_autotune, stock)
        for torch, flavor in product(versions, flavors or [DEFAULT_FLAVOR]):
            job = Job(config, build_key, torch, flavor, FLAVORS[flavor].dollars_per_hour)
            if job.label not in jobs:
                job.check(Requirements.stated(config))
                jobs[job.label] = job
    return list(jobs.values())


def greatest_dollars(jobs: Sequence[Job]) -> float:
    return math.ceil(round(100 * sum(job.greatest_cost for job in jobs), 4)) / 100


def greatest_cost(jobs: Sequence[Job]) -> str:
    dollars = greatest_dollars(jobs)
    return (
        f"{len(jobs)} Job(s) cost at most ${dollars:.2f}: if none is skipped, and each runs to its timeout."
    )


def _release(text: str) -> str:
    """`2.9` and `2.9.1+cu128` are 2.9.1."""
    wanted = text.lower().removeprefix("torch").lstrip("=v").partition("+")[0]
    for version in TORCH:
        if wanted in (version, version.rpartition(".")[0]):
            return version
    raise ConfigError(f"ZeroGPU does not offer torch {text}. Choose from: {', '.join(TORCH)}.")
