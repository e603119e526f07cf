"""Finds a trace that holds for a module as it is now, and makes one only if none does."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from torch import nn

from ..core.calls import Call
from ..core.locks import process_lock
from ..errors import GuardError
from ..format.operations import Operations
from ..format.signature import Signature
from ..tracing.snapshot import Snapshot
from ..tracing.trace import Trace, first_trace, trace

_MAX_TRACES = 64
"""How many are kept for a graph, and how many are made for it in `_PERIOD`."""
_PERIOD = 600
_RETRY_SECONDS = 10

tracing_lock = process_lock()


@dataclass
class Watch:
    """What a decision about one module rests on."""

    snapshots: dict[Trace, Snapshot] = field(default_factory=dict)
    """Those that are current. The decisions about one module share them."""
    checks: list[Callable[[], bool]] = field(default_factory=list)
    """The decision stands for as long as all of these hold."""

    def ids_read(self) -> set[int]:
        return {id(value) for snapshot in self.snapshots.values() for value in snapshot.values}


class Tracer:
    """For one graph. Traces are shared by the whole process, and inherited by its forks."""

    def __init__(self, signature: Signature, device: str) -> None:
        self._signature = signature
        self._device = device
        self._key = signature.model_dump_json(), device
        self._times: deque[float] = deque(maxlen=_MAX_TRACES)

    def current(
        self,
        module: nn.Module,
        call: Call,
        sizes: Mapping[str, int],
        usual_sizes: Mapping[str, int],
        expected: Operations | None,
        watch: Watch,
    ) -> Trace:
        """One that holds at `sizes`, made at `usual_sizes` if that will do. `watch` gets its snapshot."""
        known = self.known(call, expected)

        def at(wanted: Mapping[str, int]) -> Trace:
            return _found(known, module, wanted, watch) or self._made(
                known, module, call, wanted, expected, watch
            )

        with tracing_lock:
            found = _found(known, module, sizes, watch) or at(usual_sizes)
            found = found if found.holds_at(sizes) else at(sizes)
        watch.checks.append(watch.snapshots[found].is_unchanged)
        return found

    def known(self, call: Call, expected: Operations | None) -> list[Trace]:
        """The most recently used comes first."""
        constants = self._signature.masked(call.constants)
        return _known((self._key, constants, call.classes, expected and expected.digest))

    def _made(
        self,
        known: list[Trace],
        module: nn.Module,
        call: Call,
        sizes: Mapping[str, int],
        expected: Operations | None,
        watch: Watch,
    ) -> Trace:
        now = time.monotonic()
        if len(self._times) == _MAX_TRACES and now < self._times[0] + _PERIOD:
            watch.checks.append(lambda: time.monotonic() < now + _RETRY_SECONDS)
            raise GuardError("what its code reads changes too often to be traced each time")
        self._times.append(now)

        arguments = (module, call, self._signature, sizes, self._device)
        made = trace(*arguments, expected.options, expected) if expected else first_trace(*arguments)
        if not _snapshot(made, module, watch):
            raise GuardError(f"what its code reads keeps changing: {made.reads.difference(module)}")
        if len(known) == _MAX_TRACES:
            known.remove(next((each for each in reversed(known) if each.failure), known[-1]))
        known.insert(0, made)
        return made


@lru_cache(maxsize=1024)
def _known(_: Hashable) -> list[Trace]:
    return []


def _found(known: list[Trace], module: nn.Module, sizes: Mapping[str, int], watch: Watch) -> Trace | None:
    for each in sorted(known, key=lambda each: each not in watch.snapshots):
        if each.raised_in in (None, os.getpid()) and each.holds_at(sizes) and _snapshot(each, module, watch):
            known.remove(each)
            known.insert(0, each)
            return each
    return None


def _snapshot(made: Trace, module: nn.Module, watch: Watch) -> bool:
    if made not in watch.snapshots and (values := made.reads.values(module)):
        watch.snapshots[made] = Snapshot(made.reads.steps, values)
    return made in watch.snapshots
