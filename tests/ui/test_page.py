"""The page on a local machine, in a real browser."""

import io
import json
import re
from contextlib import suppress

import httpx
import numpy as np
import psutil
import pytest
import torch
from gradio_client import Client
from gradio_client.exceptions import AppError
from PIL import Image
from playwright.sync_api import expect
from torch._inductor.runtime.cache_dir_utils import cache_dir

from aotpress.environment import Environment
from aotpress.format.manifest import Manifest
from aotpress.store import open_store
from fakes import copies
from fork_server import FRESH
from pages import add, build, confirm, switch_on, tab, tick
from processes import app, eventually, python

MARKUP = "<img src=x onerror=document.title='run'> ${document.title='run'} {{x}} **b**"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home):
    (scratch := home / "scratch").mkdir()
    with app(
        home,
        TMPDIR=scratch,
        TORCHINDUCTOR_CACHE_DIR=cache_dir(),
        CUDA_VISIBLE_DEVICES="",
        GRADIO_SERVER_NAME="0.0.0.0",
        **FRESH,
    ) as process:
        yield process


def pixels(page, picture):
    content = page.request.get(picture.evaluate("picture => picture.src")).body()
    return np.asarray(Image.open(io.BytesIO(content)), float)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_it_listens_on_loopback_whatever_the_environment_says(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("endpoint", "data", "answer"),
    [
        ("start", [["lost"], False, False], "lost"),
        ("start_jobs", [["tiny-flux"], ["2.11"], ["h200"], ""], "folder"),
        ("remove_model", [], "added"),
    ],
)
def test_a_plain_request_may_leave_out_the_last_arguments(server, endpoint, data, answer):
    address = f"{server.url}/gradio_api/call/{endpoint}"
    event = httpx.post(address, json={"data": data}).json()["event_id"]
    assert answer in httpx.get(f"{address}/{event}", timeout=60).text  # our refusal; Gradio's has no text


def test_one_click_publishes_even_if_the_tab_closes_and_the_next_one_skips(visit, server, home, shared_store):
    page = visit(server.url)
    expect(page.get_by_label("ddpm-cifar10")).to_be_checked()
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(1)
    build(page, "tiny-flux")
    expect(page.get_by_role("log")).to_contain_text(re.compile(r"capture: [\d.]+ s"))
    expect(page.get_by_role("button", name="Compile & publish")).to_be_hidden()
    expect(page.locator("#progress")).to_contain_text(re.compile(r"left|longer than"))
    expect(page.locator("#progress [aria-current]")).to_have_text("Compile")
    expect(page.locator("#progress .graph").first).to_contain_text("FluxTransformerBlock: ")
    with pytest.raises(AppError, match="going on already"):
        Client(server.url).predict(["tiny-flux"], False, False, api_name="/start")
    expect(page.get_by_role("log")).to_contain_text(re.compile(r", [1-9] s \.\.\."))  # it moves
    page.close()
    (file,) = eventually(lambda: list(home.glob("packages/tiny-flux/*/manifest.json")))
    # So that no other test has to build it. The app still writes to the rest of its store.
    if not torch.cuda.is_available():
        shared_store("tiny-flux", lambda store: open_store(store).publish(file.parent, Manifest.read(file)))

    page = visit(server.url)
    expect(page.locator("#results .published")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("verified: maxdiff")
    expect(check := page.get_by_role("log").get_by_text("against eager").first).to_be_hidden()
    page.get_by_text("Each check").click()
    expect(check).to_be_visible()
    results = page.locator("#results")
    eager, compiled, difference = (
        pixels(page, results.get_by_alt_text(each)) for each in ("Eager", "AOTI", "Diff")
    )
    assert np.abs(eager - compiled).max() <= 1 < eager.std()
    assert np.array_equal(difference > 0, (eager != compiled).any(-1))
    results.get_by_role("button", name="Copy").click()
    pasted = python(
        "-c", page.evaluate("navigator.clipboard.readText()") + "; print(aotpress.report(pipe).patched)"
    )
    assert "transformer.transformer_blocks.0" in pasted.stdout, (
        pasted.stderr
    )  # in another folder than the app's
    expect(results).to_contain_text(re.compile(r"Share of a step\s*\d+%"))
    expect(page.locator(".model", has=page.get_by_label("tiny-flux"))).to_contain_text("published")

    build(page, "tiny-flux")
    expect(page.locator("#results .skipped")).to_be_visible()
    expect(page.get_by_role("log")).not_to_contain_text("compile")
    expect(page.get_by_label("tiny-flux")).to_be_checked()
    expect(page.locator("#plan")).to_contain_text("Nothing will be built")


def test_cancel_ends_the_compiler_and_leaves_nothing(visit, server, home):
    def family():
        return psutil.Process(server.pid).children(recursive=True)

    page = visit(server.url)
    build(page, "tiny-qwen", "tiny-wan")
    expect(page.get_by_role("log")).to_contain_text(re.compile(r"compile Qwen\w+: "))
    started = family()
    page.set_viewport_size({"width": 390, "height": 800})
    tab(page, "Catalogue")
    expect(page.get_by_text("Building tiny-qwen")).to_be_in_viewport()
    page.get_by_role("button", name="Cancel").click()
    tab(page, "Build")
    expect(page.locator("#progress .cancelled")).to_have_count(2)
    assert len(started) > 1
    eventually(lambda: not any(map(is_alive, started)), seconds=5)
    assert not [*home.glob("packages/**/tiny-qwen"), *home.glob("scratch/aotpress-*")]
    expect(page.get_by_role("button", name="Compile & publish")).to_be_enabled()


def test_an_added_config_that_fails_shows_its_cause_as_text_and_outlasts_a_restart(visit, server, home):
    page = visit(server.url)
    add(page, toml="extends = 'tiny-flux'\n[[examples]]\npromt = 'a'", name="wrong")
    expect(page.get_by_role("alert").locator("code")).to_have_text(["promt", "prompt"])
    add(page, toml="extends = 'tiny-flux'", name=MARKUP)
    expect(page.get_by_role("alert")).to_contain_text("needs a name")
    markup = json.dumps(MARKUP)
    add(page, toml=f"extends = 'tiny-flux'\ntargets = [{markup}]", name="wrong")
    expect(page.get_by_role("alert")).to_contain_text(f'{MARKUP}" matches no module')
    add(
        page,
        toml=f"extends = 'tiny-flux'\ndescription = {markup}\n[axes.a]\ndims = ['b[0]']\nrange = [1, 2]",
        name="wrong",
    )
    expect(page.get_by_role("status").filter(has_text="passed the checks")).to_be_visible()

    page.get_by_role("tab", name="Build").click()
    build(page, "wrong")
    expect(page.locator("#results .cause")).to_contain_text("is in no call")
    expect(page.locator("#models")).to_contain_text(MARKUP)
    expect(page.locator("#results pre")).to_be_hidden()
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator("#results pre")).to_contain_text("in capture_calls")
    assert (page.title(), page.locator("img[src=x]").count()) == ("aotpress", 0)

    (elsewhere := home / "restarted").mkdir()
    with app(
        elsewhere, AOTI_DATASET_REPO=home / "packages", AOTPRESS_CONFIGS="wrong, tiny-flux,lost"
    ) as again:
        page = visit(again.url)
        expect(page.locator("#header")).to_contain_text("names lost, which is no config")
        expect(page.get_by_label("wrong")).to_be_checked()
        expect(page.get_by_role("checkbox", checked=True)).to_have_count(1)
        page.get_by_role("tab", name="Catalogue").click()
        with page.expect_download() as download:
            page.locator(".failure").get_by_text("Download it").click()
        assert "is in no call" in download.value.path().read_text()


