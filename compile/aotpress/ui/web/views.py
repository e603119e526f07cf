"""HTML for the parts of the page. The templates escape all text, since configs and logs hold users' words."""

from __future__ import annotations

import re
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ... import jobs
from ...environment import expected, on_zerogpu
from ...errors import Error
from ...format.graph import Check
from ...format.manifest import Manifest, digest
from ...precision.presets import by_precision, split_name
from ...store.plot import speed_against_quality
from ..auth import access
from ..auth.access import Caller
from ..runs.record import FINAL_STATUSES, Options, RunRecord, outcome
from ..runs.results import ShownResult
from ..runs.run import this_server
from ..runs.stages import STEPS
from ..service import AppService
from ..store.catalogue import Problem
from ..store.rows import Row
from .snippet import snippet

PARTS = ("header", "status", "models", "kept", "results", "catalogue", "configs", "plan", "history")


@dataclass(frozen=True)
class Selection:
    """What one tab has ticked and typed."""

    options: Options = Options()  # noqa: RUF009  It is frozen.
    on_jobs: bool = False
    query: str = ""
    page: int = 1


def render(template: str, **values: Any) -> str:
    return _templates.get_template(f"{template}.html").render(values)


def outline(service: AppService, caller: Caller) -> str:
    """Changes when all tabs need new `parts`, and costs next to nothing."""
    stored, run, watch = service.cache.stored, service.runs.run, service.jobs
    state = (
        (stored.read_at, stored.unreadable, expected()),
        (
            run.id,
            run.state,
            run.reason,
            run.payer,
            [(item.status, item.location) for item in run.items.values()],
        ),
        ([each.id for each in watch.unfollowed], watch.problem, watch.prices, watch.account),
        [(each.id, each.state) for each in service.history.records],
        (caller, service.runs.wants_tokens_of(caller), _visibility(service, caller)),
    )
    return digest(repr(state))


def moment(service: AppService, caller: Caller) -> str:
    """Changes whenever `live` would: every second during a run."""
    run = service.runs.run
    statuses = [item.status for item in run.items.values()]
    state = (run.id, run.state, run.reason, statuses, len(run.events), run.active and int(time.monotonic()))
    return digest([*state, service.may_read(caller), _visibility(service, caller)])


def live(service: AppService, caller: Caller) -> str:
    """The progress and the log."""
    return _live(service, service.may_read(caller), moment(service, caller))


@lru_cache(maxsize=4)
def _live(service: AppService, may_read: bool, _moment: str) -> str:
    """Once for all tabs."""
    run = service.runs.run
    return render("live", service=service, run=run, lines=run.tail, may_read=may_read)


def parts(service: AppService, caller: Caller, choice: Selection) -> dict[str, str]:
    """The rest, by the name of the template."""
    version = outline(service, caller), service.cache.stored.catalogue.late_readings
    with _lock_for(caller, choice):  # tabs ask at the same moment, and one of them renders for all
        return _parts(service, caller, choice, version)


@lru_cache(maxsize=16)
def _lock_for(*_: object) -> threading.Lock:
    return threading.Lock()


@lru_cache(maxsize=16)
def _parts(service: AppService, caller: Caller, choice: Selection, _version: object) -> dict[str, str]:
    stored, run, options = service.cache.stored, service.runs.run, choice.options
    may_read, rows = service.may_read(caller), service.rows(caller, options.max_autotune, options.stock)
    values = {
        "service": service,
        "visitor": caller,  # `caller` is a word of Jinja's
        "may_read": may_read,
        "stored": stored,
        "store": service.cache.store,
        "run": run,
        "results": [ShownResult.of(item, stored) for item in run.finished if may_read],
        "choice": choice,
        "ticked": [row for row in rows if row.config.name in options.names],
        "environment": expected(),
        "families": _families(rows),
        "kept": {
            each: [row.config.name for row in known if row.is_kept]
            for each, known in stored.rows.items()
            if caller.is_maintainer and not run.active
        },
        "configs": service.configs(caller),
        "texts": service.config_texts(caller),
        "page": stored.catalogue.page(choice.query, choice.page) if may_read else None,
        "plan": _plan(service, options) if caller.is_maintainer and choice.on_jobs else None,
        "records": _records(service) if caller.is_maintainer else [],
    }
    return {name: render(name, **values) for name in PARTS}


def _visibility(service: AppService, caller: Caller) -> str | None:
    """A maintainer sees everything, so the store need not be asked."""
    return None if caller.is_maintainer else service.visibility.now()


def _families(rows: Sequence[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[split_name(row.config.name)[0]].append(row)
    return {name: sorted(each, key=lambda row: by_precision(row.config.name)) for name, each in found.items()}


def _plan(service: AppService, options: Options) -> object:
    """Or why there is none."""
    try:
        return service.plan_jobs(options)
    except Error as error:
        return str(error)


def _records(service: AppService) -> list[tuple[RunRecord, str]]:
    """Each with its state. Only this server's own run is known to be going on."""
    run, found = service.runs.run, []
    for record in service.history.records:
        if record.id == run.id:
            found.append((run.record(), str(run.state)))
        else:
            lost = "interrupted" if record.server == this_server() else "unknown"
            found.append((record, record.state if record.is_over else lost))
    return found


def _tightest(package: Manifest) -> Check | None:
    """The check that came nearest to its bound."""
    checks = (check for graph in package.graphs for check in (*graph.checks, *graph.lora_checks))
    return max(checks, key=lambda check: check.share_of_bound, default=None)


def _duration(seconds: float) -> str:
    return f"{max(round(seconds / 5) * 5, 5)} s" if seconds < 90 else f"{round(seconds / 30) / 2:g} min"


def _prose(text: object) -> Markup:
    """A message, with what it has in backticks set as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"prose": _prose, "duration": _duration, "digest": lambda text: digest(text)[:12]}
_templates.tests["link"] = lambda text: str(text).startswith(("https://", "http://"))
_templates.tests["problem"] = lambda package: isinstance(package, Problem)
_templates.globals |= {
    "on_zerogpu": on_zerogpu,
    "outcome": outcome,
    "steps": STEPS,
    "access": access,
    "final_statuses": FINAL_STATUSES,
    "jobs": jobs,
    "snippet_for": snippet,
    "tightest": _tightest,
    "plot": lambda tuning: Markup(speed_against_quality(tuning)),
}
