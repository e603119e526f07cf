"""A first config for a model, from its pipeline's signature and its config files."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Mapping
from typing import Any

import tomli_w

from ..config import Arguments, name_for, validated
from ..events import Log
from .downloads.checkpoints import Downloader
from .pipeline import PipelineSource

_PROMPT = "A lighthouse on a basalt cliff at dawn, with gulls in the mist"
_BATCHES = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")
_USUAL_LATENT_SIDE = 128
_MOST_STEPS = 50
"""The most steps that a sample takes. A build makes two, and some pipelines take 1,000 steps by default."""
_LARGE_GB = 36
"""With more weights than this, a ZeroGPU of size large leaves too little room for the gate."""
_HEAD = """\
# Build it with `aotpress build {name}.toml`.
# Sizes that differ between the examples become dynamic, from the smallest to the largest.
{model}
# The Space has to load the model in this dtype.
dtype = "{dtype}"

# What a build asks of ZeroGPU.
[gpu]
{gpu}"""


def starter_config(model: str, prompt: str, log: Log) -> str:
    """As commented TOML. Only the model's config files are downloaded."""
    config = validated({"name": "init", "model": model}, "The Hub id")
    source = PipelineSource.plan(config, Downloader(config, log))
    parameters = inspect.signature(source.cls.__call__).parameters
    has_vae = "vae" in source.classes
    dtype = "bfloat16" if has_vae else "float32"
    gigabytes = source.weight_bytes() / 1e9 * (1 if has_vae else 2)
    gpu = {"size": "xlarge" if gigabytes > _LARGE_GB else "large", "seconds": 300}
    head = _HEAD.format(
        name=name_for(str(config.model)),
        model=tomli_w.dumps(config.model_dump(include={"model", "revision"}, exclude_none=True)),
        dtype=dtype,
        gpu=tomli_w.dumps(gpu | {"weights_gb": math.ceil(gigabytes) or 1}),
    )
    examples = _examples(parameters, _configs(source), prompt.strip() or _PROMPT)
    return head + "".join(f"\n# {note}\n[[examples]]\n{_lines(each)}" for note, each in examples.items())


def _examples(
    parameters: Mapping[str, inspect.Parameter], configs: Mapping[str, Any], prompt: str
) -> dict[str, Arguments]:
    """By their comments."""
    height, width, step = _usual_size(parameters, configs)
    frames, steps = _default(parameters, "num_frames"), _default(parameters, "num_inference_steps") or 0

    def example(scale: float, **more: Any) -> Arguments:
        high, wide = (max(round(side * scale / step), 1) * step for side in (height, width))
        wanted: dict[str, Any] = {
            "prompt": prompt,
            "height": high,
            "width": wide,
            "num_frames": frames,
            "num_inference_steps": _MOST_STEPS if steps > _MOST_STEPS else None,
        } | more
        if "image" in parameters and list(parameters).index("image") <= 2:  # further on, it is optional
            wanted["image"] = {"drawing": [wide, high]}
        if "mask_image" in parameters:
            wanted["mask_image"] = {"drawing": [wide, high]}
        return {name: each for name, each in wanted.items() if name in parameters and each is not None}

    batch = dict.fromkeys(_BATCHES, 2 if frames else 4)
    found = {
        "The sample, and the size that kernels are tuned for.": example(1),
        "The largest batch.": example(1, **batch),
        "The smallest size, and the shortest prompt.": example(
            0.5, prompt="A fox", num_frames=frames and (frames - 1) // 32 * 8 + 1
        ),
        "The largest size, and the longest prompt.": example(
            1 if frames else 1.5, prompt=" ".join([f"{_PROMPT}."] * 12)
        ),
    }
    distinct = {json.dumps(each): note for note, each in reversed(found.items())}
    return {note: each for note, each in found.items() if note in distinct.values()}


def _usual_size(
    parameters: Mapping[str, inspect.Parameter], configs: Mapping[str, Any]
) -> tuple[int, int, int]:
    """The height, the width, and what both are multiples of."""
    vae, denoiser = configs.get("vae", {}), configs.get("transformer") or configs.get("unet", {})
    levels = next(filter(None, map(vae.get, ("block_out_channels", "encoder_block_out_channels"))), [0] * 4)
    scale = vae.get("spatial_compression_ratio") or vae.get("scale_factor_spatial") or 2 ** (len(levels) - 1)
    side = denoiser.get("sample_size")
    side = side * scale if isinstance(side, int) else min(_USUAL_LATENT_SIDE * scale, 1024)
    height, width = (_default(parameters, name) or side for name in ("height", "width"))
    step = math.gcd(height, width, max(min(8 * scale, 64), 2 * scale))
    return height, width, step


def _configs(source: PipelineSource) -> dict[str, Any]:
    assert source.checkpoint
    files = {name: source.checkpoint.component_folder(name) / "config.json" for name in source.classes}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.is_file()}


def _default(parameters: Mapping[str, inspect.Parameter], name: str) -> int | None:
    default = parameters[name].default if name in parameters else None
    return default if isinstance(default, int) else None


def _lines(example: Arguments) -> str:
    """tomli-w would give a picture a table of its own."""
    return "".join(
        f"{name} = {{ drawing = {each['drawing']} }}\n"
        if isinstance(each, dict)
        else tomli_w.dumps({name: each})
        for name, each in example.items()
    )
