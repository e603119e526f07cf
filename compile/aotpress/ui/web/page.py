"""The page's layout, and how it is kept up to date."""

import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from ... import jobs
from ...building.workers import register_gpu_functions, run_in_worker
from ...environment import expected, on_zerogpu
from ...errors import Error
from ...format.manifest import digest
from ...store import Location, open_store
from ..auth import access
from ..auth.access import identify
from ..auth.frame import FrameMiddleware
from ..auth.sign_in import SignInMiddleware
from ..service import AppService
from ..store.added import NameInUseError
from . import api, files, views
from .actions import Actions, Click

_QUIET: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}
# The Hub's frame adds the visitor's ZeroGPU token to queued events, and to no others.
_WITH_TOKEN: dict[str, Any] = _QUIET | {"queue": True, "concurrency_limit": None}
_QUEUE_SIZE = 256
# Much of the page is plain HTML, so page.js fills in the first input.
_CLIENT = "(_, ...rest) => [aotpress.client(), ...rest]"
_FILTER = '<input id="filter" type="search" placeholder="Filter the configs" aria-label="Filter the configs">'
_EXAMPLE = """\
model = "owner/name"

[[examples]]
prompt = "A lighthouse at dawn"
num_inference_steps = 20"""


class Page(gr.Blocks):
    def __init__(self, service: AppService) -> None:
        super().__init__(title="aotpress", analytics_enabled=False)
        self._service = service
        self._actions = Actions(service)
        self._parts = {name: _html(elem_id=name, render=False) for name in views.PARTS}
        with self:
            # What a tab has been sent is kept in the tab: a reply may be lost, and the server may restart.
            self._client, self._seen = gr.JSON(visible=False), gr.JSON(visible=False)
            self._moment, self._drawn, self._outline = (gr.Textbox(visible="hidden") for _ in range(3))
            self._parts["header"].render()
            self._notices: dict[str, gr.HTML] = {}
            with gr.Tab("Build"):
                self._build_tab()
            with gr.Tab("Catalogue", render_children=True):
                self._query = gr.Textbox(
                    label="Filter the packages",
                    placeholder="Filter, like: flux sm120",
                    container=False,
                    elem_id="query",
                )
                self._notices["catalogue"] = _html(elem_classes="notices")
                self._parts["catalogue"].render()
            with gr.Tab("Add a model"):
                self._add_tab()
            with gr.Tab("Jobs"):
                self._jobs_tab()
            with gr.Tab("Runs"):
                self._parts["history"].render()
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
        with gr.Row():
            with gr.Column(min_width=320):
                _html(_FILTER)
                self._parts["models"].render()
                with gr.Row(elem_id="switches"):
                    labels = (
                        "Rebuild what is published",
                        "max_autotune (4x the quota)",
                        "The stock format as well",
                    )
                    self._switches = [
                        gr.Checkbox(label=each, container=False, min_width=140) for each in labels
                    ]
                with gr.Row():
                    # Until the list has been drawn, there is nothing to click for.
                    self._start = gr.Button(
                        "Compile & publish", variant="primary", scale=2, interactive=False
                    )
                    self._self_test = gr.Button("Self-test", min_width=90, visible=False)
                    self._resume = gr.Button("Go on", variant="primary", visible=False, min_width=90)
                    self._cancel = gr.Button("Cancel", variant="stop", visible=False, min_width=90)
                self._notices["build"] = _html(elem_id="notice", elem_classes="notices")
            with gr.Column(min_width=320):
                self._parts["kept"].render()
                self._live = _html(elem_id="live")
        self._parts["results"].render()

    def _add_tab(self) -> None:
        with gr.Row(equal_height=True):
            with gr.Column(min_width=300):
                model = gr.Textbox(label="Hub id", placeholder="owner/name", info="Of a diffusers pipeline.")
                prompt = gr.Textbox(label="Prompt", info="For the samples. It may stay empty.")
                name = gr.Textbox(label="Name", info="Of the package. By default, the model's.")
            toml = gr.Textbox(
                label="Or a config in TOML", placeholder=_EXAMPLE, lines=10, elem_id="toml", min_width=300
            )
        self._draft = [model, prompt, toml, name]
        self._add = gr.Button("Check and add", variant="primary", elem_classes="alone")
        self._notices["add"] = _html(elem_classes="notices")
        self._parts["configs"].render()

    def _jobs_tab(self) -> None:
        gr.Markdown(
            "Builds what is ticked under Build, with its options, on Hugging Face Jobs. They cost money."
        )
        ours = {expected().torch} & jobs.TORCH.keys()
        torches = gr.CheckboxGroup([*jobs.TORCH], value=[*ours], label="torch versions")
        with gr.Row():
            flavors = gr.Dropdown(
                [*jobs.FLAVORS], value=[jobs.DEFAULT_FLAVOR], multiselect=True, label="Flavors"
            )
            namespace = gr.Textbox(label="Namespace", placeholder="That of the app's token")
        self._matrix: list[Any] = [torches, flavors, namespace]
        self._notices["jobs"] = _html(elem_classes="notices")
        self._parts["plan"].render()

    def _connect_buttons(self) -> None:
        actions = self._actions
        self._on_click(self._start, actions.start, "build", _WITH_TOKEN)
        self._on_click(self._self_test, actions.self_test, "build", _WITH_TOKEN)
        self._on_click(self._resume, actions.resume, "build", _WITH_TOKEN)
        self._on_click(self._cancel, actions.cancel, "build")
        self._add.click(None, outputs=self._notices["add"], js="() => '<p class=notice>Checking ...</p>'")
        self._on_click(self._add, actions.add, "add")
        # A button in plain HTML names one of these with `data-action`.
        for action, tab in (
            (actions.publish, "build"),
            (actions.delete_package, "catalogue"),
            (actions.clear_failure, "catalogue"),
            (actions.replace, "add"),
            (actions.remove, "add"),
            (actions.start_jobs, "jobs"),
        ):
            self._on_click(_hidden_button(action.__name__), action, tab)
        _hidden_button("edit").click(None, outputs=self._draft, js="() => aotpress.edited()")
        gr.on([each.change for each in self._draft], None, self._draft, js="(...all) => aotpress.keep(all)")
        self.load(None, outputs=self._draft, js="() => aotpress.draft()")

    def _on_click(
        self, button: gr.Button, act: Callable[[Click], str | None], tab: str, how: dict[str, Any] = _QUIET
    ) -> None:
        def handle(request: gr.Request, *values: Any) -> str:
            notice: dict[str, Any] = {"kind": "good", "name": None, "nonce": uuid.uuid4().hex}
            try:
                (caller := identify(request)).require_maintainer()
                notice["text"] = act(Click.of(caller, values))
            except NameInUseError as error:
                notice |= {
                    "kind": "warn",
                    "text": f"{error.name} has been added already.",
                    "name": error.name,
                }
            except Error as error:
                notice |= {"kind": "bad", "text": str(error)}
            return views.render("notice", **notice)

        inputs = [*self._choice(), *self._draft]
        self._poll_on(button.click(handle, inputs, self._notices[tab], js=_CLIENT, **how).then)

    def _choice(self) -> list[Any]:
        return [self._client, *self._switches, *self._matrix, self._query]

    def _keep_up_to_date(self) -> None:
        self._poll_on(gr.Timer(1).tick)
        self._poll_on(self.load)
        self._renew = _hidden_button("renew", interactive=False)
        self._renew.click(self._take_token, outputs=self._renew, **_WITH_TOKEN)
        buttons = [self._start, self._self_test, self._resume, self._cancel, self._renew]
        changes = [each.change for each in (self._outline, *self._choice()[1:])]
        gr.on(
            [*changes, _hidden_button("redraw").click],
            self._redraw,
            [*self._choice(), self._seen],
            [self._seen, self._drawn, *self._parts.values(), *buttons],
            js=_CLIENT,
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

    def _redraw(self, request: gr.Request, *values: Any) -> list[Any]:
        caller, run, seen = identify(request), self._service.runs.run, values[-1] or {}
        outline, may = views.outline(self._service, caller), caller.is_maintainer
        parts = views.parts(self._service, caller, Click.of(caller, values[:-1]).choice)
        digests = {name: digest(html) for name, html in parts.items()}
        is_free = not (run.active or run.state == "paused")
        return [
            digests,
            outline,
            *(gr.skip() if digests[name] == seen.get(name) else parts[name] for name in self._parts),
            gr.update(interactive=may and is_free),
            gr.update(visible=may and is_free),
            gr.update(visible=may and run.can_go_on),
            gr.update(visible=may and run.state in ("running", "paused")),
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
