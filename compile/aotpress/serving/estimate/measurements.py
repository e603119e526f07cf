"""The times of a pipeline's requests, in memory that a process shares with its forks."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from .dry_run import Work

CAPACITY = 32
"""Each costs its request a dry run, so later ones are not measured."""
_WIDTH = len(Work._fields) + 3
_ROUNDS = 8
_NOISE = 0.1
_PRIOR = (1.0, 0.0, 0.0, 0.0, 0.0)
"""The factor of each term of the work, of a request as such, and of the first request of a process."""
_STIFFNESS = (0.1, 0.1, CAPACITY, 0.02, 1e-6)
"""How many requests it weighs as that a term stays at its prior. The decoder's prior is measured."""
_DECODED = Work._fields.index("decoded")


class Measurements:
    def __init__(self) -> None:
        self._numbers = memoryview(mmap.mmap(-1, CAPACITY * _WIDTH * 8)).cast("d")
        self._fitted: tuple[int, Sequence[float]] = 0, _PRIOR
        self._warm_in: int | None = None

    def __len__(self) -> int:
        return sum(map(bool, self._numbers[_WIDTH - 1 :: _WIDTH]))

    @property
    def _is_cold(self) -> bool:
        """As ZeroGPU's main process always is, and so each worker that is forked from it."""
        return self._warm_in != os.getpid()

    def add(self, work: Work, seconds: float, decoder_seconds: float = 0) -> None:
        """Without a lock, which a killed worker would hold. Two at once may lose one."""
        if (count := len(self)) < CAPACITY:
            rate = decoder_seconds / (work.decoded or 1)
            for index, each in enumerate((*work, self._is_cold, rate, seconds), count * _WIDTH):
                self._numbers[index] = float(each)
        self._warm_in = os.getpid()

    def seconds(self, work: Work) -> float:
        if (count := len(self)) != self._fitted[0]:
            rows = [self._numbers[index * _WIDTH : (index + 1) * _WIDTH] for index in range(count)]
            shares = [[each / total for each in (*done, 1, is_cold)] for *done, is_cold, _, total in rows]
            prior = list(_PRIOR)
            prior[_DECODED] = min((rate for *_, rate, _ in rows if rate), default=0)
            self._fitted = count, _fitted(torch.tensor(shares, dtype=torch.float64, device="cpu"), prior)
        return float(sum(map(mul, (*work, 1, self._is_cold), self._fitted[1])))


def _fitted(shares: Tensor, expected: Sequence[float]) -> list[float]:
    """Factors that are not negative, with which each row sums to about one.

    The rows are weighted anew by their errors, so that a request which was held up counts little.
    """
    scales = shares.abs().amax(0).clamp(min=1e-12)
    rows, stiffness = shares / scales, shares.new_tensor(_STIFFNESS)
    prior, weights = shares.new_tensor(expected) * scales, rows.new_ones(len(rows))
    is_free = torch.ones_like(prior, dtype=torch.bool)
    for _ in range(_ROUNDS):
        used = rows * is_free
        factors = torch.linalg.solve(
            used.T * weights @ used + stiffness.diag(), used.T @ weights + stiffness * prior * is_free
        )
        is_free[factors.argmin()] &= factors.min() >= 0
        weights = _NOISE / (used @ factors - 1).abs().clamp(min=_NOISE)
    found: list[float] = (factors.clamp(min=0) / scales).tolist()
    return found
