"""Asking the Hub: with a time limit, again after a hiccup, and with a refusal put into plain words."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import constants, get_session
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    EntryNotFoundError,
    HfHubHTTPError,
    HTTPError,  # of httpx or httpx2, whichever this client uses
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from ..errors import StoreError, summary
from ..events import redact
from ..manifest import DamagedError
from .base import UnreachableError

TOKEN_CURE = "Set HF_TOKEN to a token that has this access, or run `hf auth login`."

_PAUSES = (0.5, 1.5, 4)
_LONGEST_PAUSE = 30
_RACES = 8
"""How often others may commit first."""

T = TypeVar("T")


def timeout() -> float:
    return float(os.environ.get("AOTPRESS_HUB_TIMEOUT") or 30)


def ask(action: str, request: Callable[[], T]) -> T:
    """`action` completes "Cannot ...". `request` must be safe to repeat."""
    pauses, races = list(() if constants.HF_HUB_OFFLINE else _PAUSES), _RACES
    while True:
        try:
            with _time_limit():
                return request()
        except (HTTPError, OSError, RuntimeError, ValueError) as error:
            cause = _root(error)
            if status(cause) == 412 and (races := races - 1):
                time.sleep(os.urandom(1)[0] / 500)  # so that two publishers fall out of step
            elif _is_transient(cause) and pauses:
                time.sleep(max(pauses.pop(0), _retry_after(cause)))
            else:
                raise _explained(action, cause) from error


def status(error: BaseException) -> int | None:
    code: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return code


@contextmanager
def _time_limit() -> Iterator[None]:
    """The client waits for ever by default, and `create_commit` takes no timeout."""
    client = get_session()
    before = client.timeout
    if before.read is None:
        client.timeout = 2 * timeout()
    try:
        yield
    finally:
        if before.read is None:
            client.timeout = before


def _root(error: BaseException) -> BaseException:
    """The client wraps what went wrong in an upload or a download."""
    wraps = isinstance(error, LocalEntryNotFoundError) or not isinstance(error, HTTPError)
    return _root(error.__cause__) if wraps and error.__cause__ else error


def _is_transient(error: BaseException) -> bool:
    if code := status(error):
        return code in (408, 429) or code >= 500
    return isinstance(error, HTTPError | ConnectionError | TimeoutError | ValueError)  # the last: not JSON


def _retry_after(error: BaseException) -> float:
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, HfHubHTTPError) else ""
    return min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0


def _explained(action: str, error: BaseException) -> StoreError:
    code, kind = status(error), UnreachableError if _is_transient(error) else StoreError
    if isinstance(error, RevisionNotFoundError):
        cause = "it has no such revision. Name a branch, tag or commit of the repo."
    elif isinstance(error, EntryNotFoundError) and code == 404:
        kind, cause = DamagedError, "the file is missing. Build the package again with --force."
    elif code in (401, 403, 404):
        cause = f"the Hub answered {code}. Check the name. {TOKEN_CURE}"
    elif code:
        cause = f"the Hub answered {code}. Try again later."
    elif kind is UnreachableError:
        cause = f"{redact(summary(error))}. Check the connection to the Hub, and try again."
    else:
        cause = f"{redact(summary(error))}. Fix that, and try again."
    return kind(f"Cannot {action}: {cause}")
