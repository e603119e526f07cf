"""A package from before a pass improved stays published, and says what a rebuild would gain."""

import json

import pytest

from aotpress.building.state import State
from aotpress.compiler.passes import PASSES, switched_on
from aotpress.format.manifest import Manifest
from aotpress.store import open_store
from aotpress.ui.auth.access import Caller
from aotpress.ui.service import AppService
from aotpress.ui.web import views
from processes import TESTS


def improve(monkeypatch, name):
    cls = switched_on({})[name]
    monkeypatch.setattr(cls, "version", cls.version + 1)


@pytest.mark.parametrize(
    ("improved", "switches", "note"),
    [
        ("rotary_flip", {}, "A faster build exists, with a better rotary_flip pass."),
        ("complex_rotary", {}, "A faster build may exist, with a new complex_rotary pass."),
        ("rotary_flip", {"rotary_flip": False}, None),
        ("fp8_matmul", {}, None),
    ],
)
def test_only_a_pass_that_concerns_the_package_counts(built, monkeypatch, improved, switches, note):
    state = State("tiny-flux", "published", manifest=built("tiny-flux")[1])
    assert state.faster_build({}) is None
    improve(monkeypatch, improved)
    found = state.faster_build(switches)
    assert found.startswith(note) if note else found is None


def test_list_and_the_page_say_it_and_nothing_is_rebuilt(built, call, monkeypatch):
    store, _ = built("tiny-flux")
    improve(monkeypatch, "rotary_flip")
    assert "A faster build exists" in call("list", "tiny-flux", "--to", store)[1]
    assert json.loads(call("build", "tiny-flux", "--to", store, "--json")[1])[0]["status"] == "skipped"

    service = AppService(open_store(store), None)
    service.cache.refresh()
    assert "A faster build exists" in views.parts(service, Caller(None, True), views.Selection())["models"]


def test_a_manifest_that_names_no_passes_had_the_first_ten(monkeypatch):
    manifest = Manifest.read(next(TESTS.glob("format1/store/tiny-wan/*/manifest.json")))
    assert len(manifest.passes.keys() & PASSES.keys()) == 10
    improve(monkeypatch, "dequantize_int8")
    assert "dequantize_int8" in State("tiny-wan", "published", manifest=manifest).faster_build({})
