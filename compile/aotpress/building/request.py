"""What a GPU worker is asked to build, and what it answers. Importing this does not import torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..events import Log
from ..format.manifest import BuildKey, Manifest
from ..store.graphs import GraphCache
from .checks.estimate import Account, Estimate

if TYPE_CHECKING:
    from ..sources.base import ModelSource


@dataclass(frozen=True)
class GpuCall:
    """The part of a build that one worker does. Only ZeroGPU limits that."""

    seconds: float = math.inf
    progress_file: Path | None = None
    earlier_seconds: float = 0
    """How long the calls before it held the GPU."""

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.seconds)


@dataclass(frozen=True)
class BuildRequest:
    source: ModelSource
    build_key: BuildKey
    folder: Path
    """It is empty, and gets the package's files."""
    weight_bytes: float
    cache: GraphCache
    time: Estimate
    """Of the whole build."""
    account: Account
    published: frozenset[str] = frozenset()
    """Variants that need no build. A ZeroGPU worker may turn out to have the GPU of one of them."""
    call: GpuCall = field(default_factory=GpuCall)


@dataclass(frozen=True)
class AlreadyPublished:
    """Once it had the GPU, the build found that the store has a package for it."""


BuildOutcome = Manifest | AlreadyPublished

Executor = Callable[[BuildRequest, Log], BuildOutcome]
"""Decides where `run_build` runs: it is that function itself, or `workers.run_in_worker`."""
