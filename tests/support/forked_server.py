"""The page's server without Gradio, in a process that starts at once and can be killed."""

import multiprocessing
import os
import time
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http

import copies
from aotpress.errors import Error
from aotpress.hub import requests
from aotpress.jobs import follower
from aotpress.store import open_store
from aotpress.ui import history, job_watch, store_cache
from aotpress.ui.access import Caller
from aotpress.ui.service import AppService
from processes import eventually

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


def _serve(connection, variables, repo):
    os.environ.clear()
    os.environ.update(variables)
    constants.ENDPOINT, constants.HF_HUB_CACHE = variables["HF_ENDPOINT"], variables["HF_HUB_CACHE"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_XET = True
    hurry()
    shipped = {name: path for name, path in store_cache.shipped().items() if name == "tiny-flux"}
    store_cache.shipped = lambda: shipped
    service, ada = AppService(open_store(repo), copies.executor), Caller("ada", is_maintainer=True)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(service, method)(ada, *arguments))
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

    def ask(self, method, *arguments):
        self._connection.send((method, arguments))
        if isinstance(answer := self._connection.recv(), Error):
            raise answer
        return answer

    def once(self, *states):
        return eventually(lambda: (now := self.ask("state"))["state"] in states and now, seconds=120)

    def kill(self):
        self._process.kill()
        self._process.join()
