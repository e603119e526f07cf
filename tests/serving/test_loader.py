import inspect

import pytest
import torch

import aotpress
import toys
from fork_server import FRESH
from processes import printed_json, python


def test_other_weights_at_a_size_between_the_examples_run_compiled(toy_store):
    model, call = toys.stack(seed=5), toys.inputs(tokens=13)
    expected = model(*call)
    report = aotpress.load(model, toy_store, strict=True)
    torch.testing.assert_close(model(*call), expected)
    assert report.patched == ["blocks.0", "blocks.1", "blocks.2"]
    assert (report.compiled_calls, report.eager_calls, report.reasons) == (3, 0, [])


def test_a_call_outside_the_range_runs_eager_and_says_why_once(toy_store, caplog):
    model, call = toys.stack(), toys.inputs(tokens=33)
    expected = model(*call)
    report = aotpress.load(model, toy_store)
    torch.testing.assert_close(model(*call), expected)
    assert (report.compiled_calls, report.eager_calls) == (0, 3)
    assert caplog.text.count("argument `x` has size 33 in dim 1, built for 4 to 32") == 1


def test_strict_raises_in_place_of_falling_back(toy_store):
    model = toys.stack()
    aotpress.load(model, toy_store, strict=True)
    with pytest.raises(aotpress.GuardError, match="`x` has shape"):
        model(*toys.inputs(batch=2))


def test_unload_leaves_no_trace(toy_store):
    model = toys.stack()
    before = [(set(vars(block)), inspect.signature(block.forward)) for block in model.blocks]
    report = aotpress.load(model, toy_store)
    assert inspect.signature(model.blocks[0].forward) == before[0][1]
    aotpress.unload(model)
    model(*toys.inputs())
    assert [(set(vars(block)), inspect.signature(block.forward)) for block in model.blocks] == before
    assert (report.patched, report.compiled_calls) == ([], 0)


@pytest.mark.parametrize(
    ("folder", "name", "message"),
    [("nowhere", None, "does not exist"), (".", "other", "no package named 'other'. It has: toy/")],
)
def test_a_missing_package_is_said(toy_store, folder, name, message):
    report = aotpress.load(toys.stack(), toy_store / folder, name=name)
    assert report.patched == []
    assert message in report.reasons[0]
    with pytest.raises(aotpress.LoadError, match=message):
        aotpress.load(toys.stack(), toy_store / folder, name=name, strict=True)


def test_a_fresh_process_needs_no_compiler_and_no_heavy_import(toy_store):
    script = f"""
import json, sys, aotpress
assert "torch" not in sys.modules
import toys
model = toys.stack()
report = aotpress.load(model, {str(toy_store)!r}, strict=True)
model(*toys.inputs())
heavy = {{"gradio", "diffusers", "torch._inductor.compile_fx"}} & set(sys.modules)
print(json.dumps([report.compiled_calls, sorted(heavy)]))
"""
    assert printed_json(python("-c", script, CXX="/no/compiler", PATH="", **FRESH)) == [3, []]


@pytest.mark.parametrize("folder", ["out/packages", "packages"])
def test_a_folder_that_is_taken_for_a_repo_is_pointed_out(hub, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / folder).mkdir(parents=True)
    with pytest.raises(aotpress.Error, match=rf"write \./{folder}\."):
        aotpress.load(toys.stack(), folder, strict=True)
