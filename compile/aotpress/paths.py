"""Patterns for module paths, as configs and manifests write them."""

import re


def with_wildcards(path: str) -> str:
    """`blocks.3.attn` as `blocks.*.attn`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def path_matches(pattern: str, path: str) -> bool:
    """In a pattern, `*` stands for any one part of a path, and `8:`, `:8` or `2:8` for some indices."""
    wanted, parts = pattern.split("."), path.split(".")
    return len(wanted) == len(parts) and all(map(_part_matches, wanted, parts))


def _part_matches(wanted: str, part: str) -> bool:
    if part.isdecimal() and (span := re.fullmatch(r"(\d*):(\d*)", wanted)):
        return int(span[1] or 0) <= int(part) < int(span[2] or int(part) + 1)
    return wanted == part or (wanted == "*" and part != "")


def contains(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))
