"""`aotpress jobs`, with the real client against a loopback Jobs API."""

import json
import signal
import subprocess
import sys
import threading
from importlib import metadata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from aotpress.config import parse_config, portable_files, read_config, shipped
from aotpress.config.schema import PRECISION_KEYS
from aotpress.jobs.payload import LIBRARIES
from fakes import real_models
from fakes.hub import WRITER
from fakes.jobs import HARDWARE, container, really, until_cancelled
from fakes.loopback import Reply
from processes import environment, eventually

MATRIX = ("--torch", "2.11,2.8.0", "--flavor", "cpu-upgrade,h200", "--to", "me/aoti", "--json")


def test_a_matrix_is_submitted_built_and_then_skipped(hub, call, tmp_path):
    (tmp_path / "base.toml").write_text("extends = 'tiny-flux'\naxes = {}\nlora = false")
    (mine := tmp_path / "mine.toml").write_text("extends = 'base.toml'\ntargets = ['transformer.norm_out']")
    (elsewhere := tmp_path / "container").mkdir()
    built, failing, lock = threading.Event(), {"torch2.8.0-cpu-avx2"}, threading.Lock()

    def work(job):
        """One Job runs. This machine has no GPU and one torch, so the others copy its package."""
        variant = job.package.partition("/")[2]
        if variant == "torch2.11.0-cpu-avx2":
            outcome = really(job, elsewhere)
            built.set()
            return outcome
        built.wait()
        if variant in failing:
            return "ERROR", f"[mine] error: no luck with {WRITER}"
        with lock:
            files = hub.files("me/aoti")
            real = "mine/torch2.11.0-cpu-avx2"
            copies = {path.replace(real, f"mine/{variant}"): data for path, data in files.items()}
            manifest = json.loads(files[f"{real}/manifest.json"]) | {"environment": container(job.spec)}
            copies[f"mine/{variant}/manifest.json"] = json.dumps(manifest).encode()
            hub.commit("me/aoti", files | copies)
        return "COMPLETED", ""

    hub.work = work
    code, out, err = call("jobs", mine, *MATRIX, "--parallel", 2, "--namespace", "team", "--private")
    rows = json.loads(out)
    assert [row["status"] for row in rows] == ["published", "published", "failed", "published"], err
    assert (code, rows[2]["error"]) == (1, "no luck with [token]")
    assert "[mine/torch2.11.0-cpu-avx2] verified: maxdiff" in err
    assert (len(hub.jobs), hub.most_at_once, hub.private) == (4, 2, {"me/aoti"})
    for job in hub.jobs:
        spec = dict(job.spec)
        assert (job.owner, spec.pop("secrets")) == ("team", {"HF_TOKEN": WRITER})
        assert WRITER not in json.dumps(spec) + out + err
        old = "--with=torch==2.8.0" in spec["command"]
        assert f"--with=torchvision=={'0.23.0' if old else '0.26.0'}" in spec["command"]
        assert spec["dockerImage"].startswith("nvidia/cuda:12.8" if old else "nvidia/cuda:13.0")
        assert spec["timeoutSeconds"] == 60 * rows[0]["timeout_minutes"]

    failing.clear()
    code, out, _ = call("jobs", mine, *MATRIX)
    assert (code, [row["status"] for row in json.loads(out)].count("skipped"), len(hub.jobs)) == (0, 3, 5)
    code, out, _ = call("jobs", mine, *MATRIX)
    assert (code, {row["status"] for row in json.loads(out)}, len(hub.jobs)) == (0, {"skipped"}, 5)


