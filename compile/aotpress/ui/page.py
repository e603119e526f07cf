"""The page's layout and handlers."""

import shutil
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from ..config import read_config, shipped
from ..environment import expected
from ..errors import Error
from ..store import Location, open_store
from ..workers import Runner
from . import views
from .press import Outcome, Press


def create_page(to: Location | None = None) -> gr.Blocks:
    press, environment = Press(open_store(to), Runner()), expected()

    with gr.Blocks(title="aotpress", analytics_enabled=False) as page:
        gr.HTML(views.header(press.store, environment))
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                default = "flux-dev" if environment.cuda else "ddpm-cifar10"
                names = gr.CheckboxGroup(list(shipped()), value=[default], label="Models")
                max_autotune = gr.Checkbox(
                    label="max_autotune", info="Takes several times the GPU time, and is rarely faster."
                )
                force = gr.Checkbox(label="Rebuild what is published")
                button = gr.Button("Compile & publish", variant="primary")
            with gr.Column(scale=2, min_width=300):
                progress = gr.HTML(views.progress(press.run), elem_id="progress")
                log = gr.HTML(views.log(press.run), elem_id="log")

        # What this tab shows already: the run's number, with its count of events and of outcomes.
        logged, finished = gr.State((0, 0)), gr.State((0, 0))

        @gr.render(triggers=[finished.change], show_progress="hidden")  # type: ignore[untyped-decorator]
        def show_outcomes() -> None:
            for outcome in list(press.run.outcomes):
                _show(outcome, press)

        def poll(shown: tuple[int, int]) -> tuple[Any, ...]:
            count, run = press.count, press.run
            now, done = (count, len(run.events)), (count, len(run.outcomes))
            lines = gr.skip() if now == shown else views.log(run)
            return views.progress(run), lines, now, done, gr.Button(interactive=not run.active)

        def start(chosen: list[str], autotune: bool, rebuild: bool) -> None:
            if not chosen:
                raise gr.Error("Choose at least one model.", print_exception=False)
            try:
                configs = [read_config(name) for name in chosen]
            except Error as error:
                raise gr.Error(escape(str(error)), print_exception=False) from error
            if not press.start(configs, force=rebuild, max_autotune=autotune):
                gr.Info("A run is going on already.")

        clicked = button.click(start, [names, max_autotune, force], api_name="start")
        for trigger in (gr.Timer(1).tick, page.load, clicked.then):
            shown = [progress, log, logged, finished, button]
            trigger(
                poll,
                [logged],
                shown,
                show_progress="hidden",
                concurrency_limit=None,
                api_visibility="private",
            )
    return page  # type: ignore[no-any-return]


def launch(page: gr.Blocks) -> None:
    theme = gr.themes.Default(
        primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    )
    page.launch(theme=theme, css_paths=Path(__file__).with_name("page.css"))


def _show(outcome: Outcome, press: Press) -> None:
    gr.HTML(views.verdict(outcome.result, press.store), elem_classes="verdict")
    if outcome.samples:
        with gr.Row():
            for label, file in zip(("Eager", "AOTI"), outcome.samples, strict=True):
                _show_sample(label, file)


def _show_sample(label: str, file: Path) -> None:
    options: dict[str, Any] = {"label": label, "height": 420, "interactive": False, "elem_classes": "sample"}
    copy = shutil.copy(file, tempfile.mkdtemp(prefix="aotpress-"))  # Gradio serves no file from the store
    if file.suffix == ".mp4":
        gr.Video(copy, autoplay=True, loop=True, **options)
    else:
        gr.Image(copy, **options)
