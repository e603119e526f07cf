"""What one GPU call leaves for the next is used only by the same build."""

import os
import shutil
from dataclasses import replace

import pytest

import aotpress
from aotpress.building.request import BuildRequest
from aotpress.building.resume.folder import folder_of
from aotpress.building.resume.results import Owner, Results
from aotpress.config import read_config
from aotpress.environment import detect
from aotpress.events import Log
from aotpress.sources import prepare
from aotpress.sources.samples import Sample, drawing
from aotpress.store.graphs import GraphCache

SAMPLE = Sample([drawing(16, 8), drawing(16, 8).rotate(180)], fps=12)


@pytest.fixture
def asked(tmp_path):
    source = prepare(config := read_config("tiny-flux"), Log("tiny-flux", print))
    return BuildRequest(source, config.build_key(), tmp_path, 0, GraphCache(), None, "free")


def opened(request, pipe=None, environment=None):
    pipe = pipe or aotpress.from_config("tiny-flux")
    return Results(request, Owner.of(request, environment or detect(), pipe))


def test_a_sample_comes_back_as_it_was(asked):
    opened(asked).keep_sample(3, SAMPLE)
    found = opened(asked).sample(3)
    assert (found.psnr(SAMPLE), found.fps) == (None, 12)


@pytest.mark.parametrize("change", ["weights", "gpu", "force"])
def test_another_build_takes_nothing(asked, change):
    opened(asked).keep_sample(0, SAMPLE)
    pipe, environment = aotpress.from_config("tiny-flux"), detect()
    if change == "weights":
        pipe.vae.decoder.conv_in.weight.data *= 2
    elif change == "gpu":
        environment = environment.model_copy(update={"architecture": "sm121"})
    else:
        asked = replace(asked, cache=GraphCache.cold())
    assert not opened(asked, pipe, environment).has_sample(0)


def test_a_changed_binary_has_not_passed_the_gate(asked, built):
    (store, manifest), results = built("tiny-flux"), opened(asked)
    folder = shutil.copytree(store / manifest.folder, results.folder / "kept")
    results.keep_package("kept", manifest)
    assert results.package("kept").graphs == manifest.graphs
    (folder / next(iter(manifest.binaries))).write_bytes(b"other")
    assert results.package("kept") is None


def test_a_build_that_was_given_up_a_week_ago_is_removed(asked):
    old, recent = (folder_of(asked.build_key.model_copy(update={"name": each})) for each in ("old", "recent"))
    old.mkdir(parents=True), recent.mkdir()
    os.utime(old, (0, 0))
    opened(asked)
    assert (old.exists(), recent.exists()) == (False, True)
