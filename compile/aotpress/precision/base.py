"""What quantisation schemes and attention backends share."""

from __future__ import annotations

from typing import ClassVar

from ..environment import Environment


class PlanPart:
    """The preflight reads its attributes without torch, so its methods import what they need."""

    label: ClassVar[str]
    """Its name in messages and on the page."""
    min_capability: ClassVar[int] = 0
    """The oldest GPU that it runs on, like 89 for sm89. With 0 it also runs on a CPU."""

    def runs_on(self, environment: Environment) -> bool:
        return environment.capability >= self.min_capability

    @property
    def requirement(self) -> str:
        return f"{self.label} needs a GPU of architecture sm{self.min_capability} or newer"
