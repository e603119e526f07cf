"""`aotpress find`."""

import json
from typing import Annotated, Any

import typer

from ..events import Log
from ..hub.links import model_repo
from ..store.search import Found, find
from .options import AsJson
from .output import print_rows, say, show

_COLUMNS = ("owner", "name", "variant", "precision", "speedup", "request_speedup", "weights")


def find_packages(
    model: Annotated[str, typer.Argument(metavar="OWNER/MODEL", help="A model on the Hub, or a link to it.")],
    as_json: AsJson = False,
) -> None:
    """List the public packages for a model, each with the line that loads it."""
    repo = model_repo(model)
    found = find(repo.id, Log("find", show))
    if as_json:
        print(json.dumps([row | {"line": each.line} for each in found for row in _rows(each)], indent=2))
    for each in () if as_json else found:
        print_rows(_rows(each), _COLUMNS, as_json=False)
        print(each.line, end="\n\n")
    if not found:
        say(f"No public store has a package for {repo.id}. To build one, run: aotpress init {repo.id}")
        raise typer.Exit(1)
    say("A package is native code. Load one only from an owner whom you trust.", "warning")


def _rows(found: Found) -> list[dict[str, Any]]:
    return [
        {
            "owner": found.owner,
            "store": found.store,
            "commit": found.commit,
            "name": each.name,
            "variant": each.environment.variant,
            "precision": (each.label or each.config.get("dtype", "bfloat16")) + each.caveat,
            "speedup": each.speedup,
            "request_speedup": each.request_speedup,
            "weights": each.weights,
        }
        for each in found.variants
    ]
