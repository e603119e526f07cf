"""Lays a precision over a config, with the exceptions that the config has for it."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any

import tomllib

from ..errors import ConfigError
from ..precision import presets
from .schema import Config, flat, merged, validated


def lineage(precision: str | None) -> list[str]:
    """The precisions that it extends, and then itself."""
    return [*lineage(_preset(precision).get("extends")), precision] if precision else []


def offered(config: Config) -> list[str]:
    """Its listed precisions, but for a config that is in one, only those that extend it."""
    return [each for each in config.listed_precisions if config.precision in (None, *lineage(each)[:-1])]


def at_precision(table: dict[str, Any], precision: object, label: str) -> dict[str, Any]:
    """`table` is a config with all that it extends. The precisions that it has already are not repeated."""
    asked = {"name": "unnamed", "precision": precision, "precisions": table.get("precisions", {})}
    config, done = validated(asked, label), lineage(table.get("precision"))
    if (wanted := lineage(config.precision))[: len(done)] != done:
        raise ConfigError(f"{label} is in the precision {done[-1]}, so it cannot be in {precision}.")
    left_out = ("extends", "description", "keeps", *_preset(wanted[-1]).get("keeps", ()))
    for name in wanted[len(done) :]:
        changes = {key: each for key, each in _preset(name).items() if key not in left_out}
        if "quantize" in table:  # `targets = "fp8"` would replace an unquoted `targets.norm = "none"`
            table = table | {"quantize": flat(table["quantize"])}
        table = merged(merged(table, changes), config.precisions.get(name, {}))
    before = _preset(done[-1])["description"] if done else ""
    model = str(table.get("description", "")).removesuffix(before).removesuffix(", ")
    description = ", ".join(filter(None, (model, _preset(wanted[-1])["description"])))
    return table | {"precision": precision, "description": description}


@cache
def _preset(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files(presets) / presets.PRECISIONS[name]).read_text(encoding="utf-8"))
