import json

import pytest

from processes import SUPPORT, cli, printed_json, python


def test_tiny_flux_goes_to_the_hub_and_comes_back_in_a_fresh_process(hub, call, tmp_path):
    def status():
        return json.loads(call("list", mine, "--to", "me/packages", "--json")[1])[0]["status"]

    (mine := tmp_path / "mine.toml").write_text(
        "extends = 'tiny-flux'\nlora = false\ntargets = ['transformer.single_transformer_blocks.*']"
    )
    assert status() == "missing"
    process = cli("build", mine, "--to", "me/packages", "--json")
    assert printed_json(process)[0]["status"] == "published"
    assert "maxdiff" in process.stderr
    assert status() == "published"
    assert len(hub.repos["me/packages"]) == 2  # its creation, and the package
    files = {path.split("/", 2)[-1] for path in hub.files("me/packages")}
    assert {"manifest.json", "config.toml", "build.log", "samples/eager.png", "samples/aoti.png"} <= files
    assert len([file for file in files if file.endswith(".pt2")]) == 1

    (written,) = (json.loads(data) for path, data in hub.files("me/packages").items() if "manifest" in path)
    assert written["command"] == "aotpress build rebuild/mine.toml --force"
    assert "rebuild/mine.toml" in files

    trip = printed_json(python(SUPPORT / "round_trip.py", mine, "me/packages", '{"width": 48}'))
    assert (trip["compiled_calls"], trip["eager_calls"]) == (8, 0)
    assert trip["maxdiff"] <= 1 < trip["contrast"]

    code, out, _ = call("build", mine, "--to", "me/packages", "--json")
    assert (code, json.loads(out)[0]["status"]) == (0, "skipped")


@pytest.mark.real_weights
def test_ddpm_cifar10_gives_eagers_pictures_in_a_fresh_process(tmp_path):
    assert printed_json(cli("build", "ddpm-cifar10", "--to", tmp_path, "--json"))[0]["status"] == "published"
    trip = printed_json(python(SUPPORT / "round_trip.py", "ddpm-cifar10", tmp_path, '{"batch_size": 3}'))
    assert (trip["compiled_calls"], trip["eager_calls"]) == (50, 0)
    assert trip["maxdiff"] <= 1 < trip["contrast"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build"], "Name the configs to build, or pass --all"),
        (["build", "tiny-flux", "flux"], "no config named 'flux'"),
        (["build", "gone.toml"], "Cannot read gone.toml"),
        (["list", "--to", "packages"], "start a folder with ./"),
    ],
)
def test_a_wrong_call_exits_with_2(call, arguments, message):
    code, out, err = call(*arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_a_search_is_started_only_by_name(call, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "aotpress.building.workflow.run", lambda configs, *_, **__: asked.extend(configs) or ()
    )
    call("build", "--all")
    assert "flux-dev-fast" in [each.name for each in asked]
    assert not any(each.tuning.enabled for each in asked)
    call("build", "flux-dev-tuned")
    assert asked[-1].name == "flux-dev-tuned"


def test_a_failed_config_exits_with_1(call, tmp_path):
    (tmp_path / "file").touch()
    code, out, _ = call("build", "tiny-flux", "--to", tmp_path / "file" / "packages", "--json")
    assert (code, json.loads(out)[0]["status"]) == (1, "failed")
    assert "Not a directory" in json.loads(out)[0]["error"]


def test_doctor_says_what_to_do(call, tmp_path, monkeypatch):
    assert call("doctor", "--to", tmp_path)[0] == 0
    monkeypatch.setenv("CXX", "/no/compiler")
    code, out, _ = call("doctor", "--to", tmp_path)
    assert code == 1
    assert "apt install g++" in out
