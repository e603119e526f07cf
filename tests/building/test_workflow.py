"""The decisions around a build. The executor here hands over a package that was really compiled, once."""

import re
import shutil

import pytest

import aotpress
from aotpress.building import workflow
from aotpress.building.state import state_of
from aotpress.config import read_config
from aotpress.environment import expected
from aotpress.events import Stop
from aotpress.store import open_store
from aotpress.ui.auth.access import Caller
from aotpress.ui.service import AppService
from aotpress.ui.web import views
from fakes import real_models
from fakes.hub import READER, WRITER
from fakes.loopback import Reply

REPO = "me/packages"


class CopyingExecutor:
    def __init__(self, package):
        self.folder, self.built = package
        self.requests = []

    def __call__(self, request, log):
        self.requests.append(request)
        if request.build_key.name == "broken":
            raise RuntimeError(f"the compiler fell over, holding {WRITER}")
        shutil.copytree(self.folder, request.folder, dirs_exist_ok=True)
        return self.built.model_copy(update=dict(request.build_key))


@pytest.fixture
def executor(toy_package):
    return CopyingExecutor(toy_package)


@pytest.fixture
def config(tmp_path):
    def config(text="", name="mine"):
        (tmp_path / f"{name}.toml").write_text(f"extends = 'tiny-flux'\nlora = false\n{text}")
        return read_config(tmp_path / f"{name}.toml")

    return config


@pytest.fixture
def run(hub, executor):
    def run(*configs, **options):
        return list(workflow.run(configs, open_store(REPO), run.events.append, executor=executor, **options))

    run.events = []
    return run


def test_only_what_is_missing_or_stale_is_built(run, config, executor):
    steps = [
        ("", {}, "published"),
        ("", {}, "skipped"),
        ("", {"force": True}, "published"),
        ("capture_steps = 3", {}, "published"),
        ("capture_steps = 3", {"max_autotune": True}, "published"),
        ("capture_steps = 3", {}, "skipped"),
    ]
    assert [run(config(text), **options)[0].status for text, options, _ in steps] == [
        each[2] for each in steps
    ]
    assert len(executor.requests) == 4


def test_one_failure_does_not_stop_the_others_or_leak_the_token(run, config):
    broken, fine = run(config(name="broken"), config())
    assert (broken.status, fine.status) == ("failed", "published")
    assert broken.error == "RuntimeError: the compiler fell over, holding [token]"
    assert not any(WRITER in event.text for event in run.events)


