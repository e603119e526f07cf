"""A CLIP-guided sampler as a model source."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, get_args

import diffusers
import torch
import transformers
from torch import nn

from ..config import Adm, Arguments, Config, Guided, suggestion
from ..errors import ConfigError, SetupError, summary
from ..guided.adm import AdmUNet
from ..guided.backbone import ImageEncoder, TextEncoder
from ..guided.sampler import GuidedSampler
from ..guided.schedule import Schedule, Variance
from ..guided.step import GuidedStep
from .components import load_component
from .downloads.checkpoints import Checkpoint, Downloader
from .random_weights import make, random_like, random_module, weight_bytes
from .samples import SEED, Sample

_BACKBONE_PARTS = ("backbone", "tokenizer", "image_processor")


@dataclass(frozen=True)
class GuidedSource:
    config: Config
    guided: Guided
    unet: Checkpoint | None
    backbone: Checkpoint | None

    @classmethod
    def plan(cls, config: Config, downloader: Downloader) -> GuidedSource:
        _check_examples(config)
        guided, real = config.guided, config.weights == "real"
        assert guided is not None
        unet = backbone = None
        if guided.adm is None:
            if config.model is None:
                raise ConfigError(f"{config.name} has no UNet. Add a `model`, or a [guided.adm] table.")
            unet = downloader.open(config.model, config.revision)
            downloader.want_component(unet, unet.subfolder("unet"), diffusers.UNet2DModel if real else None)
            downloader.want_component(unet, unet.subfolder("scheduler"), None)
        elif config.model and real:
            unet = downloader.open(config.model, config.revision)
            subfolder, _, name = guided.adm.file.rpartition("/")
            if name not in unet.names(subfolder):
                raise SetupError(f"{config.model} has no file {guided.adm.file}. Set `file` in [guided.adm].")
            downloader.want(unet, subfolder, [name])

        if real or not all(part in config.random for part in _BACKBONE_PARTS):
            if guided.backbone is None:
                raise ConfigError(
                    f'{config.name} has no backbone. Add `backbone = "owner/name"` to [guided].'
                )
            backbone = downloader.open(guided.backbone, None)
            model = _backbone_class(downloader.fetch(backbone, "", "config.json").parent)
            downloader.want_component(backbone, "", model if real else None)
        return cls(config, guided, unet, backbone)

    @property
    def commit(self) -> str | None:
        return self.unet.commit if self.unet else None

    def weight_bytes(self) -> int:
        dtype = getattr(torch, self.config.dtype)
        if self.guided.adm:
            unet = random_module(partial(AdmUNet, self.guided.adm), dtype, "meta")
        else:
            assert self.unet is not None
            unet = random_like(diffusers.UNet2DModel, self.unet.component_folder("unet"), dtype, "meta")
        if self.backbone is None:
            return weight_bytes([unet, make(self.config.random["backbone"], dtype, "meta")])
        folder = self.backbone.folder
        return weight_bytes([unet, random_like(_backbone_class(folder), folder, dtype, "meta")])

    def load(self, device: str, on_component: Callable[[str], None] = lambda _: None) -> GuidedWorkload:
        dtype = getattr(torch, self.config.dtype)
        on_component("unet")
        unet, schedule, size = self._unet(dtype, device)
        on_component("backbone")
        backbone, tokenizer, image_processor = self._backbone(dtype, device)
        step = GuidedStep(unet, ImageEncoder(backbone, image_processor))
        sampler = GuidedSampler(
            step,
            TextEncoder(backbone, tokenizer),
            schedule,
            size,
            self.guided.cutouts,
            self.guided.smallest_cutout,
        )
        return GuidedWorkload(sampler.to(device), self.config, self.guided.capture_at)

    def _unet(self, dtype: torch.dtype, device: str) -> tuple[nn.Module, Schedule, int]:
        if shape := self.guided.adm:
            if self.unet is None:
                return random_module(partial(AdmUNet, shape), dtype, device), Schedule.of_adm(), shape.size
            return _read_adm(shape, self.unet.folder / shape.file).to(dtype), Schedule.of_adm(), shape.size

        assert self.unet is not None
        scheduler = diffusers.DDPMScheduler.from_pretrained(self.unet.component_folder("scheduler"))
        if (
            scheduler.config.variance_type not in get_args(Variance)
            or scheduler.config.prediction_type != "epsilon"
        ):
            raise SetupError(f"{self.config.model} is not a DDPM that predicts noise. Choose one that is.")
        unet = self._module(diffusers.UNet2DModel, self.unet.component_folder("unet"), dtype, device)
        return unet, Schedule(scheduler.betas, scheduler.config.variance_type), unet.config.sample_size

    def _backbone(self, dtype: torch.dtype, device: str) -> list[Any]:
        if self.backbone is None:
            return [make(self.config.random[part], dtype, device) for part in _BACKBONE_PARTS]
        folder, helpers = self.backbone.folder, (transformers.AutoTokenizer, transformers.AutoImageProcessor)
        model = self._module(_backbone_class(folder), folder, dtype, device)
        return [model, *(load_component(cls, folder, dtype) for cls in helpers)]

    def _module(self, cls: Any, folder: Path, dtype: torch.dtype, device: str) -> Any:
        if self.config.weights == "real":
            return load_component(cls, folder, dtype)
        return random_like(cls, folder, dtype, device)


@dataclass(frozen=True)
class GuidedWorkload:
    may_be_interrupted: ClassVar[bool] = True
    model: GuidedSampler
    config: Config
    capture_at: tuple[float, ...]

    def examples(self, seed: int) -> Sequence[Callable[[], object]]:
        """Single steps of the real schedule. A schedule of two steps has values that no real run sees."""

        def one_step(example: Arguments, start: float) -> None:
            options: dict[str, Any] = example | {"seed": seed, "start": start}
            next(self.model.trajectory(**options))

        return [
            partial(one_step, example, start) for example in self.config.examples for start in self.capture_at
        ]

    def sample(self, seed: int = SEED, prompt: str | None = None) -> Sample:
        example: dict[str, Any] = dict(self.config.examples[0])
        example["seed"] = example.get("seed", 0) + seed
        if prompt:
            example |= {"prompts": [prompt], "weights": None}
        return Sample([self.model(**example)])

    def request(self, steps: int) -> Callable[[], object]:
        return partial(self.model, **self.config.examples[0] | {"steps": steps})


def _read_adm(shape: Adm, file: Path) -> AdmUNet:
    with torch.device("meta"):
        unet = AdmUNet(shape)
    try:
        unet.load_state_dict(torch.load(file, map_location="cpu", weights_only=True), assign=True)
    except (RuntimeError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise SetupError(
            f"{file.name} is not a plain state dict of this UNet ({summary(error)}). Check [guided.adm]."
        ) from error
    return unet


def _backbone_class(folder: Path) -> Any:
    kind = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
    if kind not in ("clip", "siglip"):
        raise SetupError(
            f"The backbone is a model of type {kind}. Choose a CLIP, or a SigLIP of fixed resolution."
        )
    return transformers.CLIPModel if kind == "clip" else transformers.SiglipModel


def _check_examples(config: Config) -> None:
    accepted = list(inspect.signature(GuidedSampler.trajectory).parameters)[1:]
    for example in config.examples:
        for name in example.keys() - accepted:
            raise ConfigError(
                f"{config.name}: the guided sampler takes no `{name}`. {suggestion(name, accepted)}"
            )
        if "prompts" not in example:
            raise ConfigError(f"{config.name}: an example has no prompts. Add `prompts = [...]`.")
