"""The app as a Space: in the Hub's frame, with sign-in, ZeroGPU's accounts and the real `spaces` worker."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from fakes.frame import FakeFrame
from fakes.hub import WRITER, account
from fakes.loopback import Reply
from fakes.sign_in import FakeSignIn
from fakes.zerogpu import PREAMBLE, FakeScheduler
from pages import switch_on
from processes import app, eventually

CONFIGS = {"first": "norm_out", "second": "time_text_embed", "third": "x_embedder"}
UNQUEUED = """
from aotpress.ui.web import page
page._WITH_TOKEN = page._QUIET
"""
COPYING = """
from fakes import copies
from aotpress.building import run_build
run_build.run_build = copies.executor
"""
HIDDEN_TAB = "() => Object.defineProperty(document, 'visibilityState', {value: 'hidden', configurable: true})"


@pytest.fixture
def space(hub, browser, toolkit, tmp_path):
    toml = "extends = 'tiny-flux'\naxes={{}}\nlora=false\ntargets = ['transformer.{}']\ngpu.seconds = 300"
    hub.commit(
        "team/aoti", {f"_added/{name}.toml": toml.format(each).encode() for name, each in CONFIGS.items()}
    )
    variables = {
        "SPACE_ID": "team/press",
        "AOTI_DATASET_REPO": "team/aoti",
        "AOTPRESS_CONFIGS": ",".join(CONFIGS),
    }

    @contextmanager
    def space(preamble="", **more):
        with (
            FakeScheduler() as scheduler,
            FakeSignIn() as provider,
            app(
                tmp_path,
                PREAMBLE + preamble,
                **variables | more | toolkit | scheduler.variables | provider.variables,
            ) as server,
            FakeFrame(browser, "team/press", server.url) as frame,
        ):

            def signed_in(user="pro"):
                provider.account = account("ada", "admin", is_pro=user == "pro")
                tab, page = frame.visit(lambda: scheduler.token(user))
                page.get_by_role("link", name="Sign in with Hugging Face").click()
                expect(page.get_by_role("link", name="Sign out ada")).to_be_visible()
                return tab, page

            yield SimpleNamespace(scheduler=scheduler, frame=frame, signed_in=signed_in)

    return space


def test_one_click_publishes_three_configs_on_the_visitors_quota(hub, space, toy_store, tmp_path):
    def published():
        tab.wait_for_timeout(200)  # Playwright answers the frame only while it is called
        return {path.partition("/")[0] for path in hub.files("team/aoti") if path.endswith("manifest.json")}

    with space(COPYING, ORIGINAL=toy_store, BUILT=tmp_path / "built") as running:
        scheduler, (tab, page) = running.scheduler, running.signed_in()
        # No token outlives the start of a build.
        scheduler.intercept = lambda request: scheduler.expire_tokens() if request.path == "/allow" else None
        page.get_by_role("button", name="Compile & publish").click()
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        page.locator("body").evaluate(HIDDEN_TAB)  # which stops the page's polling
        eventually(lambda: published() == CONFIGS.keys(), seconds=600)
        page.locator("body").evaluate("() => delete document.visibilityState")
        expect(page.locator("#results .published")).to_have_count(3)

    calls = scheduler.calls
    assert {each.user for each in calls} == {"pro"}
    assert len({each.token for each in calls if each.answer == "approved"}) == 3
    assert not any(each.token.encode() in data for each in calls for data in hub.files("team/aoti").values())


def test_an_unqueued_click_brings_no_token_and_is_told_so_before_any_gpu_call(space):
    with space(UNQUEUED) as running:
        _, page = running.signed_in()
        page.get_by_role("button", name="Compile & publish").click()
        expect(page.locator("#results .cause")).to_have_count(3)
        expect(page.locator("#results .cause").first).to_contain_text("without a ZeroGPU token gets 120 s")
    assert running.scheduler.calls == []


def test_blocked_cookies_the_bare_address_a_free_account_and_the_self_test(hub, space):
    with space() as running:
        tab, page = running.frame.visit(lambda: None, third_party_cookies=False)
        page.get_by_role("link", name="Sign in with Hugging Face").click()
        expect(page.locator("body")).to_contain_text("Allow third-party cookies")
        with tab.expect_request("https://huggingface.co/spaces/team/press?__theme=dark"):
            tab.evaluate("address => { location = address }", f"{running.frame.bare_address}/?__theme=dark")

        tab, page = running.signed_in("free")
        switch_on(page, "max_autotune")
        page.get_by_role("button", name="Compile & publish").click()
        expect(page.locator("#results .cause")).to_have_count(3)
        expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
        expect(page.locator("#results .cause").last).to_contain_text("a free account gets 240 s at most")
        assert running.scheduler.calls == []

        page.get_by_role("button", name="Self-test").click()
        expect(page.locator("#results .snippet")).to_contain_text("self-test on ZeroGPU", timeout=300_000)
        report = page.locator("#results .snippet pre").inner_text()
        tab.set_viewport_size({"width": 390, "height": 800})
        assert page.locator("#results .snippet pre").evaluate("box => box.scrollWidth <= box.clientWidth")
        expect(page.get_by_role("log")).to_contain_text("compile and load  ")
        (call,) = running.scheduler.calls

        running.scheduler.intercept = lambda _: Reply(500)
        page.get_by_role("button", name="Self-test").click()
        expect(page.locator("#results .snippet")).to_contain_text(
            "It was refused. ZeroGPU's scheduler failed"
        )
        tab.set_viewport_size({"width": 1280, "height": 800})
        page.get_by_role("tab", name="Runs").click()
        expect(page.locator(".past").nth(1)).to_contain_text("compile and load")
        expect(page.locator(".past").nth(2).locator(".chip").first).to_have_text("failed")

    assert (call.user, call.answer) == ("free", "approved")
    for topic in ("compiler", "CUDA headers", "ZeroGPU token", "destination", "compile and load", "commit"):
        assert f"ok       {topic} " in report
    assert WRITER not in report
    assert call.token not in report
    assert b"compile and load" in hub.files("team/aoti")["_self_test/report.txt"]
