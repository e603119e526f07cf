"""Where a denoiser's tokens lie in its pictures, from the arguments that diffusers' models have for that."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ...kernels.attention.sparsity import Grid


def grids_of(denoiser: nn.Module, arguments: Mapping[str, Any]) -> list[Grid]:
    """One for each picture or video of a sample, and none if they cannot be told."""
    latents, ids = arguments.get("hidden_states"), arguments.get("img_ids")
    if shapes := arguments.get("img_shapes"):
        return [(frames, rows, columns) for frames, rows, columns in _of_one_sample(shapes)]
    if isinstance(ids, Tensor):
        return _from_rows(ids.flatten(0, -2)[: ids.shape[-2], 1].tolist())
    if isinstance(latents, Tensor) and latents.ndim in (4, 5):
        patch = getattr(getattr(denoiser, "config", None), "patch_size", None) or 1
        patch = (1, patch, patch) if isinstance(patch, int) else (1, *patch)[-3:]
        sizes = (1, *latents.shape[2:])[-3:]
        return [(sizes[0] // patch[0], sizes[1] // patch[1], sizes[2] // patch[2])]
    frames, rows, columns = map(arguments.get, ("num_frames", "height", "width"))
    return [(frames or 1, rows, columns)] if rows and columns else []


def pixel_count(grids: list[Grid]) -> int:
    return sum(frames * rows * columns for frames, rows, columns in grids)


def _of_one_sample(shapes: Any) -> Any:
    return shapes[:1] if isinstance(shapes[0][0], int) else shapes[0]


def _from_rows(rows: list[float]) -> list[Grid]:
    """`rows` has each token's row. It goes back where another picture starts."""
    starts = [0, *(index + 1 for index, (a, b) in enumerate(pairwise(rows)) if b < a), len(rows)]
    pictures = [rows[start:end] for start, end in pairwise(starts)]
    grids = [(1, len(set(each)), each.count(each[0])) for each in pictures]
    return grids if pixel_count(grids) == len(rows) else []
