"""What is refused before any download, quota or money, and how much of each a build takes."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aotpress import environment
from aotpress.building import builders, workflow
from aotpress.building.checks import preflight
from aotpress.building.checks.estimate import Estimate, estimate
from aotpress.building.request import AlreadyPublished
from aotpress.building.workers import claims
from aotpress.config import model_files, read_config, shipped
from aotpress.environment import Environment
from aotpress.events import Log
from aotpress.store import open_store
from fakes import real_models
from fakes.disk import FakeDisk, SpaceEnded
from fakes.zerogpu import SECONDS_AT_ONCE
from without_gpu.sm120 import SM120


@pytest.fixture
def config(tmp_path):
    def config(text, parent="tiny-flux"):
        (tmp_path / "mine.toml").write_text(f"extends = '{parent}'\n{text}")
        return read_config(tmp_path / "mine.toml")

    return config


@pytest.fixture
def run(hub, tmp_path, monkeypatch, toolkit):
    """Goes as far as the GPU call. Gives each config's request, or else its error."""
    for name, value in toolkit.items():
        monkeypatch.setenv(name, str(value))

    def run(*configs, **options):
        def executor(request, log):
            requests[request.build_key.name] = request
            return AlreadyPublished()

        for each in configs:
            real_models.put_on(hub, each)
        requests, store = {}, open_store(tmp_path / "store")
        results = list(workflow.run(configs, store, lambda _: None, executor=executor, **options))
        return [requests.get(each.name, each.error) for each in results]

    return run


@pytest.fixture
def zerogpu(hub, monkeypatch):
    """The main process of a Space. Gives its disk."""
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    monkeypatch.setattr(environment, "_worker_environments", [SM120])
    monkeypatch.setattr(claims, "detect", lambda: SM120)
    return FakeDisk(hub, monkeypatch)


def test_every_shipped_model_in_one_run_stays_within_a_spaces_disk(run, zerogpu, monkeypatch):
    configs = list(map(read_config, [*model_files(), "ltx2-fp8", "wan22-i2v-fast"]))  # the rest load the same
    monkeypatch.setattr(preflight, "_room", room := mock.Mock(wraps=preflight._room))
    requests = run(*configs)
    assert [each for each in requests if isinstance(each, str)] == []
    print(f"peak {zerogpu.peak / 1e9:.1f} GB, of {zerogpu.downloaded / 1e9:.1f} GB that were downloaded")
    assert 125e9 < zerogpu.peak < 150e9 < zerogpu.downloaded / 2
    measured = {config.name: needs.weights / 1e9 for (config, _, needs), _ in room.call_args_list}
    large = {name: weights for name, weights in measured.items() if weights > 10}
    assert {each.name: each.gpu.weights_gb for each in configs if each.name in large} == pytest.approx(
        large, abs=1
    )
    assert {"flux-dev", "ltx2-fp8"} < large.keys()


@pytest.mark.parametrize("name", ["wan22-i2v", "ltx2", "sdxl", "flux2-klein"])
def test_of_a_published_listing_all_the_weights_are_downloaded_and_no_copies(run, zerogpu, hub, name):
    (request,) = run(config := read_config(name))
    folder = request.source.checkpoint.folder
    large = {path for repo, path in hub.sizes if repo == config.model}
    assert {path for path in large if not (folder / path).exists()} == set(
        real_models.UNUSED.get(config.model, ["for-other-tools.safetensors"])
    )


def test_a_builds_working_memory_counts(run, zerogpu, config):
    (error,) = run(config("gpu.working_gb = 17", "flux-dev"))
    assert "34 GB of weights and needs 17 GB more to work" in error


def test_going_by_the_filesystem_alone_would_end_the_space(run, zerogpu, monkeypatch):
    monkeypatch.setenv("AOTPRESS_DISK_GB", "4000")
    with pytest.raises(SpaceEnded):
        run(*map(read_config, ("flux-dev", "flux-kontext", "qwen-image", "qwen-image-edit")))


def test_a_model_over_the_budget_is_refused_and_evicts_nothing(run, zerogpu, monkeypatch):
    monkeypatch.setenv("AOTPRESS_DISK_GB", " 100 GB")
    flux, wan = run(read_config("flux-dev"), read_config("wan22-i2v"))
    assert "needs 126.2 GB of disk, and 90.0 GB can be had" in wan
    assert "as a Job" in wan
    assert zerogpu.downloaded < 35e9
    assert list(flux.source.checkpoint.folder.glob("transformer/*.safetensors"))


def test_a_model_over_the_gpus_memory_is_refused(run, zerogpu, config):
    (error,) = run(config("gpu = { size = 'large' }", "qwen-image"))
    assert "58 GB of weights and needs 2 GB more to work, and a ZeroGPU of size large has 50 GB" in error
    assert 'size = "xlarge"' in error
    assert zerogpu.downloaded == 0


@pytest.mark.parametrize(("account", "level"), [("anonymous", None), ("free", "regular"), ("pro", "pro")])
@pytest.mark.parametrize("name", ["fibo2", "qwen-image", "wan22-i2v", "guided-vit-b16"])
def test_a_first_autotuned_build_is_refused_if_no_call_fits_its_longest_part(
    run, zerogpu, name, account, level
):
    (request,) = run(read_config(name), max_autotune=True, account=account)
    if isinstance(request, str):
        assert f"gets {SECONDS_AT_ONCE[level]} s at most" in request
        assert "as a Job" in request
        assert zerogpu.downloaded == 0
    else:
        assert request.time.quota(request.time.longest_part) <= SECONDS_AT_ONCE[level]
    assert isinstance(request, str) == (account != "pro" or name == "guided-vit-b16")


