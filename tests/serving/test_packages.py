"""Packages and stores that are not what the loader hopes for."""

import json
import shutil
import time

import pytest
import torch

import aotpress
import toys
from aotpress.format.manifest import MARKER, digest
from aotpress.serving import runtime
from aotpress.store import open_store
from fakes.loopback import Reply
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import python

REPO = "me/packages"


def refusal(source, **options):
    model = toys.stack()
    report = aotpress.load(model, source, **options)
    assert report.patched == []
    with pytest.raises(aotpress.LoadError):
        aotpress.load(model, source, strict=True, **options)
    return " ".join(report.reasons)


def rewritten(package, **changes):
    folder, built = package
    built = built.model_copy(update={"environment": built.environment.model_copy(update=changes)})
    built.write(folder := shutil.copytree(folder, folder.with_name(built.environment.variant)))
    return folder, built


@pytest.mark.parametrize(
    "changes", [{"torch": "2.8.0"}, {"architecture": "sm75", "cuda": "12.8"}, {"architecture": "sve"}]
)
def test_another_torch_gpu_or_cpu_says_what_exists_and_what_to_build(toy_copy, toy_package, changes):
    other = rewritten(toy_package, **changes)[1]
    shutil.rmtree(toy_package[0])
    reason = refusal(toy_copy, name="toy")
    assert f"It has: {other.folder}. Run `aotpress build toy`" in reason


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda content: content[:-1] + b"!"])
def test_a_damaged_file_is_refused_before_any_native_code_loads(toy_copy, toy_package, monkeypatch, damage):
    file = toy_package[0] / toy_package[1].graphs[0].file
    file.write_bytes(damage(file.read_bytes()))
    monkeypatch.setattr(runtime.Binary, "_open", None)
    assert "does not have the SHA-256" in refusal(toy_copy)


def size(expression):
    return lambda data: data["graphs"][0]["signature"]["tensors"]["x"]["shape"].__setitem__(0, expression)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format=3), "has format 3, and this aotpress reads up to 2. Upgrade"),
        (lambda data: data["graphs"][0].pop("operations"), "damaged (graphs.0.operations"),
        (lambda data: data["graphs"][0]["operations"][0].update(inputs=[99]), "for other inputs or axes"),
        (
            lambda data: data["graphs"][0]["operations"][0].update(conditions=["exit()"]),
            "not a size expression",
        ),
        (lambda data: data.update(format=0), "damaged (`format` is 0"),
        (lambda data: data.update(padding="x" * 1_000_000), "larger than 1 MB"),
        (lambda data: data.update(name="../toy"), "damaged (name"),
        (lambda data: data["graphs"][0].update(name="../../outside"), "damaged (graphs.0.name"),
        (
            lambda data: data.update(samples={"eager": "/etc/hosts", "aoti": "a", "psnr": 1}),
            "damaged (samples",
        ),
        (lambda data: data["environment"].update(architecture="../.."), "holds the package"),
        (size("__import__('os')"), "not a size expression"),
        (size("9 ** 9 ** 9"), "not a size expression"),
        (size("nothing + 1"), "the size of no tensor"),
    ],
)
def test_a_manifest_is_not_trusted(toy_copy, toy_package, edit, message):
    path = toy_package[0] / "manifest.json"
    edit(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))
    assert message in refusal(toy_copy)


def test_a_huge_manifest_is_not_even_downloaded(hub, toy_package):
    built = toy_package[1]
    hub.commit(REPO, {f"{built.folder}/manifest.json": b" " * 2_000_000, f"{built.folder}/Block.pt2": b""})
    assert "larger than 1 MB" in refusal(REPO)
    assert not any(each.method == "GET" and "/resolve/" in each.path for each in hub.requests)


def test_a_missing_repo_is_said(hub):
    assert "does not exist, or is private" in refusal(REPO)


def test_only_what_is_needed_is_downloaded_and_all_from_one_commit(hub, toy_package):
    folder, built = toy_package
    open_store(REPO).publish(folder, built)
    open_store(REPO).publish(*rewritten(toy_package, torch="2.8.0"))
    foreign = {f"other/{built.environment.variant}/{file}": b"" for file in ("manifest.json", "Other.pt2")}
    head = hub.commit(REPO, hub.files(REPO) | foreign)
    hub.requests.clear()
    aotpress.load(toys.stack(), REPO, strict=True)
    fetched = {each.path.partition("/resolve/")[2] for each in hub.requests if "/resolve/" in each.path}
    assert fetched == {f"{head}/{built.folder}/{file}" for file in ("manifest.json", "Block.pt2")}


