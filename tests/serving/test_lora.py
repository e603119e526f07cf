"""Unfused LoRAs on the shipped configs, through diffusers' own methods, against an eager twin."""

import copy
import gc
import weakref

import numpy as np
import peft
import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.hooks import apply_group_offloading
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners import lora
from torch import nn

import aotpress
import loras
from aotpress.config import read_config
from aotpress.core.modules.components import named_modules
from aotpress.precision.apply import quantize
from aotpress.tracing import cache as traces
from loras import Twins
from processes import SMALL_WAN


@pytest.fixture(scope="module")
def store(built):
    return built("tiny-flux")[0]


@pytest.fixture
def twins(store):
    twins = Twins("tiny-flux")
    aotpress.load(twins.ours, store)
    return twins


def differ(a, b):
    return np.abs(a - b).max() > 0.01 * np.abs(a).max()


@pytest.mark.parametrize(
    "name",
    [
        "tiny-flux",
        "tiny-wan",
        *(pytest.param(each, marks=pytest.mark.models) for each in ("tiny-qwen", "tiny-fibo2")),
    ],
)
def test_each_family_serves_any_lora_and_batch(built, name):
    twins = Twins(name)
    twins.load_lora("before", ranks=(3, 16))
    aotpress.load(twins.ours, built(SMALL_WAN if name == "tiny-wan" else name)[0], strict=True)
    quantize(named_modules(twins.eager), read_config(name).quantize)
    one = twins.runs_compiled()

    twins.load_lora("after", seed=1, ranks=(256, 1), every=2)
    twins.do(lambda pipe: pipe.set_adapters(["after", "before"], [0.6, -0.5]))
    assert differ(one, twins.runs_compiled())
    prompts = ["A heron", "A fox", "An owl " * 50, "A hare"]
    assert len(twins.runs_compiled(prompt=prompts)) == 4

    twins.do(lambda pipe: pipe.unload_lora_weights())
    assert differ(one, twins.runs_compiled())


NAMES = st.sampled_from(["ink", "oil paint", "0"])
SCALES = st.sampled_from([0, 0.3, 1, -1.5])
RANKS = st.lists(st.sampled_from([1, 4, 8, 20, 128]), min_size=1, max_size=3)
ACTIONS = st.one_of(
    st.tuples(st.just("add"), NAMES, st.integers(0, 9), RANKS, st.integers(1, 4)),
    st.tuples(st.just("add"), NAMES, st.integers(0, 9), RANKS, st.just(1)),
    st.tuples(st.just("select"), st.dictionaries(NAMES, SCALES, min_size=1)),
    st.tuples(st.just("delete"), NAMES),
    st.tuples(st.sampled_from(["unload_lora_weights", "disable_lora", "enable_lora", "cache", "offload"])),
    st.tuples(st.just("call"), st.integers(1, 4), st.sampled_from([2, 16, 77]), st.none() | SCALES),
)


def act(twins, action, *values):
    """Those that diffusers would refuse just now are left out."""
    denoiser = twins.eager.transformer
    present = set(getattr(denoiser, "peft_config", ()))
    if action == "add" and values[0] not in present:
        twins.load_lora(values[0], values[1], ranks=values[2], every=values[3])
    elif action == "select" and (chosen := {name: values[0][name] for name in values[0] if name in present}):
        twins.do(lambda pipe: pipe.set_adapters(list(chosen), list(chosen.values())))
    elif action == "delete" and values[0] in present:
        twins.do(lambda pipe: pipe.delete_adapters(values[0]))
    elif action.endswith(("_weights", "_lora")) and present:
        twins.do(lambda pipe: getattr(pipe, action)())
    elif action == "cache" and not denoiser.is_cache_enabled:
        twins.do(lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=1e6)))
    elif action == "offload" and not vars(twins).setdefault("offloaded", False):
        twins.offloaded = True
        twins.do(lambda pipe: offload(pipe, "block_level", num_blocks_per_group=1))
    elif action == "call":
        options = None if values[2] is None else {"scale": values[2]}
        changes = {"num_images_per_prompt": values[0], "max_sequence_length": values[1]}
        is_loaded = aotpress.report(twins.ours).patched
        (twins.runs_compiled if is_loaded else twins.compare)(joint_attention_kwargs=options, **changes)


def offload(pipe, kind, **options):
    apply_group_offloading(pipe.transformer, pipe.device, torch.device("cpu"), kind, **options)


@settings(max_examples=25)
@given(before=st.lists(ACTIONS, max_size=3), after=st.lists(ACTIONS, min_size=2, max_size=6))
def test_any_order_of_loras_batches_caches_and_offloading(store, before, after):
    twins = Twins("tiny-flux")
    weights = {
        path: each.weight.clone() for path, each in loras.linear_layers(twins.ours.transformer).items()
    }
    for action in before:
        act(twins, *action)
    assert len(aotpress.load(twins.ours, store, strict=True).patched) == 4
    for action in after:
        act(twins, *action)
        twins.runs_compiled()

    aotpress.unload(twins.ours)
    assert twins.compare()[1:] == (0, 0)
    assert not [each for each in vars(twins.ours.transformer.transformer_blocks[0]) if "getstate" in each]
    now = loras.linear_layers(twins.ours.transformer)
    assert all(torch.equal(now[path].weight.to(each.device), each) for path, each in weights.items())


