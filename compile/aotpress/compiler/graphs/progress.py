"""How far a build has come, and whether it has time for another graph. This does not import torch."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Literal

from ...format.record import Record


class Interrupted(BaseException):
    """The build stops here, and a later GPU call goes on. Not an Exception, which counts as a failure."""


class Progress(Record):
    graphs: dict[str, str] = {}  # noqa: RUF012  pydantic copies it.
    """The names of those that are in the cache, by their keys."""
    has_eager_sample: bool = False
    has_passed: bool = False
    """Whether the graphs have passed the gate."""
    new: int = 0
    """How many of these parts this GPU call has made."""
    left: tuple[str, ...] | None = None
    """The classes of the modules that still need graphs. None before they are known."""
    measured: int = 0
    """How many parts of a search for a tuned plan this GPU call has finished."""

    @classmethod
    def read(cls, file: Path) -> Progress:
        return cls.model_validate_json(file.read_bytes()) if file.exists() else cls()

    @property
    def parts(self) -> int:
        return len(self.graphs) + self.has_eager_sample + self.has_passed

    def __str__(self) -> str:
        if self.measured:
            return f"The search for a plan has made {self.measured} more measurements, and goes on from them."
        if self.has_passed:
            return "The graphs have passed the gate. Left: the AOTI sample."
        left = ("the graphs",) if self.left is None else self.left
        done = ", ".join(self.graphs.values()) or "nothing"
        samples = "AOTI sample" if self.has_eager_sample else "samples"
        return f"Compiled so far: {done}. Left: {', '.join((*left, 'the gate'))} and the {samples}."


class ProgressTracker:
    """It keeps a `Progress` in `file`, where the parent finds it however the worker has ended."""

    def __init__(self, seconds: float = math.inf, file: Path | None = None) -> None:
        self._deadline = monotonic() + seconds
        self._longest = -math.inf
        self._file = file
        self._progress = Progress()
        self._lock = threading.Lock()

    @contextmanager
    def within_the_call(self) -> Iterator[None]:
        """A call's first part always starts. Another does if the slowest so far would fit again."""
        if (start := monotonic()) + self._longest > self._deadline:
            raise Interrupted
        yield
        self._longest = max(self._longest, monotonic() - start)

    def expect(self, module_classes: Iterable[str]) -> None:
        with self._lock:
            self._update(left=tuple(dict.fromkeys(module_classes)))

    def finish(self, module_class: str) -> None:
        self.expect(each for each in self._progress.left or () if each != module_class)

    def add(self, key: str, name: str, is_new: bool) -> None:
        with self._lock:
            before = self._progress
            self._update(graphs=before.graphs | {key: name}, new=before.new + is_new)

    def reach(self, part: Literal["has_eager_sample", "has_passed"], is_new: bool) -> None:
        with self._lock:
            self._update(**{part: True}, new=self._progress.new + is_new)

    def add_measurement(self) -> None:
        with self._lock:
            self._update(measured=self._progress.measured + 1)

    def _update(self, **changes: object) -> None:
        self._progress = self._progress.model_copy(update=changes)
        if self._file:
            (draft := self._file.with_suffix(".new")).write_text(self._progress.model_dump_json())
            draft.replace(self._file)
