import shutil

import pytest

import aotpress
import toys
from aotpress.store import open_store
from fakes.hub import READER, WRITER
from fakes.loopback import Reply

REPO = "me/packages"


@pytest.fixture(params=["folder", "hub"])
def store(request, tmp_path):
    if request.param == "hub":
        request.getfixturevalue("hub")
        return open_store(REPO)
    return open_store(tmp_path / "store")


def renamed(package, name):
    folder, built = package
    built = built.model_copy(update={"name": name})
    built.write(folder)
    return folder, built


def test_what_is_published_loads(store, toy_package):
    assert store.listing() is None
    store.publish(*toy_package)
    model = toys.stack()
    report = aotpress.load(model, str(store), strict=True)
    model(*toys.inputs())
    assert report.compiled_calls == 3


def test_a_rebuild_replaces_its_own_variant_and_no_other(store, toy_package):
    folder, built = toy_package
    (folder / "old.pt2").write_bytes(b"old")
    store.publish(folder, built)
    store.publish(*renamed(toy_package, "other"))
    (folder / "old.pt2").unlink()
    store.publish(*renamed(toy_package, "toy"))

    listing, variant = store.listing(), built.environment.variant
    assert listing.fetch(f"other/{variant}/old.pt2").read_bytes() == b"old"
    with pytest.raises(aotpress.StoreError):
        listing.fetch(f"toy/{variant}/old.pt2")
    card = listing.fetch("README.md").read_text()
    assert card.count("| [toy/") == card.count("| [other/") == 1


def test_a_package_is_one_commit_and_the_owners_text_stays(hub, toy_package):
    folder, built = toy_package
    hub.commit(REPO, {"README.md": b"# My own words\n"})
    built = built.model_copy(update={"model": "<script>|[x](y)"})
    url = open_store(REPO).publish(folder, built)
    assert len(hub.repos[REPO]) == 2
    assert url.endswith(hub.head(REPO))
    card = hub.files(REPO)["README.md"].decode()
    assert card.split("---\n", 2)[2].startswith("\n# My own words\n")
    assert "<script>" not in card


@pytest.mark.parametrize("loss", ["folder", "manifest.json", "Block.pt2"])
def test_no_package_is_removed_without_a_whole_successor(store, toy_package, loss):
    folder, built = toy_package
    store.publish(folder, built)
    shutil.rmtree(folder) if loss == "folder" else (folder / loss).unlink()
    with pytest.raises(aotpress.StoreError, match="Build"):
        store.publish(folder, built)
    assert aotpress.load(toys.stack(), str(store), strict=True).patched


@pytest.mark.parametrize(("token", "message"), [(READER, "answered 403"), ("", "there is no token")])
def test_missing_write_access_is_found_beforehand(hub, monkeypatch, token, message):
    hub.commit(REPO, {})
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(aotpress.StoreError, match=f"{message}.*Set HF_TOKEN"):
        open_store(REPO).check_writable()


def test_an_outage_is_an_error_and_not_an_empty_store(hub):
    hub.intercept = lambda _: Reply(503, {"error": WRITER})
    with pytest.raises(aotpress.StoreError, match="answered 503") as caught:
        open_store(REPO).listing()
    assert WRITER not in str(caught.value)