def test_a_switch_traces_nothing_and_keeps_nothing(twins, monkeypatch):
    twins.load_lora("first")
    twins.runs_compiled()
    old = weakref.ref(twins.ours.transformer.transformer_blocks[0].attn.to_q.lora_A["first"].weight)
    for name in ("trace", "Snapshot"):
        monkeypatch.setattr(traces, name, None)
    monkeypatch.setattr("aotpress.lora.peft_layers.trace", None)

    twins.do(lambda pipe: pipe.unload_lora_weights())
    twins.load_lora("second", seed=1, ranks=(12,), every=3)
    twins.runs_compiled()

    gc.collect()
    assert old() is None


def test_hot_swapping_overwrites_the_matrices_in_place(twins):
    twins.do(lambda pipe: pipe.enable_lora_hotswap(target_rank=16))
    twins.load_lora("style")
    first = twins.runs_compiled()
    other = loras.state_dict(twins.eager.transformer, seed=1, ranks=(8,))
    twins.do(lambda pipe: pipe.load_lora_weights(dict(other), adapter_name="style", hotswap=True))
    assert differ(first, twins.runs_compiled())


def test_a_fused_lora_is_not_added_twice(twins):
    twins.load_lora("style")
    unfused = twins.runs_compiled()
    twins.do(lambda pipe: pipe.fuse_lora())
    assert not differ(unfused, twins.runs_compiled())


def add(pipe, config=peft.LoraConfig, **options):
    torch.manual_seed(0)
    start = {"init_lora_weights" if config is peft.LoraConfig else "init_weights": False}
    peft.inject_adapter_in_model(config(r=4, target_modules=["to_q"], **start, **options), pipe.transformer)
    return pipe.transformer.transformer_blocks[0].attn.to_q


def doubled(module):
    module.register_forward_hook(lambda _, __, result: 2 * result)


UNCOVERED = {
    "is a DoRA": lambda pipe: add(pipe, use_dora=True),
    "a loha adapter around a Linear": lambda pipe: add(pipe, peft.LoHaConfig),
    "dropout is in training mode": lambda pipe: add(pipe, lora_dropout=0.5).train(),
    "LoRA layer with a hook": lambda pipe: doubled(add(pipe)),
    "whose layers have hooks": lambda pipe: doubled(add(pipe).lora_B["default"]),
    "rank 1100 in all": lambda pipe: add(pipe, rank_pattern={"to_q": 1100}),
    "offloaded by itself": lambda pipe: offload(pipe, "leaf_level"),
}


@pytest.mark.parametrize("cause", UNCOVERED)
def test_what_is_not_covered_runs_eager_and_says_why(twins, cause):
    twins.do(UNCOVERED[cause])
    assert twins.compare()[2] > 0
    summary = str(aotpress.report(twins.ours))
    assert cause in summary
    assert "It runs eager until" not in summary


def test_a_lora_with_biases_runs_compiled(twins):
    twins.load_lora("plain")
    without = twins.runs_compiled()
    twins.do(lambda pipe: pipe.unload_lora_weights())
    twins.load_lora("biased", biases=True)
    assert differ(without, twins.runs_compiled())
    twins.load_lora("second", seed=1, biases=True, every=2)
    twins.do(lambda pipe: pipe.set_adapters(["biased", "second"], [0.4, -1.0]))
    twins.runs_compiled(num_images_per_prompt=2)


def test_a_change_to_pefts_code_is_noticed(twins, monkeypatch):
    twins.load_lora("style")
    right, forward = twins.runs_compiled(), lora.Linear.forward
    with monkeypatch.context() as patch:
        patch.setattr(lora.Linear, "forward", lambda self, x: 0.5 * forward(self, x))
        changed, compiled, _ = twins.compare()
        assert differ(right, changed)
        assert compiled == 0
    twins.runs_compiled()


def test_code_that_tells_a_lora_layer_from_its_base_runs_eager(twins, monkeypatch):
    norm = type(twins.ours.transformer.single_transformer_blocks[0].norm)
    forward = norm.forward

    def choosy(self, x, emb):
        return forward(self, x if isinstance(self.linear, nn.Linear) else -x.flip(-1), emb)

    monkeypatch.setattr(norm, "forward", choosy)
    twins.runs_compiled()
    twins.load_lora("style")
    assert twins.compare()[2] > 0
    assert "does more with a linear layer than to call it" in aotpress.report(twins.ours).reasons[0]


def test_fusing_into_quantised_weights_says_what_to_do(built):
    pipe = aotpress.from_config("tiny-wan")
    aotpress.load(pipe, built(SMALL_WAN)[0])
    pipe.load_lora_weights(loras.state_dict(pipe.transformer, seed=0))
    before = loras.latents(pipe, loras.CALLS["tiny-wan"])
    for fuse in (pipe.fuse_lora, copy.deepcopy(pipe.transformer).fuse_lora):
        with pytest.raises(aotpress.LoadError, match="Drop the `fuse_lora` line"):
            fuse()
    np.testing.assert_array_equal(loras.latents(pipe, loras.CALLS["tiny-wan"]), before)
