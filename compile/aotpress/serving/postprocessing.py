"""Makes a pipeline's pictures on the GPU, with the same values. diffusers does it in NumPy, on one core."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

_STEPS = ("postprocess", "pt_to_numpy", "numpy_to_pil")
_BASES = ("diffusers.image_processor.VaeImageProcessor", "diffusers.video_processor.VideoProcessor")


def install(pipe: Any) -> None:
    for processor in _processors(pipe):
        for name, ours in _REPLACEMENTS.items():
            if _is_diffusers(processor, name):
                vars(processor).setdefault(name, partial(ours, processor))


def remove(pipe: Any) -> None:
    for processor in _processors(pipe):
        for name in _REPLACEMENTS:
            if _is_ours(processor, name):
                del vars(processor)[name]


def _is_ours(processor: Any, name: str) -> bool:
    return getattr(vars(processor).get(name), "func", None) is _REPLACEMENTS[name]


def _processors(pipe: Any) -> Iterator[Any]:
    cls = getattr(sys.modules.get("diffusers.image_processor"), "VaeImageProcessor", ())
    return (each for each in vars(pipe).values() if isinstance(each, cls))


def _postprocess(processor: Any, image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
    own = partial(type(processor).postprocess, processor, image)
    if not (output_type in ("pil", "np") and _is_rgb(image, 4) and _has_diffusers_steps(processor)):
        return own(output_type, *args, **kwargs)
    pixels = _channels_last(own("pt", *args, **kwargs))
    if output_type == "np":
        return _array(pixels)
    if not ((pixels >= 0) & (pixels <= 1)).all():  # each library casts NaN and the like in its own way
        return own(output_type, *args, **kwargs)
    from PIL import Image

    return list(map(Image.fromarray, pixels.mul_(255).round_().byte().cpu().numpy()))


def _postprocess_video(processor: Any, video: Any, output_type: str = "np", **kwargs: Any) -> Any:
    """diffusers would copy the arrays once more, to stack them."""
    own = type(processor).postprocess_video
    is_diffusers = _is_diffusers(processor, "postprocess_video") and _has_diffusers_steps(processor)
    if output_type == "np" and _is_rgb(video, 5) and is_diffusers and _is_ours(processor, "postprocess"):
        return _array(_channels_last(own(processor, video, "pt", **kwargs)))
    return own(processor, video, output_type, **kwargs)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "postprocess": _postprocess,
    "postprocess_video": _postprocess_video,
}


def _is_rgb(value: Any, dims: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == dims and value.shape[1] == 3


def _channels_last(images: Tensor) -> Tensor:
    return images.movedim(-3, -1).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _array(pixels: Tensor) -> Any:
    """A video's copy is mostly page faults. NumPy asks for huge pages, and `zero_` uses all cores."""
    import numpy as np

    torch.from_numpy(array := np.empty(pixels.shape, np.float32)).zero_().copy_(pixels)
    return array


def _has_diffusers_steps(processor: Any) -> bool:
    """A subclass or the program may have replaced one."""
    return all(_is_diffusers(processor, name) for name in _STEPS) and not vars(processor).keys() & _STEPS[1:]


def _is_diffusers(processor: Any, name: str) -> bool:
    """Whether its class has the library's own method. Another may take other arguments."""
    method = getattr(type(processor), name, None)
    home = [getattr(method, each, "") for each in ("__module__", "__qualname__")]
    return ".".join(home).removesuffix(f".{name}") in _BASES
