import itertools
import json
import re

import psutil
import pytest
import torch
from gradio_client import Client

from fake_zerogpu import PREAMBLE, FakeScheduler
from loopback import Reply
from processes import app, eventually, python

SPACE = """
import json, sys
from aotpress import workers, workflow
from aotpress.config import read_config
from aotpress.store import open_store

events = []
configs = map(read_config, sys.argv[2:])
results = list(workflow.run(configs, open_store(sys.argv[1]), events.append, runner=workers.Runner()))
print(json.dumps({"results": [(each.status, each.error) for each in results], "log": list(map(str, events))}))
"""

INFERENCE_SPACE = """
import json, sys, torch, aotpress
device = "cuda" if os.path.exists("/dev/nvidiactl") else "cpu"
pipe = aotpress.from_config("tiny-flux", device="cpu").to(device)
report = aotpress.load(pipe, sys.argv[1], strict=True)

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


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """The main process of a Space claims a GPU, and so looks for CUDA's headers."""
    if torch.cuda.is_available():
        return {}
    (headers := tmp_path_factory.mktemp("cuda") / "include").mkdir()
    (headers / "cuda_runtime.h").touch()
    return {"CUDA_HOME": headers.parent}


def test_the_real_worker_builds_streams_and_reports_failures(tmp_path, variables):
    wrong, fine = tmp_path / "wrong.toml", tmp_path / "fine.toml"
    wrong.write_text("extends = 'tiny-flux'\ntargets = ['transformer.blocks.*']\n[gpu]\nsize = 'xlarge'")
    fine.write_text("extends = 'tiny-flux'\ntargets = ['transformer.single_transformer_blocks.*']")

    with FakeScheduler() as scheduler:
        arguments = ("-c", PREAMBLE + SPACE, tmp_path / "store", wrong, fine, fine)
        space = python(*arguments, **scheduler.variables, **variables)

    assert space.returncode == 0, space.stderr
    report = json.loads(space.stdout.splitlines()[-1])  # `spaces` prints too
    failed, published, skipped = report["results"]
    assert failed[0] == "failed"
    assert "matches no module" in failed[1]
    assert (published, skipped) == (["published", None], ["skipped", None])
    assert any(line.startswith("[fine] verified: maxdiff") for line in report["log"])
    assert [each.query["gpuSize"] for each in scheduler.asked("/schedule")] == [["xlarge"], ["large"]]
    surprises = [line for line in report["log"] if "but the worker is" in line]
    assert len(surprises) == (not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0))

    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + INFERENCE_SPACE, tmp_path / "store", **scheduler.variables)
    assert space.returncode == 0, space.stderr
    calls, maxdiff = json.loads(space.stdout.splitlines()[-1])
    assert calls == 4
    assert maxdiff < 1e-3


class Space:
    """The app on ZeroGPU, as a client sees it. Each request comes with a token of its own."""

    def __init__(self, url, scheduler):
        self.scheduler = scheduler
        self._url = url
        self._tokens = itertools.count()

    def ask(self, endpoint, *values, **named):
        client = Client(self._url, headers={"X-IP-Token": f"token-{next(self._tokens)}"}, verbose=False)
        return client.predict(*values, **named, api_name=endpoint)

    def settled(self):
        return eventually(
            lambda: (now := self.ask("/state"))["state"] not in ("running", "cancelling") and now
        )

    def worker(self):
        """Once it is building."""
        eventually(lambda: any("capture:" in line for line in self.ask("/state")["log"]))
        return psutil.Process(int(self.scheduler.asked("/allow")[-1].query["pid"][0]))


@pytest.fixture(scope="module")
def running_space(tmp_path_factory, variables):
    home = tmp_path_factory.mktemp("space")
    with FakeScheduler() as scheduler, app(home, PREAMBLE, **scheduler.variables, **variables) as server:
        space = Space(server.url, scheduler)
        for name, target in {
            "a": "nothing",
            "b": "nothing",
            "c": "nothing",
            "d": "transformer.norm_out",
        }.items():
            space.ask(
                "/add_model", toml=f"extends = 'tiny-flux'\ntargets = ['{target}']\naxes = {{}}", name=name
            )
        yield space


@pytest.fixture
def space(running_space):
    running_space.scheduler.requests.clear()
    running_space.scheduler.intercept = None
    return running_space


def statuses(state):
    return [each["status"] for each in state["run"]]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(429, {"left": 1, "wait": 3600}), "quota is used up (.*1s left).*1:00:00"),
        (Reply(503), "no free GPU"),
    ],
)
def test_a_refusal_pauses_the_run_and_it_goes_on_from_there(space, reply, message):
    scheduler = space.scheduler
    scheduler.intercept = lambda request: reply if scheduler.asked("/schedule")[1:] == [request] else None
    space.ask("/start", ["a", "b", "c"])
    paused = space.settled()
    assert (paused["state"], statuses(paused)) == ("paused", ["failed", "waiting", "waiting"])
    assert re.search(message, paused["paused_because"])

    space.ask("/resume")
    assert all("matches no module" in each["error"] for each in space.settled()["run"])
    assert len(scheduler.asked("/schedule")) == 4


def test_a_duration_over_the_limit_costs_one_config(space):
    refusals = [Reply(429, {"left": 1, "wait": -1})]
    space.scheduler.intercept = lambda request: refusals.pop() if refusals else None
    space.ask("/start", ["a", "b"])
    first, second = space.settled()["run"]
    assert "does not grant this much time" in first["error"]
    assert "matches no module" in second["error"]


def test_four_configs_outlive_their_tokens(space):
    def one_use_each(request):
        tokens = [each.query["token"] for each in space.scheduler.asked("/schedule")]
        return Reply(401) if request.path == "/schedule" and tokens.count(tokens[-1]) > 1 else None

    space.scheduler.intercept = one_use_each
    space.ask("/start", ["a", "b", "c", "d"])
    eventually(lambda: len(space.scheduler.asked("/schedule")) > 1)  # no request comes, as with a closed tab
    done = eventually(lambda: (now := space.ask("/state"))["state"] == "done" and now)
    assert statuses(done) == ["failed", "failed", "failed", "published"]
    assert any("token has expired" in line for line in done["log"])


def test_a_killed_worker_costs_one_config(space):
    space.ask("/start", ["tiny-flux", "a"])
    space.worker().kill()
    first, second = space.settled()["run"]
    assert "worker was killed" in first["error"]
    assert "matches no module" in second["error"]


def test_cancel_frees_the_gpu(space):
    space.ask("/start", ["tiny-flux", "a"])
    worker = space.worker()
    space.ask("/cancel")
    assert statuses(space.settled()) == ["cancelled", "cancelled"]
    assert not worker.is_running()
    assert len(space.scheduler.asked("/release")) == len(space.scheduler.asked("/schedule")) == 1
