"""A diffusers pipeline as the subject of a build."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers
import torch
from PIL import Image, ImageOps

from ..config import Arguments, Config, suggestion
from ..errors import ConfigError, SetupError
from ..events import Log
from .checkpoints import INDEX, Checkpoint, Downloader, pipeline_files
from .random_weights import library_class, make, random_components
from .samples import Sample, drawing

_SAMPLE_SEED = 0


@dataclass(frozen=True)
class PipelineSource:
    """A config whose files are on the disk. It can be sent to a GPU worker, which loads it."""

    config: Config
    checkpoint: Checkpoint | None

    @classmethod
    def prepare(cls, config: Config, log: Log) -> PipelineSource:
        """Download, and find every mistake that can be found without loading weights."""
        real = config.weights == "real"
        checkpoint = None
        if config.pipeline:
            _check_examples(config, _pipeline_class(config.pipeline))
        if config.model and (real or not (config.random and config.pipeline)):
            choose = partial(pipeline_files, weights=real)
            checkpoint = Downloader(config, log).fetch(config.model, config.revision, choose)
            if not (checkpoint.folder / INDEX).is_file():
                raise SetupError(f"{config.model} has no {INDEX}. Name a diffusers pipeline.")
        source = cls(config, checkpoint)
        _check_examples(config, source._class())
        return source

    @property
    def commit(self) -> str | None:
        return self.checkpoint.commit if self.checkpoint else None

    def load(self, device: str) -> PipelineSubject:
        config, cls = self.config, self._class()
        dtype = getattr(torch, config.dtype)
        if self.checkpoint is None:
            required = (
                name for name, each in inspect.signature(cls).parameters.items() if each.default is each.empty
            )
            parts = {name: make(spec, dtype, device) for name, spec in config.random.items()}
            pipe = cls(**dict.fromkeys(required) | parts)
        else:
            folder = self.checkpoint.folder
            parts = {} if config.weights == "real" else random_components(folder, dtype, device)
            pipe = cls.from_pretrained(folder, dtype=dtype, local_files_only=True, **parts)
        pipe.set_progress_bar_config(disable=True)
        return PipelineSubject(pipe.to(device), config)

    def _class(self) -> Any:
        if self.config.pipeline or self.checkpoint is None:
            return _pipeline_class(self.config.pipeline)
        return _pipeline_class(json.loads((self.checkpoint.folder / INDEX).read_bytes()).get("_class_name"))


@dataclass(frozen=True)
class PipelineSubject:
    model: Any
    config: Config

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        short: Arguments = {"num_inference_steps": self.config.capture_steps}
        if self._can_skip_decoding():
            short["output_type"] = "latent"
        return [partial(self._run, example, short, seed) for example in self.config.examples]

    def sample(self) -> Sample | None:
        return Sample.of(self._run(self.config.examples[0], {"output_type": "pil"}, _SAMPLE_SEED))

    def _run(self, example: Arguments, overrides: Arguments, seed: int) -> Any:
        accepted = inspect.signature(self.model.__call__).parameters
        ours = {**overrides, "generator": torch.Generator().manual_seed(seed)}
        arguments = {name: _argument(value, self.config) for name, value in example.items()}
        torch.manual_seed(seed)  # not every draw goes through the generator
        return self.model(**arguments | {name: value for name, value in ours.items() if name in accepted})

    def _can_skip_decoding(self) -> bool:
        return hasattr(self.model, "vae") and not any(
            each.startswith("vae") for each in self.config.targets or ()
        )


def _pipeline_class(name: object) -> Any:
    cls = library_class(name)
    if not issubclass(cls, diffusers.DiffusionPipeline):
        raise ConfigError(f"{name} is not a diffusers pipeline. Set `pipeline` to one, such as FluxPipeline.")
    return cls


def _check_examples(config: Config, cls: Any) -> None:
    parameters = list(inspect.signature(cls.__call__).parameters.values())[1:]
    accepted = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    for example in config.examples:
        for name, value in example.items():
            if name not in accepted:
                raise ConfigError(
                    f"{config.name}: {cls.__name__} takes no `{name}`. {suggestion(name, accepted)}"
                )
            _argument(value, config)


def _argument(value: Any, config: Config) -> Any:
    """TOML has no pictures, so `{picture = "file.png"}` and `{drawing = [width, height]}` stand for them."""
    match value:
        case list():
            return [_argument(item, config) for item in value]
        case {"drawing": [int(width), int(height)]} if min(width, height) > 0:
            return drawing(width, height)
        case {"drawing": _}:
            raise ConfigError(f"{config.name}: write a drawing as {{ drawing = [width, height] }}.")
        case {"picture": file}:
            try:
                return ImageOps.exif_transpose(Image.open(config.path(str(file)))).convert("RGB")
            except OSError as error:
                raise ConfigError(
                    f"{config.name}: cannot read the picture {file!r}. Its path is relative to the config."
                ) from error
    return value
