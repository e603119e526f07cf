"""One guided DDPM step, gradient included: the module that becomes one graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbone import ImageEncoder
from .cutouts import cut
from .schedule import Coefficients


class StepOutput(NamedTuple):
    sample: Tensor
    x0: Tensor
    gradient: Tensor
    """The loss's gradient with respect to x. It moves the sample too little to be checked through that."""


class GuidedStep(nn.Module):
    def __init__(self, unet: nn.Module, encoder: ImageEncoder) -> None:
        super().__init__()
        self.unet = unet
        self.encoder = encoder

    def forward(
        self,
        x: Tensor,  # (1, 3, size, size)
        timestep: Tensor,  # (1,)
        coefficients: Tensor,  # (7,)
        embeddings: Tensor,  # (slots, width), with zeros in unused slots
        weights: Tensor,  # (slots,)
        scales: Tensor,  # (3,): guidance, total variation, range
        boxes: Tensor,  # (cutouts, 3)
        noise: Tensor,  # like x
    ) -> StepOutput:
        schedule = Coefficients(*coefficients.unbind())
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            x0, mean, log_variance = schedule.posterior(x, self._predict(x, timestep))
            blend = x0 * schedule.noise + x * (1 - schedule.noise)
            seen = self.encoder(cut((blend + 1) / 2, boxes, self.encoder.size))
            losses = (
                (_spherical_distance(seen[:, None], embeddings) * weights).sum(1).mean(),
                _total_variation(blend),
                (x0 - x0.clamp(-1, 1)).square().mean(),
            )
            (gradient,) = torch.autograd.grad((torch.stack(losses) * scales).sum(), x)

        sample = mean - log_variance.exp() * gradient + schedule.adds_noise * (log_variance / 2).exp() * noise
        return StepOutput(sample.detach(), x0.detach(), gradient)

    def _predict(self, x: Tensor, timestep: Tensor) -> Tensor:
        output = self.unet(x.to(next(self.unet.parameters()).dtype), timestep)
        prediction: Tensor = getattr(output, "sample", output)  # diffusers wraps it
        return prediction.float()


def _spherical_distance(a: Tensor, b: Tensor) -> Tensor:
    """`normalize` leaves a vector of zeros as it is, so an unused slot stays finite."""
    chord = torch.linalg.vector_norm(F.normalize(a, dim=-1) - F.normalize(b, dim=-1), dim=-1)
    return 2 * torch.arcsin(chord / 2).square()


def _total_variation(picture: Tensor) -> Tensor:
    return (picture.diff(dim=2).square().sum() + picture.diff(dim=3).square().sum()) / picture.numel()
