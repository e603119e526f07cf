import functools
import gc
import itertools
import logging
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest
import torch
from filelock import FileLock
from huggingface_hub import close_session, constants
from hypothesis import settings

import aotpress
import fork_server
import toys
from aotpress.__main__ import main
from aotpress.building import workflow
from aotpress.config import read_config
from aotpress.format import manifest
from aotpress.format.manifest import Manifest
from aotpress.store import open_store
from fakes.hub import WRITER, FakeHub
from processes import CHROMIUM, environment

gc.set_threshold(50_000, 20)  # as in support/sitecustomize.py
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# pytest gives handlers to each logger that does not propagate. With one, torch prints every graph for this.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").setLevel(logging.WARNING)


# Started first: those that build the shared packages, side by side, and then those that would be left alone
# at the end. Tests that use a shared package come late, so that they do not wait for it.
FIRST_FILES = """
    test_families test_page test_guided test_refusals test_zerogpu test_gpu_calls
    test_stock test_pool test_setup test_jobs test_guides
    test_frame test_matches test_preflight test_crashes test_access test_restarts test_faults test_hub_page
    test_bench test_spaces test_deploy
""".split()  # noqa: SIM905


def pytest_configure(config):
    """One fork server for all of xdist's workers. A fork could not use a GPU."""
    if not hasattr(config, "workerinput") and not torch.cuda.is_available():
        config.add_cleanup((stack := ExitStack()).close)
        os.environ[fork_server.ADDRESS] = stack.enter_context(fork_server.started(environment()))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*FIRST_FILES, item.path.stem).index(item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AOTPRESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AOTPRESS_PROCESSES", "0")  # the tests themselves run side by side
        patch.setenv("HF_TOKEN_PATH", os.devnull)
        patch.setattr(constants, "HF_TOKEN_PATH", os.devnull)
        for name in (
            "HF_TOKEN",
            "AOTI_DATASET_REPO",
            "AOTPRESS_ARCHITECTURE",
            "AOTPRESS_DISK_GB",
            "AOTPRESS_PRIVATE",
            "SPACE_ID",
        ):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _without_other_tests_graphs(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AOTPRESS_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback Hub, with this process and its children pointed at it and holding a write token."""
    with FakeHub() as server:
        cache = str(tmp_path / "hub-cache")
        for name, value in {
            "ENDPOINT": server.url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name if name.startswith("HF_") else f"HF_{name}", str(value))
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.setenv("AOTPRESS_CACHE", str(tmp_path / "cache"))
        close_session()  # the client keeps the timeout that it was first given
        yield server
        close_session()


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs the command line in this process. Gives its exit status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["aotpress", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory):
    """Variables for a Space. Its main process claims a GPU, and so looks for CUDA's headers."""
    if torch.cuda.is_available():
        return {}
    (headers := tmp_path_factory.mktemp("cuda") / "include").mkdir()
    (headers / "cuda_runtime.h").touch()
    return {"CUDA_HOME": headers.parent}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not CHROMIUM:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens an address as a new visitor, who can reach nothing but loopback."""
    contexts = []

    def open_page(url):
        contexts.append(context := browser.new_context(permissions=["clipboard-read", "clipboard-write"]))
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page = context.new_page()
        page.goto(url)
        page.locator("#models input").first.wait_for(timeout=120_000)
        return page

    yield open_page
    for context in contexts:
        context.close()


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory, worker_id):
    """From a name, and a function that fills a folder, to that folder. It is filled once for all workers."""
    base = tmp_path_factory.getbasetemp()

    def shared_store(name, fill):
        store = (base if worker_id == "master" else base.parent) / f"shared-{name}"
        with FileLock(f"{store}.lock"):
            if not any(store.glob(f"*/*/{manifest.FILE}")):
                fill(store)
        return store

    return shared_store


@pytest.fixture(scope="session")
def toy_store(shared_store):
    """A folder with the package `toy`. Tests share it, and must not change it."""
    model = toys.stack()
    return shared_store(
        "toy", lambda store: aotpress.publish(model, toys.examples(model), name="toy", to=store)
    )


@pytest.fixture(scope="session")
def built(shared_store):
    """From a config's name or file to a store that has it, and its manifest. Each is built once, offline."""

    def fill(name, store):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            # Or a busy machine's timings would decide whether the package has its VAE.
            patch.setattr("aotpress.building.package.speedup", lambda graphs: 2.0)
            (result,) = workflow.run([read_config(name)], open_store(store), print)
        assert (result.status, result.error) == ("published", None)

    def built(name):
        store = shared_store(getattr(name, "name", name), functools.partial(fill, name))
        return store, Manifest.read(next(store.glob(f"*/*/{manifest.FILE}")))

    return built


@pytest.fixture
def start(hub, toy_store, tmp_path):
    """Starts the page's server, without Gradio, for a repo that has the configs `first` and `second`."""
    from forked_server import REPO, ForkedServer

    hub.commit(REPO, {f"_added/{name}.toml": b"extends = 'tiny-flux'" for name in ("first", "second")})
    numbers = itertools.count()

    def start(disk=None):
        """Without a `disk` it gets an empty one, as on a Space."""
        cache = tmp_path / f"disk-{disk or next(numbers)}"
        return ForkedServer(REPO, AOTPRESS_CACHE=cache, ORIGINAL=toy_store, BUILT=tmp_path / "built")

    return start


@pytest.fixture
def toy_copy(toy_store, tmp_path):
    return shutil.copytree(toy_store, tmp_path / "copy")


@pytest.fixture
def toy_package(toy_copy):
    """The package's folder in a store that the test may change, and its manifest."""
    (path,) = toy_copy.glob(f"toy/*/{manifest.FILE}")
    return path.parent, Manifest.read(path)
