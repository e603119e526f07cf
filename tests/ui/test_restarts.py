"""The server is killed at each stage of a run, and each request about Jobs fails in turn."""

import threading
from collections import Counter
from contextlib import suppress
from itertools import count, takewhile

import pytest

from aotpress.ui.runs.record import Options
from fakes import copies
from fakes.jobs import until_cancelled
from fakes.loopback import Reply
from forked_server import MATRIX, REPO, SEEN_AS, agrees, statuses
from processes import eventually


def killed(hub, server, stage, act):
    """At the first request of that stage: before the Hub has acted on it, or before its reply arrives."""
    (moment, sign), has_died = stage, threading.Event()

    def intercept(request):
        if sign in f"{request.method} {request.path} {request.body.decode(errors='replace')[:200]}":
            hub.intercept = None
            hub.answer(request) if moment == "after" else None
            server.kill()
            has_died.set()
            return Reply(500)

    server.once("idle", "running")
    hub.intercept = intercept
    with suppress(EOFError, ConnectionError):
        act()
    assert has_died.wait(120)


def to_its_end(server):
    if (state := server.once("paused", "done", "cancelled"))["state"] == "paused":
        server.ask("resume")
    return server.once("done", "cancelled") if state["state"] == "paused" else state


@pytest.mark.parametrize(
    "stage",
    [
        ("before", "auth-check"),
        ("before", "PUT /blobs"),
        ("before", "Publish first"),
        ("after", "Publish first"),
        ("before", "Publish second"),
        ("after", "Publish second"),
    ],
    ids=" ".join,
)
def test_a_run_of_builds_goes_on_after_a_kill_and_builds_nothing_twice(hub, start, tmp_path, stage):
    with start("kept") as server:
        killed(
            hub, server, stage, lambda: server.ask("start", Options(names=("first", "second"), force=True))
        )
    with start("kept") as server:
        assert "has restarted" in server.once("paused")["paused_because"]
        assert set(statuses(to_its_end(server)).values()) <= {"published", "skipped"}
    assert (tmp_path / "built").read_text().split() == ["first", "second"]
    assert sum(path.endswith("/manifest.json") for path in hub.files(REPO)) == 2


def test_a_space_that_restarts_during_a_compile_finds_the_run_in_the_store(hub, start, tmp_path):
    (hold := tmp_path / "built.hold").touch()
    with start() as server:
        server.ask("start", Options(names=("first", "second")))
        eventually(lambda: any(path.startswith("_runs/") for path in hub.files(REPO)))
    hold.unlink()
    with start() as server:
        assert statuses(server.once("paused")) == {"first": "waiting", "second": "waiting"}
        assert statuses(to_its_end(server)) == {"first": "published", "second": "published"}


@pytest.mark.parametrize(
    "stage",
    [
        ("after", "Update _runs"),
        ("before", "POST /api/jobs/team "),
        ("after", "POST /api/jobs/team "),
        ("before", "GET /api/jobs/team/1 "),
        ("after", "/1/logs"),
    ],
    ids=" ".join,
)
def test_jobs_are_found_again_after_a_kill_and_none_is_submitted_twice(hub, start, toy_store, stage):
    may_end = threading.Event()
    hub.work = lambda job: may_end.wait() and copies.publish_for(job, hub, REPO, toy_store)
    if "logs" in stage[1]:
        may_end.set()  # they end while no server looks
    with start() as server:
        killed(hub, server, stage, lambda: server.ask("start_jobs", MATRIX))
    with start() as server:
        eventually(lambda: server.ask("state")["run"] and agrees(hub, server), seconds=120)
        if len(hub.jobs) < 2:
            eventually(lambda: server.ask("state")["paused_because"], seconds=120)
            server.ask("resume")
        may_end.set()
        assert list(statuses(server.once("done")).values()) == ["published"] * 2
    assert list(Counter(job.package for job in hub.jobs).values()) == [1, 1]


def test_cancelling_goes_on_after_a_kill(hub, start):
    hub.work = until_cancelled
    with start() as server:
        server.ask("start_jobs", MATRIX)
        eventually(lambda: len(hub.jobs) == 2 and agrees(hub, server), seconds=120)
        hub.intercept = lambda request: Reply(503) if request.path.endswith("/cancel") else None
        server.ask("cancel")
        eventually(lambda: any(b'"cancelling"' in each for each in hub.files(REPO).values()), seconds=120)
    hub.intercept = None
    with start() as server:
        assert list(statuses(server.once("cancelled")).values()) == ["cancelled"] * 2
    assert [job.stage for job in hub.jobs] == ["CANCELED"] * 2


