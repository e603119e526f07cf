"""A program that was written against the first release keeps working. Later ones may only add.

These tests use the public interface alone, so no change inside the package is a reason to edit them.
"""

import dataclasses
import inspect
import json
import re
import shutil
from operator import attrgetter
from typing import get_args, get_type_hints

import httpx
import pytest
from gradio_client import Client

import aotpress
import aotpress.ui
from aotpress.store import open_store
from processes import TESTS, app

RELEASED = json.loads((TESTS / "format1" / "interface.json").read_text())


def test_names_and_fields():
    assert set(RELEASED["names"]) <= set(aotpress.__all__)
    assert all(getattr(aotpress, name) for name in aotpress.__all__)
    for cls in (aotpress.Report, aotpress.Result):
        fields = RELEASED["fields"][cls.__name__]
        assert [each.name for each in dataclasses.fields(cls)][: len(fields)] == fields
    manifest, _ = get_args(get_type_hints(aotpress.Result)["manifest"])
    assert set(RELEASED["fields"]["Manifest"]) <= set(manifest.model_fields)


def test_what_catches_an_error():
    errors = [getattr(aotpress, name) for name in RELEASED["names"] if name.endswith("Error")]
    assert all(issubclass(each, aotpress.Error) for each in errors)
    assert all(issubclass(each, aotpress.BuildError) for each in (aotpress.GateError, aotpress.SetupError))


@pytest.mark.parametrize(("name", "released"), RELEASED["parameters"].items())
def test_parameters(name, released):
    function = attrgetter(name)(aotpress.ui if name in aotpress.ui.__all__ else aotpress)
    parameters = inspect.signature(function).parameters.values()
    now = [[each.name, each.kind.name, repr(each.default)] for each in parameters]
    assert [each for each in now if each in released] == released
    assert all(
        each.default is not each.empty
        for each, row in zip(parameters, now, strict=True)
        if row not in released
    )


@pytest.mark.parametrize(("command", "parameters"), RELEASED["flags"].items())
def test_commands_and_flags(call, monkeypatch, command, parameters):
    monkeypatch.setenv("COLUMNS", "300")
    code, usage, _ = call(command, "--help")
    flags = {each for each in parameters if each.startswith("-")}
    assert code == 0
    assert flags <= set(re.findall(r"--[a-z-]+", usage))


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("list", "name status variant model reason"),
        ("build", "name status error location maxdiff speedup"),
        ("jobs --dry-run", "name status torch flavor variant image timeout_minutes greatest_cost"),
    ],
)
def test_json_output(call, tmp_path, monkeypatch, command, keys):
    monkeypatch.setenv("CXX", "/no/compiler")  # a build that fails has the same keys
    (row,) = json.loads(call(*command.split(), "tiny-flux", "--to", tmp_path, "--json")[1])
    assert set(keys.split()) <= row.keys()


def test_a_variable_makes_the_repo_private(hub, monkeypatch):
    monkeypatch.setenv("AOTPRESS_PRIVATE", "1")
    open_store("me/secret").create()
    assert hub.private == {"me/secret"}


def test_json_output_of_the_benchmark(call, tmp_path):
    keys = "name contender hardware ms speedup relative_error peak_gb build_seconds first_call_seconds"
    keys += " limit_ms guard_us error"
    (row,) = json.loads(call("bench", "tiny-flux", "--contenders", "eager", "--to", tmp_path, "--json")[1])
    assert set(keys.split()) <= row.keys()


def test_routes(tmp_path):
    store = shutil.copytree(TESTS / "format1" / "store", tmp_path / "store")
    with app(tmp_path, AOTI_DATASET_REPO=store, CXX="/no/compiler") as server:
        client = Client(server.url, verbose=False)
        endpoints = client.view_api(print_info=False, return_format="dict")["named_endpoints"]
        for name, released in RELEASED["endpoints"].items():
            assert [each["parameter_name"] for each in endpoints[name]["parameters"]][
                : len(released)
            ] == released

        state = client.predict(["ddpm-cifar10"], api_name="/start")
        assert {"variant", "destination", "configs", "state", "paused_because", "run", "log"} <= state.keys()
        assert {"name", "status", "reason", "quota"} <= state["configs"][0].keys()
        assert {"name", "status", "stage", "error", "location"} <= state["run"][0].keys()
        for file in ("run.log", "tiny-flux/VARIANT/build.log", "_failed/mine/VARIANT.log"):
            assert httpx.get(
                f"{server.url}/files/{file.replace('VARIANT', 'torch2.11.0-cpu-avx2')}"
            ).is_success
