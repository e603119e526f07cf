"""The UNet of "Diffusion Models Beat GANs" (Dhariwal and Nichol, 2021), under its checkpoints' keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from ..config import Adm

_norm = partial(nn.GroupNorm, 32)
_conv = partial(nn.Conv2d, kernel_size=3, padding=1)
_halve = partial(F.avg_pool2d, kernel_size=2)
_double = partial(F.interpolate, scale_factor=2)


class AdmUNet(nn.Module):
    """Returns six channels: the noise, then where the log variance lies between its two extremes."""

    def __init__(self, shape: Adm) -> None:
        super().__init__()
        self.width = shape.width
        residual = partial(_Residual, time_width=4 * shape.width)
        widths = [int(multiplier * shape.width) for multiplier in shape.multipliers]

        def stage(level: int, channels: int) -> list[nn.Module]:
            attends = shape.size >> level in shape.attention_sizes
            attention = [_Attention(widths[level], shape.head_width)] if attends else []
            return [residual(channels, widths[level]), *attention]

        self.time_embed = nn.Sequential(
            nn.Linear(shape.width, 4 * shape.width), nn.SiLU(), nn.Linear(4 * shape.width, 4 * shape.width)
        )
        self.input_blocks = nn.ModuleList([_Stage(_conv(3, widths[0]))])
        skips = [widths[0]]
        for level, width in enumerate(widths):
            for _ in range(shape.blocks):
                self.input_blocks.append(_Stage(*stage(level, skips[-1])))
                skips.append(width)
            if level < len(widths) - 1:
                self.input_blocks.append(_Stage(residual(width, width, resample=_halve)))
                skips.append(width)

        channels = widths[-1]
        self.middle_block = _Stage(
            residual(channels, channels), _Attention(channels, shape.head_width), residual(channels, channels)
        )
        self.output_blocks = nn.ModuleList()
        for level in reversed(range(len(widths))):
            for index in range(shape.blocks + 1):
                layers, channels = stage(level, channels + skips.pop()), widths[level]
                if level and index == shape.blocks:
                    layers.append(residual(channels, channels, resample=_double))
                self.output_blocks.append(_Stage(*layers))
        self.out = nn.Sequential(_norm(channels), nn.SiLU(), _conv(channels, 6))

    def forward(self, x: Tensor, timestep: Tensor) -> Tensor:
        half = self.width // 2
        angles = timestep[:, None] * torch.exp(
            torch.arange(half, device=x.device) * (-math.log(10_000) / half)
        )
        time = self.time_embed(torch.cat([angles.cos(), angles.sin()], dim=1).to(x.dtype))

        skips = []
        for block in self.input_blocks:
            skips.append(x := block(x, time))
        x = self.middle_block(x, time)
        for block in self.output_blocks:
            x = block(torch.cat([x, skips.pop()], dim=1), time)
        output: Tensor = self.out(x)
        return output


class _Stage(nn.Sequential):
    def forward(self, x: Tensor, time: Tensor) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, time) if isinstance(layer, _Residual) else layer(x)
        return x


class _Residual(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, time_width: int, resample: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.resample = resample
        self.in_layers = nn.Sequential(_norm(inputs), nn.SiLU(), _conv(inputs, outputs))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * outputs))
        # The identity stands where training had dropout.
        self.out_layers = nn.Sequential(_norm(outputs), nn.SiLU(), nn.Identity(), _conv(outputs, outputs))
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        norm, activation, conv = self.in_layers
        h = activation(norm(x))
        if self.resample:
            h, x = self.resample(h), self.resample(x)
        h = conv(h)

        norm, activation, _, conv = self.out_layers
        scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
        output: Tensor = self.skip_connection(x) + conv(activation(norm(h) * (1 + scale) + shift))
        return output


class _Attention(nn.Module):
    def __init__(self, channels: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.norm = _norm(channels)
        self.qkv = nn.Conv1d(channels, 3 * channels, 1)
        self.proj_out = nn.Conv1d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT  # (batch, pixels, channels)
        fused = F.linear(tokens, self.qkv.weight[..., 0], self.qkv.bias)
        # The checkpoints split by head first, and then into q, k and v.
        q, k, v = fused.unflatten(2, (-1, 3, self.head_width)).transpose(1, 2).unbind(3)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + F.linear(attended, self.proj_out.weight[..., 0], self.proj_out.bias).mT.reshape(x.shape)
