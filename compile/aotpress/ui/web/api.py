"""The named endpoints, for `gradio_client`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gradio as gr
from gradio.events import api

from ... import jobs
from ...environment import expected
from ...errors import Error
from ..auth.access import Caller, identify
from ..runs.record import Options
from ..service import AppService

Token = gr.OAuthToken | None


def add_endpoints(service: AppService) -> None:
    def answer(request: gr.Request, token: Token, act: Callable[[Caller], object]) -> dict[str, Any]:
        try:
            act(caller := replace(identify(request, token.token if token else None), is_api_client=True))
        except Error as error:
            raise gr.Error(str(error), print_exception=False) from None
        return service.state(caller)

    def options(chosen: list[str] | None, autotune: bool, rebuild: bool, stock: bool, **more: Any) -> Options:
        names = service.cache.stored.preselected if chosen is None else _texts(chosen)
        return Options(
            names=tuple(names), max_autotune=bool(autotune), force=bool(rebuild), stock=bool(stock), **more
        )

    def start(
        request: gr.Request,
        token: Token,
        chosen: list[str] | None = None,
        autotune: bool = False,
        rebuild: bool = False,
        stock: bool = False,
    ) -> dict[str, Any]:
        """Build and publish these configs, by default the preselected ones. Returns the state at once."""
        asked = options(chosen, autotune, rebuild, stock)
        return answer(request, token, lambda caller: service.start(caller, asked))

    def state(request: gr.Request, token: Token) -> dict[str, Any]:
        """Each config's state, and the latest run with the end of its log."""
        return answer(request, token, lambda _: None)

    def cancel(request: gr.Request, token: Token) -> dict[str, Any]:
        """Stop the run. What it has published stays."""
        return answer(request, token, service.cancel)

    def resume(request: gr.Request, token: Token) -> dict[str, Any]:
        """Go on with a run that ZeroGPU or a restart has paused."""
        return answer(request, token, service.resume)

    def self_test(request: gr.Request, token: Token) -> dict[str, Any]:
        """Try all that a build relies on, in one short GPU call. The run ends with a report."""
        return answer(request, token, service.self_test)

    def add_model(
        request: gr.Request, token: Token, model: str = "", prompt: str = "", toml: str = "", name: str = ""
    ) -> dict[str, Any]:
        """Check a config and add it: a Hub id, or TOML. With `name`, it replaces one of that name."""
        is_named = bool(name.strip())
        return answer(request, token, lambda caller: service.add(caller, model, prompt, toml, name, is_named))

    def remove_model(request: gr.Request, token: Token, name: str = "") -> dict[str, Any]:
        """Remove an added config. Its packages stay."""
        return answer(request, token, lambda caller: service.remove(caller, name))

    def delete_package(
        request: gr.Request, token: Token, name: str = "", variant: str = ""
    ) -> dict[str, Any]:
        """Delete one published variant from the store."""
        return answer(request, token, lambda caller: service.delete_package(caller, name, variant))

    def start_jobs(
        request: gr.Request,
        token: Token,
        chosen: list[str] | None = None,
        torch: list[str] | None = None,
        flavors: list[str] | None = None,
        namespace: str = "",
        autotune: bool = False,
        rebuild: bool = False,
        stock: bool = False,
    ) -> dict[str, Any]:
        """Build these configs on Hugging Face Jobs, for each torch version and flavor."""
        matrix = {
            "torches": _texts(torch or [expected().torch]),
            "flavors": _texts(flavors or [jobs.DEFAULT_FLAVOR]),
            "namespace": str(namespace or "").strip() or None,
        }
        asked = options(chosen, autotune, rebuild, stock, **matrix)
        return answer(request, token, lambda caller: service.start_jobs(caller, asked))

    endpoints = (start, state, cancel, resume, self_test, add_model, start_jobs, remove_model, delete_package)
    for endpoint in endpoints:
        api(endpoint, api_name=endpoint.__name__, concurrency_limit=None)


def _texts(given: Sequence[object]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))
