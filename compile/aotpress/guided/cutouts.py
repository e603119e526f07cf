"""Random square crops, resized to a backbone's input. Their places are tensors, so one graph serves all."""

from __future__ import annotations

import torch
from torch import Tensor


def draw_boxes(count: int, picture: int, smallest: int, power: float, generator: torch.Generator) -> Tensor:
    """(count, 3): top, left and side, in pixels. A `power` above 1 favours small cutouts."""
    draws = torch.rand(count, 3, generator=generator, device=generator.device)
    sides = (smallest + draws[:, 2:] ** power * (picture - smallest)).round()
    return torch.cat([(draws[:, :2] * (picture - sides + 1)).floor(), sides], dim=1).long()


def cut(picture: Tensor, boxes: Tensor, size: int) -> Tensor:
    """(1, 3, height, width) to (count, 3, size, size), as cropping and an antialiased bilinear resize do.

    Slicing at a tensor's values does not trace, and `grid_sample` does not antialias.
    """
    top, left, side = boxes.unbind(1)
    rows = _resampling(top, side, picture.shape[2], size)
    columns = _resampling(left, side, picture.shape[3], size)
    return torch.einsum("nicw,njw->ncij", torch.einsum("nih,chw->nicw", rows, picture[0]), columns)


def _resampling(start: Tensor, side: Tensor, length: int, size: int) -> Tensor:
    """(count, size, length): how much each pixel of the picture gives to each pixel of a cutout."""
    side = side[:, None, None]
    pixels = torch.arange(length, device=side.device) - start[:, None, None] + 0.5
    centres = (torch.arange(size, device=side.device)[:, None] + 0.5) * side / size
    weights = (1 - (pixels - centres).abs() / (side / size).clamp(min=1)).relu() * (
        (pixels > 0) & (pixels < side)
    )
    return weights / weights.sum(-1, keepdim=True)
