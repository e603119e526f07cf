"""Timing several functions under the same conditions."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

_MIN_TURNS, _MAX_TURNS = 8, 32
_CLOSE = 1.1
_AGREEING = 3


def milliseconds(
    runs: Mapping[str, Callable[[], object]],
    seconds_per_turn: float,
    turns: int,
    switch: Callable[[str], object] = lambda _: None,
) -> dict[str, float]:
    """The median time of each. They take turns, because a GPU slows down as it heats up.

    `switch` is called, untimed, before each one's turn.
    """

    def turn(name: str, repeats: int) -> float:
        switch(name)
        return seconds(runs[name], repeats)

    repeats = {name: max(1, round(seconds_per_turn / min(turn(name, 1), turn(name, 1)))) for name in runs}
    rounds = [{name: turn(name, repeats[name]) for name in runs} for _ in range(turns)]
    return {name: 1000 * statistics.median(each[name] for each in rounds) for name in runs}


def seconds(run: Callable[[], object], repeats: int = 1) -> float:
    return timed(lambda: deque((run() for _ in range(repeats)), maxlen=0))[1] / repeats


def timed(run: Callable[[], T]) -> tuple[T, float]:
    """Its result, and the seconds until the GPU has finished it."""
    start, result = clock(), run()
    return result, clock() - start


class Timing(NamedTuple):
    ms: float
    """The shortest, since other work only adds to it."""
    is_steady: bool
    """Whether several runs came close to that."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        best = min(samples)
        return cls(best, sum(each <= _CLOSE * best for each in samples) >= _AGREEING)


def kernel_timings(runs: Sequence[Callable[[], object]], is_on_gpu: bool) -> list[Timing]:
    """They take turns until each is steady, or for a limited number of turns."""
    samples = [list[float]() for _ in runs]
    for turn in range(1, _MAX_TURNS + 1):
        for run, found in zip(runs, samples, strict=True):
            found.append(_kernel_milliseconds(run, turn) if is_on_gpu else 1000 * seconds(run))
        if turn >= _MIN_TURNS and all(Timing.of(each).is_steady for each in samples):
            break
    return list(map(Timing.of, samples))


def _kernel_milliseconds(run: Callable[[], object], turn: int) -> float:
    """The GPU is kept waiting until all is launched, since a graph launches faster than Python.

    The wait differs by turn. A fixed one could end just before another process's time slice each time.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**7 + turn * 1_370_000)  # cycles
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def clock() -> float:
    """In seconds, once the GPU has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
