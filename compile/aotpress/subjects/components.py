"""The parts of a saved pipeline: which classes they may have, and those that a config replaces."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from ..config import Component, Config
from ..errors import ConfigError, SetupError
from .checkpoints import INDEX, Downloader, model_files


def library_class(name: object) -> Any:
    """Only these two libraries are searched: a config never gets to run code of its own choosing."""
    for library in (diffusers, transformers):
        if isinstance(name, str) and isinstance(found := getattr(library, name, None), type):
            return found
    raise ConfigError(
        f"Neither diffusers nor transformers has a class {name!r}. Check its spelling, or upgrade them."
    )


def read_index(folder: Path, model: str) -> tuple[object, dict[str, Any]]:
    """The name of a saved pipeline's class, and the class of each component."""
    try:
        index = dict(json.loads((folder / INDEX).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise SetupError(f"{model} has no readable {INDEX}. Name a diffusers pipeline.") from None
    classes = {}
    for name, entry in index.items():
        match entry:
            case [str(library), str(cls)] if name != "_class_name":
                home = {"diffusers": diffusers, "transformers": transformers}.get(library)
                classes[name] = getattr(home or getattr(diffusers.pipelines, library, None), cls, None)
                if classes[name] is None:
                    raise SetupError(
                        f"The `{name}` of {model} is {library}.{cls}, which is not in diffusers or "
                        "transformers as installed, and aotpress runs no code from a model's repo. Upgrade "
                        "them, or load the pipeline yourself and pass it to `aotpress.publish`."
                    )
    return index.get("_class_name"), classes


def fetch_component(name: str, component: Component, downloader: Downloader) -> Path:
    """Where a component is in another repo: its `subfolder`, else the one of its name, else the top."""

    def choose(files: Collection[str]) -> list[str]:
        return next(filter(None, (model_files(files, [home], weights=True) for home in homes)), [])

    homes = [component.subfolder] if component.subfolder else [name, ""]
    repo = downloader.fetch(str(component.model), component.revision, choose).folder
    for home in homes:
        if any((repo / home).glob("*config.json")):
            return repo / home
    raise SetupError(f"{component.model} has no config file for `{name}`. Set `subfolder` to where it is.")


def load_component(cls: Any, folder: Path, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {"dtype": dtype} if issubclass(cls, nn.Module) else {}
    if cls.__module__.startswith("transformers."):
        options["trust_remote_code"] = False
    return cls.from_pretrained(folder, local_files_only=True, **options)


def dtype_of(name: str, config: Config) -> torch.dtype:
    own = config.components[name].dtype if name in config.components else None
    dtype: torch.dtype = getattr(torch, own or config.dtype)
    return dtype
