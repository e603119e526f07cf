"""What a GPU worker is asked to build, and what it answers. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..events import Log
from ..format.manifest import BuildKey, Manifest
from .checks.estimate import Estimate

if TYPE_CHECKING:
    from ..sources.base import ModelSource


@dataclass(frozen=True)
class BuildRequest:
    source: ModelSource
    build_key: BuildKey
    folder: Path
    """It is empty, and gets the package's files."""
    time: Estimate
    published: frozenset[str] = frozenset()
    """Variants that need no build. A ZeroGPU worker may turn out to have the GPU of one of them."""


@dataclass(frozen=True)
class AlreadyPublished:
    """Once it had the GPU, the build found that the store has a package for it."""


BuildOutcome = Manifest | AlreadyPublished

Executor = Callable[[BuildRequest, Log], BuildOutcome]
"""Decides where `run_build` runs: it is that function itself, or `workers.run_in_worker`."""
