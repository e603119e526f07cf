"""Where a config stands in a store. Finding that out loads no weights and takes no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..compiler.passes import switched_on
from ..environment import Environment
from ..errors import DamagedError, NewerFormatError
from ..format import symbols
from ..format.manifest import BuildKey, Manifest
from ..store import Listing


@dataclass(frozen=True)
class State:
    name: str
    status: Literal["published", "missing", "stale"]
    reason: str | None = None
    """Why it is stale."""
    manifest: Manifest | None = None

    def faster_build(self, switches: Mapping[str, bool]) -> str | None:
        """What a rebuild of a published package would gain. `switches` is its config's `passes` table."""
        if self.status != "published" or (built := self.manifest) is None:
            return None
        from ..compiler.passes.base import PassContext  # imports torch

        has_lora = any(graph.lora_sha256 for graph in built.graphs)
        attention = max((graph.quantized_attention for graph in built.graphs), default=())
        context = PassContext(built.environment, frozenset(built.quantization.values()), has_lora, attention)
        newer = [
            name
            for name, each in switched_on(switches).items()
            if each.version > built.passes.get(name, 0) and each.applies(context)
        ]
        counts = [each for graph in built.graphs for each in (graph.matches, graph.lora_matches)]
        matched = [name for name in newer if any(each.get(name) for each in counts)]
        if matched:
            return f"A faster build exists, with a better {_listed(matched)}. Rebuild to get it."
        return (
            f"A faster build may exist, with a new {_listed(newer)}. Rebuild to find out." if newer else None
        )


def state_of(
    build_key: BuildKey, listing: Listing | None, environment: Environment, is_here: bool = True
) -> State:
    """`is_here` says that the package has to load on this machine."""
    try:
        found = listing.complete_manifest(build_key.name, environment.variant) if listing else None
    except DamagedError as error:
        return State(build_key.name, "stale", str(error))
    if found is None:
        return State(build_key.name, "missing")
    reason = staleness_here(found, build_key) if is_here else found.staleness(build_key)
    return State(build_key.name, "stale" if reason else "published", reason, found)


def staleness_here(found: Manifest, build_key: BuildKey) -> str | None:
    needs = [need for graph in found.graphs for need in graph.needs]
    return found.staleness(build_key) or (symbols.shortfall(needs) if needs else None)


def all_variants(name: str, listing: Listing | None) -> list[Manifest]:
    """The manifests of a config's complete packages."""
    if listing is None:
        return []
    found: list[Manifest] = []
    for variant in [variant for each, variant in listing.packages if each == name]:
        with suppress(DamagedError, NewerFormatError):
            found += filter(None, [listing.complete_manifest(name, variant)])
    return found


def lost_matches(published: Manifest, built: Manifest) -> Iterator[str]:
    """A library upgrade can change a model's code so that a pass no longer recognises it.

    Counts say nothing where a new or newer pass has matched, since it may take over others' operations.
    """
    before = {graph.name: graph.matches for graph in published.graphs}
    newer = [name for name, version in built.passes.items() if version > published.passes.get(name, 0)]
    for graph in (each for each in built.graphs if not any(map(each.matches.get, newer))):
        for name, count in graph.matches.items():
            if count < (earlier := before.get(graph.name, {}).get(name, 0)):
                yield (
                    f"{graph.name}: the pass {name} matched {count} time(s), and {earlier} in the published "
                    "package, so this one may be slower"
                )


def _listed(names: list[str]) -> str:
    return " and ".join(f"{name} pass" for name in names)
