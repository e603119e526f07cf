"""What the first release stored still opens, whole. `format1/` holds what that release wrote.

No change inside the package is a reason to edit these tests.
"""

import json
import shutil
import tarfile
from importlib import metadata

import numpy as np
import pytest
import torch
from gradio_client import Client
from PIL import Image

import aotpress
from aotpress.environment import Environment, detect
from processes import TESTS, app

FROZEN = TESTS / "format1"
VARIANT = "torch2.11.0-cpu-avx2"
HASHES = json.loads((FROZEN / "config_hashes.json").read_text())
CALLS = {
    "tiny-fibo2": {"prompt": "A copper kettle", "height": 32, "width": 32},
    "tiny-flux": {"prompt": "A lighthouse", "height": 32, "width": 32, "max_sequence_length": 16},
    "tiny-guided": {"prompts": ["A lighthouse"], "steps": 50, "tv_scale": 0.01, "range_scale": 0.002},
    "tiny-qwen": {"prompt": "A bakery window", "height": 64, "width": 64},
    "tiny-wan": {
        **{"prompt": "Clouds", "image": Image.linear_gradient("L").convert("RGB")},
        **{"height": 32, "width": 48, "num_frames": 9, "max_sequence_length": 24},
    },
}

needs_its_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.11.0") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason=f"the packages are for {VARIANT}",
)
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the commands would look for a GPU's variant")


@pytest.fixture
def store(tmp_path):
    folder = shutil.copytree(FROZEN / "store", tmp_path / "store")
    with tarfile.open(FROZEN / "binaries.tar.xz") as binaries:
        binaries.extractall(folder, filter="data")
    return folder


def stored(name):
    return json.loads((FROZEN / "store" / name / VARIANT / "manifest.json").read_text())


def copy_package(store, source, name, **changes):
    """With `environment`, to that variant."""
    here = changes.get("environment")
    folder = store / name / (Environment(**here).variant if here else VARIANT)
    if folder != store / source / VARIANT:
        shutil.copytree(store / source / VARIANT, folder, dirs_exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(stored(source) | {"name": name} | changes))


def as_if_built_here():
    libraries = {name: metadata.version(name) for name in ("diffusers", "transformers", "torchao")}
    return {"libraries": libraries, "environment": detect().model_dump()}


def publish_layers(to, name="layers"):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    examples = [lambda: layers(torch.randn(2, 8)), lambda: layers(torch.randn(9, 8))]
    return aotpress.publish(layers, examples, name=name, to=to)


def picture(model, call):
    if isinstance(model, aotpress.GuidedSampler):
        return np.asarray(model(**call), float)
    torch.manual_seed(0)
    return np.asarray(model(**call, num_inference_steps=4, output_type="pil")[0], float)


def assert_holds(now, then, path="manifest"):
    """A later release may add keys."""
    if isinstance(then, dict):
        for key in then.keys() - {"format"}:
            assert_holds(now[key], then[key], f"{path}.{key}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{path}.{index}")
    else:
        assert now == then, path


@needs_its_torch
@pytest.mark.parametrize("name", [*CALLS, "layers"])
def test_publish_skips_a_package_and_returns_all_of_its_manifest(store, name):
    changes = {"config_hash": stored("layers")["config_hash"], "weights": "real"}
    copy_package(store, name, "layers", **changes)

    result = publish_layers(store)

    assert result.status == "skipped"
    assert_holds(result.manifest.model_dump(mode="json"), stored(name) | changes | {"name": "layers"})


@needs_its_torch
@pytest.mark.parametrize("name", CALLS)
def test_a_package_still_runs_compiled_and_gives_eagers_picture(store, name):
    model = aotpress.from_config(FROZEN / "configs" / f"{name}.toml", device="cpu")
    report = aotpress.load(model, store, name=name, strict=True)
    assert set(report.patched) == {path for graph in stored(name)["graphs"] for path in graph["modules"]}
    compiled = picture(model, CALLS[name])
    aotpress.unload(model)
    eager = picture(model, CALLS[name])

    assert report.compiled_calls > report.eager_calls == 0
    assert np.abs(eager - compiled).max() <= 1 < eager.std()


def test_each_config_has_the_hash_that_it_had(store, call):
    for name, config_hash in HASHES.items():
        copy_package(store, "layers", name, config_hash=config_hash, **as_if_built_here())

    rows = json.loads(call("list", *FROZEN.glob("configs/*.toml"), "--to", store, "--json")[1])

    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(HASHES, "published")


@pytest.mark.parametrize("kind", ["folder", "hub"])
def test_nothing_is_built_again(store, hub, call, kind):
    for name in CALLS:
        copy_package(store, name, name, **as_if_built_here())
    hub.upload_folder("owner/packages", store)
    to = store if kind == "folder" else "models/owner/packages"

    rows = json.loads(call("build", *store.glob(f"*/{VARIANT}/rebuild/*.toml"), "--to", to, "--json")[1])

    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(CALLS, "skipped")


def test_the_page_has_the_config_that_was_added(store, tmp_path):
    with app(tmp_path, AOTI_DATASET_REPO=store) as server:
        configs = Client(server.url, verbose=False).predict(api_name="/state")["configs"]
    assert {each["name"]: each["status"] for each in configs}["mine"] == "missing"


def test_publishing_into_an_old_store_keeps_all_that_it_had(store, hub):
    hub.upload_folder("owner/packages", store)
    before = dict(hub.files("owner/packages"))

    assert publish_layers("models/owner/packages", "new").status == "published"

    after = hub.files("owner/packages")
    assert set(before.pop("README.md").splitlines()) < set(after["README.md"].splitlines())
    assert before.items() <= after.items()
