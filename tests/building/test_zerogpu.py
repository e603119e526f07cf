import json
import re
from datetime import UTC, datetime

import psutil
import pytest
import torch
from gradio_client import Client

import aotpress
from fakes.loopback import Reply
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import app, eventually, python

LOST_AXIS = "axes.lost = { dims = ['lost[0]'], range = [1, 2] }"
"""A mistake that shows only once the build has a GPU."""

SPACE = """
import gc, json, pathlib, shutil, sys
from aotpress.building import workers, workflow
from aotpress.config import read_config
from aotpress.store import open_store

def listen(event):
    log.append(str(event))
    if event.name == "real" and "asking ZeroGPU" in event.text:  # by now it has to be read and cast
        shutil.rmtree(pathlib.Path(sys.argv[1]).with_name("float32"))

workers.register_gpu_functions()
log, configs = [], map(read_config, sys.argv[2:])
results = list(workflow.run(configs, open_store(sys.argv[1]), listen, executor=workers.run_in_worker))
gc.collect()
left = sum(type(each).__name__ == "FluxPipeline" for each in gc.get_objects())
ends = [(each.status, each.error) for each in results]
print(json.dumps({"results": ends, "log": log, "pipelines left": left}))
"""

INFERENCE_SPACE = """
import json, sys, torch, aotpress
device = "cuda" if os.path.exists("/dev/nvidiactl") else "cpu"
pipe = aotpress.from_config("tiny-flux", device="cpu").to(device)
report = aotpress.load(pipe, sys.argv[1], name="fine", strict=True)
aotpress.tracing.cache.trace = None  # each request's worker has to find that `load` has done this

def picture():
    size = dict(height=32, width=48, max_sequence_length=16, num_inference_steps=2, output_type="latent")
    return pipe("a", generator=torch.Generator().manual_seed(0), **size).images

@spaces.GPU
def infer():
    compiled = picture()
    aotpress.unload(pipe)
    return report.compiled_calls, float((compiled - picture()).abs().max())

print(json.dumps(infer()))
"""


def started(scheduler, *arguments, **variables):
    space = python("-c", PREAMBLE + SPACE, *arguments, **scheduler.variables, **variables)
    assert space.returncode == 0, space.stderr
    return json.loads(space.stdout.splitlines()[-1])  # `spaces` prints too


def test_the_real_worker_builds_streams_and_reports_failures(tmp_path, toolkit):
    aotpress.from_config("tiny-flux", device="cpu").save_pretrained(tmp_path / "float32")
    wrong, fine, real = (tmp_path / f"{name}.toml" for name in ("wrong", "fine", "real"))
    wrong.write_text(f"extends = 'tiny-flux'\n{LOST_AXIS}\n[gpu]\nsize = 'xlarge'")
    fine.write_text(
        "extends = 'tiny-flux'\nlora = false\ntargets = ['transformer.single_transformer_blocks.*']"
    )
    real.write_text(
        "extends = 'tiny-flux'\nmodel = './float32'\ndtype = 'bf16'\nlora = false\n"
        "targets = ['transformer.norm_out']\naxes = {}"
    )

    with FakeScheduler() as scheduler:
        report = started(scheduler, tmp_path / "store", wrong, fine, real, fine, **toolkit)
    failed, *published, skipped = report["results"]
    assert failed[0] == "failed"
    assert "`lost` is in no call" in failed[1]
    assert (published, skipped) == ([["published", None]] * 2, ["skipped", None])
    assert any(line.startswith("[fine] verified: maxdiff") for line in report["log"])
    assert [each.query["gpuSize"] for each in scheduler.asked("/schedule")] == [
        ["xlarge"],
        ["large"],
        ["large"],
    ]
    surprises = [line for line in report["log"] if "but the worker is" in line]
    assert len(surprises) == (not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0))
    assert report["pipelines left"] == 0

    with FakeScheduler() as scheduler:  # a restart, after which ZeroGPU makes the same claim
        assert started(scheduler, tmp_path / "store", fine, **toolkit)["results"] == [["skipped", None]]
    assert scheduler.calls == []

    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + INFERENCE_SPACE, tmp_path / "store", **scheduler.variables)
    assert space.returncode == 0, space.stderr
    calls, maxdiff = json.loads(space.stdout.splitlines()[-1])
    assert calls == 4
    assert maxdiff < 1e-3


