"""What a new process pays before and during its first step, with nothing warmed up by an earlier one."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

from .. import sources
from ..config import Config
from ..core.timing import seconds
from ..environment import detect
from ..events import Log
from ..serving.load.loader import load
from ..store import Location
from .step import denoising_step


class FreshStart(NamedTuple):
    load_seconds: float | None
    first_step_seconds: float


def in_a_fresh_process(config: Config, source: Location | None) -> FreshStart:
    """With the config's package from `source`, or else eager."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_start, config, source).result()


def _start(config: Config, source: Location | None) -> FreshStart:
    workload = sources.prepare(config, Log(config.name, lambda _: None)).load(detect().device)
    loading = seconds(lambda: load(workload.model, source, name=config.name, strict=True)) if source else None
    return FreshStart(loading, seconds(denoising_step(workload, config).run))