def test_mistakes_are_refused_at_once_and_configs_are_read_edited_and_removed(visit, server):
    page = visit(server.url)
    for fields, cause in (
        ({"toml": "extends = 'tiny-flux'\nexamples = [{ height = 32 }]", "name": "a"}, "needs a prompt"),
        (
            {"toml": "extends = 'tiny-flux'\ninductor.max_autotun = true", "name": "a"},
            "Did you mean max_autotune",
        ),
        ({"toml": "extends = 'tiny-flux'"}, "names no model of its own to be named after"),
        ({"model": "FLUX.1 dev"}, "is not a model. Write owner/name"),
        ({"toml": "extends = 'tiny-flux'\nsetup = 'a.py:b'", "name": "a"}, "setup runs code"),
    ):
        add(page, **fields)
        expect(page.get_by_role("alert")).to_contain_text(cause)
    add(page, toml="extends = 'tiny-flux'\n\n[random.transformer]\nnum_layer = 1", name="a")
    expect(page.get_by_role("alert")).to_contain_text("takes no num_layer. Did you mean num_layers?")
    expect(page.locator("#gutter .wrong")).to_have_text("4")
    reference = page.get_by_role("link", name="The reference").evaluate("link => link.href")
    assert "per_sample" in page.request.get(reference).text()

    add(page, toml=(first := "extends = 'tiny-flux'  # first"), name="mine")
    expect(page.locator("#toml")).to_have_value("")
    expect(page.locator("[data-field=name]")).to_have_value("")
    (entry := page.locator(".config", has_text="mine")).locator("summary").first.click()
    expect(entry.locator("pre")).to_have_text(first)
    add(page, toml=(second := first.replace("first", "second")), name="mine")
    expect(page.get_by_role("alert")).to_contain_text("mine has been added already")
    expect(entry.locator("pre")).to_have_text(first)
    page.get_by_role("button", name="Replace mine").click()
    expect(entry.locator("pre")).to_have_text(second)  # and it has stayed open

    # What is typed while a Save is on its way is not part of it.
    page.locator("#toml").fill(first)
    page.locator("[data-field=name]").fill("other")
    held = []
    page.route(
        "**/gradio_api/**",
        lambda route: (
            held.append(route) if "# first" in (route.request.post_data or "") else route.continue_()
        ),
    )
    page.get_by_role("button", name="Save").click()
    while not held:
        page.wait_for_timeout(50)
    page.locator("#toml").fill("# typed")
    held[0].continue_()
    expect(page.locator("#verdict .good")).to_contain_text("other")
    page.unroute("**/gradio_api/**")
    for answer in ("dismiss", "accept"):
        expect(page.locator("#toml")).to_have_value("# typed")
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        with page.expect_event("dialog"):
            entry.get_by_role("button", name="Edit").click()
    expect(page.locator("#toml")).to_have_value(second)
    confirm(entry, "Remove", "Yes, remove mine")
    expect(entry).to_have_count(0)
    (shipped := page.locator(".config", has_text="sdxl")).locator("summary").click()
    expect(shipped.locator("pre")).to_contain_text("StableDiffusionXLPipeline")

    client = Client(server.url, verbose=False)
    client.predict(toml=first, name="mine", api_name="/add_model")
    assert "mine" not in [
        each["name"] for each in client.predict("mine", api_name="/remove_model")["configs"]
    ]


