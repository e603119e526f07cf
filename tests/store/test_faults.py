"""Whatever fails during a publish, the store stays whole and the finished build is not lost."""

import errno
import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import close_session

import aotpress
import toys
from aotpress.building import workflow
from aotpress.events import Log
from aotpress.format.manifest import BuildKey
from aotpress.store import open_store
from fakes.loopback import Reply

REPO = "me/packages"


class Publisher:
    """Goes through the real workflow, with a package that was compiled once in place of each build."""

    def __init__(self, package, name, store):
        self.folder, built = package
        self.built, self.store, self.builds = built.model_copy(update={"name": name}), store, 0

    def __call__(self):
        build_key = BuildKey(**{key: getattr(self.built, key) for key in BuildKey.model_fields})
        log = Log(build_key.name, lambda _: None)
        return workflow.build_and_publish(
            build_key, self.built.environment, self, open_store(self.store), False, log
        )

    def prepare(self, folder, cache, log):
        return folder

    def build(self, folder, log):
        self.builds += 1
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return self.built


def assert_whole(store, names):
    listing = open_store(store).listing()
    assert sorted(name for name, _ in listing.packages) == sorted(names)
    card = listing.fetch("README.md").read_text()
    assert "\nMy own words" in card or card.startswith("My own words")
    for name in names:
        assert card.count(f"| [{name}/") == 1
        assert aotpress.load(toys.stack(), store, name=name, strict=True).patched


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("fault", [401, 403, 412, 429, 500, 503, "landed", "time-out"])
def test_each_request_of_a_publish_fails_in_turn(hub, toy_package, no_waiting, monkeypatch, fault, lasting):
    hub.commit(REPO, {"README.md": b"My own words"})
    Publisher(toy_package, "other", REPO)()
    before = hub.files(REPO)

    for turn in itertools.count():
        hub.commit(REPO, before)
        publisher, seen, hit = Publisher(toy_package, "toy", REPO), itertools.count(), []

        def intercept(request, turn=turn, seen=seen, hit=hit):
            if next(seen) != turn and not (lasting and hit and hit[0] == (request.method, request.path)):
                return None
            hit.append((request.method, request.path))
            if fault == "landed":
                hub.answer(request)
            if fault == "time-out":
                threading.Event().wait(0.25)
            return Reply(fault if isinstance(fault, int) else 500)

        hub.intercept, failure = intercept, None
        with monkeypatch.context() as patch:
            if fault == "time-out":
                patch.setenv("AOTPRESS_HUB_TIMEOUT", "0.1")
                close_session()
            try:
                publisher()
            except aotpress.StoreError as error:
                failure = error
        hub.intercept = None
        close_session()
        assert not failure or lasting or fault in (401, 403), f"{hit[:1]} was not retried: {failure}"
        assert hub.files(REPO) == before or f"{publisher.built.folder}/Block.pt2" in hub.files(REPO)

        assert publisher().status in ("published", "skipped")
        assert_whole(REPO, ["other", "toy"])
        assert publisher.builds == 1
        assert not list(Path(os.environ["AOTPRESS_CACHE"]).glob("builds/*/"))
        if not hit:
            break
    assert turn > 10


def test_an_outage_during_the_skip_check_costs_no_build(hub, toy_package, no_waiting):
    publisher = Publisher(toy_package, "toy", REPO)
    hub.intercept = lambda _: Reply(503)
    with pytest.raises(aotpress.StoreError, match="answered 503"):
        publisher()
    assert (publisher.builds, len(hub.requests)) == (0, 4)


@pytest.mark.parametrize("kind", ["hub", "folder"])
def test_publishers_at_once_lose_nothing(hub, toy_package, tmp_path, kind):
    hub.commit(REPO, {"README.md": b"My own words"})
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "README.md").write_text("My own words")
    store, names = REPO if kind == "hub" else tmp_path / "store", ["a", "b", "c", "d"]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: Publisher(toy_package, name, store)(), names))
    assert_whole(store, names)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_folder_survives_a_fault_at_each_of_its_writes(toy_package, tmp_path, fault):
    for turn in itertools.count():
        (store := tmp_path / f"store-{turn}").mkdir()
        (store / "README.md").write_text("My own words")
        Publisher(toy_package, "toy", store)()
        folder, built = toy_package
        publisher = Publisher((folder, built.model_copy(update={"config_hash": f"new {turn}"})), "toy", store)

        if (child := os.fork()) == 0:
            break_write(store, turn, fault)
            try:
                publisher()
            finally:
                os._exit(
                    0
                    if publisher.built == open_store(store).listing().manifest(*built.folder.split("/"))
                    else 1
                )
        finished = os.waitpid(child, 0)[1] == 0

        Publisher(toy_package, "other", store)()
        assert_whole(store, ["other", "toy"])  # the old package or the new one
        publisher()
        assert open_store(store).listing().manifest(*built.folder.split("/")) == publisher.built
        assert publisher.builds == 0  # the child's build was kept
        if finished:
            break
    assert turn > 5


def break_write(store, turn, fault):
    writes = itertools.count()

    def broken(original):
        def write(*args, **kwargs):
            if any(str(store) in str(each) for each in args[:2]) and next(writes) == turn:
                if fault == "kill":
                    os._exit(9)
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*args, **kwargs)

        return write

    for owner, name in ((shutil, "copyfile"), (Path, "write_bytes"), (Path, "rename"), (Path, "replace")):
        setattr(owner, name, broken(getattr(owner, name)))


def test_requests_do_not_grow_with_other_configs_packages(hub, toy_package):
    publisher = Publisher(toy_package, "toy", REPO)
    publisher()

    def requests(others):
        variant = publisher.built.environment.variant
        hub.commit(
            REPO,
            hub.files(REPO) | {f"other-{index}/{variant}/manifest.json": b"{}" for index in range(others)},
        )
        hub.requests.clear()
        assert len(open_store(REPO).listing().packages) == others + 1
        assert publisher().status == "skipped"
        return len(hub.requests)

    assert requests(1) >= requests(1000) <= 5