def test_the_main_process_traces_for_a_gpu_that_it_only_claims_and_the_worker_agrees():
    script = """
import inspect, torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from aotpress.core.calls.call import Call
from aotpress.tracing.reads.snapshot import Snapshot
from aotpress.tracing.trace import Subject, first_trace

block = FluxSingleTransformerBlock(32, 2, 16).to("cuda")
tensors = [torch.randn(shape).to("cuda") for shape in ((1, 8, 32), (1, 4, 32), (1, 32))]
call = Call.bind(inspect.signature(block.forward), tensors, {})
arguments = (Subject(block, call, call.signature(()), "cuda", 2), {})
before = first_trace(*arguments)
snapshot = Snapshot(before.reads.steps, before.reads.values(block))
spaces.zero.torch.unpatch()  # as a worker does first
print(before.failure, snapshot.is_unchanged(), first_trace(*arguments).digest == before.digest)
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, **scheduler.variables)
    assert space.stdout.split()[-3:] == ["None", "True", "True"], space.stderr


def test_in_the_worker_inductor_sees_the_real_gpu_and_not_the_claimed_one():
    script = """
import torch, aotpress.building.run_build
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime.hints import DeviceProperties
from aotpress import events
from aotpress.building import workers
from aotpress.building.checks import estimate

def look(log):
    modules = [getattr(getattr(CudaInterface, name), "__module__", "") for name in vars(CudaInterface)]
    imitated = any(str(each).startswith("spaces") for each in modules)
    if not torch.cuda.is_available():
        return imitated, True
    seen, real = DeviceProperties.create(torch.device("cuda:0")), torch.cuda.get_device_properties(0)
    return imitated, seen.multi_processor_count == real.multi_processor_count

print(*look(None), *workers.call(look, estimate.Estimate.stated("large", 60), events.Log("look", id)))
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, **scheduler.variables)
    assert space.stdout.split()[-4:] == ["True", "True", "False", "True"], space.stderr


class Space:
    """The app on ZeroGPU, as a client sees it. The Hub gives each request a token of its own."""

    def __init__(self, url, scheduler):
        self.scheduler = scheduler
        self.user = "pro"
        self._url = url

    def ask(self, endpoint, *values, **named):
        headers = {"X-IP-Token": self.scheduler.token(self.user)} if self.user else {}
        return Client(self._url, headers=headers, verbose=False).predict(*values, **named, api_name=endpoint)

    def settled(self):
        return eventually(
            lambda: (now := self.ask("/state"))["state"] not in ("running", "cancelling") and now
        )

    def worker(self):
        """Once it is building."""
        eventually(lambda: any("capture:" in line for line in self.ask("/state")["log"]))
        return psutil.Process(int(self.scheduler.asked("/allow")[-1].query["pid"][0]))


@pytest.fixture(scope="module")
def running_space(tmp_path_factory, toolkit):
    home = tmp_path_factory.mktemp("space")
    (added := home / "packages" / "_added").mkdir(parents=True)
    for name, seconds in {"a": 60, "b": 60, "c": 60, "d": 60, "long": 270, "longer": 600}.items():
        rest = "targets = ['transformer.norm_out']\naxes = {}" if name == "d" else LOST_AXIS
        (added / f"{name}.toml").write_text(
            f"extends = 'tiny-flux'\nlora = false\ngpu.seconds = {seconds}\n{rest}"
        )
    with FakeScheduler() as scheduler, app(home, PREAMBLE, **scheduler.variables, **toolkit) as server:
        yield Space(server.url, scheduler)


