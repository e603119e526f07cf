"""A diffusers pipeline as a model source."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import diffusers
import torch
from torch import nn

from ..config import Arguments, Config, Video
from ..errors import ConfigError, summary
from .arguments import arguments
from .components import (
    component_classes,
    dtype_of,
    library_class,
    load_component,
    plan_external_component,
    read_index,
)
from .downloads.checkpoints import Checkpoint, Downloader
from .random_weights import make, random_like, weight_bytes
from .samples import SEED, Sample, with_prompt
from .signatures import require_fitting, require_known, require_numbers


@dataclass(frozen=True)
class PipelineSource:
    config: Config
    cls: Any
    checkpoint: Checkpoint | None
    classes: dict[str, Any]
    """The class of each component."""
    external: dict[str, Path]
    """The folders of components from other repos."""

    @classmethod
    def plan(cls, config: Config, downloader: Downloader) -> PipelineSource:
        real = config.weights == "real"
        pipeline = _pipeline_class(config.pipeline, config) if config.pipeline else None
        checkpoint = None
        saved: dict[str, Any] = {}
        if config.model and (real or not (config.random and pipeline)):
            index = read_index(checkpoint := downloader.open(config.model, config.revision), downloader)
            pipeline = pipeline or _pipeline_class(index.get("_class_name"), config)
            saved = component_classes(index, pipeline, config.model)
        classes = saved | {
            name: library_class(each.cls) for name, each in config.components.items() if each.cls
        }
        for name in config.components.keys() - classes.keys():
            if not isinstance(spec := config.random.get(name), dict):
                raise ConfigError(f"{config.name}: the model has no `{name}`. Give the component a `class`.")
            classes[name] = library_class(spec.get("class"))
        if pipeline and not checkpoint:
            require_known(config.random, inspect.signature(pipeline).parameters, pipeline, config)
        for name in config.components:
            require_fitting(name, classes[name], saved.get(name), config)

        external = {
            name: plan_external_component(name, each, classes[name], downloader)
            for name, each in config.components.items()
            if each.model and not config.is_randomised
        }
        for name, component in classes.items():
            if checkpoint and name not in external:
                downloader.want_component(checkpoint, checkpoint.subfolder(name), component if real else None)
        return cls(config, pipeline, checkpoint, classes, external)

    @property
    def commit(self) -> str | None:
        return self.checkpoint.commit if self.checkpoint else None

    def weight_bytes(self) -> int:
        return weight_bytes(self.outline().components.values())

    def outline(self) -> Any:
        """Like the pipeline in its `components`, which are on the meta device."""

        def outline(name: str) -> Any:
            cls, dtype = self.classes.get(name, object), dtype_of(name, self.config)
            folder = self._folder(name)
            try:
                if folder is None:
                    return make(self.config.random.get(name), dtype, "meta")
                return random_like(cls, folder, dtype, "meta") if issubclass(cls, nn.Module) else None
            except Exception as error:  # a constructor may raise anything for values that it did not expect
                place = f"`random.{name}`" if folder is None else f"`components.{name}.class`"
                raise ConfigError(f"{self.config.name} in {place}: {summary(error)}") from error

        return SimpleNamespace(components={name: outline(name) for name in self._made_here()})

    def load(self, device: str, on_component: Callable[[str], None] = lambda _: None) -> PipelineWorkload:
        parts = {}
        for name in self._made_here():
            on_component(name)
            parts[name] = self._component(name, device)
        if self.checkpoint is None:
            parameters = inspect.signature(self.cls).parameters
            required = [name for name, each in parameters.items() if each.default is each.empty]
            pipe = self.cls(**dict.fromkeys(required) | parts)
        else:
            pipe = self.cls.from_pretrained(self.checkpoint.folder, local_files_only=True, **parts)
        pipe.set_progress_bar_config(disable=True)
        return PipelineWorkload(pipe.to(device), self.config)

    def _made_here(self) -> list[str]:
        """A checkpoint's pipeline loads the other components itself."""
        modules = [name for name, cls in self.classes.items() if issubclass(cls, nn.Module)]
        return sorted({*self.config.components, *(modules if self.checkpoint else self.config.random)})

    def _folder(self, name: str) -> Path | None:
        return self.external.get(name) or (
            self.checkpoint.component_folder(name) if self.checkpoint else None
        )

    def _component(self, name: str, device: str) -> Any:
        cls, dtype = self.classes.get(name, object), dtype_of(name, self.config)
        if (folder := self._folder(name)) is None:
            part = make(self.config.random.get(name), dtype, device)
        elif issubclass(cls, nn.Module) and self.config.weights == "random" and name not in self.external:
            part = random_like(cls, folder, dtype, device)
        else:
            part = load_component(cls, folder, dtype)

        settings = self.config.components[name].settings if name in self.config.components else {}
        return cls.from_config(part.config, **settings) if issubclass(cls, diffusers.SchedulerMixin) else part


@dataclass(frozen=True)
class PipelineWorkload:
    may_be_interrupted: ClassVar[bool] = True
    model: Any
    config: Config

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        short: Arguments = {"num_inference_steps": self.config.capture_steps}
        if self._can_skip_decoding():
            short["output_type"] = "latent"
        return [partial(self._run, example, short, seed) for example in self.config.examples]

    def sample(self, seed: int = SEED, prompt: str | None = None) -> Sample | None:
        output = self._run(with_prompt(self.config.examples[0], prompt), {"output_type": "np"}, seed)
        return Sample.of(output, (self.config.video or Video()).fps)

    def request(self, steps: int) -> Callable[[], object]:
        return self._call(self.config.examples[0], {"num_inference_steps": steps}, SEED)

    def _run(self, example: Arguments, overrides: Arguments, seed: int) -> Any:
        return self._call(example, overrides, seed)()

    def _call(self, example: Arguments, overrides: Arguments, seed: int) -> Callable[[], Any]:
        torch.manual_seed(seed)  # not every draw goes through the generator
        pipe = self.model
        given = arguments(example, self.config, pipe.device, getattr(pipe, "vae_scale_factor_temporal", 1))
        ours: dict[str, Any] = {**overrides, "generator": torch.Generator().manual_seed(seed)}
        if "num_inference_steps" in ours:
            if given.keys() & {"sigmas", "timesteps"}:  # the example has its own schedule
                del ours["num_inference_steps"]
            elif 0 < given.get("strength", 1) < 1:  # the pipeline runs only this share of its steps
                ours["num_inference_steps"] = math.ceil(ours["num_inference_steps"] / given["strength"])
        accepted = inspect.signature(pipe.__call__).parameters
        return partial(pipe, **given | {name: value for name, value in ours.items() if name in accepted})

    def _can_skip_decoding(self) -> bool:
        return hasattr(self.model, "vae") and not any(
            each.startswith("vae") for each in (*(self.config.targets or ()), *self.config.auxiliary)
        )


def _pipeline_class(name: object, config: Config) -> Any:
    """Also holds the config's examples and components against the class."""
    cls = library_class(name)
    if not issubclass(cls, diffusers.DiffusionPipeline):
        raise ConfigError(f"{name} is not a diffusers pipeline. Set `pipeline` to one, such as FluxPipeline.")
    require_known(config.components, inspect.signature(cls).parameters, cls, config)
    parameters = list(inspect.signature(cls.__call__).parameters.values())[1:]
    for example in config.examples:
        require_known(
            example, [each.name for each in parameters if each.kind is not each.VAR_KEYWORD], cls, config
        )
        require_numbers(example, {each.name: each for each in parameters}, config)
        arguments(example, config, "cpu")
    return cls
