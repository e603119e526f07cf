"""A Space's module-level lines in any order, under the emulation of `spaces`. It takes tiny Wan's store.

The twin has ordinary layers, whose weights are rounded where `load` quantises ours.
"""

import copy
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import aotpress
import loras
from aotpress.core.modules.components import named_modules
from aotpress.precision.emulation import is_emulating, outside_emulation
from aotpress.precision.linear import QuantizedLinear
from aotpress.precision.schemes import scheme

FOLDER = Path(tempfile.mkdtemp())
PRISTINE = aotpress.from_config("tiny-wan")
PRISTINE.set_progress_bar_config(disable=True)
assert is_emulating() and PRISTINE.device.type == "cuda"
PRISTINE.to("cpu")
FILE = loras.saved(loras.state_dict(PRISTINE.transformer, 3), FOLDER / "ink.safetensors")
seen = Counter()


def with_lora(pipe, name, **how):
    if name not in getattr(pipe.transformer, "peft_config", ()):
        pipe.load_lora_weights(loras.state_dict(PRISTINE.transformer, 1, **how), adapter_name=name)


def offload(pipe):
    if not vars(pipe).get("is_offloaded"):
        pipe.is_offloaded = True
        pipe.to("cpu").transformer_2.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)


def save(pipe):
    pipe.transformer_2.save_pretrained(folder := tempfile.mkdtemp(dir=FOLDER))
    pipe.saved = type(pipe.transformer_2).from_pretrained(folder).state_dict()


def replace_with_a_copy(pipe):
    pipe.text_encoder = copy.deepcopy(pipe.text_encoder)


def encode(pipe):
    pipe.embeddings = pipe.text_encoder(torch.arange(9, device=pipe.text_encoder.device)[None])[0].cpu()


STEPS = {
    "cuda": lambda pipe: pipe.to("cuda"),
    "cpu": lambda pipe: pipe.to("cpu"),
    "sibling": lambda pipe: type(pipe)(**pipe.components).to("cuda"),
    "from_pipe": lambda pipe: type(pipe).from_pipe(pipe),
    "cast": lambda pipe: pipe.to(torch.float64).to(torch.float32),
    "copy": replace_with_a_copy,
    "encode": encode,
    "lora": lambda pipe: with_lora(pipe, "plain"),
    "biased lora": lambda pipe: with_lora(pipe, "biased", biases=True),
    "fuse": lambda pipe: pipe.fuse_lora(components=["transformer"]),
    "unfuse": lambda pipe: pipe.unfuse_lora(components=["transformer"]),
    "disable": lambda pipe: pipe.disable_lora(),
    "unload loras": lambda pipe: pipe.unload_lora_weights(),
    "set_loras": lambda pipe: aotpress.set_loras(pipe, {FILE: 0.5}),
    "offload": offload,
    "save": save,
}
NEED_A_LORA = ("fuse", "unfuse", "disable")
MOVES = ("cuda", "sibling", "cast", "from_pipe")
"""diffusers does not move a model that is offloaded."""


def load(ours, twin):
    aotpress.load(ours, sys.argv[1], strict=True)
    for path, layer in named_modules(ours).items():
        if type(layer) is QuantizedLinear:
            weight = named_modules(twin)[path].weight
            weight.data = scheme("int8").quantized(weight).dequantize()


def do(step, ours, twin):
    if step in NEED_A_LORA and not getattr(twin.transformer, "peft_config", None):
        return
    if step in MOVES and vars(twin).get("is_offloaded"):
        return
    try:
        STEPS[step](ours)
    except aotpress.LoadError:
        assert step in (*NEED_A_LORA, "lora", "biased lora")
        seen["refused"] += 1
    else:
        STEPS[step](twin)


SOME = st.lists(st.sampled_from(sorted(STEPS)), max_size=4)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(before=SOME, after=SOME)
@example(["cuda"], ["cuda", "sibling", "from_pipe", "biased lora", "encode", "save", "copy", "cast"])
@example(["lora", "fuse"], ["biased lora", "unfuse", "disable", "cuda", "set_loras", "offload"])
@example(["set_loras"], ["lora", "fuse", "cuda"])
def check(before, after):
    twins = object.__new__(loras.Twins)
    with outside_emulation():  # which is quicker
        twins.name, twins.both = "tiny-wan", [copy.deepcopy(PRISTINE) for _ in range(2)]
    ours, twin = twins.ours, twins.eager = twins.both
    for step in before:
        do(step, ours, twin)
    load(ours, twin)
    for step in after:
        do(step, ours, twin)
    for result in ("saved", "embeddings"):
        torch.testing.assert_close(vars(ours).get(result), vars(twin).get(result))
    twins.do(lambda pipe: pipe.to("cpu"))
    with ThreadPoolExecutor(1) as worker:  # outside the emulation
        _, compiled, eager = worker.submit(twins.compare, num_inference_steps=4).result()
    assert compiled > 0
    seen["all compiled"] += not eager


check()
print(dict(seen))
