"""Fingerprints are part of the package format. A failure here names the attribute that is described anew."""

import json

import pytest

import aotpress
from aotpress.core.modules.components import named_modules
from aotpress.core.modules.structure import Structure
from aotpress.format.manifest import Manifest
from aotpress.precision.apply import quantize
from processes import TESTS

FROZEN = TESTS / "format1"


@pytest.mark.parametrize("name", ["tiny-fibo2", "tiny-flux", "tiny-guided", "tiny-qwen", "tiny-wan"])
def test_a_family_has_the_fingerprints_that_it_had(name):
    (folder,) = (FROZEN / "store" / name).iterdir()
    built = Manifest.read(folder / "manifest.json")
    modules = named_modules(aotpress.from_config(FROZEN / "configs" / f"{name}.toml", device="cpu"))
    for graph in built.graphs:
        found = {Structure(modules[path]).digest for path in graph.modules}
        assert found == {graph.unquantized_fingerprint}

    quantize(modules, built.quantization)
    for graph in built.graphs:
        fingerprint = Structure(modules[graph.modules[0]])
        assert fingerprint.entries == json.loads((folder / graph.structure_file).read_text())
        assert fingerprint.digest == graph.fingerprint
        assert fingerprint.unquantized_digest == graph.unquantized_fingerprint
