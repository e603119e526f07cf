"""HTML for the parts of the page. All text is escaped here, since configs and logs hold users' words."""

from __future__ import annotations

import time
from html import escape

from ..environment import Environment
from ..events import Event
from ..store import Store
from ..workflow import Result
from .press import Run

_LOG_LINES = 400


def header(store: Store, environment: Environment) -> str:
    return (
        "<h1>aotpress</h1><p>Compile with AOTInductor, verify against eager, publish.</p>"
        f'<p class="facts">Builds for <code>{escape(environment.variant)}</code> '
        f"go to <code>{escape(str(store))}</code></p>"
    )


def progress(run: Run) -> str:
    if not run.names:
        return '<p class="facts">Choose models, then press the button.</p>'
    chips = [_chip(each.result.name, each.result.status) for each in list(run.outcomes)]
    for index, name in enumerate(run.names[len(chips) :]):
        chips.append(_chip(name, "waiting") if index else _chip(name, "running", _stage(run, name)))
    return f'<div class="chips">{"".join(chips)}</div>'


def log(run: Run) -> str:
    events = run.events[-_LOG_LINES:]
    shown = [event for event in events[:-1] if event.kind != "start"] + events[-1:]
    return f'<div class="log" role="log"><div>{"".join(map(_line, shown))}</div></div>'


def verdict(result: Result, store: Store) -> str:
    parts = [f"<h3>{escape(result.name)} {_chip('', result.status)}</h3>"]
    if result.error:
        parts.append(f'<p class="cause">{escape(result.error)}</p>')
    if built := result.manifest:
        figures = {"maxdiff": f"{built.maxdiff:.1e}", "weights": built.weights}
        if built.speedup:
            figures["speed-up"] = f"{built.speedup:.2f}x"
        if built.samples:
            figures["samples"] = (
                "identical" if built.samples.psnr is None else f"{built.samples.psnr:.1f} dB PSNR"
            )
        if built.slower_than_eager:
            parts.append('<p class="cause">This package is slower than eager.</p>')
        cells = (f"<div><dt>{key}</dt><dd>{value}</dd></div>" for key, value in figures.items())
        parts.append(f"<dl>{''.join(cells)}</dl>")
        snippet = f"aotpress.load(pipe, {str(store)!r}, name={result.name!r})"
        parts.append(f"<pre><code>{escape(snippet)}</code></pre>")
    return "".join(parts)


def _stage(run: Run, name: str) -> str:
    latest = run.events[-1:]
    if latest and (latest[0].name, latest[0].kind) == (name, "start"):
        return f"{latest[0].text}, {time.monotonic() - run.last_event_at:.0f} s"
    return "running"


def _chip(name: str, status: str, text: str | None = None) -> str:
    label = f"<b>{escape(name)}</b> " if name else ""
    return f'<span class="chip {status}">{label}{escape(text or status)}</span>'


def _line(event: Event) -> str:
    return f'<div class="{event.kind}-line">{escape(str(event))}</div>'