def test_cancel_during_a_slow_submission_stops_the_job_that_comes_of_it(hub, start):
    hub.work, has_arrived, may_pass = until_cancelled, threading.Event(), threading.Event()

    def slowly(request):
        if (request.method, request.path) == ("POST", "/api/jobs/team"):
            has_arrived.set()
            may_pass.wait()

    hub.intercept = slowly
    with start() as server:
        server.ask("start_jobs", MATRIX.model_copy(update={"flavors": ("h200",)}))
        assert has_arrived.wait(120)
        server.ask("cancel")
        assert not may_pass.wait(1)
        assert server.ask("state")["state"] == "cancelling"
        may_pass.set()
        server.once("cancelled")
    assert [job.stage for job in hub.jobs] == ["CANCELED"]


def test_each_request_about_jobs_fails_in_turn(hub, start, toy_store):
    one = MATRIX.model_copy(update={"flavors": ("h200",), "force": True})
    hub.work, failed = lambda job: copies.publish_for(job, hub, REPO, toy_store), []

    def failing(turn, is_carried_out):
        numbers = count()

        def intercept(request):
            """Four times in a row, which is more than one call tries."""
            if request.path.startswith("/api/jobs/") and turn <= next(numbers) < turn + 4:
                failed.append((turn, request.method, request.path.rpartition("/")[2]))
                hub.answer(request) if is_carried_out else None
                return Reply(502)

        return intercept

    def run(turn, is_carried_out):
        before, hub.intercept = len(hub.jobs), failing(turn, is_carried_out)
        server.ask("start_jobs", one)
        (item,) = server.once("done")["run"]
        submitted = hub.jobs[before:]
        assert [SEEN_AS[job.stage] for job in submitted] in ([item["status"]], []), failed
        assert submitted or "the Hub lists no such Job" in item["error"]
        return {method for each, method, _ in failed if each == turn}

    with start() as server:
        server.once("idle")
        for turn in takewhile(lambda _: not any(end == "logs" for *_, end in failed), range(100)):
            if "POST" in run(turn, is_carried_out=False):
                run(turn, is_carried_out=True)
        run(turn + 1, is_carried_out=False)
    assert {(method, end) for _, method, end in failed} >= {
        ("POST", "team"),
        ("GET", "team"),
        ("GET", "logs"),
    }


def test_the_page_and_the_command_line_find_jobs_by_their_labels_alone(hub, start, call, toy_store):
    hub.work = until_cancelled
    with start() as server:
        server.ask("start_jobs", MATRIX.model_copy(update={"namespace": None}))
        eventually(lambda: len(hub.jobs) == 2)
    hub.commit(REPO, {path: each for path, each in hub.files(REPO).items() if not path.startswith("_runs/")})
    with start() as server:
        eventually(lambda: agrees(hub, server), seconds=120)

    for arguments in (["--follow"], ["tiny-flux", "--flavor", "h200,l4x1", "--force"]):
        for job in hub.jobs:
            job.stage = "RUNNING"

        def end_them(request):
            if request.path.endswith("/logs"):
                for job in hub.jobs:
                    job.stage, _ = copies.publish_for(job, hub, REPO, toy_store)

        hub.intercept = end_them
        code, out, err = call("jobs", *arguments, "--to", REPO)
        assert (code, out.count("published"), err.count("so no other is submitted")) == (0, 2, 2)
    assert len(hub.jobs) == 2


def test_an_added_config_has_the_precisions_and_one_that_has_their_name_comes_first(hub, start):
    own = b"extends = 'tiny-flux'\nlisted_precisions = ['fp8', 'fast']"
    hub.commit(REPO, {"_added/own.toml": own, "_added/own-fast.toml": b"extends = 'tiny-flux'"})
    with start() as server:
        labels = {name: each.plan.label for name, each in server.ask("configs").items()}
    assert labels == {"own": "", "own-fp8": "FP8", "own-fast": "", "tiny-flux": ""}
