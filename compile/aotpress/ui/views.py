"""HTML for the parts of the page. The templates escape all text, since configs and logs hold users' words."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import jinja2
from packaging.version import InvalidVersion, Version

from ..environment import expected
from ..format.graph import Check
from ..format.manifest import Manifest
from . import access
from .access import Caller
from .run import Run
from .service import AppService


@dataclass(frozen=True)
class View:
    key: object
    """Changes whenever the HTML would, so a tab that has seen it needs nothing."""
    html: Callable[[], str]


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, **values: Any) -> str:
    helpers = {"access": access, "by_variant": _by_variant, "tightest": _tightest}
    return _templates.get_template(f"{template}.html").render(values | helpers)


def live(service: AppService, caller: Caller) -> View:
    """The progress and the log, which change every second during a run."""
    run, may_read = service.runs.run, service.may_read(caller)
    key = (run.number, run.state, len(run.events), run.active and int(time.monotonic()), may_read)
    return View(key, partial(_live, run, may_read, key))


@lru_cache(maxsize=4)
def _live(run: Run, may_read: bool, _key: object) -> str:
    """Once for all tabs."""
    return render("live", run=run, events=run.tail, may_read=may_read)


def parts(
    service: AppService, caller: Caller, ticked: Mapping[str, bool], max_autotune: bool
) -> dict[str, View]:
    """The rest, by the name of the template."""
    stored, run, rows = service.cache.stored, service.runs.run, service.rows(caller, max_autotune)
    ticks, environment = dict.fromkeys(stored.preselected, True) | dict(ticked), expected()
    shared = {"caller": caller, "may_read": service.may_read(caller), "source": str(service.cache.store)}
    states = [
        (row.config.name, row.config.description, row.status, row.reason, row.quota, row.faster_build)
        for row in rows
    ]
    builds = [(each.folder, each.created) for each in stored.packages]

    def view(template: str, key: object, **values: Any) -> dict[str, View]:
        return {template: View((key, shared), partial(render, template, **shared, **values))}

    return {
        **view("header", (stored.problems, environment), stored=stored, environment=environment),
        **view("models", states, rows=rows, ticks=ticks),
        **view("results", (run.number, len(run.finished)), items=run.finished),
        **view("catalogue", (builds, stored.damaged, stored.failures), stored=stored),
    }


def _by_variant(packages: Sequence[Manifest]) -> list[list[Manifest]]:
    """The newest torch first."""

    def age(package: Manifest) -> tuple[Version, str]:
        try:
            return Version(package.environment.torch), package.environment.variant
        except InvalidVersion:
            return Version("0"), package.environment.variant

    return [list(group) for _, group in groupby(sorted(packages, key=age, reverse=True), age)]


def _tightest(package: Manifest) -> Check | None:
    """The check that came nearest to its bound."""
    checks = (check for graph in package.graphs for check in (*graph.checks, *graph.lora_checks))
    return max(checks, key=lambda check: check.share_of_bound, default=None)
