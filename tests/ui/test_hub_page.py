"""The page on a Hub repo, in a real browser, while the Hub fails and the server restarts."""

import re
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from aotpress.config import read_config
from aotpress.environment import detect
from fakes import copies, real_models
from fakes.jobs import until_cancelled
from fakes.loopback import Reply
from pages import build, confirm, is_on_screen_near, switch_on, tab, tick
from processes import app, eventually

REPO = "me/aoti"
PREAMBLE = """
import forked_server
from fakes import copies
from aotpress.ui.store import cache as store_cache
from aotpress.ui.web import page
page.run_in_worker = copies.executor
forked_server.hurry()
store_cache._FRESH_SECONDS = store_cache._PATIENCE_SECONDS = 3
"""


@pytest.fixture
def served(hub, visit, built, tmp_path):
    @contextmanager
    def served():
        variables = {
            "AOTI_DATASET_REPO": REPO,
            "ORIGINAL": built("tiny-flux")[0],
            "BUILT": tmp_path / "built",
        }
        with app(tmp_path, PREAMBLE, **variables) as server:
            yield visit(server.url)

    return served


def answering(hub, pattern, *reply):
    hub.intercept = lambda each: Reply(*reply) if re.search(pattern, f"{each.method} {each.path}") else None


def test_jobs_are_priced_confirmed_followed_found_again_and_cancelled(hub, served):
    hub.work = until_cancelled
    real_models.put_on(hub, read_config("flux-dev"))
    with served() as page:
        plan, progress = page.locator("#plan"), page.locator("#progress")
        tick(page, "flux-dev")
        page.get_by_label("Build on Jobs").check()
        expect(plan).to_contain_text("1 Job(s) cost at most $1.88, if each runs to its timeout, paid by me")
        expect(plan).to_contain_text("h200 141 GB, $5.00 an hour")
        page.get_by_label("2.11.0").uncheck()
        expect(plan).to_contain_text("Choose at least one torch version")
        expect(plan.get_by_text("Start the Jobs")).to_have_count(0)
        for version in ("2.8.0", "2.11.0"):
            page.get_by_label(version).check()
        expect(plan).to_contain_text("2 Job(s) cost at most $3.76")
        switch_on(page, "Rebuild", "max_autotune")
        page.get_by_label("Namespace").fill("me")
        expect(plan).to_contain_text("2 Job(s) cost at most $5.42")
        page.reload()
        expect(plan).to_contain_text("2 Job(s) cost at most $5.42")
        expect(page.get_by_label("Namespace")).to_have_value("me")

        answering(hub, "POST /api/jobs/me$", 402, {"error": "Your credit is used up"})
        confirm(plan, "Start the Jobs", "Yes, spend up to $5.42, paid by me")
        expect(progress.locator(".failed")).to_have_count(2)
        expect(page.locator("#results")).to_contain_text("402: Your credit is used up")
        hub.intercept = None
        confirm(plan, "Start the Jobs", "Yes, spend up to $5.42")
        expect(progress.locator(".running")).to_have_count(2)
        assert all({"--force", "--max-autotune"} <= set(job.spec["command"]) for job in hub.jobs)

        answering(hub, "/api/jobs/", 502)
        expect(progress.locator(".unknown")).to_have_count(2)
        hub.intercept = None
        expect(progress.locator(".running")).to_have_count(2)

    with served() as page:
        expect(page.locator("#progress .running")).to_have_count(2)
        hub.jobs[0].stage = "ERROR"
        expect(page.locator("#results").get_by_role("link", name="Open the Job")).to_be_visible()
        answering(hub, "/cancel", 503)
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("log")).to_contain_text("still runs, and cancelling is tried again")
        expect(page.locator("#progress .cancelling")).to_have_count(1)
        hub.intercept = None
        expect(page.locator("#progress .cancelled")).to_have_count(1)
        assert [job.stage for job in hub.jobs] == ["ERROR", "CANCELED"]

        tab(page, "Runs")
        latest = page.locator(".past").first
        expect(page.locator(".past")).to_have_count(2)
        expect(latest).to_contain_text(re.compile(r"\d\d:\d\d UTC\s+Jobs\s+cancelled\s+about \$0.55"))
        expect(latest.get_by_role("link", name="Open the Job")).to_have_count(2)
        log = page.request.get(latest.get_by_role("link", name="Read the log").evaluate("link => link.href"))
        assert "cancelled http" in log.text()


