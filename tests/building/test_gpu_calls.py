"""A build that takes several calls of the real ZeroGPU worker."""

import re
from dataclasses import replace

import psutil
import pytest
from gradio_client import Client

from aotpress.building import workflow
from aotpress.building.request import AlreadyPublished, GpuCall
from aotpress.building.run_build import run_build
from aotpress.compiler.graphs.compiler import Compiler
from aotpress.compiler.graphs.generator import Generator
from aotpress.compiler.graphs.progress import Interrupted, Progress
from aotpress.config import read_config
from aotpress.format.manifest import Manifest
from aotpress.store import open_store
from fakes.loopback import Reply
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import app, eventually, printed_json, python

THREE_GRAPHS = """
extends = "tiny-flux"
targets = ["transformer.norm_out", "transformer.proj_out", "transformer.time_text_embed.text_embedder"]
axes = {}
lora = false
gpu.seconds = 200
"""
ONE_GRAPH_A_CALL = """
import itertools
from aotpress.compiler.graphs import progress
progress.monotonic = itertools.count(step=80).__next__
"""
ONE_RESULT_A_CALL = """
from aotpress.compiler.graphs.progress import Interrupted, ProgressTracker

def once(tracker, part, is_new, reach=ProgressTracker.reach):
    reach(tracker, part, is_new)
    if is_new:
        raise Interrupted

ProgressTracker.reach = once
"""
ONE_TRIAL_A_CALL = """
from aotpress.building.tuning.tuner import Tuner
from aotpress.compiler.graphs.progress import Interrupted

def once(tuner, *arguments, attempt=Tuner._try):
    if vars(tuner).setdefault("first", arguments) is not arguments:
        raise Interrupted
    return attempt(tuner, *arguments)

Tuner._try = once
"""
BUILD = """
import json, sys, time
from aotpress.building import workers, workflow
from aotpress.config import read_config
from aotpress.store import open_store

workers.register_gpu_functions()
workers.parent.monotonic = lambda: float(sys.argv[3]) * time.monotonic()
log, stdout, sys.stdout = [], sys.stdout, sys.stderr
config, store = read_config(sys.argv[1]), open_store(sys.argv[2])
(result,) = workflow.run([config], store, log.append, executor=workers.run_in_worker, account="free")
print(json.dumps([result.error, [str(each) for each in log if each.kind in ("done", "info")]]), file=stdout)
"""


@pytest.fixture
def scheduler():
    with FakeScheduler() as scheduler:
        yield scheduler


def test_a_free_account_finishes_three_calls_across_a_pause_and_a_restart(hub, scheduler, toolkit, tmp_path):
    def charge(request):
        scheduler.accounts["free"].used += 90 * (request.path == "/release")

    def space(disk):
        variables = {"AOTI_DATASET_REPO": "me/aoti", "AOTPRESS_CACHE": tmp_path / disk}
        return app(tmp_path, PREAMBLE + ONE_GRAPH_A_CALL, **scheduler.variables, **toolkit, **variables)

    def ask(endpoint, *values, **named):
        client = Client(server.url, headers={"X-IP-Token": scheduler.token("free")}, verbose=False)
        return client.predict(*values, **named, api_name=endpoint)

    def state(wanted):
        return eventually(lambda: (now := ask("/state"))["state"] in (wanted, "done") and now)

    hub.commit("me/aoti", {"_added/three.toml": THREE_GRAPHS.encode()})
    scheduler.intercept = charge
    with space("first") as server:
        ask("/start", ["three"], rebuild=True)
        paused = state("paused")
        assert paused["state"] == "paused", paused["log"]
        eventually(lambda: any(b'"state": "paused"' in each for each in hub.files("me/aoti").values()))
    done = "Compiled so far: PixArtAlphaTextProjection, AdaLayerNormContinuous. Left: Linear, the gate"
    assert re.search(f"quota is used up.*{done}", paused["paused_because"])
    assert not any(path.startswith("three/") for path in hub.files("me/aoti"))

    scheduler.accounts["free"].used = 0
    with space("second") as server:
        assert done in state("paused")["paused_because"]
        ask("/resume")
        finished = state("done")
    assert [each["status"] for each in finished["run"]] == ["published"], finished["log"]
    compiled = re.findall(r"\] compile (\w+):", "\n".join(finished["log"]))  # from before the restart too
    assert compiled == ["PixArtAlphaTextProjection", "AdaLayerNormContinuous", "Linear"]
    first, second, third = (each.seconds for each in scheduler.calls if each.answer == "approved")
    assert first == third == 240 > second
    assert not any(path.startswith("_unfinished/") for path in hub.files("me/aoti"))


