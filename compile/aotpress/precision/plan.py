"""The precision plan: a config makes it, a manifest stores it, and the loader applies it."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

from ..environment import Environment
from ..errors import SetupError
from .attention import BACKENDS, FULL, backend
from .attention.base import AttentionBackend
from .base import PlanPart
from .schedule import Schedule
from .schemes import NONE, SCHEMES, scheme
from .schemes.base import Scheme


class PrecisionPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    quantization: dict[str, str] = Field(default_factory=dict)
    """From a pattern of module paths to the scheme that the linear layers below it are stored in."""
    attention: str = FULL
    """The attention backend."""
    lossy: Schedule = Schedule()
    """The work that a request skips. A loader refuses an option that it does not know."""

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme(name) for name in SCHEMES if name in self.quantization.values()]

    @property
    def backend(self) -> AttentionBackend | None:
        return backend(self.attention) if self.attention in BACKENDS else None

    @property
    def parts(self) -> list[PlanPart]:
        return [*self.schemes, *filter(None, [self.backend])]

    @property
    def label(self) -> str:
        """Like `FP8 + 8-bit attention`, and empty for the model's own precision."""
        unknown = {*self.quantization.values(), self.attention} - {NONE, FULL, *SCHEMES, *BACKENDS}
        return " + ".join([*(each.label for each in self.parts), *sorted(unknown), *self.lossy.options])

    @property
    def loss(self) -> tuple[bool, ...]:
        """Sorts plans by how much they change the pictures. Each is False for the model's own precision."""
        return bool(self.lossy.options), self.attention != FULL, bool(self.quantization)

    def require_support(self, environment: Environment) -> None:
        """That this process can apply it. An attention backend needs nothing, since it is in the graphs."""
        for name in set(self.quantization.values()) - {NONE, *SCHEMES}:
            raise SetupError(f"This aotpress has no quantisation scheme named {name!r}. Upgrade aotpress.")
        for name in self.lossy.model_extra or ():
            raise SetupError(f"This aotpress has no lossy option named {name!r}. Upgrade aotpress.")
        for each in self.parts:
            if not each.runs_on(environment):
                raise SetupError(
                    f"{each.requirement}, and this is {environment.architecture} ({environment.hardware}). "
                    f"Use a config without {each.label}."
                )
