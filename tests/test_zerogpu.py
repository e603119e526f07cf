import json

import pytest
import torch

from fake_zerogpu import PREAMBLE, FakeScheduler
from loopback import Reply
from processes import python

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


@pytest.fixture
def variables(tmp_path):
    """The main process of a Space claims a GPU, and so looks for CUDA's headers."""
    if torch.cuda.is_available():
        return {}
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "cuda_runtime.h").touch()
    return {"CUDA_HOME": tmp_path}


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
    asked = [request.query for request in scheduler.requests if request.path == "/schedule"]
    assert [query["gpuSize"] for query in asked] == [["xlarge"], ["large"]]

    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + INFERENCE_SPACE, tmp_path / "store", **scheduler.variables)
    assert space.returncode == 0, space.stderr
    calls, maxdiff = json.loads(space.stdout.splitlines()[-1])
    assert calls == 4
    assert maxdiff < 1e-3


def test_what_zerogpu_refuses_is_said_plainly(tmp_path, variables):
    refusals = {
        "quota is used up": Reply(429, {"left": 1, "wait": 3600}),
        "does not grant this much time": Reply(429, {"left": 1, "wait": -1}),
        "no free GPU": Reply(503),
        "token has expired": Reply(401),
    }
    with FakeScheduler() as scheduler:
        replies = iter(refusals.values())
        scheduler.intercept = lambda request: next(replies) if request.path == "/schedule" else None
        space = python(
            "-c", PREAMBLE + SPACE, tmp_path, *["tiny-flux"] * 4, **scheduler.variables, **variables
        )
    results = json.loads(space.stdout.splitlines()[-1])["results"]
    for message, (status, error) in zip(refusals, results, strict=True):
        assert status == "failed"
        assert message in error
