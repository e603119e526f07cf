"""Finds a trace that holds for a module as it is now, and makes one only if none does."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakSet

from torch import nn

from ..core.calls.call import Call
from ..core.calls.layouts import Layout
from ..core.locks import process_lock
from ..errors import GuardError
from ..format.operations import SPELLING, Operations
from ..format.signature import Signature
from .reads.snapshot import Snapshot
from .trace import Subject, Trace, first_trace, trace

_KEEP_IT = "Keep it the same during a request, or pass it as a tensor."
_MAX_TRACES = 64
"""How many are made for a graph in `_PERIOD`, besides one for each module."""
_MAX_KNOWN = 256
"""How many are kept for a kind of call. Each block of a model may need its own."""
_MAX_SNAPSHOTS = 16
"""How many are kept for a module."""
_PERIOD = 600
_RETRY_SECONDS = 10
_ATTEMPTS = 3
"""For a trace that another thread disturbs."""

tracing_lock = process_lock()


class Current(NamedTuple):
    """A trace, with what its reads find in one module."""

    trace: Trace
    snapshot: Snapshot

    def scalar_inputs(self, call: Call) -> tuple[float, ...] | None:
        return self.trace.scalar_inputs(self.snapshot, call)

    def holds(self, call: Call) -> bool:
        return self.snapshot.is_unchanged() and self.scalar_inputs(call) is not None

    def unmet(self, call: Call) -> str | None:
        """What the trace has assumed about the arguments, and is not true of these."""
        unmet = (each.reason for each in self.trace.assumptions if not each.holds(call, self.snapshot))
        return next(unmet, None)


@dataclass
class Watch:
    """What a decision about one module rests on."""

    snapshots: dict[Current, Hashable] = field(default_factory=dict)
    """Those that are current, each with its kind of call. The decisions about one module share them."""
    checks: list[Callable[[Call], bool]] = field(default_factory=list)
    """The decision stands for each call for which all of these hold."""

    def keep(self, found: Current, kind: Hashable) -> None:
        self.snapshots.pop(found, None)
        self.snapshots[found] = kind
        if len(self.snapshots) > _MAX_SNAPSHOTS:
            del self.snapshots[next(iter(self.snapshots))]


class Strides(NamedTuple):
    """What sets a call apart from one with contiguous tensors."""

    arguments: Mapping[str, Layout]
    weights: Hashable
    unit_axes: Hashable


class Tracer:
    """For one graph. Traces are shared by the whole process, and inherited by its forks."""

    def __init__(
        self,
        signature: Signature,
        device: str,
        scalar_inputs: tuple[int, ...] | None = None,
        spelling: int = SPELLING,
    ) -> None:
        """A trace that is compared with a graph's operations has their spelling."""
        self._spelling = spelling
        self._signature = signature
        self._device = device
        self._scalar_inputs = scalar_inputs
        self._key = signature.model_dump_json(), device, scalar_inputs, spelling
        self._times: deque[float] = deque(maxlen=_MAX_TRACES)
        self._traced: WeakSet[nn.Module] = WeakSet()

    def current(
        self,
        module: nn.Module,
        call: Call,
        sizes: Mapping[str, int],
        usual_sizes: Mapping[str, int],
        expected: Operations | None,
        watch: Watch,
    ) -> Current:
        """One that holds at `sizes`, made at `usual_sizes` if that will do. `watch` gets its checks."""
        spelling, kind = expected.spelling if expected else self._spelling, self._kind(call, expected)
        subject = Subject(module, call, self._signature, self._device, spelling)

        def make(at: Mapping[str, int]) -> Trace:
            if expected:
                return trace(subject, at, expected.options, expected)
            return first_trace(subject, at, self._scalar_inputs)

        with tracing_lock:
            found = _found(kind, subject, sizes, watch) or self._at(usual_sizes, kind, subject, make, watch)
            if not found.trace.holds_at(sizes):
                found = self._at(sizes, kind, subject, make, watch)
        watch.checks.append(found.holds)
        return found

    def with_strides(
        self,
        module: nn.Module,
        call: Call,
        sizes: Mapping[str, int],
        like: Trace,
        strides: Strides,
        watch: Watch,
    ) -> Current:
        """As `like`, for tensors that are not contiguous. `sizes` also has the strides of their gaps."""
        subject = Subject(module, call, self._signature, self._device, like.spelling, strides.arguments)
        kind = (
            self._kind(call, None),
            like.options,
            like.spelling,
            frozenset(strides.arguments.items()),
            *strides[1:],
        )
        with tracing_lock:
            found = self._at(sizes, kind, subject, lambda at: trace(subject, at, like.options), watch)
        watch.checks.append(found.holds)
        return found

    def known(self, call: Call, expected: Operations | None) -> list[Trace]:
        """The most recently used comes first."""
        return _known(self._kind(call, expected))

    def _kind(self, call: Call, expected: Operations | None) -> Hashable:
        constants = self._signature.masked(call.masked(self._signature.factors))
        return self._key, constants, call.classes, expected and expected.digest

    def _at(
        self,
        sizes: Mapping[str, int],
        kind: Hashable,
        subject: Subject,
        make: Callable[[Mapping[str, int]], Trace],
        watch: Watch,
    ) -> Current:
        if found := _found(kind, subject, sizes, watch):
            return found
        self._count(subject.module, watch)
        for _ in range(_ATTEMPTS):
            made = make(sizes)
            if not made.was_disturbed and (found := _current(made, subject)):
                if len(known := _known(kind)) == _MAX_KNOWN:
                    known.remove(next((each for each in reversed(known) if each.failure), known[-1]))
                known.insert(0, made)
                watch.keep(found, kind)
                return found
        watch.checks.append(lambda _: False)
        difference = (
            made.failure.cause
            if made.failure and made.was_disturbed
            else made.reads.difference(subject.module)
        )
        raise GuardError(f"what its code reads keeps changing: {difference}", _KEEP_IT)

    def _count(self, module: nn.Module, watch: Watch) -> None:
        """A module's first trace is not counted, so that no model is too deep."""
        if module not in self._traced:
            self._traced.add(module)
            return
        now = time.monotonic()
        if len(self._times) == _MAX_TRACES and now < self._times[0] + _PERIOD:
            watch.checks.append(lambda _: time.monotonic() < now + _RETRY_SECONDS)
            raise GuardError("what its code reads changes too often to be traced each time", _KEEP_IT)
        self._times.append(now)


@lru_cache(maxsize=1024)
def _known(_: Hashable) -> list[Trace]:
    return []


def _found(kind: Hashable, subject: Subject, sizes: Mapping[str, int], watch: Watch) -> Current | None:
    def applies(each: Trace) -> bool:
        return each.raised_in in (None, os.getpid()) and each.holds_at(sizes)

    for found, its_kind in list(watch.snapshots.items()):
        if its_kind == kind and applies(found.trace) and found.scalar_inputs(subject.call) is not None:
            watch.keep(found, kind)
            return found
    for each in list(known := _known(kind)):
        if applies(each) and (made := _current(each, subject)):
            known.remove(each)
            known.insert(0, each)
            watch.keep(made, kind)
            return made
    return None


def _current(made: Trace, subject: Subject) -> Current | None:
    if not (values := made.reads.values(subject.module)):
        return None
    found = Current(made, Snapshot(made.reads.steps, values, made.reads.repeated))
    return None if found.scalar_inputs(subject.call) is None else found