def test_builds_while_the_hub_is_away_refuses_or_hangs(hub, served, built, tmp_path):
    with served() as page:
        expect(page.locator("#header").get_by_role("link")).to_have_attribute(
            "href", f"{hub.url}/datasets/{REPO}"
        )
        build(page, "ddpm-cifar10")  # which this Hub does not have
        expect(page.locator("#results .failed")).to_be_visible()
        assert hub.repos == {}

        answering(hub, "/commit/", 403, {"error": "Private repository storage limit reached"})
        build(page, "tiny-flux")
        expect(page.locator("#results .cause")).to_contain_text(
            "403: Private repository storage limit reached"
        )
        expect(page.locator("#results .cause")).not_to_contain_text("HF_TOKEN")

    hub.intercept = None
    with served() as page:
        expect(page.locator("#kept")).to_contain_text("tiny-flux is built, and waits for its upload")
        page.get_by_role("button", name="Publish it").click()
        expect(page.locator("#results .published")).to_be_visible()
        assert (tmp_path / "built").read_text() == "tiny-flux\n"

        answering(hub, "", 503)
        expect(page.locator("#header")).to_contain_text(f"{REPO} cannot be read")
        expect(page.locator(".model", has=page.get_by_label("tiny-flux"))).to_contain_text("unknown")
        tab(page, "Catalogue")
        expect(page.locator("#catalogue .package")).to_contain_text("tiny-flux")
        assert "is private" not in page.content()
        hub.intercept = None
        expect(page.locator("#header")).not_to_contain_text("cannot be read")

        copies.publish(hub, REPO, built("tiny-flux")[0], read_config("tiny-qwen").build_key())
        answering(hub, "tiny-qwen/.*/manifest.json", 403)
        build(page, "tiny-qwen")
        expect(page.locator("#results .failed")).to_be_visible()
        hub.intercept = None
        tab(page, "Catalogue")
        page.locator(".failure").get_by_text("Clear", exact=True).click()
        expect(page.get_by_role("button", name="Yes, delete this log")).to_be_visible()
        expect(page.locator(".failure")).to_contain_text(
            re.compile(r"\d\d:\d\d UTC.*answered 403", re.DOTALL)
        )
        build(page, "tiny-qwen")
        expect(page.locator("#results .skipped")).to_be_visible()
        expect(page.locator(".failure")).to_have_count(0)

        is_over = threading.Event()
        hub.intercept = lambda _: is_over.wait(600) and None
        build(page, "tiny-wan")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#progress .cancelled")).to_be_visible(timeout=25_000)  # a request gets 30 s
        expect(page.locator("#header")).to_contain_text("has not answered")
        is_over.set()

        (hold := tmp_path / "built.hold").touch()
        build(page, "tiny-wan")
        expect(page.get_by_role("log")).to_contain_text("compile")

    hold.unlink()
    with served() as page:
        expect(page.locator("#status")).to_contain_text(re.compile(r"Paused. The server has restarted.*UTC"))
        expect(page.get_by_role("button", name="Compile & publish")).to_be_hidden()
        page.get_by_role("button", name="Go on").click()
        expect(page.locator("#results .published")).to_be_visible()

        tab(page, "Catalogue")
        (entry := page.locator(".package", has_text="tiny-wan")).locator("summary").first.click()
        answering(hub, "/commit/", 403)
        entry.get_by_text("Delete", exact=True).click()
        (button := entry.get_by_role("button", name="Yes, delete")).scroll_into_view_if_needed()
        place = button.bounding_box()
        button.click()
        expect(page.locator("#notice .bad")).to_contain_text("403")
        assert is_on_screen_near(page.locator("#notice .bad"), place)
        page.keyboard.press("Escape")

        late = read_config("tiny-flux").build_key().model_copy(update={"name": "late"})
        copies.publish(hub, REPO, built("tiny-flux")[0], late)
        is_sent = threading.Event()
        hub.intercept = lambda request: is_sent.wait(600) and None if "/late/" in request.path else None
        confirm(entry, "Delete", "Yes, delete tiny-wan")
        expect(entry).to_have_count(0)
        expect(summary := page.locator('[data-key^="late/"] .precision')).to_contain_text("being read")
        is_sent.set()
        expect(summary).to_contain_text(re.compile(r"\d\.\d\dx"), timeout=30_000)  # before the next listing
        assert not any(path.startswith("tiny-wan/") for path in hub.files(REPO))
        assert b"tiny-wan" not in hub.files(REPO)["README.md"]
        tab(page, "Build")
        expect(page.locator("#results h3")).to_have_text("tiny-wan deleted")
        expect(page.locator("#results :is(img, .snippet)")).to_have_count(0)
        tab(page, "Runs")
        expect(page.locator(".past").first).to_contain_text(f"42 {'GPU' if detect().cuda else 'CPU'} seconds")


def test_a_kill_keeps_the_log_and_the_results_and_a_hub_that_is_away_hides_no_pause(hub, served, tmp_path):
    def hold_after_the_first(request):
        if "/commit/" in request.path and b"Publish tiny-flux" in request.body[:200]:
            hold.touch()

    def recorded(words):
        return any(words in each for path, each in hub.files(REPO).items() if path.startswith("_runs/"))

    hold, hub.intercept = tmp_path / "built.hold", hold_after_the_first
    with served() as page:
        build(page, "tiny-flux", "tiny-wan")
        expect(page.get_by_role("log")).to_contain_text("[tiny-wan] compile")
        eventually(lambda: recorded(b'"status": "published"'))
    hold.unlink()

    answering(hub, "", 503)
    with served() as page:
        expect(page.locator("#status")).to_contain_text("Paused. The server has restarted")
        expect(page.get_by_role("log")).to_contain_text("[tiny-flux] published")
        page.get_by_role("button", name="Go on").click()
        expect(page.locator("#status")).to_contain_text(re.compile("Paused.*answered 503"))

        answering(hub, "manifest.json", 429)
        tab(page, "Catalogue")
        expect(page.locator(".precision")).to_contain_text("cannot be read")
        expect(page.locator("#catalogue .confirm")).to_have_count(0)

        hub.intercept = None
        tab(page, "Build")
        expect(page.locator("#results .snippet")).to_contain_text("name='tiny-flux'")
        expect(page.locator("#results").get_by_alt_text("AOTI")).to_be_visible()
        page.get_by_role("button", name="Go on").click()
        expect(page.locator("#results .published")).to_have_count(2)
