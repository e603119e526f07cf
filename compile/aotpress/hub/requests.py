"""Requests to the Hub: with a timeout, with retries, and with an error put into plain words."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from ..errors import DamagedError, StoreError, UnreachableError, summary
from ..events import redact
from . import client
from .client import RequestError

TOKEN_CURE = "Set HF_TOKEN to a token that has this access, or run `hf auth login`."

_PAUSES = (0.5, 1.5, 4)
_CONFLICTS = 8
"""How often a commit is tried when others keep committing first."""
_WINDOW_SECONDS = 300
"""The Hub counts requests over this long, so no rate limit lasts longer."""
_WINDOWS = 3

T = TypeVar("T")

_is_our_request = ContextVar("is_our_request", default=False)
_on_wait: ContextVar[Callable[[str], object] | None] = ContextVar("on_wait", default=lambda _: None)
_on_tick: ContextVar[Callable[[], object] | None] = ContextVar("on_tick", default=None)
_ABOUT_ACCESS = re.compile(r"token|permission|rights|authori|credential|access", re.IGNORECASE)


def timeout() -> float:
    text = os.environ.get("AOTPRESS_HUB_TIMEOUT", "").strip() or "30"
    with suppress(ValueError):
        if (seconds := float(text)) > 0:
            return seconds
    raise StoreError(f"AOTPRESS_HUB_TIMEOUT is {text!r}. Write a number of seconds, like 30, or unset it.")


@contextmanager
def on_rate_limit(on_wait: Callable[[str], object] | None) -> Iterator[None]:
    """While a rate limit is waited out, `on_wait` is told each second how long is left. It may raise.

    With None, a rate limit is not waited out: the request fails at once.
    """
    before = _on_wait.set(on_wait)
    try:
        yield
    finally:
        _on_wait.reset(before)


@contextmanager
def interruptible(on_tick: Callable[[], object]) -> Iterator[None]:
    """`on_tick` is called each second that a request takes. If it raises, the request is left to itself."""
    before = _on_tick.set(on_tick)
    try:
        yield
    finally:
        _on_tick.reset(before)


def configure_client() -> None:
    client.configure(2 * timeout(), _raise_rate_limit)


def call(action: str, request: Callable[[], T]) -> T:
    """`action` completes "Cannot ...". `request` must be safe to repeat."""
    pauses, conflicts, windows = list(() if constants.HF_HUB_OFFLINE else _PAUSES), _CONFLICTS, _WINDOWS
    while True:
        configure_client()
        try:
            with _our_request():
                return _ticking(request)
        except (RequestError, OSError, RuntimeError, ValueError) as error:
            cause = _root(error)
            told, on_wait = _stated_wait(cause), _on_wait.get()
            if status(cause) == 412 and (conflicts := conflicts - 1):
                time.sleep(os.urandom(1)[0] / 500)  # so that two publishers fall out of step
            elif told and on_wait and windows:
                windows -= 1
                logging.getLogger("aotpress").info("aotpress: waiting %d s, as the Hub asks", told)
                for left in range(told, -1, -1):  # one more, since the Hub rounds down
                    on_wait(f"waiting {left} s for the Hub's rate limit")
                    time.sleep(1)
            elif _is_transient(cause) and pauses and not told:
                _ticking(partial(time.sleep, pauses.pop(0)))
            else:
                raise _explained(action, cause) from cause


def status(error: BaseException | None) -> int | None:
    code: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return code


def _ticking(function: Callable[[], T]) -> T:
    if (on_tick := _on_tick.get()) is None:
        return function()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001  It is raised again in the thread that waits.
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    while wait([future], timeout=1).not_done:
        on_tick()
    return future.result()


@contextmanager
def _our_request() -> Iterator[None]:
    before = _is_our_request.set(True)
    try:
        yield
    finally:
        _is_our_request.reset(before)


def _raise_rate_limit(response: Any, **_: Any) -> None:
    """In some requests the client would sleep for minutes, where nothing can show or cancel it."""
    if response.status_code == 429 and _is_our_request.get():
        client.raise_for_status(response)


def _root(error: BaseException) -> BaseException:
    """The client wraps what went wrong in an upload or a download."""
    wraps = isinstance(error, LocalEntryNotFoundError) or not isinstance(error, RequestError)
    return _root(error.__cause__) if wraps and error.__cause__ else error


def _is_transient(error: BaseException) -> bool:
    if code := status(error):
        return code in (408, 429) or code >= 500
    return isinstance(error, (RequestError, ConnectionError, TimeoutError, ValueError))  # the last: not JSON


def _stated_wait(error: BaseException) -> int:
    """Every reply has a RateLimit header, so that counts only in a 429."""
    if not isinstance(error, HfHubHTTPError) or not (status(error) and _is_transient(error)):
        return 0
    headers = error.response.headers
    if status(error) == 429 and (reset := re.search(r";\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))):
        return min(max(int(reset[1]), 1), _WINDOW_SECONDS)
    asked = headers.get("Retry-After", "")
    return min(int(asked), _WINDOW_SECONDS) if asked.isdecimal() else 0


def answer(error: BaseException) -> str:
    """The status of the Hub's reply, with the reason that it gave."""
    return f"the Hub answered {status(error)}" + (f": {reason}" if (reason := _reason(error)) else "")


def _reason(error: BaseException) -> str | None:
    """One word only repeats the status."""
    words = str(getattr(error, "server_message", None) or "").split()
    return redact(" ".join(words))[:300].rstrip(".") if len(words) > 1 else None


def _explained(action: str, error: BaseException) -> StoreError:
    code, error_type = status(error), UnreachableError if _is_transient(error) else StoreError
    if isinstance(error, RevisionNotFoundError):
        cause = "it has no such revision. Name a branch, tag or commit of the repo."
    elif isinstance(error, EntryNotFoundError) and code == 404:
        error_type, cause = DamagedError, "the file is missing. Build the package again."
    elif code in (401, 404) or (code == 403 and _ABOUT_ACCESS.search(_reason(error) or "access")):
        cause = f"{answer(error)}. Check the name. {TOKEN_CURE}"
    elif code and error_type is UnreachableError:
        when = f"in {told} s" if (told := _stated_wait(error)) else "later"
        cause = f"the Hub answered {code}. Try again {when}."
    elif code:
        cause = f"{answer(error)}. Put that right, and try again."
    elif error_type is UnreachableError:
        cause = f"{redact(summary(error))}. Check the connection to the Hub, and try again."
    else:
        cause = f"{redact(summary(error))}. Fix that, and try again."
    return error_type(f"Cannot {action}: {cause}")
