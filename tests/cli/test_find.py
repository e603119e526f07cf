"""From a model's id to a line that loads its package."""

import json

import pytest
import yaml

import aotpress
import toys
from aotpress.store import card, open_store

MODEL = "Acme/Toy_v1"


@pytest.fixture
def publish(hub, toy_package):
    def publish(address, model=MODEL, private=False):
        folder, built = toy_package
        (built := built.model_copy(update={"model": model})).write(folder)
        open_store(address, private=private).publish(folder, built)

    return publish


def test_the_line_that_it_prints_loads_as_it_is_and_stays_on_its_commit(hub, publish, call):
    publish("me/aoti")
    status, out, err = call("find", f"https://huggingface.co/{MODEL.lower()}")
    (line,) = (each for each in out.splitlines() if each.startswith("aotpress.load"))
    assert (status, hub.head("me/aoti") in line, "native code" in err) == (0, True, True)
    assert not any(".pt2" in each.path for each in hub.requests if each.method == "GET")

    hub.commit("me/aoti", {})
    report = eval(line, {"aotpress": aotpress, "pipe": (model := toys.stack())})
    model(*toys.inputs())
    assert report.compiled_calls == 3


def test_it_lists_public_stores_of_both_kinds_and_of_earlier_versions(hub, publish, call):
    for address in ("me/data", "models/team/model", "me/older", "me/damaged"):
        publish(address)
    publish("me/secret", private=True)
    publish("me/other", model="acme/other")
    text = hub.files("me/older")[card.FILE].rpartition(b"\n---\n")[2]
    hub.commit("me/older", hub.files("me/older") | {card.FILE: b"---\ntags: [aotpress]\n---\n" + text})
    hub.commit(
        "me/damaged", {path: each for path, each in hub.files("me/damaged").items() if ".pt2" not in path}
    )

    _, out, err = call("find", MODEL, "--json")
    rows = json.loads(out)
    assert [(row["store"], row["owner"]) for row in rows] == [
        ("me/data", "me"),
        ("models/team/model", "team"),
        ("me/older", "me"),
    ]
    assert all(row["speedup"] and row["variant"].startswith("torch") for row in rows)
    assert "a package of me/damaged is left out" in err


def test_with_nothing_found_it_says_how_to_build(hub, call):
    status, _, err = call("find", MODEL)
    assert (status, f"aotpress init {MODEL}" in err) == (1, True)
    assert call("find", "flux")[0] == 2


@pytest.mark.parametrize(
    "text",
    [
        "# Mine\n",
        "---\r\nlicense: mit\r\ntags: mine\r\nbase_model: a/b\r\n---\r\n# Mine\n",
        "---\n---\n# Mine\n",
    ],
)
def test_a_card_gets_the_model_and_the_variant_and_keeps_what_its_owner_wrote(toy_package, text):
    built = toy_package[1].model_copy(update={"model": MODEL})
    once = card.updated(text.encode(), built, "me/aoti")
    _, metadata, rest = once.decode().split("---\n", 2)
    found, had_any = yaml.safe_load(metadata), "license" in text
    assert found["base_model"] == [*["a/b"] * had_any, MODEL]
    assert found["tags"] == [
        *["mine"] * had_any,
        "aotpress",
        built.environment.variant,
        "aotpress:acme/toy_v1",
    ]
    assert ("license" in found, "# Mine" in rest) == (had_any, True)
    assert card.updated(once, built, "me/aoti") == once
