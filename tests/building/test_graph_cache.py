"""A graph is compiled once, and no graph is used that is not the one that a compile would give."""

import json
import os
import shutil

import pytest
import torch

import aotpress
import toys
from aotpress.compiler.graphs import compiler
from aotpress.compiler.verify import gate
from aotpress.environment import cache_folder
from aotpress.events import Log
from aotpress.store import graphs, open_store
from aotpress.store.graphs import GraphCache
from fakes.hub import WRITER

GENERATE = compiler.Generator.generate


class Compiling(BaseException):
    pass


@pytest.fixture(scope="module")
def toy_store(tmp_path_factory):
    """Not the shared one, since a key has global settings that other tests leave changed in their worker."""
    model, store = toys.stack(), tmp_path_factory.mktemp("toy")
    aotpress.publish(model, toys.examples(model), name="toy", to=store)
    return store


@pytest.fixture(autouse=True)
def _no_compiles(toy_store, monkeypatch):
    def generate(*_):
        raise Compiling

    monkeypatch.setattr(compiler.Generator, "generate", generate)


def publish(store, model=None, examples=toys.examples, **options):
    """Gives None where it would compile."""
    model = model or toys.stack(seed=1)
    try:
        return aotpress.publish(model, examples(model), to=store, **{"name": "other"} | options).manifest
    except Compiling:
        return None


@pytest.fixture
def on_the_disk(toy_package):
    """The toy's graph, kept as the build that compiled it would have."""
    folder, _ = toy_package
    (record,) = folder.glob("*.graph.json")
    entry = graphs.CachedGraph.model_validate_json(json.loads(record.read_text())["content"])
    assert GraphCache().keep(entry, folder, Log("toy", print))
    return entry


def test_other_weights_at_other_paths_take_it_from_the_store_and_pass_the_gate(toy_package, toy_copy):
    def model():
        return torch.nn.ModuleDict({"inner": toys.stack(seed=1)})

    def examples(model):
        return toys.examples(model["inner"])

    axes = {"elsewhere": {"dims": ["text[1]"], "range": [1, 9], "optional": True}}
    built = publish(toy_copy, model(), examples, axes=axes, targets=["inner.blocks.*"])
    (first,), (second,) = toy_package[1].graphs, built.graphs
    assert (built.reused_graphs, second.sha256, second.modules[0]) == (1, first.sha256, "inner.blocks.0")
    assert len(second.checks) == len(first.checks) > 0
    assert second.checks != first.checks

    eager, served, arguments = model(), model(), toys.inputs(11)
    report = aotpress.load(served, toy_copy, name="other", strict=True)
    torch.testing.assert_close(served["inner"](*arguments), eager["inner"](*arguments))
    assert report.compiled_calls == 3

    shutil.rmtree(toy_package[0])
    assert publish(toy_copy, name="third").reused_graphs == 1


def test_another_store_takes_it_from_the_disk(on_the_disk, tmp_path):
    assert publish(tmp_path / "store").graphs[0].sha256 == on_the_disk.graph.sha256


def changed(change):
    model = toys.stack()
    for block in model.blocks:
        change(block)
    return model


def at(*tokens):
    return lambda model: [lambda each=each: model(*toys.inputs(each)) for each in tokens]


def transposed(model):
    x, context = toys.inputs(4)
    return [lambda: model(x.mT.contiguous().mT, context), toys.examples(model)[1]]


