"""Logs go to stderr, and results to stdout."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..building.workflow import Result
from ..events import Event, redact
from ..jobs import Outcome

_STYLES = {"start": "dim", "warning": "yellow", "error": "bold red", "traceback": "dim"}
_ANY_WIDTH = 100_000
"""In a pipe or a file, a row stays on one line."""


def say(text: str, kind: str = "info") -> None:
    Console(stderr=True, soft_wrap=True).print(Text(redact(text), style=_STYLES.get(kind, "")))


def show(event: Event) -> None:
    if event.kind not in ("progress", "origin", "status", "location"):
        say(str(event), event.kind)


def result_row(result: Result | Outcome) -> dict[str, Any]:
    return {
        "name": result.name,
        "status": result.status,
        "error": result.error,
        "location": result.location,
        "maxdiff": result.manifest and result.manifest.maxdiff,
        "speedup": result.manifest and result.manifest.speedup,
        "request_speedup": result.manifest and result.manifest.request_speedup,
        "coverage": result.manifest and result.manifest.coverage,
    }


def print_rows(rows: Sequence[dict[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    filled = [column for column in columns if any(row.get(column) is not None for row in rows)]
    table = Table(box=None, pad_edge=False)
    for column in filled:
        table.add_column(column.replace("_", " "), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(row.get(column))) for column in filled))
    Console(width=None if sys.stdout.isatty() else _ANY_WIDTH).print(table)


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_cell(each)}" for key, each in value.items())
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
