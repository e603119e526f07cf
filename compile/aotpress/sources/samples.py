"""Pictures and videos that a pipeline made."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..config import Arguments
from ..errors import GateError
from ..format.tuning import Quality

SEED = 0
"""The seed of both samples."""
_SSIM_WINDOW = 7


class NotFiniteError(GateError):
    """A sample has pixels that are NaN or infinite."""


@dataclass(frozen=True)
class Sample:
    frames: list[Image.Image]
    fps: int = 1

    @classmethod
    def of(cls, output: Any, fps: int) -> Sample | None:
        """From a pipeline's output, if that holds pictures or videos as arrays. Only those show a NaN."""
        images, videos = getattr(output, "images", None), getattr(output, "frames", None)
        if isinstance(images, np.ndarray) and images.ndim == 4:
            return cls([_grid(images)])
        if isinstance(videos, np.ndarray) and videos.ndim == 5:
            return cls(list(map(_grid, videos.swapaxes(0, 1))), fps)
        return None

    @property
    def is_flat(self) -> bool:
        """Whether each frame has one colour."""
        return all(np.ptp(np.asarray(frame), axis=(0, 1)).max() <= 1 for frame in self.frames)

    def save(self, folder: Path, stem: str) -> str:
        """Returns the file's name."""
        folder.mkdir(exist_ok=True)
        first, *rest = self.frames
        if not rest:
            first.save(file := folder / f"{stem}.png")
        elif find_spec("imageio") and find_spec("imageio_ffmpeg"):
            from diffusers.utils import export_to_video

            export_to_video(
                self.frames, str(file := folder / f"{stem}.mp4"), self.fps, quality=8, macro_block_size=2
            )
        else:
            file = folder / f"{stem}.webp"
            first.save(file, save_all=True, append_images=rest, duration=round(1000 / self.fps), quality=90)
        return file.name

    def quality(self, other: Sample) -> Quality:
        return Quality(psnr=self.psnr(other), ssim=self.ssim(other))

    def psnr(self, other: Sample) -> float | None:
        """In decibels, or None for identical samples."""
        pairs = zip(self.frames, other.frames, strict=True)
        error = np.mean(
            [np.mean((np.asarray(a, np.float32) - np.asarray(b, np.float32)) ** 2) for a, b in pairs]
        )
        return 10 * math.log10(255**2 / error) if error else None

    @property
    def flat_psnr(self) -> float:
        """The PSNR that frames of their own mean colours would have."""
        variance = np.mean([np.asarray(frame, np.float32).var(axis=(0, 1)) for frame in self.frames])
        return 10 * math.log10(255**2 / variance)

    @property
    def has_ssim(self) -> bool:
        return min(self.frames[0].size) >= _SSIM_WINDOW

    def ssim(self, other: Sample) -> float | None:
        """The SSIM of the luma, averaged over the frames. None for frames smaller than its window."""
        from skimage.metrics import structural_similarity

        if not self.has_ssim:
            return None
        lumas = ([np.asarray(frame.convert("L")) for frame in each.frames] for each in (self, other))
        with ThreadPoolExecutor() as pool:
            each_frame = pool.map(partial(structural_similarity, win_size=_SSIM_WINDOW), *lumas)
        return float(np.mean(list(each_frame)))


def with_prompt(example: Arguments, prompt: str | None) -> Arguments:
    """An example with a list of prompts keeps their number."""
    if prompt is None or not (own := example.get("prompt")):
        return example
    return example | {"prompt": [prompt] * len(own) if isinstance(own, list) else prompt}


def drawing(width: int, height: int) -> Image.Image:
    """An input picture for editing pipelines that needs no file: a gradient, a disc and some bars."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    pixels = np.stack([0.35 + 0.5 * y, 0.6 + 0.2 * y, 0.95 - 0.2 * y], axis=-1)
    pixels[np.hypot((x - 0.68) * width, (y - 0.3) * height) < 0.14 * min(width, height)] = (1.0, 0.8, 0.2)
    pixels[y > 0.7 + 0.06 * np.sin(7 * x)] = (0.2, 0.55, 0.3)
    pixels[(y > 0.5) & (y < 0.85) & (x > 0.1) & (x < 0.4) & (x * 20 % 2 < 1)] = (0.75, 0.2, 0.2)
    return Image.fromarray((pixels * 255).astype(np.uint8))


def _grid(arrays: np.ndarray) -> Image.Image:
    """`arrays` is (pictures, height, width, channels), with values from 0 to 1."""
    from diffusers.utils import numpy_to_pil

    if not np.isfinite(arrays).all():
        raise NotFiniteError("The sample has pixels that are NaN or infinite. Nothing was published.")
    pictures = numpy_to_pil(arrays)
    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = pictures[0].size
    grid = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height))
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * width, index // columns * height))
    return grid
