"""Makes a pipeline's pictures on the GPU, with the same values. diffusers does it in NumPy, on one core."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

_STEPS = ("postprocess", "pt_to_numpy", "numpy_to_pil")


def install(pipe: Any) -> None:
    for processor in _processors(pipe):
        vars(processor).setdefault("postprocess", partial(_postprocess, processor))


def remove(pipe: Any) -> None:
    for processor in _processors(pipe):
        if getattr(vars(processor).get("postprocess"), "func", None) is _postprocess:
            del vars(processor)["postprocess"]


def _processors(pipe: Any) -> Iterator[Any]:
    cls = getattr(sys.modules.get("diffusers.image_processor"), "VaeImageProcessor", ())
    return (each for each in vars(pipe).values() if isinstance(each, cls))


def _postprocess(processor: Any, image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
    own = partial(type(processor).postprocess, processor, image)
    is_rgb = isinstance(image, Tensor) and image.ndim == 4 and image.shape[1] == 3
    if not (output_type in ("pil", "np") and is_rgb and _has_diffusers_steps(processor)):
        return own(output_type, *args, **kwargs)
    pixels = own("pt", *args, **kwargs).permute(0, 2, 3, 1)
    pixels = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if output_type == "np":
        return pixels.cpu().numpy()
    if not ((pixels >= 0) & (pixels <= 1)).all():  # each library casts NaN and the like in its own way
        return own(output_type, *args, **kwargs)
    from PIL import Image

    return list(map(Image.fromarray, pixels.mul_(255).round_().byte().cpu().numpy()))


def _has_diffusers_steps(processor: Any) -> bool:
    """A subclass or the program may have replaced one."""
    functions = (getattr(type(processor), name) for name in _STEPS)
    homes = {(each.__module__, each.__qualname__.partition(".")[0]) for each in functions}
    return (
        homes == {("diffusers.image_processor", "VaeImageProcessor")}
        and not vars(processor).keys() & _STEPS[1:]
    )
