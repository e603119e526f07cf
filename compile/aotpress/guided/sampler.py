"""From prompts to a picture."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..errors import ConfigError
from .backbone import TextEncoder
from .cutouts import draw_boxes
from .schedule import Schedule
from .step import GuidedStep, StepOutput

SLOTS = 4
"""How many prompts a step takes."""


class GuidedSampler(nn.Module):
    """Get one from `aotpress.from_config`. `aotpress.load` compiles its step."""

    _repeated_blocks = (GuidedStep.__name__,)

    def __init__(
        self,
        step: GuidedStep,
        text: TextEncoder,
        schedule: Schedule,
        size: int,
        cutouts: int,
        smallest_cutout: int | None,
    ) -> None:
        super().__init__()
        self.step = step
        self.text = text
        self.schedule = schedule
        self.size = size
        self.cutouts = cutouts
        self.smallest_cutout = min(smallest_cutout or step.encoder.size, size)
        self.eval().requires_grad_(False)

    def forward(self, prompts: str | Sequence[str], **options: Any) -> Image.Image:
        """Takes the options of `trajectory`."""
        (last,) = deque(self.trajectory(prompts, **options), maxlen=1)
        if not last.sample.isfinite().all():
            raise ConfigError("The guidance diverged. Lower the scales, or take more steps.")
        pixels = ((last.sample[0] + 1) * 127.5).round().clamp(0, 255).byte()
        return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())

    @torch.inference_mode(False)  # the step runs autograd
    @torch.no_grad()
    def trajectory(
        self,
        prompts: str | Sequence[str],
        *,
        weights: Sequence[float] | None = None,
        steps: int = 250,
        guidance_scale: float = 1000,
        tv_scale: float = 150,
        range_scale: float = 50,
        cutout_power: float = 1,
        seed: int = 0,
        start: float = 1,
    ) -> Iterator[StepOutput]:
        """Each step's result. A negative weight steers away from its prompt.

        `start` is the share of the schedule to run: below 1, the noisiest steps are left out.
        """
        embeddings, shares = self._slots([prompts] if isinstance(prompts, str) else prompts, weights)
        device = embeddings.device
        timesteps, coefficients = (each.to(device) for each in self.schedule.respaced(steps))
        scales = torch.tensor([guidance_scale, tv_scale, range_scale], dtype=torch.float32, device=device)
        generator = torch.Generator(device).manual_seed(seed)

        def noise() -> Tensor:
            return torch.randn(1, 3, self.size, self.size, generator=generator, device=device)

        x = noise()
        for index in reversed(range(min(max(round(start * steps), 1), steps))):
            boxes = draw_boxes(self.cutouts, self.size, self.smallest_cutout, cutout_power, generator)
            timestep = timesteps[index : index + 1]
            output = self.step(x, timestep, coefficients[index], embeddings, shares, scales, boxes, noise())
            x = output.sample
            yield output

    def _slots(self, prompts: Sequence[str], weights: Sequence[float] | None) -> tuple[Tensor, Tensor]:
        weights = [1.0] * len(prompts) if weights is None else weights
        if not 1 <= len(prompts) <= SLOTS:
            raise ConfigError(f"There are {len(prompts)} prompts. Give 1 to {SLOTS}.")
        if len(weights) != len(prompts) or not any(weights):
            raise ConfigError("Give one weight for each prompt, and at least one that is not zero.")
        embeddings, unused = self.text(prompts), SLOTS - len(prompts)
        shares = embeddings.new_tensor(weights) / sum(map(abs, weights))
        return F.pad(embeddings, (0, 0, 0, unused)), F.pad(shares, (0, unused))
