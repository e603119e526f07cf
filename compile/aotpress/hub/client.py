"""The HTTP client inside huggingface_hub: `requests` before its version 1.0 and httpx from then on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

RequestError: type[Exception] = next(
    (each for each in HTTPError.__mro__ if each.__name__ == "RequestException"), HTTPError
)
"""The base class of its errors, with or without a reply."""


def configure(seconds: float, on_response: Callable[..., None]) -> None:
    """Once for each client that huggingface_hub makes, as it does after a fork or a connection error.

    By default the client waits for ever, and `create_commit` takes no timeout. A timeout that the program has
    set stays.
    """
    client: Any = get_session()
    is_httpx = hasattr(client, "event_hooks")
    hooks = (client.event_hooks if is_httpx else client.hooks)["response"]
    if on_response in hooks:
        return
    if not is_httpx:
        client.send = partial(_send, client.send, seconds)
    elif client.timeout.read is None:
        client.timeout = seconds
    hooks.append(on_response)  # last, since it marks the client as done


def raise_for_status(response: Any) -> None:
    """From a hook, where httpx has not read the body yet."""
    if hasattr(response, "read"):
        response.read()
    hf_raise_for_status(response)


def require_write_access(api: HfApi, repo: str, kind: str) -> None:
    """As `api.auth_check(write=True)`, which the older versions do not have."""
    headers = build_hf_headers(token=api.token, library_name=api.library_name)
    hf_raise_for_status(
        get_session().get(f"{api.endpoint}/api/{kind}s/{repo}/auth-check/write", headers=headers)
    )


def _send(send: Callable[..., Any], seconds: float, request: Any, **options: Any) -> Any:
    return send(request, **options | {"timeout": options.get("timeout") or seconds})
