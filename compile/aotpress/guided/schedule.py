"""The DDPM schedule, respaced to any number of steps, and the arithmetic of one step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import ConfigError

Variance = Literal["learned_range", "fixed_small", "fixed_large"]


class Coefficients(NamedTuple):
    """All that one step takes from the schedule. The graph gets them as one vector, in this order."""

    signal: Tensor
    """sqrt(alpha_bar)"""
    noise: Tensor
    """sqrt(1 - alpha_bar)"""
    x0_weight: Tensor
    x_weight: Tensor
    least_log_variance: Tensor
    most_log_variance: Tensor
    adds_noise: Tensor
    """1, and 0 at the last step."""

    def posterior(self, x: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the UNet's output: x0, unclipped, and the mean and the log variance of the next sample."""
        noise, spread = prediction[:, : x.shape[1]], prediction[:, x.shape[1] :]
        x0 = (x - self.noise * noise) / self.signal
        share = (spread + 1) / 2 if spread.numel() else 0.0
        log_variance = share * self.most_log_variance + (1 - share) * self.least_log_variance
        return x0, self.x0_weight * x0 + self.x_weight * x, log_variance


@dataclass(frozen=True)
class Schedule:
    betas: Tensor
    variance: Variance

    @classmethod
    def of_adm(cls) -> Schedule:
        return cls(torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), "learned_range")

    def respaced(self, steps: int) -> tuple[Tensor, Tensor]:
        """Timesteps (steps,) and their coefficients (steps, 7), from the cleanest to the noisiest."""
        trained = len(self.betas)
        if not 2 <= steps <= trained:
            raise ConfigError(f"`steps` is {steps}. Choose from 2 to {trained}.")
        timesteps = torch.linspace(0, trained - 1, steps, dtype=torch.float64).round().long()
        kept = (1 - self.betas.double()).cumprod(0)[timesteps]
        before = torch.cat([kept.new_ones(1), kept[:-1]])
        betas = 1 - kept / before

        least = betas * (1 - before) / (1 - kept)
        least[0] = least[1]  # it is zero there, which has no logarithm
        most = betas if self.variance == "learned_range" else torch.cat([least[:1], betas[1:]])
        columns = Coefficients(
            signal=kept.sqrt(),
            noise=(1 - kept).sqrt(),
            x0_weight=betas * before.sqrt() / (1 - kept),
            x_weight=(1 - before) * (1 - betas).sqrt() / (1 - kept),
            least_log_variance=(most if self.variance == "fixed_large" else least).log(),
            most_log_variance=(least if self.variance == "fixed_small" else most).log(),
            adds_noise=(timesteps > 0).double(),
        )
        return timesteps, torch.stack(columns, dim=1).float()
