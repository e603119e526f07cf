"""The Hub's Jobs API. A test sets `work`, which gets each Job and returns its last stage and its log."""

import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from fakes.loopback import Reply, Server, route
from processes import environment

_JOB = r"/api/jobs/(?P<owner>[^/]+)/(?P<number>\d+)"
_LABEL = re.compile(r"[A-Za-z0-9_-]{0,100}")
RUNNING_SECONDS = 360

HARDWARE = {
    "cpu-upgrade": ("avx2", 500),
    "l4x1": ("sm89", 13_333),
    "l40sx1": ("sm89", 30_000),
    "h200": ("sm90", 83_333),
    "rtx-pro-6000": ("sm120", 45_833),
}
"""By flavor: NVIDIA's compute capability for that card, and the Hub's price in microdollars a minute."""
_CUDA_OF_TORCH = {"2.8.0": "12.8", "2.11.0": "13.0"}
"""Of the wheels that an install without a special index gets."""


def container(spec):
    """What a process in this Job would find: it follows from the submitted command and flavor alone."""
    torch = re.search(r"--with=torch==(\S+)", " ".join(spec["command"]))[1]
    architecture = HARDWARE[spec["flavor"]][0]
    cuda = _CUDA_OF_TORCH[torch] if architecture.startswith("sm") else None
    return {"torch": torch, "cuda": cuda, "architecture": architecture, "hardware": spec["flavor"]}


def really(job, folder):
    """As submitted, except that uv takes the Python that it has libraries for already."""
    ours = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "UV_PYTHON": Path(sys.executable).resolve(),
        "PYTHONPATH": "",
    }
    variables = environment(**job.spec["environment"] | job.spec["secrets"] | ours, CUDA_VISIBLE_DEVICES="")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(job.spec["command"], env=variables, cwd=folder, **output)
    return "ERROR" if done.returncode else "COMPLETED", done.stdout


def until_cancelled(job):
    job.cancelled.wait(600)
    return "ERROR", ""


@dataclass
class Job:
    owner: str
    spec: dict
    stage: str = "RUNNING"
    log: str = ""
    created: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z")
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def package(self):
        """The config that its command builds, and the variant that it would find."""
        found = container(self.spec)
        backend = f"cu{found['cuda'].replace('.', '')}" if found["cuda"] else "cpu"
        name = Path(self.spec["command"][self.spec["command"].index("build") + 1]).stem
        return f"{name}/torch{found['torch']}-{backend}-{found['architecture']}"


class FakeJobs(Server):
    def __init__(self):
        super().__init__()
        self.jobs = []
        self.work = None
        self.most_at_once = 0
        self.namespaces = {"me", "team"}
        """Those in which the token may use Jobs."""

    def __exit__(self, *details):
        for job in self.jobs:
            job.stage = "DELETED" if job.stage == "RUNNING" else job.stage  # which ends its log
        super().__exit__(*details)

    @route("GET", "/api/jobs/hardware")
    def hardware(self, request):
        offers = [
            {"name": name, "prettyName": name, "cpu": "8 vCPU", "ram": "32 GB", "ephemeralStorage": "50 GB"}
            | {"unitCostMicroUSD": price, "unitCostUSD": price / 1e6, "unitLabel": "minute"}
            for name, (_, price) in HARDWARE.items()
        ]
        return Reply(body=offers)

    @route("POST", r"/api/jobs/(?P<owner>[^/]+)")
    def submit(self, request, owner):
        def carry_out():
            stage, job.log = self.work(job)
            job.stage = "CANCELED" if job.cancelled.is_set() else stage

        if owner not in self.namespaces:
            return Reply(403, {"error": "You do not have the rights to start Jobs in this namespace"})
        if request.json()["flavor"] not in HARDWARE:
            return Reply(400, {"error": "Invalid flavor"})
        if not all(map(_LABEL.fullmatch, chain(*request.json().get("labels", {}).items()))):
            return Reply(400, {"error": "Invalid label"})
        self.jobs.append(job := Job(owner, request.json()))
        self.most_at_once = max(self.most_at_once, sum(each.stage == "RUNNING" for each in self.jobs))
        threading.Thread(target=carry_out, daemon=True).start()
        return self.inspect(request, owner, len(self.jobs) - 1)

    @route("GET", r"/api/jobs/(?P<owner>[^/]+)")
    def listing(self, request, owner):
        def fits(job):
            if job.stage == "DELETED":
                return False
            labels = {f"{key}={value}" for key, value in job.spec.get("labels", {}).items()}
            is_in_stage = job.stage in request.query.get("stage", [job.stage])
            return job.owner == owner and is_in_stage and labels >= set(request.query.get("label", ()))

        if owner not in self.namespaces:
            return Reply(403, {"error": "You do not have the rights to list the Jobs of this namespace"})
        numbers = [number for number, job in enumerate(self.jobs) if fits(job)]
        return Reply(body=[self.inspect(request, owner, number).body for number in numbers])

    @route("GET", _JOB)
    def inspect(self, request, owner, number):
        if (job := self.jobs[int(number)]).stage == "DELETED":
            return Reply(404, {"error": "There is no such Job"})
        shown = {key: job.spec.get(key) for key in ("command", "environment", "flavor", "labels")}
        state = {
            "createdAt": job.created,
            "status": {"stage": job.stage},
            "durations": {"runningSecs": RUNNING_SECONDS},
        }
        return Reply(
            body={"id": str(number), "owner": {"id": "1", "name": owner, "type": "user"}} | shown | state
        )

    @route("POST", rf"{_JOB}/cancel")
    def cancel(self, request, owner, number):
        self.jobs[int(number)].cancelled.set()
        return Reply()

    def answer(self, request):
        if not (request.path.startswith("/api/jobs/") and request.path.endswith("/logs")):
            return super().answer(request)
        job = self.jobs[int(request.path.split("/")[-2])]
        while job.stage == "RUNNING":  # not under the server's lock
            threading.Event().wait(0.05)
        events = (f"data: {json.dumps({'data': line})}\n\n" for line in job.log.splitlines())
        return Reply(body="".join(events).encode(), headers={"Content-Type": "text/event-stream"})
