"""The registry of precisions. Each is a TOML file with the keys that it lays over any config."""

from __future__ import annotations

PRECISIONS = {
    "fp8": "fp8.toml",
    "fast": "fast.toml",
    "tuned": "tuned.toml",
}
"""From the last word of a config's name to a file in this package. The most precise comes first."""


def split_name(name: str) -> tuple[str, str | None]:
    """`flux-dev-fp8` as `flux-dev` and `fp8`. A name that ends in no precision is all model."""
    model, _, last = name.rpartition("-")
    return (model, last) if model and last in PRECISIONS else (name, None)


def by_precision(name: str) -> int:
    return (None, *PRECISIONS).index(split_name(name)[1])
