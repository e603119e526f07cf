"""Any diffusers transformer builds with the default settings. `make test-models` runs these."""

import pytest
import torch

import aotpress
from subjects import sweep

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", sweep.CLASSES)
def test_it_builds_by_default_and_runs_compiled_between_its_examples(name, tmp_path):
    def between():
        torch.manual_seed(7)
        with torch.no_grad():
            return run(8, 9)

    model, run = sweep.made(name)
    result = aotpress.publish(model, [lambda: run(4, 5), lambda: run(12, 13)], name="m", to=tmp_path)
    expected, report = between(), aotpress.load(model, tmp_path, strict=True)
    print(result.manifest.coverage, report.patched, *result.manifest.splits, sep="\n")
    torch.testing.assert_close(between(), expected, atol=1e-4, rtol=1e-4, check_stride=True)
    assert (result.error, report.eager_calls) == (None, 0)
    assert report.compiled_calls >= len(report.patched) > 1
    if hasattr(model, "load_lora_adapter") and not result.manifest.splits:
        # MiniMax-H3's main block asks a linear layer for its parameters, which a LoRA would change.
        without = [graph.name for graph in result.manifest.graphs if not graph.lora_sha256]
        assert without == ["MiniMaxH3TransformerBlock"] * name.startswith("MiniMaxH3")