def test_the_list_is_grouped_and_filtered_and_what_is_typed_outlasts_a_reload(visit, server):
    page = visit(server.url)
    flux = page.locator(".family", has=page.get_by_label("flux-dev", exact=True))
    expect(flux.locator(".model")).to_have_text(
        [re.compile(each) for each in ("bf16", "FP8", "8-bit attention", "tuned")]
    )
    expect(page.locator("#models section").first).to_contain_text(
        re.compile(r"Can be built here\s+ddpm-cifar10.*not built", re.DOTALL)
    )
    expect(page.get_by_label("tiny-flux")).to_be_hidden()
    page.get_by_label("Filter the configs").fill("FLUX klein")
    expect(page.locator(".family:visible")).to_have_count(1)
    expect(page.get_by_label("ddpm-cifar10")).to_be_hidden()
    expect(page.locator("#plan")).to_contain_text(
        re.compile(r"ddpm-cifar10\s+will be built.*1 build,", re.DOTALL)
    )
    page.get_by_title("Leave out ddpm-cifar10").click()
    expect(page.locator("#plan")).to_contain_text("Tick a config")
    page.get_by_label("Filter the configs").fill("nothing of the kind")
    expect(page.get_by_text("No config has these words")).to_be_visible()
    page.get_by_label("Filter the configs").fill("")

    tick(page, "sdxl", "tiny-wan")
    switch_on(page, "The stock format")
    page.get_by_role("button", name="Compile & publish").click()
    expect(page.get_by_role("alert")).to_contain_text("Publish to models/owner/name")
    tab(page, "Add a model")
    page.locator("#toml").fill("model = 'half/typed")
    with page.expect_event("requestfailed"):
        page.context.set_offline(True)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#checking")).to_contain_text("The server did not answer")
    page.context.set_offline(False)

    page.route("**/run/predict*", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("button", name="Compile & publish")).to_have_count(0)  # nor is the list drawn
    page.unroute("**/run/predict*")
    expect(page.get_by_label("sdxl")).to_be_checked()
    assert page.locator("#models input:checked").evaluate_all("all => all.map(box => box.value)") == [
        "sdxl",
        "tiny-wan",
    ]
    tab(page, "Add a model")
    expect(page.locator("#toml")).to_have_value("model = 'half/typed")


def test_the_catalogue_pages_filters_and_compares_precisions(visit, server, home, built):
    environment = Environment(torch="2.8.0", cuda="12.8", architecture="sm120", hardware="a GPU")
    for name in (*(f"model-{number:02}" for number in range(20)), "model-19-fp8"):
        folder = home / "packages" / name / environment.variant
        changes = {
            "name": name,
            "environment": environment,
            "quantization": {"": "fp8"} if "fp8" in name else {},
        }
        copies.copy(built("tiny-flux")[0], folder, **changes).write(folder)
    client, page = Client(server.url, verbose=False), visit(server.url)
    client.predict(toml="extends = 'tiny-flux'", name="read-again", api_name="/add_model")

    tab(page, "Catalogue")
    page.get_by_label("Filter the packages").fill("SM120 model")
    expect(page.locator(".pages")).to_contain_text("Page 1 of 2, 21 packages")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".package")).to_have_count(5)
    expect(page.locator(".package").first).to_be_in_viewport()
    family = page.locator(".package", has_text="model-19")
    expect(family.locator(".precision")).to_have_text(
        [re.compile(rf"{label}\s+\d\.\d\dx\s+(PSNR|identical)") for label in ("full precision", "FP8")]
    )
    family.locator("summary").first.click()
    expect(family.locator(".side-by-side figcaption")).to_have_text(["Eager", "model-19", "model-19-fp8"])

    client.predict("model-19-fp8", environment.variant, api_name="/delete_package")
    expect(family.locator(".precision")).to_have_count(1)
    expect(family.locator(".snippet")).to_be_visible()
    expect(family.locator(".snippet")).to_contain_text("Call this with your own model")
    exec(family.locator(".snippet pre").inner_text(), {})
    assert not (home / "packages/model-19-fp8" / environment.variant).exists()
