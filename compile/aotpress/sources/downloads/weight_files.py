"""Which of a folder's files `from_pretrained` reads as the weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

_VARIANTS = (None, "bf16", "fp16")
_NAMES = {
    "diffusers": (
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    ),
    "transformers": (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
}
"""In the order in which each library looks for them. A folder may have the files of both."""


@dataclass(frozen=True)
class WeightFiles:
    variant: str | None
    names: list[str]


def weight_files(cls: type, names: Collection[str], fetch: Callable[[str], Path]) -> WeightFiles | None:
    """The first set that `cls` reads and that is complete. `fetch` gives a local copy of a shard index."""
    is_transformers = any(each.__module__.startswith("transformers.") for each in cls.__mro__)
    known = _NAMES["transformers" if is_transformers else "diffusers"]
    for variant in _VARIANTS:
        for name in (each for plain in known for each in _spellings(plain, variant) if each in names):
            wanted = _shards(fetch(name)) if name.endswith(".json") else [name]
            if wanted and set(wanted) <= set(names):
                return WeightFiles(variant, wanted)
    return None


def _spellings(name: str, variant: str | None) -> list[str]:
    """An index is `a.safetensors.index.fp16.json`. Older diffusers wrote `a.safetensors.fp16.index.json`."""
    if variant is None:
        return [name]
    stem, _, suffix = name.rpartition(".")
    return [
        f"{stem}.{variant}.{suffix}",
        *[name.replace(".index.", f".{variant}.index.")] * (suffix == "json"),
    ]


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
