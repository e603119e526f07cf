"""The registry of model sources: how a config becomes a live model with example runs."""

from pkgutil import resolve_name

from ..config import Config
from ..events import Log
from .base import ModelSource, SourceType
from .downloads.checkpoints import Downloader

__all__ = ["SOURCES", "Downloader", "plan", "prepare"]

SOURCES = {
    "setup": "setup:SetupSource",
    "guided": "guided:GuidedSource",
    "pipeline": "pipeline:PipelineSource",
}
"""From a config key to `module:Class` in this package. The first key that a config sets selects its source.

A source is imported only when it is needed, because diffusers and transformers take seconds.
"""
_DEFAULT = "pipeline"


def plan(config: Config, downloader: Downloader) -> ModelSource:
    key = next((key for key in SOURCES if getattr(config, key) is not None), _DEFAULT)
    source: SourceType = resolve_name(f"{__name__}.{SOURCES[key]}")
    return source.plan(config, downloader)


def prepare(config: Config, log: Log) -> ModelSource:
    """Plan, and download."""
    source = plan(config, downloader := Downloader(config, log))
    downloader.finish()
    return source