def test_random_weights_neither_satisfy_nor_replace_real_ones(run, config, tmp_path):
    aotpress.from_config("tiny-flux").save_pretrained(tmp_path / "model")
    real = config("model = './model'")
    assert [each.status for each in run(real.randomised(), real, real.randomised())] == [
        "published",
        "published",
        "skipped",
    ]
    assert "must not replace" in run(real.randomised(), force=True)[0].error


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ("model = 'no/such-model'", {}, "Cannot download no/such-model: the Hub answered 404. Check the id"),
        ("model = './nowhere'", {}, "./nowhere does not exist"),
        ("pipeline = 'FluxPipline'", {}, "has a class 'FluxPipline'"),
        ("[[examples]]\npromt = 'a'", {}, "takes no `promt`. Did you mean `prompt`?"),
        (
            "[[examples]]\nip_adapter_image = { picture = 'gone.png' }",
            {},
            "cannot read the picture 'gone.png'",
        ),
        ("[[examples]]\nheight = '32'", {}, "`height` takes a number"),
        ("[inductor]\nmax_autotun = true", {}, "Did you mean `max_autotune`?"),
        ("[components.va]\ndtype = 'fp32'", {}, "takes no `va`. Did you mean `vae`?"),
        ("", {"CXX": "/no/compiler"}, "no working C++ compiler named /no/compiler. Install one"),
        ("", {"HF_TOKEN": READER}, "Cannot create the dataset repo me/packages: the token may only read"),
    ],
)
def test_bad_input_costs_no_gpu_time_and_leaves_the_store(
    run, config, executor, hub, monkeypatch, text, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (result,) = run(config(text))
    assert result.status == "failed"
    assert message in result.error
    assert (executor.requests, hub.repos) == ([], {})


def test_a_failed_upload_costs_no_second_build(run, config, executor, hub):
    hub.intercept = lambda request: Reply(403) if "/commit/" in request.path else None
    assert "The build is kept" in run(config())[0].error
    hub.intercept = None
    assert run(config())[0].status == "published"
    assert len(executor.requests) == 1


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda files, folder: files.pop(f"{folder}/Block.pt2"), "Block.pt2 is missing"),
        (lambda files, folder: files.update({f"{folder}/Block.pt2": b"other"}), "does not have the SHA-256"),
        (lambda files, folder: files.update({f"{folder}/manifest.json": b"{"}), "manifest.json is damaged"),
    ],
)
def test_a_package_that_cannot_load_is_stale_shown_as_such_and_built_again(run, config, hub, damage, reason):
    folder = run(config())[0].manifest.folder
    damage(files := dict(hub.files(REPO)), folder)
    hub.commit(REPO, files)

    found = state_of(config().build_key(), open_store(REPO).listing(), expected())
    assert found.status == "stale"
    assert reason in found.reason
    service = AppService(open_store(REPO), None)
    service.cache.refresh()
    assert reason in views.parts(service, Caller(None, True), views.Selection())["catalogue"]
    assert [run(config())[0].status for _ in range(2)] == ["published", "skipped"]


def test_a_rate_limit_is_waited_out_as_told(run, config, hub):
    hub.limit_rate(requests=6, seconds=8)  # longer than all the pauses after a hiccup together
    assert run(config())[0].status == "published"
    assert any(re.fullmatch(r"waiting \d s for the Hub's rate limit", each.text) for each in run.events)


@pytest.mark.parametrize("admitted", range(8))
def test_a_wait_for_a_rate_limit_can_be_cancelled(config, executor, hub, admitted):
    def listen(event):
        if "rate limit" in event.text:
            raise Stop

    real_models.put_on(hub, mine := config("model = 'me/model'"))
    hub.limit_rate(admitted, seconds=300)
    with pytest.raises(Stop):
        list(workflow.run([mine], open_store(REPO), listen, executor=executor))
    assert len(hub.requests) <= admitted + 2  # the client asks for a file's size twice


def test_a_rebuild_that_has_lost_a_fusion_says_so(run, config, executor, hub):
    def build_with(version=1, **matches):
        graphs = tuple(each.model_copy(update={"matches": matches}) for each in executor.built.graphs)
        passes = dict.fromkeys(matches, version) | {"rotary_flip": 1}
        executor.built = executor.built.model_copy(update={"graphs": graphs, "passes": passes})
        folder = run(config(), force=True)[0].manifest.folder
        return [
            line for line in hub.files(REPO)[f"{folder}/build.log"].decode().splitlines() if "warning" in line
        ]

    assert build_with(rotary_flip=2, gelu_epilogue=1) == []
    (warning,) = build_with(rotary_flip=0, gelu_epilogue=2)
    assert "Block: the pass rotary_flip matched 0 time(s), and 2 in the published package" in warning
    assert build_with(rotary_flip=0) == []  # a pass that is switched off has lost nothing

    assert build_with(rotary_flip=2, gelu_epilogue=1) == []
    assert build_with(version=2, rotary_flip=1, gelu_epilogue=1) == []  # the newer pass may have taken it
    assert len(build_with(version=3, rotary_flip=0, gelu_epilogue=0)) == 2  # but not without a match

    assert build_with(rotary_flip=2) == []
    assert build_with(rotary_flip=1, tanh_once=1) == []  # so may a pass that the published package lacks
