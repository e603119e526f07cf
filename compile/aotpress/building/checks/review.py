"""The mistakes in a config that can be found in seconds, for an author who waits for the answer."""

from __future__ import annotations

import inspect
import json

from ... import sources
from ...compiler import passes
from ...config import Config
from ...environment import expected
from ...errors import ConfigError
from ...events import Log
from ...sources.pipeline import PipelineSource
from .paths import require_paths
from .preflight import check_inductor_options


def review(config: Config, log: Log) -> None:
    """Only the model's config files are downloaded."""
    passes.require_known(config.passes)
    check_inductor_options(config, expected())
    source = sources.plan(config.randomised() if config.guided else config, sources.Downloader(config, log))
    if isinstance(source, PipelineSource):
        _require_prompts(config, source.cls)
        require_paths(config, source.outline())


def _require_prompts(config: Config, pipeline: type) -> None:
    """With a picture, a pipeline may do without."""
    if "prompt" in inspect.signature(pipeline.__call__).parameters:
        for example in config.examples:
            has_picture = any(f'"{form}"' in json.dumps(example) for form in ("picture", "drawing"))
            if not (has_picture or example.keys() & {"prompt", "prompt_embeds"}):
                raise ConfigError(f"{pipeline.__name__} needs a prompt, and an example has none. Add one.")
