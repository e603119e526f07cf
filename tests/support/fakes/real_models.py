"""Repos for the shipped configs' models: config files of full size, and a listing with the weights' sizes."""

import functools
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
_OTHER_RUNTIMES = ("model.onnx", "model.onnx_data", "openvino_model.bin", "openvino_model.xml")
# As public download scripts list these repos: the shards of a component, and the files for other uses.
SHARDS = {
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": {"transformer": 12, "transformer_2": 12, "text_encoder": 3},
    "Lightricks/LTX-2": {"transformer": 8, "text_encoder": 11},
    "stabilityai/stable-diffusion-xl-base-1.0": {"unet": 1},
}
UNUSED = {
    "Lightricks/LTX-2": [
        "ltx-2-19b-distilled.safetensors",
        "latent_upsampler/diffusion_pytorch_model.safetensors",
        "text_encoder/diffusion_pytorch_model-00001-of-00012.safetensors",
    ],
    "black-forest-labs/FLUX.2-klein-4B": ["flux-2-klein-4b.safetensors"],
    "stabilityai/stable-diffusion-xl-base-1.0": [
        "sd_xl_base_1.0.safetensors",
        "vae_1_0/diffusion_pytorch_model.safetensors",
        "vae_decoder/model.onnx",
        "text_encoder_2/model.fp16.safetensors",
        *(f"{part}/{name}" for part in ("unet", "text_encoder_2") for name in _OTHER_RUNTIMES),
        *(f"{part}/diffusion_pytorch_model.fp16.safetensors" for part in ("unet", "vae")),
        *(f"{part}/diffusion_flax_model.msgpack" for part in ("unet", "vae")),
    ],
}


def put_on(hub, config):
    if config.guided:
        backbone = config.random.get("backbone", {"class": "SiglipModel"})
        _put(hub, config.guided.backbone, lambda: _component(backbone))
    if config.guided and config.guided.adm:
        _put(hub, config.model, lambda: ({}, {config.guided.adm.file: _ADM_BYTES}))
    elif config.model:
        name = config.pipeline or "DDPMPipeline"
        _put(hub, config.model, lambda: _pipeline(config.model, name, config.at_full_size().random or _DDPM))


def _put(hub, repo, contents):
    """Configs share repos, and making a repo's contents is slow."""
    if repo not in hub.repos:
        files, sizes = contents()
        hub.commit(repo, files | {path: f"{repo}/{path}".encode() for path in sizes})
        hub.sizes |= {(repo, path): size for path, size in sizes.items()}


def _pipeline(repo, name, specs):
    index, files, sizes = {"_class_name": name}, {}, {}
    for component, spec in specs.items():
        if isinstance(spec, dict):
            cls = spec["class"].replace("ByteTokenizer", "PreTrainedTokenizerFast")
            library = "diffusers" if hasattr(diffusers, cls) else "transformers"
            index[component] = cls.split(".") if "." in cls else [library, cls]
            made = _component(spec, SHARDS.get(repo, {}).get(component))
            for ours, theirs in zip((files, sizes), made, strict=True):
                ours |= {f"{component}/{path}": each for path, each in theirs.items()}
    unused = dict.fromkeys(UNUSED.get(repo, ["for-other-tools.safetensors"]), max(sizes.values()))
    return files | {"model_index.json": json.dumps(index).encode()}, sizes | unused


def _component(spec, count=None):
    """Its small files, and the sizes of its large ones."""
    return _made(json.dumps(spec), count)


@functools.cache
def _made(text, count):
    spec = json.loads(text)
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
    count = count or -(-size // _SHARD_BYTES)
    if count == 1:
        return files, {f"{stem}.safetensors": size}
    shards = [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    files[f"{stem}.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    return files, dict.fromkeys(shards, size // count)
