"""How a config becomes a live model with example runs."""

from ..config import Config
from ..events import Log
from .base import Source


def prepare(config: Config, log: Log) -> Source:
    """Download, and find every mistake that can be found without loading weights."""
    # Imported late: diffusers and transformers take seconds, and a plain module needs neither.
    if config.guided:
        from .guided import GuidedSource

        return GuidedSource.prepare(config, config.guided, log)

    from .pipeline import PipelineSource

    return PipelineSource.prepare(config, log)


def check(config: Config, log: Log) -> None:
    """As much of that as takes seconds: the model can be read, and its class takes the examples."""
    if config.guided:
        prepare(config.randomised(), log)
    else:
        from . import pipeline

        pipeline.check(config, log)
