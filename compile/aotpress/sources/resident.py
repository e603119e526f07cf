"""A model that is read from disk and cast before a GPU is asked for, since ZeroGPU charges for that time."""

from __future__ import annotations

import mmap
from dataclasses import dataclass

import torch

from ..config import Config
from ..core.modules.components import components
from ..events import Log
from .base import ModelSource, SampledWorkload


@dataclass(frozen=True)
class ResidentSource:
    """It cannot be sent to a worker. A fork inherits it."""

    source: ModelSource
    workload: SampledWorkload

    @classmethod
    def read(cls, source: ModelSource, log: Log) -> ResidentSource:
        with log.stage("read the weights"):
            workload = source.load("cpu", log.progress)
            for name, component in components(workload.model).items():
                for weight in component.parameters():
                    log.progress(name)
                    _page_in(weight)
        return cls(source, workload)

    @property
    def config(self) -> Config:
        return self.source.config

    @property
    def commit(self) -> str | None:
        return self.source.commit

    def weight_bytes(self) -> int:
        return self.source.weight_bytes()

    def load(self, device: str, on_component: object = None) -> SampledWorkload:
        self.workload.model.to(device)
        return self.workload


def _page_in(weight: torch.Tensor) -> None:
    """A weight that needed no cast is only mapped, and would be read from the disk on its first use."""
    weight.detach().flatten()[:: mmap.PAGESIZE // weight.element_size()].clone()
