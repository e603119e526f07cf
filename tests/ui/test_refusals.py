"""The page and Jobs act only on what the Hub has confirmed."""

import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pytest

from aotpress import jobs
from aotpress.config import read_config
from aotpress.errors import ConfigError, RefusedError
from aotpress.store import open_store
from aotpress.ui.runs.record import FINAL_STATUSES
from fakes import copies
from fakes.hub import WRITER, account
from fakes.jobs import HARDWARE, until_cancelled
from fakes.loopback import Reply
from forked_server import MATRIX, REPO, VISITOR, agrees, statuses
from processes import eventually

ONE = MATRIX.model_copy(update={"names": ("first",), "flavors": ("h200",)})
SUBMISSION = ("POST", "/api/jobs/team")


def refusal(status):
    return Reply(status, {"error": "No"}, {"X-Error-Code": "RepoNotFound"} if status in (401, 404) else {})


def refusing(status, sign):
    return lambda request: refusal(status) if sign in request.path else None


def shows_private_things(server):
    return "first" in server.ask("page", caller=VISITOR)


def start_one(hub, server):
    hub.work = until_cancelled
    server.ask("start_jobs", ONE)
    eventually(lambda: hub.jobs and agrees(hub, server), seconds=120)


def kind_of(request):
    """The same for the requests of two runs that do the same."""
    labels = sorted(each.partition("=")[0] for each in request.query.get("label", ()))
    return (
        request.method,
        re.sub(r"[0-9a-f]{40,}|(?<=team/)\d+", "*", request.path),
        *labels,
        *request.query.get("expand", ()),
    )


def test_each_request_of_the_store_and_of_jobs_is_refused_in_turn(hub, start, toy_store):
    """Of three packages, one is published, one is being built by another process, and one needs a Job."""
    three = ONE.model_copy(update={"flavors": ("h200", "l4x1", "rtx-pro-6000")})
    hub.private.add(REPO)
    hub.work = lambda job: copies.publish_for(job, hub, REPO, toy_store)

    def run(fault=None, status=None):
        def intercept(request):
            """With the client's retries, where it makes any."""
            seen[kind := kind_of(request)] += 1
            if fault and kind == fault[0] and 0 <= seen[kind] - fault[1] < (4 if status > 404 else 1):
                return refusal(status)

        hub.intercept, seen, before = None, Counter(), len(hub.jobs)
        hub.commit(REPO, files)
        eventually(lambda: server.ask("state") and "first" in server.ask("config_texts"))
        foreign.stage, hub.intercept = "RUNNING", intercept
        with suppress(RefusedError):  # the page may have begun to follow the other process's Job
            server.ask("start_jobs", three)
        while (state := server.ask("state"))["state"] != "done":
            assert "first" not in str(server.ask("state", caller=VISITOR))
            open_ = {name: each for name, each in statuses(state).items() if each not in FINAL_STATUSES}
            foreign.stage = "ERROR" if open_ == {foreign.package: "running"} else foreign.stage
            time.sleep(0.02)
        assert not shows_private_things(server)
        submitted, found = [job.package for job in hub.jobs[before:]], statuses(server.ask("state"))
        assert [(each, found[each]) for each in submitted] in ([], [(wanted, "published")]), (fault, status)
        return seen, submitted

    with start() as server:
        server.ask("start_jobs", ONE)
        server.once("done")
        files = {path: each for path, each in hub.files(REPO).items() if not path.startswith("_runs/")}
        server.ask("start_jobs", ONE.model_copy(update={"flavors": ("l4x1",), "namespace": None}))
        server.once("done")
        foreign, wanted = hub.jobs[1], "first/torch2.11.0-cu130-sm120"
        seen, submitted = run()
        assert (submitted, SUBMISSION in seen) == ([wanted], True)
        turns = [
            (kind, 1 + turn)
            for kind in seen
            if not re.search("_runs|second", kind[1])
            for turn in range(min(seen[kind], 2))
        ]
        for fault, status in product(turns, (401, 403, 404, 429, 503)):
            run(fault, status)


@pytest.mark.parametrize("change", ["made private", "lost by the token", "not answering"])
def test_a_visitor_sees_details_only_while_the_hub_says_that_the_repo_is_public(hub, start, change):
    with start() as server:
        server.ask("start", ONE.model_copy(update={"torches": (), "flavors": ()}))
        server.once("done")
        eventually(lambda: shows_private_things(server))
        if change == "made private":
            hub.private.add(REPO)
        else:
            hub.intercept = refusing(404 if change == "lost by the token" else 503, REPO)
        time.sleep(0.5)  # while no tab is open, the last answer runs out
        assert not shows_private_things(server)
        assert not server.ask("may_read", caller=VISITOR)
        hub.intercept = hub.private.clear()
        eventually(lambda: shows_private_things(server))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_jobs_that_cannot_be_listed_after_a_restart_are_unknown_and_a_cancel_is_remembered(
    hub, start, status
):
    with start() as server:
        start_one(hub, server)
    hub.intercept = refusing(status, "/api/jobs/")
    with start() as server:
        eventually(lambda: "nothing is submitted for now" in str(server.ask("state")["log"]))
        with pytest.raises(RefusedError, match="No run is paused"):
            server.ask("resume")
        server.ask("cancel")
        eventually(lambda: any(b'"cancelling"' in each for each in hub.files(REPO).values()))
        state = server.ask("state")
        assert (state["state"], list(statuses(state).values())) == ("cancelling", ["unknown"])
    hub.intercept = None
    with start() as server:
        server.once("cancelled")
    assert [job.stage for job in hub.jobs] == ["CANCELED"]


