"""Times 300 steps whose factor differs each time, as a fading adapter's does, against 300 with one value.

The blocks are tiny, so the guard is nearly all of the time.
"""

import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import aotpress
from aotpress.core.timing import milliseconds

STEPS = 300


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(16, 16), 0.7

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(x).tanh() * self.scale if self.scale > 0 else x


def request(model: nn.Sequential, x: Tensor, scales: Sequence[float]) -> None:
    for scale in scales:
        for block in model:
            block.scale = scale
        model(x)


def main() -> None:
    model, x = nn.Sequential(Block(), Block(), Block()).eval(), torch.randn(1, 8, 16)
    with tempfile.TemporaryDirectory() as store, torch.no_grad():
        aotpress.publish(model, [lambda: model(x)], name="factors", to=store, targets=["*"], lora=False)
        report = aotpress.load(model, store, strict=True)
        runs = {
            "one value": lambda: request(model, x, [0.7] * STEPS),
            "new values": lambda: request(model, x, (torch.rand(STEPS) + 0.01).tolist()),
        }
        times = milliseconds(runs, seconds_per_turn=1, turns=7)
    for name, each in times.items():
        print(f"{name}: {each:.1f} ms, {each / times['one value']:.2f} times")
    print(f"{report.compiled_calls} calls ran compiled, and {report.eager_calls} eager")


if __name__ == "__main__":
    main()
