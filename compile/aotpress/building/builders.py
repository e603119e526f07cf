"""The two ways to fill a package's folder: from a config, and from a model that is in memory."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from ..environment import Environment, expected
from ..events import Log
from ..format.manifest import BuildKey
from ..store.graphs import GraphCache
from .checks import preflight
from .checks.estimate import Account, estimate
from .checks.preflight import Machine, Requirements
from .request import BuildOutcome, BuildRequest, Executor
from .state import all_variants, staleness_here

if TYPE_CHECKING:
    from ..config import Config
    from ..sources.base import Workload

Prepared = TypeVar("Prepared")


class Builder(Protocol[Prepared]):
    def prepare(self, folder: Path, cache: GraphCache, log: Log) -> Prepared:
        """All that needs no GPU: the preflight and the downloads. The store may not exist yet."""

    def build(self, prepared: Prepared, log: Log, /) -> BuildOutcome:
        """Write the package's files into the folder, all but the manifest and the log."""


@dataclass(frozen=True)
class ConfigBuilder:
    config: Config
    build_key: BuildKey
    executor: Executor | None
    """None builds in this process."""
    force: bool
    account: Account

    def prepare(self, folder: Path, cache: GraphCache, log: Log) -> BuildRequest:
        config, build_key = self.config, self.build_key
        earlier = all_variants(config.name, cache.listing)
        time = estimate(config, build_key, earlier)
        machine = Machine.here(expected(), config.gpu.size, self.account)
        source, weights = preflight.checked_source(config, build_key, machine, time, log)
        current = (each for each in earlier if not (self.force or staleness_here(each, build_key)))
        published = frozenset(each.environment.variant for each in current)
        return BuildRequest(source, build_key, folder, weights, cache, time, self.account, published)

    def build(self, request: BuildRequest, log: Log) -> BuildOutcome:
        from .run_build import run_build  # takes seconds, which a skip does not need

        return (self.executor or run_build)(request, log)


@dataclass(frozen=True)
class LiveBuilder:
    workload: Workload
    config: Config
    build_key: BuildKey
    environment: Environment

    def prepare(self, folder: Path, cache: GraphCache, log: Log) -> tuple[Path, GraphCache]:
        """The model is on its device already, so memory and disk need no check."""
        machine = Machine("this machine", self.environment)
        preflight.check_here(self.config, self.build_key, machine, Requirements())
        return folder, cache

    def build(self, prepared: tuple[Path, GraphCache], log: Log) -> BuildOutcome:
        from .package import build

        return build(self.workload, self.config, self.build_key, self.environment, *prepared, log)
