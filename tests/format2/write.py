"""Wrote the files beside it, with the source and the tests of commit fa373e7: python write.py FOLDER

They stand for what users have stored, so they are never written again.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import modules
import pytest
import test_configs
import test_matches
from aotpress.compiler.behaviour import recorded_operations
from aotpress.compiler.precision import quantized
from aotpress.compiler.targets import find_targets
from aotpress.core.weights import Weights
from aotpress.quantization import is_quantized
from aotpress.ui.history import History
from aotpress.ui.record import ItemRecord, Options
from aotpress.ui.run import Run

import aotpress
import sm120
from aotpress import sources
from aotpress.building import workflow
from aotpress.compiler.capture import capture
from aotpress.config import parse_config, portable_files, read_config, shipped
from aotpress.events import Event, Log
from aotpress.format.graph import ExportedGraph
from aotpress.store import open_store

TOKENS = {"tokens": {"dims": ["x[1]"], "range": [4, 64]}}
BATCH = {"batch": {"dims": ["x[0]", "context[0]"], "range": [1, 4], "per_sample": True}}


def write_packages(store):
    scaled, carrying = map(modules.made, (modules.Scaled, modules.Carrying))
    example = [lambda: modules.scale(scaled)]
    aotpress.publish(scaled, example, name="per-sample", to=store, axes=TOKENS | BATCH, lora=True)
    aotpress.publish(scaled, example, name="int8", to=store, axes=TOKENS, quantize="int8")
    aotpress.publish(carrying, [lambda: modules.stream(carrying)], name="state", to=store, axes=TOKENS)
    for name in (name for name in shipped() if name.startswith("tiny-")):
        (result,) = workflow.run([read_config(name)], open_store(store), print)
        assert not result.error


def write_runs(store):
    history = History(open_store(store))
    built = Run("build", Options(names=("tiny-flux",)), ["tiny-flux"])
    built.add(Event("tiny-flux", "info", "verified"))
    built.finish(ItemRecord(name="tiny-flux", status="published", gpu_seconds=12.5, device="cpu"))
    built.end()
    matrix = Options(names=("tiny-flux",), torches=("2.11.0",), flavors=("h200",), namespace="team")
    paused = Run("jobs", matrix, ["tiny-flux/torch2.11.0-cu130-sm90"])
    paused.end("The server has restarted.")
    for run in (built, paused):
        history.note(run.record().model_copy(update={"server": "0" * 16, "starter": "owner"}))
    history.send()


def write_store(folder):
    write_packages(store := folder / "store")
    write_runs(store)
    with tarfile.open(folder / "store.tar.xz", "w:xz") as archive:
        for file in sorted(store.rglob("*")):
            if file.is_file():
                archive.add(file, file.relative_to(store))


def write_configs(folder):
    hashes = {name: read_config(name).build_key().config_hash for name in shipped()}
    (folder / "config_hashes.json").write_text(json.dumps(hashes, indent=1) + "\n")
    with tarfile.open(folder / "configs.tar.xz", "w:xz") as archive, tempfile.TemporaryDirectory() as files:
        for name in shipped():
            (file := Path(files, f"{name}.toml")).write_bytes(portable_files(read_config(name))[file.name])
            archive.add(file, file.name)


def fp8_graphs(config):
    """Records as a build on a GPU writes them, without the native code. A trace only claims its device."""
    workload = sources.prepare(config, Log(config.name, print)).load("cpu")
    groups = capture(find_targets(workload.model, config.targets), workload.examples(seed=1)).groups.values()
    with quantized(workload.model, config, restore=False), pytest.MonkeyPatch.context() as patch:
        for group in (each for each in groups if each.records[0].path.startswith("transformer.")):
            traced, module = sm120.traced(patch, group, config), group.records[0].module
            signature = traced.signature()
            tensors = {
                path: each.model_copy(update={"device": "cuda"}) for path, each in signature.tensors.items()
            }
            signature = signature.model_copy(update={"tensors": tensors})
            sizes = [signature.sizes(traced.call.tensor_meta())]
            arguments = (module, traced.call, "cuda", signature, traced.weights, traced.factors, sizes)
            graph = ExportedGraph(
                name=group.module_class,
                modules=tuple(group.paths),
                module_class=group.module_class,
                fingerprint="",
                unquantized_fingerprint="",
                code="",
                signature=signature,
                output=traced.output,
                operations=tuple(recorded_operations(*arguments)),
                weights=tuple(traced.weights),
                weight_layout=Weights(traced.weights).layout,
                factor_count=len(traced.factors),
            )
            layers = [name for name, each in module.named_parameters() if is_quantized(each)]
            yield {"fp8": layers, "graph": graph.model_dump(mode="json", exclude_defaults=True)}


def fp8_configs():
    for name in ("qwen-image-edit-2511", "z-image-turbo", "flux2-klein", "ltx2"):
        yield parse_config(f"extends = '{name}-fp8'\n{test_configs.NARROW[name]}", f"{name}-fp8").randomised()
    for family, (*_, name) in test_matches.MATCHES.items():
        text = f"extends = '{family}'\ndtype = 'bf16'\nrandom.transformer = {test_matches.WIDE[family]}"
        rules = {path.replace("8:", "*"): each for path, each in read_config(name).quantize.items()}
        yield parse_config(text, name).model_copy(update={"quantize": rules})


def write_fp8(folder):
    found = {}
    for config in fp8_configs():
        found[config.name] = {"transformer": config.random["transformer"], "graphs": [*fp8_graphs(config)]}
    (folder / "fp8.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    for write in (write_configs, write_fp8, write_store):
        write(Path(sys.argv[1]))
