"""The Hub's Jobs API. A test sets `work`, which gets each Job and returns its last stage and its log."""

import json
import threading
from dataclasses import dataclass, field

from loopback import Reply, Server, route

_JOB = r"/api/jobs/(?P<owner>[^/]+)/(?P<number>\d+)"


@dataclass
class Job:
    owner: str
    spec: dict
    stage: str = "RUNNING"
    log: str = ""
    cancelled: threading.Event = field(default_factory=threading.Event)


class FakeJobs(Server):
    def __init__(self):
        super().__init__()
        self.jobs = []
        self.work = None
        self.most_at_once = 0

    @route("POST", r"/api/jobs/(?P<owner>[^/]+)")
    def submit(self, request, owner):
        def carry_out():
            stage, job.log = self.work(job)
            job.stage = "CANCELED" if job.cancelled.is_set() else stage

        self.jobs.append(job := Job(owner, request.json()))
        self.most_at_once = max(self.most_at_once, sum(each.stage == "RUNNING" for each in self.jobs))
        threading.Thread(target=carry_out, daemon=True).start()
        return self.inspect(request, owner, len(self.jobs) - 1)

    @route("GET", _JOB)
    def inspect(self, request, owner, number):
        status = {"stage": self.jobs[int(number)].stage}
        return Reply(
            body={"id": str(number), "owner": {"id": "1", "name": owner, "type": "user"}, "status": status}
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
