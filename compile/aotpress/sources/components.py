"""The parts of a saved pipeline: which classes they may have, and those that a config replaces."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from ..config import Component, Config
from ..core.libraries import saved_class
from ..errors import ConfigError, SetupError
from .downloads.checkpoints import Checkpoint, Downloader
from .downloads.weight_files import weight_files

_INDEX = "model_index.json"


def library_class(name: object) -> Any:
    """Only these two libraries are searched: a config never gets to run code of its own choosing."""
    family, _, own = str(name).rpartition(".")  # some parts are found only beside their pipeline
    for library in [getattr(diffusers.pipelines, family, None)] if family else (diffusers, transformers):
        if isinstance(found := getattr(library, own, None), type):
            return found
    raise ConfigError(
        f"Neither diffusers nor transformers has a class {name!r}. Check its spelling, or upgrade them."
    )


def read_index(repo: Checkpoint, downloader: Downloader) -> dict[str, Any]:
    try:
        return dict(json.loads(downloader.fetch(repo, "", _INDEX).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise SetupError(f"{repo.model} has no readable {_INDEX}. Name a diffusers pipeline.") from None


def component_classes(index: dict[str, Any], pipeline: type, model: str) -> dict[str, Any]:
    """The classes of the components in the index that the pipeline takes."""
    classes = {}
    for name in inspect.signature(pipeline).parameters:
        match index.get(name):
            case [str(library), str(cls)]:
                classes[name] = saved_class(library, cls)
                if classes[name] is None:
                    raise SetupError(
                        f"The `{name}` of {model} is {library}.{cls}, which is not in diffusers or "
                        "transformers as installed, and aotpress runs no code from a model's repo. Upgrade "
                        "them, or load the pipeline yourself and pass it to `aotpress.publish`."
                    )
    return classes


def plan_external_component(name: str, component: Component, cls: type, downloader: Downloader) -> Path:
    """Where a component is in another repo: its `subfolder`, else the one of its name, else the top."""
    repo = downloader.open(str(component.model), component.revision)
    for subfolder in [component.subfolder] if component.subfolder else [name, ""]:
        if any(each.endswith("config.json") for each in repo.names(subfolder)):
            downloader.want_component(repo, subfolder, cls)
            return repo.folder / subfolder
    raise SetupError(f"{component.model} has no config file for `{name}`. Set `subfolder` to where it is.")


def load_component(cls: Any, folder: Path, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {}
    if issubclass(cls, nn.Module):
        options["dtype"] = dtype
        weights = weight_files(cls, [path.name for path in folder.iterdir()], folder.joinpath)
        options |= {"variant": weights.variant} if weights and weights.variant else {}
    if cls.__module__.startswith("transformers."):
        options["trust_remote_code"] = False
    return cls.from_pretrained(folder, local_files_only=True, **options)


def dtype_of(name: str, config: Config) -> torch.dtype:
    own = config.components[name].dtype if name in config.components else None
    dtype: torch.dtype = getattr(torch, own or config.dtype)
    return dtype