def built(scheduler, folder, text, clock_speed=1, preamble="", **variables):
    (config := folder / "mine.toml").write_text(text)
    arguments = config, folder / "store", clock_speed
    process = python("-c", PREAMBLE + preamble + BUILD, *arguments, **scheduler.variables, **variables)
    return printed_json(process)


def test_each_sample_and_the_gate_can_have_a_call_of_its_own(scheduler, toolkit, tmp_path):
    def refuse_a_third_call(request):
        if request.path == "/schedule" and len(scheduler.calls) >= 2:
            return Reply(429, {"left": 0, "wait": 3600})

    def steps(peak):
        preamble = f"{ONE_RESULT_A_CALL}import torch\ntorch.cuda.max_memory_allocated = lambda: {peak}\n"
        error, log = built(scheduler, tmp_path, text, preamble=preamble, **toolkit)
        return error, re.findall(r"\] (asking|compile|sample with \w+|verify)", "\n".join(log))

    text = re.sub("targets.*", "targets = ['transformer.norm_out']\nquantize = 'int8'", THREE_GRAPHS)
    scheduler.intercept = refuse_a_third_call
    error, first = steps(peak=8e9)
    assert first == ["asking", "sample with eager", "asking", "compile", "verify", "asking"]
    assert error.endswith("The graphs have passed the gate. Left: the AOTI sample.")
    assert not list(tmp_path.glob("store/mine"))

    scheduler.intercept = lambda _: None
    assert steps(peak=5e9) == (None, ["asking", "sample with AOTI"])
    assert not list(tmp_path.glob("store/_unfinished/*"))
    manifest = Manifest.read_complete(next(tmp_path.glob("store/mine/*")))
    assert (manifest.label, manifest.reused_graphs, manifest.peak_gb) == ("int8", 1, 8)
    assert 20 < manifest.samples.psnr < 100  # eager's is still that of the unquantised model


def test_a_kept_sample_counts_in_a_call_that_ends_before_it_is_needed(tmp_path, monkeypatch):
    def interrupt(*_):
        raise Interrupted

    def two_calls(request, log):
        for index, is_sample_first in enumerate((True, False)):
            monkeypatch.setattr(Generator, "has_tasks", is_sample_first)
            with pytest.raises(Interrupted):
                run_build(replace(request, call=GpuCall(100, file := tmp_path / f"{index}.json")), log)
            found.append(Progress.read(file))
        return AlreadyPublished()

    found = []
    monkeypatch.setattr(Compiler, "start", interrupt)
    monkeypatch.setenv("AOTPRESS_CACHE", str(tmp_path / "cache"))
    list(workflow.run([read_config("tiny-flux")], open_store(tmp_path / "store"), print, executor=two_calls))
    assert [(each.has_eager_sample, each.new) for each in found] == [(True, 1), (True, 0)]


def test_a_search_goes_on_over_calls_and_from_an_empty_disk(scheduler, toolkit, tmp_path):
    def refuse_a_third_call(request):
        if request.path == "/schedule" and len(scheduler.calls) >= 2:
            return Reply(429, {"left": 0, "wait": 3600})

    text = re.sub("targets.*", "targets = ['transformer.norm_out']\ntuning.samples = 1", THREE_GRAPHS)
    text = text.replace("tiny-flux", "tiny-flux-tuned").replace("200", "100\ngate.psnr = 20")
    scheduler.intercept = refuse_a_third_call
    error, first = built(
        scheduler, tmp_path, text, preamble=ONE_TRIAL_A_CALL, AOTPRESS_CACHE=tmp_path / "first", **toolkit
    )
    assert "The search for a plan has made" in error
    assert list(tmp_path.glob("store/_unfinished/*/tuning-journal.json"))

    scheduler.intercept = lambda _: None
    error, second = built(scheduler, tmp_path, text, AOTPRESS_CACHE=tmp_path / "second", **toolkit)
    stages = re.findall(r"\] ((?:try|measure|compile) .*): [\d.]+ s", "\n".join(first + second))
    assert error is None
    assert len(stages) == len(set(stages)) > 5
    assert not list(tmp_path.glob("store/_unfinished/*"))


def test_a_call_ends_in_time_and_one_that_achieves_nothing_is_not_repeated(scheduler, toolkit, tmp_path):
    error, _ = built(scheduler, tmp_path, THREE_GRAPHS.replace("200", "60"), clock_speed=1e9, **toolkit)
    assert re.match(r"A part of this build takes more than the 160 s.*as a Job", error)
    assert [each.seconds for each in scheduler.calls] == [90, 180, 240]
    assert all(each.held is not None for each in scheduler.calls)
    assert not any(psutil.pid_exists(int(each.query["pid"][0])) for each in scheduler.asked("/allow"))
    assert not (tmp_path / "store").exists()