@pytest.fixture
def space(running_space):
    scheduler = running_space.scheduler
    scheduler.requests.clear()
    scheduler.calls.clear()
    scheduler.intercept, running_space.user = None, "pro"
    for account in scheduler.accounts.values():
        account.used = 0
    return running_space


def statuses(state):
    return [each["status"] for each in state["run"]]


def test_without_quota_the_run_pauses_and_goes_on_with_another_accounts(space):
    def use_it_up(request):
        space.scheduler.accounts["pro"].used += 2360 * (request.path == "/release" and space.user == "pro")

    space.scheduler.intercept = use_it_up
    space.ask("/start", ["a", "b", "c"])
    paused = space.settled()
    assert (paused["state"], statuses(paused)) == ("paused", ["failed", "waiting", "waiting"])
    when = re.fullmatch(r"The ZeroGPU quota is used up. Try again after (.*) UTC.", paused["paused_because"])[
        1
    ]
    assert 55 * 60 < (datetime.fromisoformat(f"{when}Z") - datetime.now(UTC)).total_seconds() < 61 * 60

    corrected = "extends = 'tiny-flux'\ngpu.seconds = 60\naxes.gone = { dims = ['gone[0]'], range = [1, 2] }"
    space.ask("/add_model", toml=corrected, name="c")
    space.user = "free"
    space.ask("/resume")
    errors = [each["error"] for each in space.settled()["run"]]
    assert ["`lost` is in no call" in each for each in errors] == [True, True, False]
    assert "The axis `gone` is in no call" in errors[2]
    assert [each.user for each in space.scheduler.calls] == ["pro", "pro", "free", "free"]


@pytest.mark.parametrize(
    ("user", "status", "message"),
    [("pro", 503, "no free GPU"), ("pro", 500, "scheduler failed"), (None, None, "had no ZeroGPU token")],
)
def test_without_a_gpu_or_a_token_it_pauses_too(space, user, status, message):
    space.user, space.scheduler.accounts[None].used = user, 120
    space.scheduler.intercept = lambda _: Reply(status) if status else None
    space.ask("/start", ["a"])
    assert message in space.settled()["paused_because"]


def test_a_call_that_is_too_long_is_cut_to_a_smaller_accounts_if_a_part_of_the_build_fits(space):
    space.user = "free"
    space.ask("/start", ["long", "longer", "a"])
    errors = [each["error"] for each in space.settled()["run"]]
    assert [(each.seconds, each.answer == "approved") for each in space.scheduler.calls] == [
        *[(405, False), (240, True)],
        (900, False),
        (90, True),
    ]
    assert ["`lost` is in no call" in each for each in errors] == [True, False, True]
    assert "does not grant this much time" in errors[1]


def test_a_run_whose_token_has_expired_goes_on_with_the_next_request(space):
    scheduler = space.scheduler
    scheduler.intercept = lambda request: scheduler.expire_tokens() if request.path == "/allow" else None
    space.ask("/start", ["a", "b", "c", "d"])
    eventually(lambda: len(scheduler.calls) > 1)  # no request comes, as with a closed tab
    done = eventually(lambda: (now := space.ask("/state"))["state"] == "done" and now)
    assert statuses(done) == ["failed", "failed", "failed", "published"]
    assert any("token has expired" in line for line in done["log"])


def test_a_killed_worker_costs_one_config(space):
    space.ask("/start", ["tiny-flux", "a"])
    space.worker().kill()
    first, second = space.settled()["run"]
    assert "worker was killed" in first["error"]
    assert "`lost` is in no call" in second["error"]


def test_cancel_frees_the_gpu(space):
    space.ask("/start", ["tiny-flux", "a"])
    worker = space.worker()
    space.ask("/cancel")
    assert statuses(space.settled()) == ["cancelled", "cancelled"]
    assert not worker.is_running()
    assert len(space.scheduler.asked("/release")) == len(space.scheduler.asked("/schedule")) == 1
