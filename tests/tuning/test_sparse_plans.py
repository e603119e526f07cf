"""A search with several precisions and sparse attention. A CPU runs a stand-in for the kernels."""

import weakref
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

import aotpress
import toys
from aotpress import sources
from aotpress.bench import bench
from aotpress.building import workflow
from aotpress.building.request import GpuCall
from aotpress.building.run_build import run_build
from aotpress.building.tuning import trajectory
from aotpress.compiler.graphs.progress import Interrupted
from aotpress.config import Config, parse_config
from aotpress.core.timing import Timing
from aotpress.events import Log
from aotpress.precision import plan as plans
from aotpress.precision.attention.base import SparseBackend
from aotpress.serving.guard import candidate
from aotpress.serving.lossy.grids import grids_of
from aotpress.sources.pipeline import PipelineSource
from aotpress.store import open_store

CONFIG = """
extends = "tiny-flux-tuned"
targets = ["transformer.transformer_blocks.*"]
quantize = { targets = "int8" }
axes = {}
lora = false
tuning = { samples = 1, cache = false }
random.transformer = { num_single_layers = 0 }
"""
REQUEST = {"prompt": "Gulls", "height": 32, "width": 32, "max_sequence_length": 16, "output_type": "np"}


class Blending(SparseBackend):
    """The mean value stands in for the part that it skips."""

    label, min_speedup = "blended attention", 0

    def supports(self, call):
        return True

    def attend(self, call, environment):
        return call.run()

    def rounded(self, call):
        return call._replace(value=call.value * (1 + 1e-6))

    def attend_sparsely(self, call, environment, sparsity):
        share = torch.where(sparsity.pixels > 0, sparsity.share, 1)
        return share * call.run() + (1 - share) * call.value.mean(2, keepdim=True)

    sparse_reference = attend_sparsely


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setattr(plans, "backend", lambda _: Blending())
    monkeypatch.setattr(Config, "fitted_to", lambda config, _: config)
    # At this size attention may measure too quick for any plan to skip it.
    monkeypatch.setattr(trajectory, "kernel_timings", lambda *_: [Timing(ms=1000, is_steady=True)])

    def build(more, **how):
        (result,) = workflow.run([parse_config(CONFIG + more, "mine")], open_store(tmp_path), print, **how)
        return result

    return build


def picture(pipe):
    return pipe(**REQUEST, num_inference_steps=4, generator=torch.Generator().manual_seed(5)).images


def test_the_share_is_an_input_of_the_graph_and_a_precision_that_misses_is_given_up(
    build, tmp_path, monkeypatch
):
    manifest = build("gate.psnr = 12").manifest
    assert manifest.label == "int8 + blended attention + sparsity"
    assert (manifest.lossy.pixels, manifest.lossy.text_first) == (64, True)
    assert manifest.graphs[0].requires == ("sparse_attention",)

    pipe = sources.prepare(parse_config(CONFIG, "mine"), Log("mine", print)).load(toys.DEVICE).model
    expected, report = picture(pipe), aotpress.load(pipe, tmp_path, name="mine", strict=True)
    sparse = picture(pipe)
    dense = picture(type(pipe)(**pipe.components))
    assert np.abs(dense - expected).mean() < np.abs(sparse - expected).mean() / 3
    assert (report.compiled_calls, report.reasons) == (16, [])

    def load(source, *arguments, load=PipelineSource.load):
        assert not any(each() for each in weights), "two models would have to fit the GPU"
        workload = load(source, *arguments)
        weights.extend(map(weakref.ref, workload.model.transformer.parameters()))
        return workload

    weights = []
    with monkeypatch.context() as patch:
        patch.setattr(PipelineSource, "load", load)
        manifest = build("gate.psnr = 70").manifest
    assert not manifest.quantization
    assert [each.label for each in manifest.tuning.trials if "int8" in each.label] == [
        "int8 + blended attention, 100% of the tiles"
    ]

    def in_limited_calls(request, log):
        """As on ZeroGPU, where the next worker inherits the unquantised weights."""
        while True:
            loads.append(0)
            with suppress(Interrupted):
                return run_build(replace(request, call=GpuCall(seconds=1e6)), log)

    def counted(source, *arguments, load=PipelineSource.load):
        loads[-1] += 1
        return load(source, *arguments)

    loads = []
    with monkeypatch.context() as patch:
        patch.setattr(PipelineSource, "load", counted)
        resumed = build("gate.psnr = 70.5", executor=in_limited_calls).manifest
    assert (set(loads), len(loads) > 1, resumed.label) == ({1}, True, manifest.label)

    right = candidate.sparsity_of
    monkeypatch.setattr(candidate, "sparsity_of", lambda _, device: right(None, device))
    assert "40% of the tiles, its effect" in build("gate.psnr = 13").error


def test_the_benchmark_takes_a_fixed_plan_with_rules_that_some_targets_lack(build, tmp_path):
    text = CONFIG.replace('"int8" }', '"int8", "targets.norm1" = "none" }').replace(
        "cache = false", "cache = 0.5"
    )
    text = text.replace('targets = ["', 'targets = ["transformer.norm_out", "')
    (result,) = workflow.run(
        [config := parse_config(text + "attention = 'full'", "mine")], open_store(tmp_path), print
    )
    assert (result.manifest.lossy.cached, result.manifest.tuning.trials) == ((1, 3), ())
    _, ours = bench(config, ["aotpress"], tmp_path, None, Log("mine", print), steps=4)
    assert (ours.error, ours.precision) == (None, "int8 + step cache")


def ids(*sizes):
    grids = (torch.cartesian_prod(torch.zeros(1), *(torch.arange(1.0 * n) for n in each)) for each in sizes)
    return torch.cat(list(grids))


@pytest.mark.parametrize(
    ("arguments", "patch", "grids"),
    [
        ({"hidden_states": torch.empty(1, 16, 5, 12, 20)}, [1, 2, 2], [(5, 6, 10)]),
        ({"hidden_states": torch.empty(1, 16, 12, 20)}, 2, [(1, 6, 10)]),
        ({"img_ids": ids((3, 5), (4, 2))}, 1, [(1, 3, 5), (1, 4, 2)]),
        ({"img_ids": ids((3, 5)).expand(2, -1, -1)}, 1, [(1, 3, 5)]),
        ({"img_ids": ids((3, 5))[:-1]}, 1, []),
        ({"img_shapes": [[(1, 3, 5), (1, 4, 2)]] * 2}, 2, [(1, 3, 5), (1, 4, 2)]),
        ({"img_shapes": [(1, 3, 5)] * 2}, 2, [(1, 3, 5)]),
        ({"num_frames": 2, "height": 3, "width": 5}, 1, [(2, 3, 5)]),
        ({"hidden_states": torch.empty(1, 60, 16)}, 2, []),
    ],
)
def test_where_the_tokens_lie(arguments, patch, grids):
    denoiser = torch.nn.Module()
    denoiser.config = type("Config", (), {"patch_size": patch})
    assert grids_of(denoiser, arguments) == grids
