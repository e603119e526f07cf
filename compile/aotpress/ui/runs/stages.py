"""How far a build has come, read from the stages in its log."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ...events import Event

STEPS = {
    "Load": "load ",
    "Capture": "capture",
    "Compile": "compile ",
    "Verify": "verify ",
    "Sample": "sample with AOTI",
    "Publish": "publish ",
}
"""With the words that begin a stage of theirs."""
_GRAPH_STATES = {
    ("start", "compile"): "compiling",
    ("done", "compile"): "compiled",
    ("start", "verify"): "verifying",
    ("done", "verify"): "verified",
}
_FULLEST = 0.95
"""The bar stops here when a build takes longer than expected."""


@dataclass
class Stages:
    expected_seconds: float
    began: float = field(default_factory=time.monotonic)
    step: int = 0
    graphs: dict[str, str] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        if event.kind not in ("start", "done"):
            return
        steps = [index for index, words in enumerate(STEPS.values()) if event.text.startswith(words)]
        self.step = max([self.step, *steps])
        verb, _, rest = event.text.partition(" ")
        if rest and (state := _GRAPH_STATES.get((event.kind, verb))):
            self.graphs = self.graphs | {rest.split()[0].rstrip(","): state}  # tabs read it meanwhile

    @property
    def seconds_left(self) -> float:
        """Below zero, it takes longer than expected."""
        return self.began + self.expected_seconds - time.monotonic()

    @property
    def share(self) -> float:
        return min(1 - self.seconds_left / self.expected_seconds, _FULLEST)
