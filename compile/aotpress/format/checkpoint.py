"""The index of a quantised checkpoint."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

FILE = "aotpress_checkpoint.json"
SHARDS = "quantized{suffix}.safetensors"
"""No library looks for this name, so none takes the 8-bit values for weights."""


class QuantizedComponent(BaseModel):
    layers: dict[str, tuple[str, str]]
    """By the path of a linear layer, its scheme and the dtype that it computes in."""
    tied: dict[str, str]
    """From a tensor that is not stored to the one that it is the same as."""
    files: list[str]


class CheckpointIndex(BaseModel):
    format: Literal[1] = 1
    aotpress: str
    config: str
    model: str | None
    model_commit: str | None
    dtypes: dict[str, str]
    """Those of the components that are saved as diffusers saves them."""
    quantized: dict[str, QuantizedComponent]