def test_flux_fits_one_call_of_a_free_account(run, zerogpu):
    (request,) = run(read_config("flux-dev"), account="free")
    assert 1.5 * request.time.seconds <= SECONDS_AT_ONCE["regular"]


def test_a_free_account_can_build_the_shipped_configs_that_the_manual_says():
    times = {name: estimate(each := read_config(name), each.build_key()) for name in shipped()}
    most = SECONDS_AT_ONCE["regular"]
    refused = {name for name, time in times.items() if time.quota(time.longest_part) > most}
    named = ("wan22", "tiny-wan", "qwen-image-whole", "guided-vit", "guided-siglip2")
    assert refused == {name for name in times if name.startswith(named)}


@given(
    st.sampled_from(["large", "xlarge"]), st.integers(1, 10**5), st.sampled_from(["anonymous", "free", "pro"])
)
def test_a_time_within_an_account_is_one_that_it_can_get(size, seconds, account):
    time = Estimate.stated(size, seconds).within(account)
    charged = round(time.seconds * 1.5) if size == "large" else 2 * time.seconds  # as `spaces` has it
    assert 0 < time.least <= time.seconds <= seconds
    assert charged <= SECONDS_AT_ONCE[{"anonymous": None, "free": "regular", "pro": "pro"}[account]]


def test_the_time_asked_for_follows_the_last_build_on_such_a_gpu(config, toy_package):
    def asked(max_autotune=False, **changes):
        time = estimate(mine, mine.build_key(max_autotune), [last.model_copy(update=changes)])
        return time.seconds, time.least

    mine = config("[gpu]\nseconds = 600")
    last = toy_package[1].model_copy(update=dict(mine.build_key(), gpu_size="large", gpu_seconds=70))
    assert asked() == (100, 80)
    assert asked(max_autotune=True) == (400, 320)
    assert asked(config_hash="another") == asked(gpu_size="xlarge") == asked(gpu_size=None) == (600, 400)
    assert asked(reused_graphs=1) == (600, 400)


@pytest.mark.parametrize(
    "text",
    [
        "quantize = { 'transformer.blocks' = 'int8' }",
        "targets = ['transformer.blocks.*']",
        "auxiliary = ['vae.decode']",
        "axes.batch.targets = ['transformers.*']",
    ],
)
def test_a_path_that_matches_nothing_is_refused_before_the_download(run, zerogpu, config, text):
    (error,) = run(config(text, "flux-dev"))
    assert "matches no module" in error
    assert zerogpu.downloaded == 0


@pytest.mark.parametrize(
    ("text", "architecture", "message"),
    [
        ("quantize = 'fp8'", "sm80", "FP8 needs a GPU of architecture sm89 or newer, and a GPU is sm80"),
        ("dtype = 'bf16'", "sm75", "Inductor compiles that for sm80 or newer"),
        ("", "sm90", "no CUDA headers in"),
    ],
)
def test_a_gpu_machine_that_falls_short_is_refused(
    run, config, tmp_path, monkeypatch, text, architecture, message
):
    gpu = Environment(torch="2.11.0", cuda="13.0", architecture=architecture, hardware="a GPU")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(workflow, "expected", lambda: gpu)
    monkeypatch.setattr(builders, "expected", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=80e9))
    assert message in run(config(text))[0]


def test_the_toolkit_is_found_where_zerogpu_mounts_it(tmp_path, monkeypatch):
    for version in ("12.9", "13.0", "13.1"):
        (headers := tmp_path / f"cuda-{version}" / "include").mkdir(parents=True)
        (headers / "cuda_runtime.h").touch()
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setattr(environment, "_ZEROGPU_TOOLKITS", tmp_path)
    assert environment.cuda_home(SM120) == tmp_path / "cuda-13.0"


def test_a_short_disk_evicts_our_earlier_download_and_never_the_users(run, hub, tmp_path, monkeypatch):
    def folder(name):
        (request,) = run(read_config(name))
        return request if isinstance(request, str) else request.source.checkpoint.folder

    monkeypatch.setattr(preflight.Machine, "here", lambda found, *_: preflight.Machine("this machine", found))
    FakeDisk(hub, monkeypatch)
    users = folder("flux-dev")
    (tmp_path / "cache" / "downloads.json").unlink()
    ours = folder("flux-kontext")

    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=5e9 + 34e9 * (not ours.exists()))
    )
    assert "needs 57.7 GB of disk, and 36.7 GB can be had. Free some" in folder("qwen-image")
    assert ours.exists()
    assert folder("fibo2").exists()
    assert (users.exists(), ours.exists()) == (True, False)


def test_a_stated_size_is_not_inherited_by_another_model(config):
    assert config("capture_steps = 3", "flux-dev").gpu.weights_gb == 34
    assert config("model = 'me/smaller'", "flux-dev").gpu.weights_gb is None


@pytest.mark.real_weights
def test_the_weights_of_a_real_checkpoint_are_counted_from_its_config_file():
    needs = preflight.measure(read_config("ddpm-cifar10"), Log("test", print))
    assert needs.weights == 4 * 35_746_307