def test_requests_do_not_grow_with_packages_of_the_same_class_that_do_not_fit(hub, toy_package):
    def files_of(name, fits):
        folder, built = toy_package
        graphs = built.graphs
        if not fits:
            fingerprints = dict.fromkeys(("fingerprint", "unquantized_fingerprint"), digest(name))
            graphs = tuple(each.model_copy(update=fingerprints) for each in graphs)
        built.model_copy(update={"name": name, "graphs": graphs}).write(folder)
        files = {each.name: each.read_bytes() for each in folder.iterdir()}
        files |= {} if fits else {graphs[0].structure_file: json.dumps({"width": name}).encode()}
        return {f"{name}/{built.environment.variant}/{file}": data for file, data in files.items()}

    def requests(others):
        packages = [files_of("toy", True), *(files_of(f"other-{index}", False) for index in range(others))]
        hub.commit(REPO, {path: data for files in packages for path, data in files.items()})
        hub.requests.clear()
        assert len(aotpress.load(toys.stack(), REPO, strict=True).patched) == 3
        return len(hub.requests)

    assert requests(1) >= requests(1000) <= 8
    hub.requests.clear()
    assert "is for another structure" in aotpress.load(toys.stack().double(), REPO).reasons[0]
    assert len(hub.requests) <= 8


def test_a_package_without_markers_is_found(toy_package):
    for file in toy_package[0].glob(f"*{MARKER}"):
        file.unlink()
    assert len(aotpress.load(toys.stack(), toy_package[0].parents[1], strict=True).patched) == 3


def test_a_pinned_revision_stays(hub, toy_package):
    open_store(REPO).publish(*toy_package)
    pinned = hub.head(REPO)
    hub.commit(REPO, {})
    assert "has no packages" in refusal(REPO)
    assert aotpress.load(toys.stack(), REPO, revision=pinned, strict=True).patched


def test_when_the_hub_is_down_the_cached_package_is_used_or_else_eager(hub, toy_package, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    open_store(REPO).publish(*toy_package)
    hub.intercept = lambda _: Reply(503)
    assert "answered 503" in refusal(REPO)

    hub.intercept = None
    aotpress.load(toys.stack(), REPO)
    hub.intercept = lambda _: Reply(503)
    report = aotpress.load(model := toys.stack(), REPO)
    model(*toys.inputs())
    assert report.compiled_calls == 3
    assert "what was downloaded earlier is used" in report.reasons[0]

    hub.intercept = None
    hub.limit_rate(0, seconds=300)
    hub.requests.clear()
    assert aotpress.load(toys.stack(), REPO).patched
    assert len(hub.requests) == 1  # a Space's start is not held up

    hub.intercept = lambda _: Reply(403)
    assert "answered 403" in refusal(REPO)


def test_a_package_is_opened_once_in_a_process(toy_store, monkeypatch):
    opened, original = [], runtime.Binary._open
    monkeypatch.setattr(runtime, "_functions", {})
    monkeypatch.setattr(runtime.Binary, "_open", lambda *args: opened.append(1) or original(*args))
    for model in (toys.stack(), toys.stack(seed=1)):
        aotpress.load(model, toy_store, strict=True)
        model(*toys.inputs())
    assert len(opened) == 1


INFERENCE_SPACE = """
import json, sys, torch, aotpress
torch.cuda.is_available = torch.cuda.is_available if os.path.exists("/dev/nvidiactl") else lambda: False
import toys
model = toys.stack()
report = aotpress.load(model, sys.argv[1], strict=True)

@spaces.GPU
@torch.no_grad()
def infer():
    call = toys.inputs()
    compiled = model(*call)
    aotpress.unload(model)
    return report.compiled_calls, float((compiled - model(*call)).abs().max())

print(json.dumps(infer()))
"""


def test_loading_at_module_level_on_zerogpu_finds_the_real_gpu_later(toy_copy, toy_package):
    rewritten(toy_package, architecture="sm75")  # what the main process claims
    with FakeScheduler() as scheduler:
        variables = scheduler.variables | {"AOTPRESS_ARCHITECTURE": "sm75"}
        space = python("-c", PREAMBLE + INFERENCE_SPACE, toy_copy, **variables)
    assert space.returncode == 0, space.stderr
    calls, maxdiff = json.loads(space.stdout.splitlines()[-1])
    assert calls == 3
    assert maxdiff < 1e-4


def test_a_call_that_changes_shape_after_the_first_step_is_captured_too(tmp_path):
    model = toys.stack()

    def steps():
        return [model(*toys.inputs(batch=batch)) for batch in (2, 2, 1)]  # guidance ends early

    aotpress.publish(model, [steps], name="toy", to=tmp_path)
    torch.manual_seed(0)
    expected = steps()
    report = aotpress.load(model, tmp_path, strict=True)
    torch.manual_seed(0)
    torch.testing.assert_close(steps(), expected)
    assert report.compiled_calls == 9
