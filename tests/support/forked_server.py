"""The page's server without Gradio, in a process that starts at once and can be killed."""

import multiprocessing
import os
import time
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http

from aotpress.errors import Error
from aotpress.hub import requests
from aotpress.jobs import follower
from aotpress.store import open_store
from aotpress.ui.auth.access import Caller
from aotpress.ui.runs import history, job_watch
from aotpress.ui.runs.record import Options
from aotpress.ui.service import AppService
from aotpress.ui.store import cache as store_cache
from aotpress.ui.store import visibility
from aotpress.ui.web import views
from fakes import copies
from processes import eventually

REPO = "me/aoti"
MATRIX = Options(names=("tiny-flux",), torches=("2.11.0",), flavors=("h200", "l4x1"), namespace="team")
SEEN_AS = {"RUNNING": "running", "COMPLETED": "published", "CANCELED": "cancelled", "ERROR": "failed"}
MAINTAINER, VISITOR = Caller("ada", is_maintainer=True), Caller(None, is_maintainer=False)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "aotpress.ui",
        "aotpress.building.run_build",
        "aotpress.sources.pipeline",
        "diffusers.pipelines.flux.pipeline_flux",
    ]
)


def hurry():
    """The same steps, with shorter pauses between them."""
    requests._PAUSES = (0.01,) * len(requests._PAUSES)
    _http.time = SimpleNamespace(sleep=lambda seconds: time.sleep(seconds / 100))
    follower.POLL_SECONDS = history._DELAY_SECONDS = 0.05
    store_cache._RETRY_SECONDS = job_watch._RETRY_SECONDS = 0.2
    visibility._ASKED_AGAIN_SECONDS, visibility._TRUSTED_SECONDS = 0.1, 0.5


def _page(service, caller):
    """All that a tab and the API would show."""
    parts = views.parts(service, caller, views.Selection()).values()
    return "".join([repr(service.state(caller)), views.live(service, caller), *parts])


def _serve(connection, variables, repo):
    os.environ.clear()
    os.environ.update(variables)
    constants.ENDPOINT, constants.HF_HUB_CACHE = variables["HF_ENDPOINT"], variables["HF_HUB_CACHE"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_XET = True
    hurry()
    store_cache.shipped = lambda: ["tiny-flux"]
    service = AppService(open_store(repo), copies.executor)
    while True:
        caller, method, arguments = connection.recv()
        try:
            connection.send(
                _page(service, caller) if method == "page" else getattr(service, method)(caller, *arguments)
            )
        except Error as error:
            connection.send(error)


class ForkedServer:
    def __init__(self, repo, **variables):
        self._connection, theirs = _CONTEXT.Pipe()
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, variables, repo), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def ask(self, method, *arguments, caller=MAINTAINER):
        self._connection.send((caller, method, arguments))
        if isinstance(answer := self._connection.recv(), Error):
            raise answer
        return answer

    def once(self, *states):
        return eventually(lambda: (now := self.ask("state"))["state"] in states and now, seconds=120)

    def kill(self):
        self._process.kill()
        self._process.join()


def statuses(state):
    return {each["name"]: each["status"] for each in state["run"]}


def agrees(hub, server):
    state = statuses(server.ask("state"))
    return all(state.get(job.package) == SEEN_AS[job.stage] for job in hub.jobs)
