"""HTML for the parts of the page. The templates escape all text, since configs and logs hold users' words."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import jinja2
from packaging.version import InvalidVersion, Version

from ..environment import expected
from ..manifest import Check, Manifest
from . import access
from .access import Caller
from .desk import Desk

_LOG_LINES = 200

Part = tuple[Hashable, Callable[[], str]]
"""A key that changes whenever the HTML would, and the way to make that."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(f"{template}.html").render(values, tightest=_tightest)


def parts(desk: Desk, caller: Caller, ticked: Mapping[str, bool], max_autotune: bool) -> dict[str, Part]:
    """By the name of the template. A tab is sent only those whose key it has not seen."""
    inventory, run, source = desk.shelf.inventory, desk.press.run, str(desk.shelf.store)
    rows = desk.rows(caller, max_autotune)
    shared = {"may_read": desk.may_read(caller), "source": source}
    moment = (run.number, run.state, len(run.events), int(time.monotonic()) if run.active else None)

    def part(template: str, key: Hashable, values: Callable[[], dict[str, Any]]) -> tuple[str, Part]:
        return template, ((key, caller, shared["may_read"]), lambda: render(template, **shared, **values()))

    def header() -> dict[str, Any]:
        return {"inventory": inventory, "environment": expected(), "caller": caller, "access": access}

    def models() -> dict[str, Any]:
        ticks = dict.fromkeys(inventory.preselected, True) | dict(ticked)
        return {"rows": rows, "ticks": ticks}

    def catalogue() -> dict[str, Any]:
        return {"groups": _by_variant(inventory.packages), "failures": inventory.failures}

    listed = tuple((each.folder, each.created) for each in inventory.packages), tuple(inventory.failures)
    return dict(
        [
            part("header", inventory.read_at, header),
            part(
                "models", tuple((row.config.text, row.status, row.reason, row.quota) for row in rows), models
            ),
            part("progress", moment, lambda: {"run": run}),
            part("log", moment, lambda: {"run": run, "events": run.events[-_LOG_LINES:]}),
            part("results", (run.number, len(run.finished)), lambda: {"items": run.finished}),
            part("catalogue", listed, catalogue),
        ]
    )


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
    checks = (check for graph in package.graphs for check in graph.checks)
    return max(checks, key=lambda check: check.error / check.bound if check.bound else 0, default=None)
