"""The two halves of a CLIP or SigLIP model from transformers. Only the image half is in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class ImageEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, image_processor: Any) -> None:
        super().__init__()
        self.size: int = backbone.config.vision_config.image_size
        self.tower = backbone.vision_model
        self.projection = getattr(backbone, "visual_projection", nn.Identity())
        for name, values in (("mean", image_processor.image_mean), ("std", image_processor.image_std)):
            self.register_buffer(name, torch.tensor(values, device=backbone.device)[:, None, None], False)

    def forward(self, pictures: Tensor) -> Tensor:
        """(count, 3, size, size), from 0 to 1."""
        pixels = ((pictures - self.mean) / self.std).to(next(self.tower.parameters()).dtype)
        embeddings: Tensor = self.projection(self.tower(pixel_values=pixels).pooler_output)
        return embeddings.float()


class TextEncoder(nn.Module):
    def __init__(self, backbone: Any, tokenizer: Any) -> None:
        super().__init__()
        self.length: int = backbone.config.text_config.max_position_embeddings
        self.tower = backbone.text_model
        self.projection = getattr(backbone, "text_projection", nn.Identity())
        self.tokenizer = tokenizer

    def forward(self, prompts: Sequence[str]) -> Tensor:
        # As SigLIP was trained: lower case, padded in full, with no mask. To CLIP it makes no difference.
        tokens = self.tokenizer(
            [prompt.lower() for prompt in prompts],
            padding="max_length",
            max_length=self.length,
            truncation=True,
            return_tensors="pt",
        ).input_ids.to(next(self.tower.parameters()).device)
        embeddings: Tensor = self.projection(self.tower(input_ids=tokens).pooler_output)
        return embeddings.float()
