"""What a maintainer has typed into the editor."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Draft:
    model: str = ""
    prompt: str = ""
    toml: str = ""
    name: str = ""


def line_of(message: str, toml: str) -> int | None:
    """The line that the parser names, or that of the innermost key which the message names."""
    if stated := re.search(r"\(at line (\d+),", message):
        return int(stated[1])
    lines, found = [each.partition("#")[0] for each in toml.splitlines()], None
    cause = re.split(r"Did you mean|Choose from", message)[0]
    for key in (part for each in re.findall(r"`([\w.-]+)`", cause) for part in each.split(".") if part):
        word = re.compile(rf"(?<![\w-]){re.escape(key)}(?![\w-])")
        numbers = range(found or 1, len(lines) + 1)  # a key comes below its table
        found = next((number for number in numbers if word.search(lines[number - 1])), found)
    return found
