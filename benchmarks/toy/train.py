"""Trains the toy by flow matching, on clips of shapes that drift over a striped background.

python benchmarks/toy/train.py FOLDER [SECONDS]
"""

import sys
import time

import torch
import torch.nn.functional as F
from model import untrained

PROMPTS = ("discs", "squares", "diamonds", "rings")
FRAMES, SIDE, SHAPES = 32, 64, 3
BATCHES = (1, 16, 4, 16, 8, 16)
"""By turns. The clips of a batch have FRAMES in all, and short ones teach more for their time."""


def clips(kinds: torch.Tensor) -> torch.Tensor:
    """(batch, 3, FRAMES // batch, SIDE, SIDE), from -2 to 2."""

    def draw(channels: int = 1) -> torch.Tensor:
        return 2 * torch.rand(len(kinds), channels, 1, 1, 1, device=kinds.device) - 1

    line, kind = torch.linspace(-1, 1, SIDE, device=kinds.device), kinds.view(-1, 1, 1, 1, 1)
    times = torch.linspace(-1, 1, FRAMES, device=kinds.device)[: FRAMES // len(kinds)]
    t, y, x = times[:, None, None], line[:, None], line
    pixels = 0.5 * draw(3) + 0.3 * draw(3) * torch.sin(
        8 * (draw() * x + draw() * y) + draw() * t + 3 * draw()
    )
    for _ in range(SHAPES):
        dx, dy = ((each - 0.6 * draw() - 0.25 * draw() * t).abs() for each in (x, y))
        radius = 0.28 + 0.08 * draw()
        distance = (
            torch.where(kind == 1, dx.maximum(dy), torch.where(kind == 2, dx + dy, dx.hypot(dy))) - radius
        )
        distance = torch.where(kind == 3, distance.abs() - 0.08, distance)
        pixels = pixels.lerp(draw(3), torch.sigmoid(-60 * distance))
    return 2 * pixels


def train(folder: str, seconds: float, device: str) -> None:
    pipe = untrained().to(device)
    with torch.no_grad():
        texts, _ = pipe.encode_prompt(
            list(PROMPTS), do_classifier_free_guidance=False, max_sequence_length=16
        )
    model = pipe.transformer.train()
    matrices = {each for each in model.blocks.parameters() if each.ndim == 2}
    optimizers = (
        torch.optim.Muon(list(matrices), adjust_lr_fn="match_rms_adamw", weight_decay=0),
        torch.optim.AdamW(
            [each for each in model.parameters() if each not in matrices], weight_decay=0, fused=True
        ),
    )
    start, step = time.monotonic(), 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        kinds = torch.randint(len(PROMPTS), (BATCHES[step % len(BATCHES)],), device=device)
        noise = torch.randn_like(data := clips(kinds))
        sigma = torch.sigmoid(1.5 * torch.randn(len(kinds), device=device) + 1.2)
        with torch.autocast(device, torch.bfloat16):
            noisy = data.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
            loss = F.mse_loss(model(noisy, 1000 * sigma, texts[kinds].float()).sample.float(), noise - data)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 50, 1 - done)
            optimizer.step()
            optimizer.zero_grad()
        if (step := step + 1) % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    print(f"{step} steps in {seconds:g} s")
    model.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    train(sys.argv[1], float(next(iter(sys.argv[2:]), 100)), "cuda" if torch.cuda.is_available() else "cpu")