@pytest.mark.parametrize(
    "options",
    [
        {"force": True},
        {"max_autotune": True},
        {"passes": {"gelu_epilogue": False}},
        {"lora": True},
        {"quantize": "int8"},
        {"axes": {"tokens": {"dims": ["x[1]"], "range": [2, 64]}}},
        {"examples": at(4, 33)},
        {"examples": at(32, 4)},
        {"examples": transposed},
        {"model": changed(lambda block: setattr(block.activation, "approximate", "tanh"))},
        {"model": changed(lambda block: setattr(block.norm, "eps", 1e-3))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_decides_the_code_is_in_the_key(on_the_disk, toy_copy, options):
    assert publish(toy_copy, **options) is None
    assert publish(toy_copy).reused_graphs == 1


def test_along_a_declared_axis_an_example_of_about_that_size_takes_the_same_graph(tmp_path, monkeypatch):
    axes = {"tokens": {"dims": ["x[1]"], "range": [2, 512]}}
    with monkeypatch.context() as patch:
        patch.setattr(compiler.Generator, "generate", GENERATE)
        first = publish(tmp_path, examples=at(256), axes=axes, name="first")
    assert publish(tmp_path, examples=at(240), axes=axes).graphs[0].sha256 == first.graphs[0].sha256
    assert publish(tmp_path, examples=at(16), axes=axes, name="small") is None


def test_so_are_the_models_globals_and_inductors_settings(toy_copy, monkeypatch):
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert publish(toy_copy) is None
    monkeypatch.setattr(toys, "pooled", lambda context: context.amax(1, keepdim=True))
    assert publish(toy_copy) is None


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])


def widen(file):
    file.write_text(file.read_text().replace("[4,32]", "[4,64]"))


def relabel(file):
    """A sound record, of another graph."""
    entry = graphs.CachedGraph.model_validate_json(json.loads(file.read_text())["content"])
    file.write_bytes(entry.model_copy(update={"key": "0" * 32}).signed(open_store(file.parent)))


@pytest.mark.parametrize("is_in_the_store", [True, False])
@pytest.mark.parametrize(
    ("suffix", "damage", "reason"),
    [
        (".pt2", cut_short, "does not have the SHA-256"),
        (".pt2", os.unlink, ".pt2"),
        (".graph.json", cut_short, "is damaged"),
        (".graph.json", widen, "has changed"),
        (".graph.json", relabel, "is that of another graph"),
    ],
)
def test_a_damaged_or_foreign_graph_is_compiled_again(
    on_the_disk, toy_package, caplog, is_in_the_store, suffix, damage, reason
):
    folders = [cache_folder() / "graphs", toy_package[0]]
    shutil.rmtree(folders[not is_in_the_store])
    damage(*folders[is_in_the_store].glob(f"*{suffix}"))
    assert publish(toy_package[0].parents[1]) is None
    assert reason in caplog.text.partition("the cached graph for Block is not used")[2]


def test_on_the_hub_only_what_this_token_has_signed_is_run(hub, on_the_disk, toy_store, caplog):
    hub.upload_folder("me/theirs", toy_store)
    assert publish("me/ours").reused_graphs == 1
    shutil.rmtree(cache_folder() / "graphs")
    assert publish("me/ours", name="third").reused_graphs == 1
    assert not any(WRITER.encode() in each for each in hub.files("me/ours").values())
    assert publish("me/theirs") is None
    assert "was written with another token" in caplog.text


def test_one_that_fails_the_gate_leaves_the_cache(on_the_disk, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gate.Check, "passed", False)
        with pytest.raises(aotpress.GateError, match=r"failed the gate.*try `--force`"):
            publish(tmp_path / "store")
    assert publish(tmp_path / "store") is None


def test_the_disk_keeps_the_graphs_that_were_used_last(on_the_disk, toy_package, tmp_path, monkeypatch):
    def keep(key):
        GraphCache().keep(on_the_disk.model_copy(update={"key": key}), toy_package[0], Log("toy", print))

    monkeypatch.setattr(graphs, "_KEPT", 2)
    keep("unused")
    for file in (folder := cache_folder() / "graphs").iterdir():
        os.utime(file, (0, 1 + file.name.startswith("unused")))
    assert GraphCache().take(on_the_disk.key, "Block", (), tmp_path, Log("toy", print))
    keep("latest")
    assert {file.name.partition(".")[0] for file in folder.iterdir()} == {on_the_disk.key, "latest"}
