"""Where each config stands: in the store, and on this machine."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..building import preflight
from ..building.estimate import estimate
from ..building.preflight import Machine, Requirements
from ..building.state import all_variants, state_of
from ..building.workflow import is_kept
from ..config import Config
from ..environment import expected
from ..errors import Error, StoreError
from ..format.manifest import BuildKey
from ..store import Snapshot


@dataclass(frozen=True)
class Row:
    config: Config
    status: str
    """As in `building.state.State`, or `unknown`."""
    reason: str | None
    quota: int
    """Seconds."""
    obstacle: str | None
    """Why this machine cannot build it."""
    is_kept: bool
    """Whether a finished build waits for its upload."""
    faster_build: str | None = None

    @classmethod
    def unknown(cls, config: Config, build_key: BuildKey) -> Row:
        needs = replace(Requirements.stated(config), time=(time := estimate(config, build_key)))
        try:
            preflight.check(config, build_key, Machine.here(expected(), config.gpu.size), needs)
            obstacle = None
        except Error as error:
            obstacle = str(error)
        return cls(config, "unknown", None, time.quota(), obstacle, is_kept(build_key))

    @classmethod
    def of(cls, config: Config, build_key: BuildKey, snapshot: Snapshot | None) -> Row:
        row = cls.unknown(config, build_key)
        try:
            found = state_of(build_key, snapshot, expected())
            quota = estimate(config, build_key, all_variants(config.name, snapshot)).quota()
        except StoreError as error:
            return replace(row, reason=str(error))
        faster = found.faster_build(config.passes)
        return replace(row, status=found.status, reason=found.reason, quota=quota, faster_build=faster)
