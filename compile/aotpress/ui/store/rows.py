"""Where each config stands: in the store, and on this machine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from ...building.checks import preflight
from ...building.checks.estimate import Estimate, estimate
from ...building.checks.preflight import Machine, Requirements
from ...building.state import all_variants, state_of
from ...building.workflow import is_kept
from ...config import Config
from ...environment import expected
from ...errors import Error, StoreError
from ...format.manifest import BuildKey
from ...store import Listing


@dataclass(frozen=True)
class Row:
    config: Config
    build_key: BuildKey
    status: str
    """As in `building.state.State`, or `unknown`."""
    reason: str | None
    time: Estimate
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
        return cls(config, build_key, "unknown", None, time, obstacle, is_kept(build_key))


Rows = Mapping[tuple[bool, bool], Sequence[Row]]
"""By whether max_autotune and the stock format are asked for."""


def unknown_rows(configs: Iterable[Config]) -> Rows:
    keys = [(config, config.build_key()) for config in configs]  # each costs milliseconds
    return {
        (tuned, stock): [
            Row.unknown(config, key.model_copy(update={"max_autotune": tuned, "stock_format": stock}))
            for config, key in keys
        ]
        for tuned, stock in product((False, True), repeat=2)
    }


def rows_in(listing: Listing | None, configs: Iterable[Config]) -> Rows:
    variants = cache(lambda name: all_variants(name, listing))

    def observed(row: Row) -> Row:
        try:
            found = state_of(row.build_key, listing, expected())
            time = estimate(row.config, row.build_key, variants(row.config.name))
        except StoreError as error:
            return replace(row, reason=str(error))
        faster = found.faster_build(row.config.passes)
        return replace(row, status=found.status, reason=found.reason, time=time, faster_build=faster)

    return {choice: list(map(observed, rows)) for choice, rows in unknown_rows(configs).items()}
