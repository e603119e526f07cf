"""The 8-bit attention kernel by itself.

python attention.py speed                  against cuDNN's bfloat16, on a GPU
python attention.py error PICTURE SPEECH   on q, k and v of each layer of pretrained models
"""

import subprocess
import sys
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
from aotpress.kernels.attention import reference
from aotpress.kernels.attention.calls import Attention, AttentionCalls
from aotpress.kernels.attention.quantize_kv import quantize_kv

QUERIES = 256
"""Of each layer, evenly spaced. Each meets all the keys."""


def speed() -> None:
    for heads, tokens in ((24, 4608), (24, 8704), (40, 29440)):
        q, k, v = torch.randn(3, 1, tokens, heads, 128, device="cuda").bfloat16()
        call, capability = Attention(*(each.transpose(1, 2) for each in (q, k, v))), detect().capability
        runs = {
            "cuDNN": call.run,
            "all kernels": partial(kernel.attention, call, capability),
            "attention alone": partial(
                kernel.attend, q, quantize_kv(q, k, v, None), tokens, 128**-0.5, capability
            ),
        }
        with preferring("cudnn"):
            ms = milliseconds({name: as_cuda_graph(run) for name, run in runs.items()}, 0.3, turns=3)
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


def in_8_bits(call: Attention) -> torch.Tensor:
    if call.query.is_cuda:
        return kernel.attention(call, detect().capability)
    return reference.attention(call).bfloat16()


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
        {"speed": speed, "error": error}[sys.argv[1]](*sys.argv[2:])
