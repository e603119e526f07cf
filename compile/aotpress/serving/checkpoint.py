"""`from_quantized`: a pipeline from a checkpoint that `aotpress quantize` wrote."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..core import locks
from ..core.collector import without_collections
from ..core.libraries import saved_class
from ..errors import DamagedError, NewerFormatError, StoreError, summary
from ..format.checkpoint import FILE, CheckpointIndex, QuantizedComponent
from ..hub import requests
from ..hub.links import is_folder, model_repo
from ..lora.fusing import protect_from_fusing
from ..precision.linear import set_weight
from ..precision.schemes import SCHEMES, scheme
from ..precision.weight import QuantizedWeight

_WRITE_IT = "Write it with `aotpress quantize`."


def from_quantized(
    source: str | os.PathLike[str], *, revision: str | None = None, token: str | None = None
) -> Any:
    """The pipeline in a folder or a model repo, on the CPU. Its weights are mapped, and not read yet."""
    folder = Path(source).expanduser() if is_folder(source) else _downloaded(str(source), revision, token)
    index = _index(folder, source)
    try:
        classes = json.loads((folder / "model_index.json").read_bytes())
        pipeline = _class("diffusers", classes["_class_name"], diffusers.DiffusionPipeline)
        with without_collections():
            parts = {
                name: _component(folder / name, classes[name], each) for name, each in index.quantized.items()
            }
    except (OSError, LookupError, ValueError, SafetensorError) as error:
        raise DamagedError(f"{source} is not whole ({summary(error)})", _WRITE_IT) from error
    protect_from_fusing(parts.values())
    dtypes = {"default": torch.float32} | {name: getattr(torch, each) for name, each in index.dtypes.items()}
    return pipeline.from_pretrained(folder, dtype=dtypes, local_files_only=True, **parts)


def _downloaded(source: str, revision: str | None, token: str | None) -> Path:
    repo = model_repo(source, or_a_folder=True)
    download = partial(snapshot_download, repo.id, revision=revision or repo.revision, token=token)
    _index(Path(requests.call(f"read {repo.id}", partial(download, allow_patterns=FILE))), source)
    return Path(requests.call(f"download {repo.id}", download))


def _index(folder: Path, source: object) -> CheckpointIndex:
    try:
        index = CheckpointIndex.model_validate_json((folder / FILE).read_bytes())
    except OSError:
        raise StoreError(f"{source} is no quantised checkpoint, since it has no {FILE}", _WRITE_IT) from None
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("format",):
            raise NewerFormatError(f"{source} is of a later format", "Upgrade aotpress.") from None
        raise DamagedError(f"The {FILE} of {source} cannot be read", _WRITE_IT) from None
    for name in {
        name for each in index.quantized.values() for name, _ in each.layers.values()
    } - SCHEMES.keys():
        raise NewerFormatError(f"{source} is quantised as {name!r}", "Upgrade aotpress.")
    return index


def _component(folder: Path, cls: list[str], index: QuantizedComponent) -> nn.Module:
    module: nn.Module = _without_weights(folder, *cls)
    stored = {key: each for file in index.files for key, each in load_file(folder / Path(file).name).items()}
    owned: dict[str, dict[str, Tensor]] = defaultdict(dict)
    parameters: dict[str, nn.Parameter] = {}
    for key, original in ({key: key for key in stored} | index.tied).items():
        path, _, attribute = key.rpartition(".")
        layer, tensor = module.get_submodule(path), stored[original]
        if attribute in layer._parameters:
            if tensor.shape != getattr(layer, attribute).shape:
                raise ValueError(f"`{key}` has another shape than its config says")
            setattr(
                layer,
                attribute,
                parameters.setdefault(original, nn.Parameter(tensor, tensor.is_floating_point())),
            )
        elif path in index.layers:
            owned[path][attribute] = tensor
        else:
            setattr(layer, attribute, tensor)
    for path, (scheme_name, dtype) in index.layers.items():
        linear: Any = module.get_submodule(path)
        tensors, shape = owned[path], linear.weight.shape
        if (tensors["qdata"].shape, len(tensors["scale"])) != (shape, shape[0]):
            raise ValueError(f"`{path}` has another shape than its config says")
        set_weight(linear, QuantizedWeight(scheme(scheme_name), tensors, shape, getattr(torch, dtype)))
    for key in (key for key, each in module.named_parameters() if each.is_meta):
        raise ValueError(f"it lacks `{key}`")
    return module.eval()


def _class(library: str, name: str, kind: Any) -> Any:
    cls = saved_class(library, name)
    if not (isinstance(cls, type) and issubclass(cls, kind)):
        raise StoreError(f"Neither diffusers nor transformers has {library}.{name}", "Upgrade them.")
    return cls


def _without_weights(folder: Path, library: str, name: str) -> Any:
    cls = _class(library, name, diffusers.ModelMixin | transformers.PreTrainedModel)
    with locks.empty_weights, init_empty_weights(include_buffers=False):
        if hasattr(cls, "load_config"):
            return cls.from_config(cls.load_config(folder))
        made = cls(cls.config_class.from_pretrained(folder))
    if (folder / "generation_config.json").exists():
        made.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return made
