"""What Spaces do besides LoRAs: sliders, late set-up, their own quantisation, workers and old pins."""

import copy
import json
import subprocess

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import aotpress
import toys
from aotpress.bench.torchao_weights import torchao_weights
from aotpress.config import read_config
from aotpress.precision.apply import swap
from fakes.zerogpu import PREAMBLE, FakeScheduler
from loras import Twins
from processes import SMALL_WAN, TESTS, environment, python


class Adapted(nn.Module):
    """Keeps its scales as an IP-Adapter's processor does."""

    def __init__(self):
        super().__init__()
        self.to_v, self.scale = nn.Linear(toys.WIDTH, toys.WIDTH), [0.6]

    def forward(self, x, strength):
        for scale in self.scale:
            if scale != 0:
                x = x + scale * self.to_v(x)
        return x * strength


@torch.no_grad()
def test_numbers_that_sliders_set_are_inputs_of_the_graph(tmp_path):
    model, x = Adapted().to(toys.DEVICE), toys.inputs()[0]
    eager = copy.deepcopy(model)
    aotpress.publish(model, [lambda: model(x, 0.5)], name="sliders", to=tmp_path)
    report = aotpress.load(model, tmp_path)

    def runs_compiled(scale, strength):
        model.scale, eager.scale, before = [scale], [scale], report.compiled_calls
        torch.testing.assert_close(model(x, strength), eager(x, strength))
        return report.compiled_calls > before

    for values in ((0.6, 0.5), (0.25, 0.5), (1, 2), (-1e-3, 0.0), (0.7, 0.7)):
        assert runs_compiled(*values), report
    assert not runs_compiled(0, 0.5)  # the code takes another branch
    assert runs_compiled(0.1, 0.5)


@torch.no_grad()
def test_a_module_that_does_not_fit_at_load_is_taken_up_when_it_does(toy_store):
    model, call = toys.stack(), toys.inputs()
    model.blocks[1].activation = nn.ReLU()
    expected = model(*call)
    report = aotpress.load(model, toy_store)
    torch.testing.assert_close(model(*call), expected)
    assert (report.patched, report.compiled_calls) == (["blocks.0", "blocks.2"], 2)

    model.blocks[1].activation = nn.GELU().eval()
    torch.testing.assert_close(model(*call), toys.stack()(*call))
    assert (sorted(report.patched), report.compiled_calls) == (["blocks.0", "blocks.1", "blocks.2"], 5)
    aotpress.unload(model)
    assert not any("forward" in vars(block) for block in model.blocks)


def test_a_model_that_the_space_has_quantised_is_served_if_it_fits(built):
    twins = Twins("tiny-wan")
    twins.do(lambda pipe: swap(dict(torchao_weights(pipe, read_config("tiny-wan")))))
    aotpress.load(twins.ours, built(SMALL_WAN)[0], strict=True)
    twins.runs_compiled()


def test_a_model_quantised_otherwise_is_told_which_line_to_drop(toy_store):
    quantize_(model := toys.stack(), Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    report = aotpress.load(model, toy_store)
    assert report.patched == []
    assert "Drop the line that quantises the model (`quantize_`" in str(report)


def test_the_main_process_reports_the_calls_of_a_zerogpu_worker(toy_store):
    script = """
import sys, torch, aotpress
torch.cuda.is_available = torch.cuda.is_available if os.path.exists("/dev/nvidiactl") else lambda: False
import toys
aotpress.load(model := toys.stack(), sys.argv[1])
print(aotpress.report(model))

@spaces.GPU
@torch.no_grad()
def infer(tokens):
    model(*toys.inputs(tokens))

for tokens in (8, 9, 10, 33):
    infer(tokens)
print(aotpress.report(model))
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, toy_store, **scheduler.variables)
    assert "3 modules are patched, and no call has been counted yet." in space.stdout, space.stderr
    *_, share, reason = space.stdout.splitlines()
    assert share == "aotpress: with toy (exact), 3 modules are patched, and 9 of 12 calls ran compiled (75%)."
    assert "has size 33 in dim 1" in reason
    assert reason.endswith("built for 4 to 32. Widen that axis's `range` in the config, and build again.")


def test_a_worker_opens_the_graphs_as_soon_as_cuda_starts(toy_store):
    script = """
import sys, threading, torch, aotpress
torch.cuda.is_available = torch.cuda.is_available if os.path.exists("/dev/nvidiactl") else lambda: False
import toys
from aotpress.serving import runtime, warmup
queued = len(torch.cuda._queued_calls)
aotpress.load(model := toys.stack(), sys.argv[1])
if toys.DEVICE == "cpu":  # it has no CUDA to start
    warmup._warm_up.__defaults__ = ("cpu",)
    spaces.zero.torch.init = lambda _: [call() for call, _ in torch.cuda._queued_calls[queued:]]

@spaces.GPU
@torch.no_grad()
def infer():
    for thread in (each for each in threading.enumerate() if "_warm_up" in each.name):
        thread.join()
    before = len(runtime._functions)
    model(*toys.inputs())
    return before, len(runtime._functions)

print(len(runtime._functions), *infer(), aotpress.report(model).compiled_calls)
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, toy_store, **scheduler.variables)
    assert space.stdout.split()[-4:] == ["0", "1", "1", "3"], space.stderr


def test_a_round_trip_beside_the_oldest_libraries(built, hub):
    """`make test` has installed aotpress together with their pins, which fails if it needs to move one."""
    script = """
import json, sys
from importlib.metadata import version
import aotpress, gradio, loras

twins = loras.Twins("tiny-flux")
aotpress.load(twins.ours, sys.argv[1], strict=True)
twins.runs_compiled()
twins.load_lora("style")
twins.runs_compiled(num_images_per_prompt=2)

aotpress.unload(twins.ours)
twins.ours.transformer._repeated_blocks = ["FluxSingleTransformerBlock"]
call = loras.CALLS["tiny-flux"] | {"examples": [{"width": 64}]}
aotpress.optimize_pipeline_(twins.ours, store="me/aoti", fail_silently=False, **call)
twins.runs_compiled(width=48)

again = loras.Twins("tiny-flux")
aotpress.load(again.ours, "me/aoti", strict=True)
again.runs_compiled(width=48)
print(json.dumps({name: version(name) for name in sys.argv[2:]}))
"""
    pins = dict(line.split("==") for line in (TESTS / "oldest.txt").read_text().splitlines()[1:])
    command = [TESTS.parent / ".venv/oldest/bin/python", "-c", script, built("tiny-flux")[0], *pins]
    space = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert space.returncode == 0, space.stderr[-4000:]
    assert {name: each.partition("+")[0] for name, each in json.loads(space.stdout).items()} == pins
