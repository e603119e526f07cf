"""A diffusers pipeline as the subject of a build."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import torch
from torch import nn

from ..config import Arguments, Config, Video, suggestion
from ..errors import ConfigError
from ..events import Log
from .arguments import arguments
from .checkpoints import INDEX, Checkpoint, Downloader, pipeline_files
from .components import dtype_of, fetch_component, library_class, load_component, read_index
from .random_weights import make, random_like
from .samples import SEED, Sample


@dataclass(frozen=True)
class PipelineSource:
    config: Config
    cls: Any
    checkpoint: Checkpoint | None
    classes: dict[str, Any]
    """Of the components."""
    borrowed: dict[str, Path]
    """The folders of components from other repos."""

    @classmethod
    def prepare(cls, config: Config, log: Log) -> PipelineSource:
        real, downloader = config.weights == "real", Downloader(config, log)
        foreign = [
            name for name, each in config.components.items() if each.model and not config.is_randomised
        ]
        pipeline = _pipeline_class(config.pipeline, config) if config.pipeline else None
        checkpoint = None
        classes: dict[str, Any] = {}
        if config.model and (real or not (config.random and pipeline)):
            choose = partial(pipeline_files, weights=real, without=foreign)
            checkpoint = downloader.fetch(config.model, config.revision, choose)
            named, classes = read_index(checkpoint.folder, config.model)
            pipeline = pipeline or _pipeline_class(named, config)
        classes |= {name: library_class(each.cls) for name, each in config.components.items() if each.cls}
        borrowed = {name: fetch_component(name, config.components[name], downloader) for name in foreign}
        for name in config.components.keys() - classes.keys():
            if not isinstance(spec := config.random.get(name), dict):
                raise ConfigError(f"{config.name}: the model has no `{name}`. Give the component a `class`.")
            classes[name] = library_class(spec.get("class"))
        return cls(config, pipeline, checkpoint, classes, borrowed)

    @property
    def commit(self) -> str | None:
        return self.checkpoint.commit if self.checkpoint else None

    def load(self, device: str) -> PipelineSubject:
        config = self.config
        if self.checkpoint is None:
            parameters = inspect.signature(self.cls).parameters
            required = [name for name, each in parameters.items() if each.default is each.empty]
            parts = {name: self._component(name, device) for name in {*config.random, *config.components}}
            pipe = self.cls(**dict.fromkeys(required) | parts)
        else:
            modules = [name for name, cls in self.classes.items() if issubclass(cls, nn.Module)]
            ours = {*config.components, *(modules if config.weights == "random" else ())}
            pipe = self.cls.from_pretrained(
                self.checkpoint.folder,
                dtype=getattr(torch, config.dtype),
                local_files_only=True,
                **{name: self._component(name, device) for name in ours},
            )
        pipe.set_progress_bar_config(disable=True)
        return PipelineSubject(pipe.to(device), config)

    def _component(self, name: str, device: str) -> Any:
        cls, dtype = self.classes.get(name, object), dtype_of(name, self.config)
        if name in self.borrowed:
            part = load_component(cls, self.borrowed[name], dtype)
        elif self.checkpoint is None:
            part = make(self.config.random.get(name), dtype, device)
        elif issubclass(cls, nn.Module) and self.config.weights == "random":
            part = random_like(cls, self.checkpoint.home(name), dtype, device)
        else:
            part = load_component(cls, self.checkpoint.home(name), dtype)

        settings = self.config.components[name].settings if name in self.config.components else {}
        is_scheduler = issubclass(cls, diffusers.SchedulerMixin)
        _require_known(settings, inspect.signature(cls).parameters if is_scheduler else (), cls, self.config)
        return cls.from_config(part.config, **settings) if is_scheduler else part


@dataclass(frozen=True)
class PipelineSubject:
    may_be_interrupted: ClassVar[bool] = True
    model: Any
    config: Config

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        short: Arguments = {"num_inference_steps": self.config.capture_steps}
        if self._can_skip_decoding():
            short["output_type"] = "latent"
        return [partial(self._run, example, short, seed) for example in self.config.examples]

    def sample(self) -> Sample | None:
        output = self._run(self.config.examples[0], {"output_type": "pil"}, SEED)
        return Sample.of(output, (self.config.video or Video()).fps)

    def _run(self, example: Arguments, overrides: Arguments, seed: int) -> Any:
        torch.manual_seed(seed)  # not every draw goes through the generator
        pipe = self.model
        given = arguments(example, self.config, pipe.device, getattr(pipe, "vae_scale_factor_temporal", 1))
        ours = {**overrides, "generator": torch.Generator().manual_seed(seed)}
        if "num_inference_steps" in ours:
            if given.keys() & {"sigmas", "timesteps"}:  # the example has its own schedule
                del ours["num_inference_steps"]
            elif 0 < given.get("strength", 1) < 1:  # the pipeline runs only this share of its steps
                ours["num_inference_steps"] = math.ceil(self.config.capture_steps / given["strength"])
        accepted = inspect.signature(pipe.__call__).parameters
        return pipe(**given | {name: value for name, value in ours.items() if name in accepted})

    def _can_skip_decoding(self) -> bool:
        return hasattr(self.model, "vae") and not any(
            each.startswith("vae") for each in self.config.targets or ()
        )


def check(config: Config, log: Log) -> None:
    named: object = config.pipeline
    if config.model:
        index = Downloader(config, log).fetch(
            config.model, config.revision, lambda files: [*{INDEX} & {*files}]
        )
        named = named or read_index(index.folder, config.model)[0]
    _pipeline_class(named, config)


def _pipeline_class(name: object, config: Config) -> Any:
    """Also holds the config's examples and components against the class."""
    cls = library_class(name)
    if not issubclass(cls, diffusers.DiffusionPipeline):
        raise ConfigError(f"{name} is not a diffusers pipeline. Set `pipeline` to one, such as FluxPipeline.")
    _require_known(config.components, inspect.signature(cls).parameters, cls, config)
    parameters = list(inspect.signature(cls.__call__).parameters.values())[1:]
    for example in config.examples:
        _require_known(
            example, [each.name for each in parameters if each.kind is not each.VAR_KEYWORD], cls, config
        )
        _require_numbers(example, {each.name: each for each in parameters}, config)
        arguments(example, config, "cpu")
    return cls


def _require_numbers(example: Arguments, parameters: dict[str, inspect.Parameter], config: Config) -> None:
    for name, value in example.items():
        if isinstance(value, str) and re.fullmatch(
            r"(<class ')?(int|float)('>| \| None)?", str(parameters[name].annotation)
        ):
            raise ConfigError(f"{config.name}: `{name}` takes a number. Write it without quotes.")


def _require_known(names: Collection[str], known: Collection[str], cls: type, config: Config) -> None:
    for name in names:
        if name not in known:
            cure = suggestion(name, known) if known else "Only a scheduler has `settings`."
            raise ConfigError(f"{config.name}: {cls.__name__} takes no `{name}`. {cure}")
