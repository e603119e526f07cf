"""From the checkout to a Space, to a wheel, and to an inference Space."""

import json
import re
import subprocess
import sys
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch
from gradio_client import Client
from huggingface_hub import SpaceCard
from PIL import Image

import aotpress
from aotpress.building import workflow
from aotpress.config import read_config, shipped
from aotpress.store import open_store
from fakes.hub import WRITER
from fork_server import FRESH
from processes import SUPPORT, TESTS, app, python

CHECKOUT = TESTS.parent
UV = Path(sys.executable).with_name("uv")
BASE_INSTALL = """
import sys, torch, aotpress, toys
assert aotpress.__file__.startswith(sys.argv[1])
model = toys.stack()
report = aotpress.load(model, sys.argv[2], strict=True)
model(*toys.inputs())
print(report.compiled_calls, *{"gradio", "diffusers", "transformers", "spaces", "typer"} & set(sys.modules))
"""


def test_deploy_creates_the_space_and_then_updates_it(hub, call, monkeypatch, tmp_path):
    monkeypatch.chdir(CHECKOUT)
    code, out, err = call("deploy", "me/press", "--to", "me/aoti", "--configs", "flux-dev,fibo2")
    assert (code, out.strip()) == (0, f"{hub.url}/spaces/me/press"), err
    assert f"aotpress @ git+{hub.url}/spaces/me/press" in err
    assert hub.settings == {
        ("me/press", "hardware", None): "zero-a10g",
        ("me/press", "secrets", "HF_TOKEN"): WRITER,
        ("me/press", "variables", "AOTI_DATASET_REPO"): "me/aoti",
        ("me/press", "variables", "AOTPRESS_CONFIGS"): "flux-dev,fibo2",
        ("me/press", "variables", "AOTPRESS_MAINTAINERS"): "me",
    }
    first = hub.files("me/press")
    hub.commit(
        "me/press", first | {"compile/aotpress/gone.py": b"", "models/theirs.toml": b"extends = 'fibo2'"}
    )
    assert call("deploy", "me/press", "--to", "me/aoti")[0] == 0
    assert hub.files("me/press").keys() == {*first, "models/theirs.toml"}

    for name, content in hub.files("me/press").items():
        (file := tmp_path / "space" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    with app(tmp_path, script=tmp_path / "space" / "app.py") as server:
        configs = Client(server.url).predict(api_name="/state")["configs"]
    assert {each["name"] for each in configs} == {
        *shipped(),
        "theirs",
        "theirs-fp8",
        "theirs-fast",
        "theirs-tuned",
    }
    source = {path for path in (CHECKOUT / "compile").rglob("*.*") if path.suffix != ".pyc"}
    assert {str(path.relative_to(CHECKOUT)) for path in source} <= first.keys()


def test_whoever_deploys_to_an_organisation_may_build_there(hub, call, monkeypatch):
    def maintainers_after(*options):
        assert call("deploy", "team/press", "--to", "team/aoti", *options)[0] == 0
        return hub.settings["team/press", "variables", "AOTPRESS_MAINTAINERS"]

    monkeypatch.chdir(CHECKOUT)
    assert maintainers_after("--maintainers", "ada, bob") == "ada,bob,me"
    assert maintainers_after() == "ada,bob,me"
    assert maintainers_after("--maintainers", "") == "me"
    assert (
        "read-memberships" in SpaceCard(hub.files("team/press")["README.md"].decode()).data["hf_oauth_scopes"]
    )


@pytest.mark.parametrize("folder", [CHECKOUT, CHECKOUT / "examples" / "space"], ids=["app", "example"])
def test_a_spaces_requirements_resolve_on_the_python_that_it_asks_for(folder):
    """With what the platform's builder adds."""
    card = SpaceCard.load(folder / "README.md").data
    ours = re.sub(r"git\+\S+", CHECKOUT.as_uri(), (folder / "requirements.txt").read_text())
    command = [UV, "pip", "compile", "-", "--quiet", "--python-version", card.python_version or "3.10"]
    needs = f"{ours}\ngradio[oauth,mcp]=={card.sdk_version}\nspaces"
    resolved = subprocess.run(command, input=needs, capture_output=True, text=True)
    assert "torch==2.11.0" in resolved.stdout, resolved.stderr
    assert (folder / card.app_file).is_file()
    assert len(card["short_description"]) <= 60


def test_the_front_matter_is_valid():
    card = SpaceCard.load(CHECKOUT / "README.md").data
    assert (card.sdk, card.python_version, card["hf_oauth"]) == ("gradio", "3.12", True)
    assert card.sdk_version.partition(".")[0] == metadata.version("gradio").partition(".")[0]


def test_a_private_repo_is_made_private_and_a_public_one_is_refused(hub):
    open_store("models/me/secret", private=True).create()
    assert open_store("models/me/secret").listing().visibility == "private"
    open_store("me/open").create()
    with pytest.raises(aotpress.StoreError, match="is public"):
        open_store("me/open", private=True).check_writable()


def test_the_wheel_has_the_configs_and_its_loader_is_light(tmp_path, toy_store):
    subprocess.run([UV, "build", "--quiet", "--out-dir", tmp_path, CHECKOUT], check=True)
    checked = python("-m", "twine", "--no-color", "check", "--strict", *tmp_path.glob("aotpress-*"), **FRESH)
    assert (checked.returncode, checked.stdout.count("PASSED")) == (0, 2), checked.stdout
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"aotpress"}
    assert (site / "aotpress" / "ui" / "web" / "templates" / "live.html").is_file()

    path = {"PYTHONPATH": f"{site}:{SUPPORT}"}
    listed = python("-m", "aotpress", "list", "--json", "--to", tmp_path, **path)
    assert [row["name"] for row in json.loads(listed.stdout)] == list(shipped())
    loaded = python("-c", BASE_INSTALL, site, toy_store, **path, **FRESH)
    assert loaded.stdout.split() == ["3"], loaded.stderr


def test_the_example_space_runs_compiled(hub, tmp_path):
    example = "[[examples]]\nprompt = 'a'\nheight = 32\nwidth = 32\nnum_inference_steps = 2"
    text = f"extends = 'tiny-flux'\ndtype = 'bfloat16'\ntargets = ['transformer.norm_out']\n{example}"
    (config := tmp_path / "mine.toml").write_text(f"{text}\n[axes.image_tokens]\ndims = ['x[1]']")
    (pipe := aotpress.from_config(config)).save_pretrained(tmp_path / "model")
    layer = pipe.transformer.norm_out.linear
    shapes = {"A": (4, layer.in_features), "B": (layer.out_features, 4)}
    lora = {f"norm_out.linear.lora_{part}.weight": torch.randn(shape) for part, shape in shapes.items()}
    pipe.save_lora_weights(ink := str(tmp_path / "ink"), transformer_lora_layers=lora)
    (result,) = workflow.run([read_config(config)], open_store("me/aoti", private=True), print)
    assert result.error is None

    variables = {"MODEL": tmp_path / "model", "AOTI_DATASET_REPO": "me/aoti", "LORAS": ink}
    with app(tmp_path, script=CHECKOUT / "examples" / "space" / "app.py", **variables) as server:
        generate = partial(Client(server.url, download_files=tmp_path).predict, api_name="/generate")
        results = [generate("A heron", 48, style) for style in ([], [ink], [])]
    plain, inked, again = (Image.open(picture) for picture, _ in results)
    assert plain.size == (48, 48)
    assert plain.tobytes() == again.tobytes() != inked.tobytes()
    assert "84 of 84 calls ran compiled" in results[-1][1]
