"""What tells block-sparse attention how much to skip, and which tokens lie side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_TOKENS = 2**17
"""The most tokens of a picture or video whose attention can be sparse."""
_PATCH_HEIGHT = 8

Grid = tuple[int, int, int]
"""The frames, rows and columns of a picture's or a video's tokens."""


class Sparsity(NamedTuple):
    """Three inputs of a graph. Their shapes are fixed, so they add no axis to it."""

    share: Tensor
    """(1,) in float32: the share of the tiles of keys that each block of queries visits."""
    pixels: Tensor
    """(1,) in int32: how many of the tokens are on a grid. The others, such as text, stay dense."""
    order: Tensor
    """(MAX_TOKENS,) in int32: the indices of those, patch by patch. Negative ones count from the end."""

    @classmethod
    def of(
        cls, share: float, grids: Sequence[Grid], text_first: bool, device: torch.device | str
    ) -> Sparsity:
        order = _patch_order(grids)
        order = order[: len(order) * (len(order) <= MAX_TOKENS)]
        padded = F.pad(order - len(order) * text_first, (0, MAX_TOKENS - len(order)))
        return cls(
            torch.tensor([share], dtype=torch.float32, device=device),
            torch.tensor([len(order)], dtype=torch.int32, device=device),
            padded.to(device, torch.int32),
        )

    @classmethod
    def dense(cls, device: torch.device | str) -> Sparsity:
        return cls.of(1, (), False, device)

    def arranged(self, tokens: int) -> Sparsity:
        """With an `order` of all the tokens, the dense ones last. At a share of one, all are dense."""
        pixels = torch.where((self.share < 1) & (self.pixels <= tokens), self.pixels, 0)
        places = torch.arange(tokens, dtype=torch.int32, device=pixels.device)
        listed = self.order[places.clamp(max=MAX_TOKENS - 1).long()]
        dense = torch.where(self.order[:1] < 0, places - pixels, places)
        order = torch.where(places < pixels, torch.where(listed < 0, listed + tokens, listed), dense)
        return Sparsity(self.share, pixels, order)


def _patch_order(grids: Sequence[Grid]) -> Tensor:
    """Bands of eight rows, column by column and in alternating directions. Any run of it is compact."""
    parts, start = [torch.zeros(0, dtype=torch.int64, device="cpu")], 0
    for frames, rows, columns in grids:
        tokens = torch.arange(start, start := start + frames * rows * columns, device="cpu")
        bands = tokens.view(frames, rows, columns).split(_PATCH_HEIGHT, 1)
        turned = (band.flip(2) if index % 2 else band for index, band in enumerate(bands))
        parts.append(torch.cat([each.mT.flatten(1) for each in turned], 1).flatten())
    return torch.cat(parts)
