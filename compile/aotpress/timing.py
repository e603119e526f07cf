"""Timing rivals fairly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def milliseconds(
    runs: Mapping[str, Callable[[], object]], seconds_per_turn: float, turns: int
) -> dict[str, float]:
    """The median time of each. They take turns, because a GPU slows down as it heats up."""
    repeats = {}
    for name, run in runs.items():
        run()
        repeats[name] = max(1, round(seconds_per_turn / seconds(run)))
    rounds = [{name: seconds(run, repeats[name]) for name, run in runs.items()} for _ in range(turns)]
    return {name: 1000 * statistics.median(each[name] for each in rounds) for name in runs}


def seconds(run: Callable[[], object], repeats: int = 1) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    _wait()
    return (time.perf_counter() - start) / repeats


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
