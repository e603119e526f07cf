"""Timing several functions under the same conditions."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

T = TypeVar("T")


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
    _wait()
    start, result = time.perf_counter(), run()
    _wait()
    return result, time.perf_counter() - start


def kernel_milliseconds(run: Callable[[], object], is_on_gpu: bool) -> float:
    """A GPU is kept waiting until all is launched, since a graph launches faster than Python."""
    if not is_on_gpu:
        return 1000 * seconds(run)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**7)  # cycles
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
