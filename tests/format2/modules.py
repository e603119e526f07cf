"""The small modules that the stored packages were built from. Their code has to stay as it is."""

from dataclasses import dataclass

import torch
from torch import nn


class Scaled(nn.Module):
    """It has two factors, and returns one argument unchanged, one times ones, and two views of a tensor."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.strength = 0.7

    def forward(self, x, context, scale):
        update = self.down(nn.functional.gelu(self.up(self.norm(x) + context.mean(1, keepdim=True))))
        x = x + scale * (update * self.strength)
        return x[:, :2], x[:, 2:], context, context * torch.ones_like(context)


@dataclass
class Memory:
    frames: list
    total: torch.Tensor


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, memory):
        result = self.linear(x) + memory.total + sum(memory.frames)
        memory.frames[:] = [x.tanh()]
        memory.total = memory.total + x.mean()
        return result


def made(cls):
    torch.manual_seed(0)
    return cls().eval().requires_grad_(False)


def scale(module, tokens=8, batch=1, factor=0.9):
    return module(torch.randn(batch, tokens, 16), torch.randn(batch, 4, 16), factor)


def stream(module, tokens=8):
    memory = Memory([], torch.zeros(()))
    return [module(torch.randn(1, tokens, 16), memory) for _ in range(3)], memory.frames, memory.total