def test_a_job_is_followed_on_after_a_404_and_given_up_once_no_list_has_it(hub, start):
    with start() as server:
        start_one(hub, server)
        hub.intercept = refusing(404, "/api/jobs/team/0")
        eventually(lambda: sum(each.path == "/api/jobs/team" for each in hub.requests) > 20)
        assert list(statuses(server.ask("state")).values()) == ["unknown"]
        hub.intercept = None
        eventually(lambda: agrees(hub, server))
        hub.jobs[0].stage = "DELETED"
        assert "has no Job" in server.once("done")["run"][0]["error"]


@pytest.mark.parametrize("change", ["config", "price", "nothing"])
def test_going_on_after_a_restart_submits_only_the_plan_that_was_confirmed(hub, start, monkeypatch, change):
    hub.work, has_asked = lambda job: ("ERROR", ""), threading.Event()
    hub.intercept = lambda request: (
        (has_asked.set() or Reply(503)) if request.path.startswith("/api/jobs/team") else None
    )
    with start() as server:
        server.ask("start_jobs", ONE)
        eventually(lambda: has_asked.is_set() and any(path.startswith("_runs/") for path in hub.files(REPO)))
    hub.intercept = None
    if change == "config":
        hub.commit(
            REPO, hub.files(REPO) | {"_added/first.toml": b"extends = 'tiny-flux'\ngpu.seconds = 2000"}
        )
    elif change == "price":
        monkeypatch.setitem(HARDWARE, "h200", ("sm90", 200_000))
    with start() as server:
        if server.once("paused", "done")["state"] == "paused":
            server.ask("resume")
        (item,) = server.once("done")["run"]
    assert (len(hub.jobs), "No Job was submitted" in item["error"]) == (
        (1, False) if change == "nothing" else (0, True)
    )


def test_of_two_jobs_that_are_submitted_in_the_same_moment_the_later_is_cancelled(hub, monkeypatch):
    def follow(_):
        (job,) = jobs.plan([read_config("tiny-flux")], flavors=["h200"])
        batch = jobs.Batch({job.label: job}, open_store(REPO), print, limits={job.label: 9}, namespace="team")
        batch.may_submit.set()
        return next(batch.outcomes()).location

    monkeypatch.setattr(jobs.follower, "POLL_SECONDS", 0.05)
    hub.work, both = until_cancelled, threading.Barrier(2)
    hub.intercept = lambda request: (request.method, request.path) == SUBMISSION and both.wait(120) is None
    hub.commit(REPO, {})
    with ThreadPoolExecutor() as pool:
        locations = pool.map(follow, range(2))
        try:
            eventually(lambda: [job.stage for job in hub.jobs] == ["RUNNING", "CANCELED"], seconds=120)
        finally:
            for job in hub.jobs:
                job.stage = "ERROR"
        assert [each.rpartition("/")[2] for each in locations] == ["0", "0"]


@pytest.mark.parametrize(
    ("organisations", "is_submitted"), [(["team"], True), (["team", "owner"], False), ([], False)]
)
def test_a_refused_list_counts_as_empty_only_where_the_token_has_no_part(
    hub, call, organisations, is_submitted
):
    """The Hub refuses the list of the store's owner. In the last case it also refuses that of `team`."""
    hub.accounts[WRITER], hub.work = account("me", "write", organisations), lambda job: ("ERROR", "")
    hub.namespaces = {"me", *organisations[:1]}
    hub.commit("owner/aoti", {})
    (row,) = json.loads(call("jobs", "tiny-flux", "--namespace", "team", "--to", "owner/aoti", "--json")[1])
    assert (bool(hub.jobs), "Nothing was submitted" not in row["error"]) == (is_submitted,) * 2


def test_a_name_that_another_server_has_just_taken_is_not_overwritten(hub, start):
    def take_it(request):
        if "/commit/" in request.path and "_added/third.toml" not in hub.files(REPO):
            hub.commit(REPO, hub.files(REPO) | {"_added/third.toml": b"extends = 'tiny-flux' # theirs"})

    with start() as server:
        server.once("idle")
        hub.intercept = take_it
        with pytest.raises(ConfigError, match="third has been added already"):
            server.ask("add", "", "", "extends = 'tiny-flux'", "third", False)
    assert hub.files(REPO)["_added/third.toml"].endswith(b"# theirs")


def test_a_config_that_no_longer_parses_can_be_read_mended_and_removed(hub, start):
    broken = {f"_added/{name}.toml": b"extends = 'gone'" for name in ("mended", "removed")}
    hub.commit(REPO, hub.files(REPO) | broken)
    with start() as server:
        assert server.ask("config_texts")["mended"] == "extends = 'gone'"
        assert 'data-action="edit" data-name="mended"' in server.ask("page")
        with pytest.raises(ConfigError, match="mended has been added already"):
            server.ask("add", "", "", "extends = 'tiny-flux'", "mended", False)
        server.ask("add", "", "", "extends = 'tiny-flux'", "mended", True)
        server.ask("remove", "removed")
        assert {"mended", "removed"} & {each["name"] for each in server.ask("state")["configs"]} == {"mended"}
