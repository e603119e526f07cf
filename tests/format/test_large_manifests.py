"""Many examples or many axes still give a manifest that a loader reads."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys
from aotpress.building import workflow
from aotpress.compiler.shapes import dynamic as dynamic_shapes
from aotpress.config import read_config
from aotpress.format import manifest
from aotpress.format.graph import Check, summarised
from aotpress.store import open_store


class Lengths(nn.Module):
    def forward(self, *xs):
        return tuple(x.sin() for x in xs)


def test_eleven_axes(tmp_path):
    def run(sizes):
        return model(*(torch.randn(size, device=toys.DEVICE) for size in sizes))

    model, examples = Lengths(), [partial(run, range(first, first + 11)) for first in (2, 20)]
    axes = {f"axis_{index}": {"dims": [f"xs.{index}[0]"], "range": [2, 40]} for index in range(11)}
    result = aotpress.publish(model, examples, name="wide", to=tmp_path, axes=axes)
    assert len(result.manifest.graphs[0].signature.axes) == 11
    report = aotpress.load(model, tmp_path, strict=True)
    run([2, 40, 7] * 3 + [9, 9])
    assert report.compiled_calls == 1


def test_1200_examples_replace_the_published_package_whole(hub):
    def publish(count):
        examples = [partial(run, size) for size in range(4, 4 + count)]
        return aotpress.publish(model, examples, name="toy", to="me/aoti")

    def run(size):
        return model(torch.randn(size, device=toys.DEVICE))

    model = Lengths()
    publish(2)
    result = publish(1200)
    assert (result.status, len(result.manifest.graphs[0].checks) <= 2) == ("published", True)
    report = aotpress.load(model, "me/aoti", strict=True)
    run(1100)
    assert report.compiled_calls == 1


def test_a_manifest_that_is_too_large_all_the_same_leaves_the_published_package(hub, toy_package, tmp_path):
    def executor(request, log):
        return built.model_copy(update={**dict(request.build_key), "graphs": built.graphs * 1000})

    folder, built = toy_package
    (built := built.model_copy(update={"weights": "random"})).write(folder)
    (store := open_store("me/aoti")).publish(folder, built)
    head = hub.head("me/aoti")
    (tmp_path / "toy.toml").write_text("extends = 'tiny-flux'")
    config = read_config(tmp_path / "toy.toml")
    (result,) = workflow.run([config], store, print, executor=executor)
    assert "Split the targets or the examples" in result.error
    assert hub.head("me/aoti") == head


def test_long_examples_are_left_to_the_config_file():
    settings = {"model": "me/model", "examples": [{"prompt": "a" * 1000}] * 1200}
    assert manifest.abridged(settings) == {"model": "me/model"}


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1), st.floats(0, 1)), min_size=65, max_size=90)
)
def test_a_summary_keeps_each_outputs_worst_figures(figures):
    def worst(some):
        return {
            (output, key): max(getattr(each, key) for each in some if each.output == output)
            for output, *_ in figures
            for key in ("maxdiff", "error")
        }

    checks = [
        Check(probe="", output=output, maxdiff=maxdiff, error=error, bound=1, reference="eager")
        for output, maxdiff, error in figures
    ]
    assert len(summarised(checks)) <= 6
    assert worst(summarised(checks)) == worst(checks)


@pytest.mark.parametrize("count", [2, 5, 6, 11, 30])
def test_each_pair_of_axes_is_probed_at_its_four_corners(count):
    probed = [
        sizes
        for sizes, required in dynamic_shapes.corners({f"a{each}": (1, 9) for each in range(count)})
        if required
    ]
    assert len(probed) <= max(32, 2 * count + 2)
    for first, second in itertools.combinations(probed[0], 2):
        assert len({(each[first], each[second]) for each in probed}) == 4
