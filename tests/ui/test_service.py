"""What the page's server keeps and says, where no browser is needed to see it."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from aotpress import jobs
from aotpress.building.workers.parent import remove_orphaned_scratch
from aotpress.config import read_config
from aotpress.environment import scratch_prefix
from aotpress.ui.auth.access import Caller
from aotpress.ui.runs.jobs_plan import JobsPlan
from aotpress.ui.runs.record import Options
from aotpress.ui.web.actions import carry_out
from aotpress.ui.web.draft import line_of
from fakes.loopback import Reply
from forked_server import MAINTAINER, statuses
from processes import eventually


def test_a_run_names_its_starter_and_who_went_on_with_it(hub, start):
    with start() as server:
        server.once("idle")
        hub.intercept = lambda _: Reply(503)
        server.ask("start", Options(names=("first",)))
        assert "answered 503" in server.once("paused")["paused_because"]
        hub.intercept = None
        server.ask("resume", caller=Caller("bo", is_maintainer=True))
        assert statuses(server.once("done")) == {"first": "published"}
        assert "by ada, continued by bo" in server.ask("page")


def test_the_log_of_a_build_that_is_killed_is_kept(start, tmp_path):
    (tmp_path / "built.hold").touch()
    with start("kept") as server:
        server.ask("start", Options(names=("first",)))
        eventually(
            lambda: any("a line before" in each.read_text() for each in tmp_path.glob("**/_runs/*.json"))
        )
    with start("kept") as server:
        assert "[first] a line before the compile" in server.once("paused")["log"]


def test_a_kept_build_of_an_added_config_is_shown_while_the_hub_is_away(hub, start):
    with start("kept") as server:
        server.once("idle")
        hub.intercept = lambda request: Reply(503) if "/commit/" in request.path else None
        server.ask("start", Options(names=("first",)))
        server.once("done")
    hub.intercept = lambda _: Reply(503)
    with start("kept") as server:
        eventually(lambda: server.ask("state")["unreadable"])
        assert "first is built, and waits for its upload" in server.ask("page")


def test_an_exception_that_nobody_foresaw_becomes_a_notice():
    notice = carry_out(lambda _: {}["lost"], MAINTAINER, {})
    assert (notice.kind, "KeyError: 'lost'" in notice.text) == ("bad", True)


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("The text is not valid TOML: Invalid value (at line 2, column 8).", 2),
        ("a.toml in `axes.b.range`: write it as [low, high].", 5),
        ("a.toml in `axes.a`: unknown key `rang`. Did you mean `range`?", 3),
        ("There is no key in this.", None),
    ],
)
def test_a_mistake_is_found_at_its_key(message, line):
    assert line_of(message, "[axes.a]  # not b\nrange = 1\nrang = 2\n[axes.b]\nrange = 3") == line


def test_a_plan_says_which_flavor_drops_out_and_sums_the_cents_that_it_shows():
    options = Options(torches=("2.10.0", "2.11.0"), flavors=("l40sx1", "l4x1"))
    for cents in range(1, 200):
        prices = {"l40sx1": cents * 0.6 / jobs.plan([config := read_config("tiny-flux")])[0].minutes}
        plan = JobsPlan.of([config], options, None, prices)
        assert (round(100 * plan.dollars), plan.unused_flavors) == (2 * cents, {"l4x1": "l40sx1"})


def test_only_the_temporary_folders_of_ended_processes_are_removed():
    (ended := subprocess.Popen(["true"])).wait()
    with tempfile.TemporaryDirectory(prefix=scratch_prefix(os.getpid())) as ours:
        orphan = tempfile.mkdtemp(prefix=scratch_prefix(ended.pid))
        remove_orphaned_scratch()
        assert (Path(ours).exists(), Path(orphan).exists()) == (True, False)