@pytest.fixture
def started_in_the_background():
    """A script's `make test &` runs with SIGINT ignored, and every child inherits that."""
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_cancels_what_runs_and_submits_no_more(hub, started_in_the_background):
    hub.work = until_cancelled
    command = [sys.executable, "-m", "aotpress", "jobs", "tiny-flux", *MATRIX, "--parallel", "3"]
    as_in_a_terminal = ["env", "--default-signal=INT"]
    process = subprocess.Popen([*as_in_a_terminal, *command], env=environment(), stdout=subprocess.PIPE)
    try:
        eventually(lambda: len(hub.jobs) == 3 or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        assert {row["status"] for row in json.loads(process.communicate(timeout=60)[0])} == {"cancelled"}
    finally:
        process.kill()
    assert (process.returncode, [job.cancelled.is_set() for job in hub.jobs]) == (130, [True] * 3)


def test_a_refused_job_and_one_that_publishes_nothing_both_fail(hub, call):
    hub.work = lambda job: ("COMPLETED", "")
    hub.intercept = lambda request: (
        Reply(402) if b'"h200"' in request.body and "/jobs/" in request.path else None
    )
    code, out, _ = call("jobs", "tiny-flux", "--flavor", "h200,l4x1", "--to", "me/aoti", "--json")
    refused, idle = json.loads(out)
    assert (code, len(hub.jobs)) == (1, 1)
    assert "need credit" in refused["error"]
    assert "is missing in me/aoti" in idle["error"]


def test_a_submission_is_priced_from_the_hubs_list_and_survives_without_it(hub, call, monkeypatch):
    def submit():
        _, out, err = call("jobs", "tiny-flux", "--flavor", "h200", "--to", "me/aoti", "--json")
        return json.loads(out)[0]["greatest_cost"], err

    hub.work = lambda job: ("COMPLETED", "")
    monkeypatch.setitem(HARDWARE, "h200", ("sm90", 100_000))
    cost, err = submit()
    assert (cost, "at most $2.10" in err) == (2.1, True)  # 21 minutes at ten cents

    hub.intercept = lambda request: Reply(404) if request.path == "/api/jobs/hardware" else None
    cost, err = submit()
    assert (cost, "prices are those that aotpress was released with" in err) == (1.75, True)
    assert len(hub.jobs) == 2


def test_a_dry_run_prints_the_greatest_cost_without_the_network(hub, call):
    code, out, err = call(
        "jobs", "flux-dev", "--torch", "2.9,2.13.0", "--to", "me/aoti", "--dry-run", "--json"
    )
    plan = [(row["variant"], row["timeout_minutes"]) for row in json.loads(out)]
    assert plan == [("torch2.9.1-cu128-sm120", 41), ("torch2.13.0-cu130-sm120", 41)]
    assert (code, hub.requests) == (0, [])
    assert "at most $3.76" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["flux-dev", "--torch", "2.7"], "Choose from: 2.8.0"),
        (["flux-dev", "--flavor", "h100"], "Did you mean `h200`?"),
        (["flux-dev-fp8", "--flavor", "a100-large"], "uses FP8"),
        (["flux-dev-fp8", "--stock", "--dry-run"], "The stock loader does not quantise"),
        (["guided-vit-b16", "--stock", "--dry-run"], "The stock format is for diffusers pipelines"),
        (["flux-dev", "--stock", "--to", "me/aoti", "--dry-run"], "read model repos only"),
        (["wan22-i2v", "--flavor", "t4-small", "--dry-run"], "for sm80 or newer, and t4-small is sm75"),
        (
            ["wan22-i2v", "--flavor", "l40sx1", "--dry-run"],
            "l40sx1 has 48 GB of memory. Choose a larger flavor",
        ),
        (["flux-dev", "--flavor", "cpu-upgrade", "--dry-run"], "cpu-upgrade has 32 GB of memory"),
        (["flux-dev", "--to", "./packages"], "cannot write to the folder"),
    ],
)
def test_a_wrong_matrix_costs_nothing(hub, call, arguments, message):
    code, _, err = call("jobs", *arguments)
    assert (code, hub.requests) == (2, [])
    assert message in err


def test_what_only_the_hub_can_tell_is_refused_before_a_job_is_paid_for(hub, call, tmp_path):
    hub.work = lambda job: ("ERROR", "")
    real_models.put_on(hub, read_config("flux-dev"))
    (large := tmp_path / "large.toml").write_text("extends = 'flux-dev'\ndtype = 'float32'")
    (typo := tmp_path / "typo.toml").write_text("extends = 'flux-dev'\ninductor = { max_autotun = true }")
    arguments = (large, typo, "fibo2", "flux-dev", "--flavor", "l40sx1", "--to", "me/aoti", "--json")
    errors = [row["error"] for row in json.loads(call("jobs", *arguments)[1])]
    assert "67 GB of weights and needs 2 GB more to work, and l40sx1 has 48 GB" in errors[0]
    assert "Did you mean `max_autotune`?" in errors[1]
    assert "Cannot download briaai/Fibo-2.0-dev: the Hub answered 404" in errors[2]
    assert len(hub.jobs) == 1
    assert not any(each.path.endswith(".safetensors") for each in hub.requests)


def test_pictures_go_along_and_local_models_are_refused(tmp_path, call):
    Image.new("RGB", (4, 4)).save(tmp_path / "cat.png")
    (mine := tmp_path / "mine.toml").write_text(
        "model = './local'\n[[examples]]\nimage = [{ picture = 'cat.png' }]"
    )
    assert portable_files(read_config(mine)).keys() == {"mine.toml", "cat.png"}
    assert "needs ./local, which a Job cannot read" in call("jobs", mine, "--dry-run")[2]


def carried(config):
    return parse_config(portable_files(config)[f"{config.name}.toml"].decode(), config.name)


@pytest.mark.parametrize("name", shipped())
def test_a_carried_config_is_the_same_config(name):
    def spelt(config):
        """Only the order of the axes matters, since a graph's sizes are solved in it."""
        table = config.model_dump(mode="json", exclude=set(PRECISION_KEYS))  # which have been applied
        return json.dumps(table, sort_keys=True), list(config.axes)

    assert spelt(carried(config := read_config(name))) == spelt(config)


_SCALARS = (
    st.text()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
)


@given(
    st.dictionaries(
        st.text(),
        st.recursive(
            _SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
        ),
    )
)
def test_any_example_is_carried_unchanged(example):
    config = read_config("tiny-flux").model_copy(update={"examples": (example,)})
    assert carried(config).examples == (example,)


def test_a_job_installs_all_that_the_build_extra_does():
    needs = map(Requirement, metadata.requires("aotpress"))
    building = {
        canonicalize_name(each.name)
        for each in needs
        if not each.marker or each.marker.evaluate({"extra": "build", "python_version": "3.12"})
    }
    assert building - set(map(canonicalize_name, LIBRARIES)) == {"torch", "torchvision"}
