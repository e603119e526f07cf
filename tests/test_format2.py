"""What the second release stored still opens, whole, and runs compiled. `format2/` holds what it wrote.

A test here fails when a trace spells an operation otherwise, or when torchao's tensors get another attribute.
Then published packages would run eager, so the cure is in the source and never in these files.
"""

import json
import re
import tarfile

import numpy as np
import pytest
import torch
from format2 import modules
from gradio_client import Client
from test_format1 import CALLS, VARIANT, assert_holds, needs_its_torch, on_a_cpu, picture
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import aotpress
import loras
from aotpress.config import read_config
from aotpress.format.graph import ExportedGraph
from aotpress.format.manifest import Manifest
from aotpress.precision.apply import quantize
from aotpress.serving.guard.matcher import Matcher
from aotpress.sources.random_weights import make
from aotpress.tracing.cache import Watch
from processes import TESTS, app

FROZEN = TESTS / "format2"
FP8 = json.loads((FROZEN / "fp8.json").read_text())


def unpacked(name, folder):
    with tarfile.open(FROZEN / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


CHANGED = r"(wan22|qwen-image(?!-whole)).*|flux.*-(fp8|fast)|fibo2-fast"
"""Shipped configs whose packages CHANGELOG.md asks to build again."""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return unpacked("store", tmp_path_factory.mktemp("format2"))


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return unpacked("configs", tmp_path_factory.mktemp("configs"))


def stored(store, name):
    return json.loads((store / name / VARIANT / "manifest.json").read_text())


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@needs_its_torch
@pytest.mark.parametrize("name", CALLS)
def test_a_package_still_runs_compiled_and_gives_eagers_picture(store, configs, name):
    model = aotpress.from_config(configs / f"{name}.toml", device="cpu")
    report = aotpress.load(model, store, name=name, strict=True)
    assert set(report.patched) == {path for each in stored(store, name)["graphs"] for path in each["modules"]}
    compiled = picture(model, CALLS[name])
    aotpress.unload(model)
    eager = picture(model, CALLS[name])

    assert report.compiled_calls > report.eager_calls == 0
    assert np.abs(eager - compiled).max() <= 1 < eager.std()


@needs_its_torch
@on_a_cpu
def test_a_lora_form_still_serves_a_lora(store):
    twins = loras.Twins("tiny-flux")
    aotpress.load(twins.ours, store, name="tiny-flux", strict=True)
    plain = twins.runs_compiled()
    twins.load_lora("style")
    assert np.abs(twins.runs_compiled(num_images_per_prompt=2)[0] - plain[0]).max() > 0.01


@needs_its_torch
@pytest.mark.parametrize(
    ("name", "batch", "tolerance"), [("per-sample", 1, 1e-5), ("per-sample", 3, 1e-5), ("int8", 1, 0.02)]
)
def test_factors_and_results_that_share_memory(store, name, batch, tolerance):
    ours, eager = (modules.made(modules.Scaled) for _ in range(2))
    report = aotpress.load(ours, store, name=name, strict=True)
    ours.strength = eager.strength = 0.4
    actual, expected = (seeded(modules.scale, each, 20, batch, 1.3) for each in (ours, eager))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    first, second, passed, product = (each.untyped_storage().data_ptr() for each in actual)
    assert (first == second, passed == product, report.compiled_calls) == (True, False, 1)
    assert type(ours.up.weight).__name__ == ("QuantizedWeight" if name == "int8" else "Parameter")


@needs_its_torch
def test_a_change_to_torchaos_code_is_noticed(store, monkeypatch):
    ours = modules.made(modules.Scaled)
    quantize_(
        ours,
        Int8WeightOnlyConfig(version=2, set_inductor_config=False),
        lambda layer, _: type(layer) is torch.nn.Linear,
    )
    report = aotpress.load(ours, store, name="int8", strict=True)
    modules.scale(ours)
    cls = type(ours.up.weight)
    monkeypatch.setitem(cls._TORCH_FN_TABLE[cls], torch.nn.functional.linear, lambda *call: call[2][0] * 0)
    with pytest.raises(aotpress.GuardError, match="replaced a part of torchao's code"):
        modules.scale(ours)
    assert report.compiled_calls == 1


@needs_its_torch
def test_carried_state(store):
    ours, eager = (modules.made(modules.Carrying) for _ in range(2))
    report = aotpress.load(ours, store, name="state", strict=True)
    torch.testing.assert_close(*(seeded(modules.stream, each, 20) for each in (ours, eager)))
    assert report.compiled_calls == 3


@needs_its_torch
@pytest.mark.parametrize("name", FP8)
def test_an_fp8_graph_for_a_gpu_still_fits_its_blocks(name):
    transformer = make(FP8[name]["transformer"], torch.bfloat16, "meta")
    for each in FP8[name]["graphs"]:
        graph = ExportedGraph.model_validate(each["graph"])
        block = transformer.get_submodule(graph.modules[0].removeprefix("transformer."))
        quantize(dict(block.named_modules()), {path.removesuffix(".weight"): "fp8" for path in each["fp8"]})
        assert bool(graph.weight_layout) == bool(each["fp8"])
        Matcher(graph, "cuda").require_fit(block, Watch(), quantizing=False)


def test_each_config_has_the_hash_that_it_had(configs):
    hashes = json.loads((FROZEN / "config_hashes.json").read_text())
    assert {name: read_config(configs / f"{name}.toml").build_key().config_hash for name in hashes} == hashes
    changed = {name for name in hashes if read_config(name).build_key().config_hash != hashes[name]}
    assert changed == {name for name in hashes if re.fullmatch(CHANGED, name)}


@needs_its_torch
@on_a_cpu
def test_it_lists_as_published_and_nothing_is_built_again(store, call):
    rows = json.loads(call("list", *CALLS, "--to", store, "--json")[1])
    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(CALLS, "published")
    rows = json.loads(call("build", *store.glob("*/*/rebuild/*.toml"), "--to", store, "--json")[1])
    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(CALLS, "skipped")


def test_each_manifest_is_read_whole(store):
    for file in store.glob("*/*/manifest.json"):
        assert_holds(Manifest.read(file).model_dump(mode="json"), json.loads(file.read_text()))


@needs_its_torch
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda graph: graph.update(requires=["sparse_inputs"], output={"kind": "sparse"}),
            "`sparse_inputs`",
        ),
        (lambda graph: graph["operations"][0].update(spelling=3), "operations in spelling 3"),
    ],
)
def test_a_graph_that_requires_more_of_a_loader_is_refused(tmp_path, change, named):
    manifest = stored(store := unpacked("store", tmp_path), "state")
    change(manifest["graphs"][0])
    (store / "state" / VARIANT / "manifest.json").write_text(json.dumps(manifest))
    report = aotpress.load(modules.made(modules.Carrying), store, name="state")
    assert report.patched == []
    assert f"requires {named}, which this aotpress does not know. Upgrade aotpress" in report.reasons[0]


def test_the_page_shows_the_stored_runs(tmp_path, visit):
    with app(tmp_path, AOTI_DATASET_REPO=unpacked("store", tmp_path / "store")) as server:
        Client(server.url, verbose=False).predict(api_name="/state")
        page = visit(server.url)
        page.get_by_role("tab", name="Runs").click()
        paused, built = (" ".join(each.split()) for each in page.locator("#history .past").all_inner_texts())
    assert "Jobs by owner" in paused and "tiny-flux/torch2.11.0-cu130-sm90" in paused
    assert "tiny-flux published" in built and "12 CPU seconds" in built
