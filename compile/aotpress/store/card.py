"""The store's README: a table of its packages, and how to load one."""

from __future__ import annotations

import re

from ..manifest import Manifest

FILE = "README.md"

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


def updated(content: bytes | None, built: Manifest, source: str) -> bytes:
    """The card with a row for `built`. Other rows, and the owner's own text, stay."""
    card = _NEW_CARD.format(source=source) if content is None else content.decode(errors="surrogateescape")
    old = _TABLE.search(card)
    lines = old.group().splitlines() if old else []
    rows = {line.split("|")[1]: line for line in [*lines, _row(built)] if line.startswith("| [")}
    table = "\n".join([_BEGIN, "", _HEADER, *sorted(rows.values()), "", _END])
    card = card[: old.start()] + table + card[old.end() :] if old else f"{card.rstrip()}\n\n{table}\n"
    return card.encode(errors="surrogateescape")


def _row(built: Manifest) -> str:
    cells = (
        f"[{built.folder}]({built.folder}/manifest.json)",
        _plain(built.model or "-"),
        _plain(built.environment.hardware),
        built.weights,
        f"{built.maxdiff:.1e}",
        f"{built.speedup:.2f}x" if built.speedup else "-",
        f"{built.created:%Y-%m-%d}",
    )
    return f"| {' | '.join(cells)} |"


def _plain(text: str) -> str:
    """`text` with nothing left that Markdown or HTML would act on."""
    return re.sub(r"[^A-Za-z0-9 ./-]", lambda match: f"&#{ord(match.group())};", text)
