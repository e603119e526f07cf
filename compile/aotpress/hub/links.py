"""Names of Hub repos, as people type or paste them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..errors import ConfigError
from ..events import redact

_SITE = re.compile(r"^(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)")
# `parse_hf_uri` reads most of these, but the versions of huggingface_hub that many Spaces pin do not have it.
_LOCATION = re.compile(
    r"(?:(?P<kind>dataset|model|space)s/)?(?!(?:datasets|models|spaces)/)(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:/(?P<view>tree|blob|resolve|raw|blame|commit)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
    r"(?:/(?P<path>.*?))?)?/?"
)


@dataclass(frozen=True)
class Repo:
    id: str
    kind: str | None
    """`dataset`, `model` or `space`. None for a bare `owner/name`, which does not say."""
    revision: str | None
    path: str | None


def parse_repo(text: str) -> Repo | None:
    """None if `text` is neither `owner/name` nor a link to a repo."""
    location, is_link = _SITE.subn("", text.strip())
    found = _LOCATION.fullmatch(re.sub(r"[?#].*", "", location) if is_link else location)
    if not found or (found["view"] and not is_link):
        return None
    try:
        validate_repo_id(repo := found["id"].removesuffix(".git"))
    except ValueError:
        return None
    kind = found["kind"] or ("model" if is_link else None)
    revision, path = (unquote(found[part] or "") for part in ("revision", "path"))
    return Repo(repo, kind, None if revision in ("", "main") else revision, path or None)


def is_folder(location: object) -> bool:
    """A path, or text that starts with `.`, `/` or `~`, is a folder. Other text is a Hub repo."""
    return not isinstance(location, str) or location.startswith((".", "/", "~"))


def folder_cure(location: object) -> str:
    """A sentence to add to an error, if text that was taken for a repo is also the path of a folder."""
    is_both = not is_folder(location) and os.path.isdir(str(location))  # noqa: PTH112  It never raises.
    return f" For the folder of that name, write ./{location}." if is_both else ""


def requirement_for(space: str) -> str:
    """What installs the aotpress that a Space runs."""
    return f"aotpress @ git+{constants.ENDPOINT}/spaces/{space}"


def model_repo(text: str, or_a_folder: bool = False) -> Repo:
    if (repo := parse_repo(text)) is None or repo.kind not in (None, "model"):
        folder = " Start a folder with ./ or /." * or_a_folder
        raise ConfigError(
            f"{redact(text)!r} is not a model", f"Write owner/name, or paste a link to it.{folder}"
        )
    return repo
