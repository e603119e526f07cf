"""The stock format, read by unmodified `spaces` from a loopback Hub."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aotpress
import toys
from aotpress.building import workflow
from aotpress.building.package import build
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.compiler.stock_format import StockFormat
from aotpress.config import Gate, parse_config, read_config, validated
from aotpress.environment import detect
from aotpress.events import Log
from aotpress.sources.base import LiveWorkload
from aotpress.store import open_store
from aotpress.store.graphs import GraphCache
from processes import python

SPACE = """
import json, sys, torch, aotpress
pipe = aotpress.from_config("tiny-flux")
for weight in pipe.transformer.parameters():  # a fine-tune
    weight.data.mul_(1.1)

def picture():
    size = dict(height=32, width=48, max_sequence_length=16, num_inference_steps=2, output_type="latent")
    return pipe("a", generator=torch.Generator().manual_seed(0), **size).images

eager = picture()
exec(sys.argv[1])
difference = float((picture() - eager).abs().max())
forwards = [vars(each)["forward"] for each in pipe.transformer.modules() if "forward" in vars(each)]
print(json.dumps([difference, [type(each).__module__ for each in forwards if not each.first_call]]))
"""


def publish(config, to="models/me/stock"):
    (result,) = workflow.run([config], open_store(to), print, stock=True)
    return result


def pipeline(model):
    return SimpleNamespace(components={"transformer": model})


def test_spaces_loads_it_with_the_snippet_on_the_card(hub):
    plain = "extends = 'tiny-flux'\nlora = false\n"
    whole = parse_config(plain, "whole")
    part = parse_config(f"{plain}targets = ['transformer.norm_out']\naxes = {{}}", "part")
    part = part.model_copy(
        update={"examples": (*part.examples[:1], {**part.examples[0], "height": 32, "width": 48})}
    )
    results = [publish(whole), publish(part), publish(whole)]
    assert [(each.status, each.error) for each in results] == [("published", None)] * 2 + [("skipped", None)]
    assert [each.manifest.stock.loader for each in results[:2]] == ["aoti_blocks_load", "aoti_load"]
    checks = results[0].manifest.stock.checks
    for probe in (
        ".0 in place",
        ".1 in place",
        "image_tokens=16 text_tokens=2 resized",
        "image_tokens=256 text_tokens=512 resized",
        "altered",
    ):
        # An error of zero would mean that eager had been compared with itself.
        assert max(check.error for check in checks if check.probe.endswith(probe)) > 0

    card = hub.files("me/stock")["README.md"].decode()
    snippets = re.findall(r"```python\n(import spaces.*?)```", card, re.DOTALL)
    space = python("-c", SPACE, "\n".join(snippets), TORCHINDUCTOR_VEC_ISA_OK=0)
    assert space.returncode == 0, space.stderr[-3000:]
    difference, ran = json.loads(space.stdout.splitlines()[-1])
    assert ran == ["spaces.zero.torch.aoti"] * sum(
        len(graph.modules) for each in results[:2] for graph in each.manifest.graphs
    )
    assert 0 < difference < 1e-3
    assert aotpress.load(aotpress.from_config("tiny-flux"), "models/me/stock", strict=True).patched


@pytest.mark.parametrize(
    ("name", "why"),
    [("tiny-fibo2", "has 2 structures"), ("tiny-qwen", "2 kinds of call"), ("tiny-wan", "does not quantise")],
)
def test_what_that_loader_would_get_wrong_is_refused(hub, name, why):
    assert why in publish(read_config(name)).error
    assert set(hub.files("me/stock") if hub.repos else ()) <= {".gitattributes"}


def test_a_tensor_outside_the_state_dict_is_refused():
    model = toys.stack()
    stock = StockFormat(pipeline(model), lambda _: toys.examples(model), {}, {}, Gate(), Log("toy", print))
    with pytest.raises(aotpress.BuildError, match="gain` of Block is outside the state dict"):
        stock.require_supported(capture(find_targets(model, None), toys.examples(model)))


def test_the_gate_sees_strides_that_the_loader_would_misread(tmp_path):
    model, config = (
        nn.ModuleDict({"norm": nn.LayerNorm(8)}).to(toys.DEVICE),
        validated({"name": "a", "targets": ["transformer.norm"]}, ""),
    )

    def example():
        x = torch.randn(8, 8, device=toys.DEVICE)
        return model.norm(x), model.norm(x.t())

    with pytest.raises(aotpress.GateError, match=r"stock LayerNorm does not match eager on .*norm in place"):
        build(
            LiveWorkload(pipeline(model), [example]),
            config,
            config.build_key(stock=True),
            detect(),
            tmp_path,
            GraphCache(),
            Log("a", print),
        )


def test_it_needs_a_model_repo():
    with pytest.raises(aotpress.ConfigError, match="models/owner/name"):
        publish(read_config("tiny-flux"), "me/stock")
