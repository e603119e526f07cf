"""Counts and reasons in memory that a process shares with its forks.

Each process writes to a page of its own, chosen by its id. So there is no lock for a killed worker to hold.
"""

from __future__ import annotations

import mmap
import os

_PAGES = 256
_TEXT_BYTES = 16384
_COMPILED, _EAGER, _LENGTH = range(3)


class Tally:
    def __init__(self) -> None:
        self._numbers = memoryview(mmap.mmap(-1, _PAGES * 3 * 8)).cast("Q")
        self._texts = mmap.mmap(-1, _PAGES * _TEXT_BYTES)  # what is never written takes no memory
        self._seen = [0] * len(self._numbers)

    def count(self, is_compiled: bool) -> None:
        index = 3 * (os.getpid() % _PAGES) + (_COMPILED if is_compiled else _EAGER)
        self._numbers[index] += 1
        self._seen[index] += 1

    def add_reason(self, reason: str) -> None:
        page, line = os.getpid() % _PAGES, reason.encode(errors="replace") + b"\0"
        if (length := self._numbers[3 * page + _LENGTH]) + len(line) <= _TEXT_BYTES:
            start = page * _TEXT_BYTES + length
            self._texts[start : start + len(line)] = line
            self._numbers[3 * page + _LENGTH] += len(line)

    def news(self) -> tuple[int, int, list[str]]:
        """The calls that other processes have counted since the last time, and the reasons added."""
        before, self._seen = self._seen, self._numbers.tolist()
        compiled, eager = (sum(self._seen[each::3]) - sum(before[each::3]) for each in (_COMPILED, _EAGER))
        lengths = enumerate(zip(before[_LENGTH::3], self._seen[_LENGTH::3], strict=True))
        text = b"".join(
            self._texts[page * _TEXT_BYTES + start : page * _TEXT_BYTES + end]
            for page, (start, end) in lengths
        )
        return compiled, eager, text.decode(errors="replace").split("\0")[:-1]
