"""The store's README: a table of its packages, and how to load one."""

from __future__ import annotations

import re

import yaml

from ..format.manifest import Manifest, Stock
from ..hub.links import is_folder, parse_repo
from . import plot

FILE = "README.md"
TAG = "aotpress"

_METADATA = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_BEGIN = "<!-- aotpress:begin (rewritten at each publish; text outside these marks is kept) -->"
_END = "<!-- aotpress:end -->"
_TABLE = re.compile(r"<!-- aotpress:begin(?:(?!<!-- aotpress:begin).)*?" + _END, re.DOTALL)
_HEADER = """\
| Package | Model | Built on | Weights | Maxdiff | Speed-up | Date |
|---|---|---|---|---|---|---|"""
_NEW_CARD = """\
---
tags:
- aotpress
- aoti
viewer: false
---

# AOTInductor packages

Compiled by aotpress and verified against eager. They hold no weights. A package is native code: load
one only from a publisher you trust.

```python
import aotpress

aotpress.load(pipe, {source!r})
```
"""
_TRIALS = """\
## The plans that `{folder}` tried

The bound is {bound}, against [eager's picture]({folder}/samples/{eager}).{untuned}

![Speed against quality]({folder}/{plot})

| | Plan | Speed-up of a request | Worst sample | |
|---|---|---|---|---|
{rows}"""
_STOCK = """\
## `{folder}` without aotpress

```python
{snippet}
```

This loader has no guard. It is right only on that torch version and hardware, for the unchanged model,
with {limits}.
Anything else may silently give wrong images."""


def updated(content: bytes | None, built: Manifest, source: str) -> bytes:
    """The card with a row for `built`. Other rows, and the owner's own text, stay."""
    card = _NEW_CARD.format(source=source) if content is None else content.decode(errors="surrogateescape")
    old = _TABLE.search(card)
    lines = old.group().splitlines() if old else []
    rows = {line.split("|")[1]: line for line in [*lines, _row(built)] if line.startswith("| [")}
    table = "\n".join([_BEGIN, "", _HEADER, *sorted(rows.values()), "", _END])
    card = card[: old.start()] + table + card[old.end() :] if old else f"{card.rstrip()}\n\n{table}\n"
    card = _with_trials(_with_stock_snippet(card, built, source), built)
    return _with_metadata(card, built).encode(errors="surrogateescape")


def without(content: bytes, folder: str) -> bytes:
    """The card without a package's row and sections."""
    card = content.decode(errors="surrogateescape")
    card = _TABLE.sub(lambda table: re.sub(rf"(?m)^\| \[{re.escape(folder)}\].*\n", "", table.group()), card)
    for kind in ("stock", "tuning"):
        card = _with_section(card, kind, folder, None)
    return card.encode(errors="surrogateescape")


def model_tag(model: str) -> str:
    """The Hub indexes `base_model` for model repos only, and a tag for every kind."""
    return f"{TAG}:{model.lower()}"


def folders_for(content: bytes, model: str) -> list[str]:
    """Those of the packages that the card lists for this model."""
    rows = re.findall(r"(?m)^\| \[(.+?)\]\(.*?\) \| (.+?) \|", content.decode(errors="replace"))
    return [folder for folder, named in rows if named.lower() == _plain(model).lower()]


def _with_metadata(card: str, built: Manifest) -> str:
    """Metadata that the owner has written stays. If it is not YAML, it is left as it is."""
    models = [built.model] if built.model and not is_folder(built.model) and parse_repo(built.model) else []
    wanted = {"base_model": models, "tags": [TAG, built.environment.variant, *map(model_tag, models)]}
    block = _METADATA.match(card)
    try:
        before = dict(yaml.safe_load(block[1]) or {}) if block else {}
    except (yaml.YAMLError, TypeError, ValueError):
        return card
    after = dict(before)
    for key, values in wanted.items():
        present = before.get(key) or []
        present = present if isinstance(present, list) else [present]
        if missing := [each for each in values if each not in present]:
            after[key] = [*present, *missing]
    if after == before:
        return card
    text = card[block.end() :] if block else f"\n{card}"
    return f"---\n{yaml.safe_dump(after, sort_keys=False, allow_unicode=True)}---\n{text}"


def _with_section(card: str, kind: str, folder: str, text: str | None) -> str:
    """In place of the one that it has of that kind for that package. None removes it."""
    mark = f"<!-- aotpress:{kind} {folder} -->"
    before, _, rest = card.partition(mark)
    _, is_there, after = rest.partition(mark)
    if text is None:
        return before.removesuffix("\n") + after.removeprefix("\n") if is_there else card
    section = f"{mark}\n\n{text}\n\n{mark}"
    return before + section + after if is_there else f"{card.rstrip()}\n\n{section}\n"


def _with_trials(card: str, built: Manifest) -> str:
    if not ((tuning := built.tuning) and tuning.trials):
        return _with_section(card, "tuning", built.folder, None)
    rows = (
        f"| {number} | {_plain(each.label)}{' **(published)**' * (each == tuning.chosen)} "
        f"| {each.speedup:.2f}x | {each.quality} | [picture]({built.folder}/samples/{each.picture}) |"
        for number, each in enumerate(tuning.trials, 1)
    )
    text = _TRIALS.format(
        folder=built.folder,
        plot=plot.FILE,
        bound=tuning.bound,
        untuned="" if tuning.is_tuned else " It is **untuned**: its weights were random.",
        eager=tuning.eager,
        rows="\n".join(rows),
    )
    return _with_section(card, "tuning", built.folder, text)


def _stock_snippet(stock: Stock, variant: str, source: str) -> str:
    repo, lines = source.removeprefix("models/"), ["import spaces", ""]
    for part in stock.components:
        if stock.loader == "aoti_blocks_load":
            lines.append(f'spaces.aoti_blocks_load(pipe.{part}, "{repo}", variant="{variant}")')
        else:
            load = f'lambda module, top: spaces.aoti_load_from_package_dir(module, top + "/{variant}/{part}")'
            lines.append(f'spaces.aoti_load(\n    pipe.{part},\n    "{repo}",\n    aoti_loader={load},\n)')
    return "\n".join(lines)


def _with_stock_snippet(card: str, built: Manifest, source: str) -> str:
    """A later build without the stock format leaves those files, so it leaves their snippet too."""
    if built.stock is None:
        return card
    limits = [
        *(
            f"{axis} from {low} to {high}"
            for graph in built.graphs
            for axis, (low, high) in graph.signature.axes.items()
        ),
        "every other size and option as in its config",
    ]
    section = _STOCK.format(
        folder=built.folder,
        snippet=_stock_snippet(built.stock, built.stock_variant, source),
        limits=", ".join(dict.fromkeys(limits)),
    )
    return _with_section(card, "stock", built.folder, section)


def _row(built: Manifest) -> str:
    cells = (
        f"[{built.folder}]({built.folder}/manifest.json)",
        _plain(built.model or "-"),
        _plain(built.environment.hardware),
        built.weights,
        f"{built.maxdiff:.1e}",
        _speedup(built),
        f"{built.created:%Y-%m-%d}",
    )
    return f"| {' | '.join(cells)} |"


def _speedup(built: Manifest) -> str:
    if built.request_speedup:
        return f"{built.request_speedup:.2f}x a request"
    return f"{built.speedup:.2f}x" if built.speedup else "-"


def _plain(text: str) -> str:
    """`text` with nothing left that Markdown or HTML would act on."""
    return re.sub(r"[^A-Za-z0-9 ./-]", lambda match: f"&#{ord(match.group())};", text)
