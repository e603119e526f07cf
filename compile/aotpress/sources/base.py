"""What a build needs of the thing that it compiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from ..config import Config
from .downloads.checkpoints import Downloader
from .samples import SEED, Sample


class Workload(Protocol):
    may_be_interrupted: ClassVar[bool]
    """Whether an example can be stopped halfway with no harm done."""

    @property
    def model(self) -> Any:
        """A pipeline or a module."""

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        """Short runs that, between them, make every call that has to be compiled."""


class SampledWorkload(Workload, Protocol):
    def sample(self, seed: int = SEED, prompt: str | None = None) -> Sample | None:
        """A full run of the first example, for people to look at. `prompt` replaces the one that it has."""

    def request(self, steps: int) -> Callable[[], object]:
        """The first example with this many steps, for the benchmark. Its inputs are made already."""


class ModelSource(Protocol):
    """A config with the files that it names. It can be sent to a GPU worker, which loads it."""

    @property
    def config(self) -> Config: ...

    @property
    def commit(self) -> str | None:
        """The commit of the model's repo."""

    def weight_bytes(self) -> int:
        """Once loaded. The config files alone tell."""

    def load(self, device: str, on_component: Callable[[str], None] = ...) -> SampledWorkload:
        """`on_component` gets each one's name before it loads, and may raise."""


class SourceType(Protocol):
    """The class of a model source, as the registry knows it."""

    def plan(self, config: Config, downloader: Downloader) -> ModelSource:
        """Finds every mistake that config files can show. It can load once `downloader` has finished."""


@dataclass(frozen=True)
class LiveWorkload:
    """A model and examples that the caller of `aotpress.publish` made."""

    may_be_interrupted: ClassVar[bool] = False
    model: Any
    runs: Sequence[Callable[[], object]]

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        def run_all() -> None:
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            with torch.random.fork_rng(gpus):
                torch.manual_seed(seed)
                for run in self.runs:
                    run()

        return [run_all]
