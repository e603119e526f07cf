"""The 8-bit attention kernel by itself.

python attention.py speed                  against cuDNN's bfloat16, on a GPU
python attention.py error PICTURE SPEECH   on q, k and v of each layer of pretrained models
python attention.py sparse-error PICTURE   the same for a share of the tiles, on DINOv2
"""

import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean

import numpy as np
import torch
import transformers
from PIL import Image

from aotpress.compiler.attention import preferring
from aotpress.core.timing import milliseconds
from aotpress.environment import detect
from aotpress.kernels.attention import forward as kernel
from aotpress.kernels.attention import reference, sparse_reference
from aotpress.kernels.attention.calls import Attention, AttentionCalls
from aotpress.kernels.attention.quantize_kv import quantize_kv
from aotpress.kernels.attention.sparsity import Sparsity

QUERIES = 256
"""Of each layer, evenly spaced. Each meets all the keys."""
GRIDS = ((24, (1, 72, 64)), (24, (2, 68, 64)), (40, (20, 32, 46)), (40, (21, 45, 80)))
"""Heads, and the frames, rows and columns of tokens."""
SHARES = (1, 0.5, 0.25, 0.125)


def speed() -> None:
    for heads, grid in GRIDS:
        tokens = math.prod(grid)
        q, k, v = torch.randn(3, 1, tokens, heads, 128, device="cuda").bfloat16()
        call, capability = Attention(*(each.transpose(1, 2) for each in (q, k, v))), detect().capability
        runs = {
            "cuDNN": call.run,
            "all kernels": partial(kernel.attention, call, capability),
            "attention alone": partial(
                kernel.attend, q, quantize_kv(q, k, v, None), tokens, 128**-0.5, capability
            ),
        }
        for share in SHARES:
            sparsity = Sparsity.of(share, [grid], False, "cuda")
            runs[f"{share:.0%} of the tiles"] = partial(kernel.attention, call, capability, sparsity)
        with preferring("cudnn"):
            ms = milliseconds({name: as_cuda_graph(run) for name, run in runs.items()}, 0.2, turns=3)
        times = ", ".join(f"{name} {each:.3f} ms ({ms['cuDNN'] / each:.2f}x)" for name, each in ms.items())
        print(f"{heads} heads, {tokens} tokens: {times}")


def as_cuda_graph(run: Callable[[], object]) -> Callable[[], None]:
    """Python launches these kernels more slowly than they run, and a package does not."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def error(picture: str, speech: str) -> None:
    for name, run in pretrained(picture, speech):
        errors = layer_errors(run)
        worst = f"{max(errors):.4f} in layer {errors.index(max(errors)) + 1} of {len(errors)}"
        print(f"{name}: mean {mean(errors):.4f}, worst {worst}")


def layer_errors(run: Callable[[], object]) -> list[float]:
    errors = []

    def note(_: int, call: Attention) -> Attention:
        q, k, v = (each.to(detect().device, torch.bfloat16) for each in call[:3])
        if q.shape[2] > 1:  # SigLIP pools with one query
            half = Attention(q[:, :, :: max(q.shape[2] // QUERIES, 1)], k, v, scale=call.scale)
            exact = Attention(half.query.float(), k.float(), v.float(), scale=call.scale).run()
            errors.append(float((in_8_bits(half) - exact).norm() / exact.norm()))
        return call

    with AttentionCalls(note):
        run()
    return errors


def in_8_bits(call: Attention, sparsity: Sparsity | None = None) -> torch.Tensor:
    if call.query.is_cuda:
        return kernel.attention(call, detect().capability, sparsity)
    return (
        sparse_reference.attention(call, sparsity, 64) if sparsity else reference.attention(call)
    ).bfloat16()


def sparse_error(picture: str, side: int = 96) -> None:
    """Against dropping the same share of tiles, with the tokens in rows and the highest mean scores kept."""
    name, image = "facebook/dinov2-small", Image.open(picture).convert("RGB").resize((14 * side,) * 2)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    errors = defaultdict(list)

    def note(_: int, call: Attention) -> Attention:
        pixels = call.mapped(lambda each: each[:, :, 1:].to(detect().device, torch.bfloat16))
        exact = pixels.mapped(torch.Tensor.float)
        expected = exact.run()
        for share in (0.5, 0.25):
            sparsity = Sparsity.of(share, [(1, side, side)], False, expected.device)
            found = {"rows, dropped": dropping(exact, share), "ours": in_8_bits(pixels, sparsity)}
            for method, each in found.items():
                errors[share, method].append(float((each - expected).norm() / expected.norm()))
        return call

    with AttentionCalls(note):
        model = transformers.AutoModel.from_pretrained(name)
        model(**processor(image, do_resize=False, do_center_crop=False, return_tensors="pt"))
    for (share, method), found in errors.items():
        print(f"{share:.0%} of the tiles, {method}: mean {mean(found):.3f}, worst layer {max(found):.3f}")


def dropping(call: Attention, share: float) -> torch.Tensor:
    q, k, v = (each[0].unflatten(1, (-1, size)) for each, size in zip(call, (64, 128, 128), strict=False))
    kept = (q.mean(2) @ k.mean(2).mT).topk(math.ceil(share * k.shape[1])).indices
    heads = (
        Attention(
            q[head, :, None], *(each[head][tiles].flatten(1, 2)[:, None] for each in (k, v)), scale=call.scale
        ).run()
        for head, tiles in enumerate(kept)
    )
    return torch.stack(list(heads)).view_as(call.query)


def pretrained(picture: str, speech: str) -> Iterator[tuple[str, Callable[[], object]]]:
    image = Image.open(picture).convert("RGB")
    for name, side in (("google/siglip2-base-patch16-224", 512), ("facebook/dinov2-base", 896)):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        pixels = processor(
            image.resize((side, side)), do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        model = transformers.AutoModel.from_pretrained(name)
        yield (
            f"{name} at {side} px",
            partial(getattr(model, "vision_model", model), **pixels, interpolate_pos_encoding=True),
        )

    import imageio_ffmpeg

    name = "openai/whisper-small"
    options = ("-stream_loop", "-1", "-i", speech, "-t", "30", "-ar", "16000", "-ac", "1", "-f", "f32le", "-")
    sound = subprocess.run(
        [imageio_ffmpeg.get_ffmpeg_exe(), *options], capture_output=True, check=True
    ).stdout
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(np.frombuffer(sound, np.float32), sampling_rate=16000, return_tensors="pt")
    yield name, partial(transformers.AutoModel.from_pretrained(name).encoder, **features)


if __name__ == "__main__":
    with torch.no_grad():
        {"speed": speed, "error": error, "sparse-error": sparse_error}[sys.argv[1]](*sys.argv[2:])
