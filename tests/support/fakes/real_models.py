"""Repos for the shipped configs' models: config files of full size, and a listing with the weights' sizes."""

import json
import tempfile
from pathlib import Path

import diffusers
import torch

from aotpress.sources.components import library_class
from aotpress.sources.random_weights import make

_SAVED_IN_FLOAT32 = ("WanTransformer3DModel", "AutoencoderKLWan", "UNet2DModel", "CLIPModel", "SiglipModel")
_DDPM = {"unet": {"class": "UNet2DModel", "sample_size": 32}, "scheduler": {"class": "DDPMScheduler"}}
_ADM_BYTES = 2_230_000_000
_SHARD_BYTES = 10**10


def put_on(hub, config):
    if config.guided:
        backbone = config.random.get("backbone", {"class": "SiglipModel"})
        _put(hub, config.guided.backbone, lambda: _component(backbone))
    if config.guided and config.guided.adm:
        _put(hub, config.model, lambda: ({}, {config.guided.adm.file: _ADM_BYTES}))
    elif config.model:
        name = config.pipeline or "DDPMPipeline"
        _put(hub, config.model, lambda: _pipeline(name, config.at_full_size().random or _DDPM))


def _put(hub, repo, contents):
    """Configs share repos, and making a repo's contents is slow."""
    if repo not in hub.repos:
        files, sizes = contents()
        hub.commit(repo, files | {path: f"{repo}/{path}".encode() for path in sizes})
        hub.sizes |= {(repo, path): size for path, size in sizes.items()}


def _pipeline(name, specs):
    index, files, sizes = {"_class_name": name}, {}, {}
    for component, spec in specs.items():
        if isinstance(spec, dict):
            cls = spec["class"].replace("ByteTokenizer", "PreTrainedTokenizerFast")
            library = "diffusers" if hasattr(diffusers, cls) else "transformers"
            index[component] = cls.split(".") if "." in cls else [library, cls]
            for ours, theirs in zip((files, sizes), _component(spec), strict=True):
                ours |= {f"{component}/{path}": each for path, each in theirs.items()}
    single_file = {"for-other-tools.safetensors": sum(sizes.values())}
    return files | {"model_index.json": json.dumps(index).encode()}, sizes | single_file


def _component(spec):
    """Its small files, and the sizes of its large ones."""
    if spec["class"] == "ByteTokenizer" or not issubclass(library_class(spec["class"]), torch.nn.Module):
        return {"config.json": b"{}"}, {}
    module = make(spec, torch.float32 if spec["class"] in _SAVED_IN_FLOAT32 else torch.bfloat16, "meta")
    is_diffusers = isinstance(module, diffusers.ModelMixin)
    with tempfile.TemporaryDirectory() as folder:
        (module.save_config if is_diffusers else module.config.save_pretrained)(folder)
        files = {"config.json": Path(folder, "config.json").read_bytes()}
    if not is_diffusers:
        module.tie_weights()
    stem = "diffusion_pytorch_model" if is_diffusers else "model"
    size = sum(each.nbytes for each in module.parameters())
    count = -(-size // _SHARD_BYTES)
    if count == 1:
        return files, {f"{stem}.safetensors": size}
    shards = [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    files[f"{stem}.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    return files, dict.fromkeys(shards, size // count)
