"""The page's layout, and how it is kept up to date."""

import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from ...building.workers import register_gpu_functions, run_in_worker
from ...environment import expected, on_zerogpu
from ...format.manifest import digest
from ...store import Location, open_store
from ..auth import access
from ..auth.access import identify
from ..auth.frame import FrameMiddleware
from ..auth.sign_in import SignInMiddleware
from ..service import AppService
from . import api, files, views
from .actions import Action, Actions, Click, carry_out

_QUIET: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}
# The Hub's frame adds the visitor's ZeroGPU token to queued events, and to no others.
_WITH_TOKEN: dict[str, Any] = _QUIET | {"queue": True, "concurrency_limit": None}
_QUEUE_SIZE = 256
# Much of the page is plain HTML, so page.js fills in the first input.
_CHOICE = "(_, seen) => [aotpress.choice(), seen]"
_CLICK = "() => [aotpress.click()]"
_NO_ANSWER = "() => aotpress.noAnswer()"


class Page(gr.Blocks):
    def __init__(self, service: AppService) -> None:
        super().__init__(title="aotpress", analytics_enabled=False)
        self._service = service
        self._parts = {name: _html(elem_id=name, render=False) for name in views.PARTS}
        with self:
            # What a tab has been sent is kept in the tab: a reply may be lost, and the server may restart.
            self._client, self._seen = gr.JSON(visible=False), gr.JSON(visible=False)
            self._moment, self._drawn, self._outline = (gr.Textbox(visible="hidden") for _ in range(3))
            self._parts["header"].render()
            self._parts["status"].render()
            with gr.Tab("Build"):
                self._build_tab()
            with gr.Tab("Catalogue", render_children=True):
                _html(views.render("filter", field="query", label="Filter the packages, like: flux sm120"))
                self._parts["catalogue"].render()
            with gr.Tab("Add a model"):
                _html(views.render("editor"))
                self._verdict = _html(elem_id="verdict")
                self._parts["configs"].render()
            with gr.Tab("Runs"):
                self._parts["history"].render()
            self._notice = _html(elem_id="notice")
            self._connect_buttons()
            self._keep_up_to_date()
            api.add_endpoints(service)
        self.queue(max_size=_QUEUE_SIZE)  # on ZeroGPU the default is 1

    @property
    def expects_oauth(self) -> bool:
        """Brings Gradio's sign-in routes. Its LoginButton fails on a profile that lists organisations."""
        return access.can_sign_in()

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *args: Any, **options: Any) -> Any:
        """Over plain HTTP, Gradio wants every argument. An endpoint's last ones may be left out."""
        if block_fn.api_visibility == "public":
            inputs = [*inputs, *(each.value for each in block_fn.inputs[len(inputs) :])]
        return await super().preprocess_data(block_fn, inputs, *args, **options)

    def launch(self, *args: Any, **options: Any) -> Any:
        middleware = [Middleware(SignInMiddleware)]
        if on_zerogpu() and access.space():
            middleware.append(Middleware(FrameMiddleware))
        ours: dict[str, Any] = {
            "theme": _theme(),
            "css_paths": Path(__file__).with_name("page.css"),
            "head": f"<script>{Path(__file__).with_name('page.js').read_text(encoding='utf-8')}</script>",
            "app_kwargs": {"routes": files.routes(self._service), "middleware": middleware},
            "footer_links": ["api", "gradio"],
            "max_file_size": 1,  # Gradio's upload route is open to all, and the page has no use for it
            "run_history": False,
            "ssr_mode": False,
        }
        # Imports keep the interpreter busy for seconds, and the server has to get its turns.
        sys.setswitchinterval(0.0005)
        if not access.space():  # where nobody has to sign in
            ours |= {"server_name": "127.0.0.1", "share": False}
        return super().launch(*args, **ours | options)

    def _build_tab(self) -> None:
        with gr.Row(elem_id="build"):
            with gr.Column(scale=2, min_width=320, elem_id="choose"):
                _html(views.render("filter", field="filter", label="Filter the configs"))
                self._parts["models"].render()
            with gr.Column(scale=3, min_width=320, elem_id="work"):
                self._parts["kept"].render()
                with gr.Column(elem_id="review", min_width=0):
                    _html(views.render("options", torch=expected().torch))
                    self._parts["plan"].render()
                self._parts["results"].render()
                self._live = _html(elem_id="live")

    def _connect_buttons(self) -> None:
        """A button in plain HTML names one of these with `data-action`."""
        actions = Actions(self._service)
        for act in (actions.start, actions.self_test, actions.resume):
            self._on_click(act, self._notice, _WITH_TOKEN)
        for act in (actions.cancel, actions.publish, actions.start_jobs, actions.clear_failure):
            self._on_click(act, self._notice)
        for removal in (actions.delete_package, actions.remove):
            self._on_click(removal, self._notice)
        for saving in (actions.add, actions.replace):
            self._on_click(saving, self._verdict)

    def _on_click(self, act: Action, notice: gr.HTML, how: dict[str, Any] = _QUIET) -> None:
        def handle(request: gr.Request, client: Any) -> str:
            return views.render(
                "notice", notice=carry_out(act, identify(request), client), nonce=uuid.uuid4().hex
            )

        event = _hidden_button(act.__name__).click(handle, self._client, notice, js=_CLICK, **how)
        event.failure(None, outputs=notice, js=_NO_ANSWER)
        self._poll_on(event.then)

    def _keep_up_to_date(self) -> None:
        self._poll_on(gr.Timer(1).tick)
        self._poll_on(self.load)
        self._renew = _hidden_button("renew", interactive=False)
        self._renew.click(self._take_token, outputs=self._renew, **_WITH_TOKEN)
        gr.on(
            [self._outline.change, _hidden_button("redraw").click],
            self._redraw,
            [self._client, self._seen],
            [self._seen, self._drawn, *self._parts.values(), self._renew],
            js=_CHOICE,
            trigger_mode="always_last",
            postprocess=False,
            **_QUIET,
        )

    def _take_token(self, request: gr.Request) -> Any:
        self._service.runs.renew(caller := identify(request))
        return gr.update(interactive=on_zerogpu() and self._service.runs.wants_tokens_of(caller))

    def _poll_on(self, trigger: Callable[..., Any]) -> None:
        inputs, outputs = [self._moment, self._drawn], [self._live, self._moment, self._outline]
        # All are plain text, which Gradio would hand to a thread one by one to convert.
        trigger(self._poll, inputs, outputs, preprocess=False, postprocess=False, **_QUIET)

    def _poll(self, seen: str | None, drawn: str | None, request: gr.Request) -> tuple[Any, str, Any]:
        """Gradio spends a millisecond on each output, even a skipped one, so `_redraw` has the rest."""
        self._service.visit(caller := identify(request))
        moment, is_current = (
            views.moment(self._service, caller),
            drawn == views.outline(self._service, caller),
        )
        live = gr.skip() if moment == seen else views.live(self._service, caller)
        return live, moment, gr.skip() if is_current else uuid.uuid4().hex

    def _redraw(self, request: gr.Request, client: Any, seen: dict[str, str] | None) -> list[Any]:
        outline = views.outline(self._service, caller := identify(request))
        parts = views.parts(self._service, caller, Click.of(caller, client).choice)
        digests = {name: digest(html) for name, html in parts.items()}
        return [
            digests,
            outline,
            *(gr.skip() if digests[name] == (seen or {}).get(name) else parts[name] for name in self._parts),
            gr.update(interactive=on_zerogpu() and self._service.runs.wants_tokens_of(caller)),
        ]


def _html(value: str = "", **options: Any) -> gr.HTML:
    return gr.HTML(value, apply_default_css=False, **options)


def _hidden_button(name: str, interactive: bool = True) -> gr.Button:
    return gr.Button(visible="hidden", interactive=interactive, elem_id=f"do-{name}")


def _theme() -> Any:
    fonts: dict[str, Any] = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Default(primary_hue="indigo", **fonts).set(body_text_color_subdued="*neutral_500")


def create_page(to: Location | None = None) -> gr.Blocks:
    register_gpu_functions()
    return Page(AppService(open_store(to), run_in_worker))


def launch(page: gr.Blocks) -> None:
    page.launch()
